/* Gated feed-forward networks: a dense layer, a shared expert, or several routed experts at once. */
#ifndef RUNTIME_CPU_FFN_H
#define RUNTIME_CPU_FFN_H

#include "runtime/cpu/project.h"

enum { MAX_FFNS = 16 };

typedef struct {
    ffn_weights weights;
    activation_desc activation;
    uint32_t tokens;
    /* Output row slots[i] is computed from row slots[i] / slots_per_token of the inputs. NULL means rows
     * 0, 1, 2... */
    uint32_t slots_per_token;
    const uint32_t *slots;
    float *outputs;
    uint32_t expert;    /* of a job with slots, for an observer */
    uint32_t inner_row; /* for run_ffn_half: that of its first token in `inner` */
} ffn_job;

/* The jobs, at most MAX_FFNS, have one width. */
void run_ffns(const cpu_pass *p, const activations *inputs, const ffn_job *jobs, size_t count);

/* The same in two calls, for weights that arrive in that order: gate and up fill rows of `inner`, which down
 * reads. No observer sees them. */
typedef enum { FFN_GATE_AND_UP, FFN_DOWN } ffn_half;
void run_ffn_half(const cpu_pass *p, ffn_half half, const activations *inputs, const activations *inner,
                  const ffn_job *jobs, size_t count);

/* The layer's dense FFN or shared expert, on every row. */
void run_dense(const cpu_pass *p, const activations *inputs, float *outputs);

/* For jobs with `rows` tokens in all. */
uint64_t ffn_scratch(const cpu_pass *p, uint64_t rows, uint32_t width);

#endif
