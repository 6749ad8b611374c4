/* Shows calibration what each matrix is multiplied by. Calls come from the thread that runs the pass. */
#ifndef RUNTIME_CPU_OBSERVER_H
#define RUNTIME_CPU_OBSERVER_H

#include "runtime/cpu/ffn.h"

struct pass_observer {
    /* `inputs` has `heads` for each row, and feeds the layer's tensor `role`. Matrices that share an input
     * are reported once, by the first. */
    void (*projection)(const cpu_pass *p, tensor_role role, const activations *inputs, uint32_t heads);
    /* `inputs` fed the job's gate and up matrices, and `inner`, [job->tokens, width], its down matrix. */
    void (*ffn)(const cpu_pass *p, const ffn_job *job, const activations *inputs, const float *inner);
    /* The router's input for each row, and its `experts` and their `weights`: [rows, top_k]. */
    bool (*routing)(const cpu_pass *p, const activations *inputs, const uint32_t *experts,
                    const float *weights, sluice_error *error);
    void *context;
};

static inline void observe_projection(const cpu_pass *p, tensor_role role, const activations *inputs,
                                      uint32_t heads) {
    if (p->cpu->observer)
        p->cpu->observer->projection(p, role, inputs, heads);
}

static inline bool observe_routing(const cpu_pass *p, const activations *inputs, const uint32_t *experts,
                                   const float *weights, sluice_error *error) {
    return !p->cpu->observer || p->cpu->observer->routing(p, inputs, experts, weights, error);
}

#endif
