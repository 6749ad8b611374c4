/* The CPU as an executor. It has every operation. */
#ifndef RUNTIME_CPU_CPU_H
#define RUNTIME_CPU_CPU_H

#include "runtime/cpu/thread_pool.h"
#include "runtime/executor/executor.h"
#include "runtime/executor/weights.h"
#include "runtime/kernels/kernels.h"
#include "runtime/store/store.h"

typedef struct pass_observer pass_observer;

typedef struct {
    const model_program *program; /* the main model's; a stage may run a prediction layer's instead */
    uint32_t thread_count;

    const container *file;
    model_weights *weights;
    cpu_kernels kernels;
    thread_pool *threads;
    store *experts;
    double wait_seconds, expert_seconds;
    const pass_observer *observer; /* NULL unless calibrating */
    /* NULL, or a mapping whose weights leave memory once they are used, as the budget gave them to a GPU. */
    const host_trunk *borrowed_trunk;
} cpu_executor;

extern const executor_type CPU_EXECUTOR;

/* One that can measure its scratch, and has taken nothing yet. */
cpu_executor cpu_plan(const model_program *program, uint32_t thread_count);

/* Set `experts` before the first pass. `kernels` is as for cpu_kernels_select. Stop it even after a failure.
 */
bool cpu_start(cpu_executor *cpu, const host_trunk *trunk, const char *kernels, sluice_error *error);
void cpu_stop(cpu_executor *cpu);

#endif
