/* One walk over a step both measures its workspace and launches its kernels, so the two cannot disagree. */
#ifndef CUDA_LAUNCH_PLAN_H
#define CUDA_LAUNCH_PLAN_H

#include "base/checked.h"
#include "cuda/kernels/arguments.h"
#include "cuda/launch.h"

#define KERNEL_NUMBER(name, type, threads, blocks) KERNEL_##name,
typedef enum { KERNELS(KERNEL_NUMBER) KERNEL_COUNT } kernel_number;

typedef struct {
    const launcher *target; /* NULL while measuring */
    uint32_t multiprocessors, tokens;
    uint8_t *workspace;
    uint64_t used;
} step_plan;

typedef struct {
    uint64_t x, y, z;
} grid_size;

/* Aligned to 256 bytes; NULL while measuring. */
void *plan_carve(step_plan *plan, uint64_t bytes);

/* `argument` is of the kernel's own type. An empty grid launches nothing. */
void plan_launch(const step_plan *plan, kernel_number kernel, grid_size grid, uint32_t threads,
                 size_t shared_bytes, const void *argument);

/* Whole warps, as far as a block goes. */
static inline uint32_t threads_for(uint64_t items) {
    return (uint32_t)min_u64(round_up(items, WARP), MAX_BLOCK_THREADS);
}

void plan_project(step_plan *plan, const project_step *step);
void plan_ffn(step_plan *plan, const ffn_step *step);
void plan_attend(step_plan *plan, const attend_step *step);
void plan_candidates(step_plan *plan, const candidates_step *step);

#endif
