#include "cuda/launch/plan.h"

void plan_candidates(step_plan *plan, const candidates_step *step) {
    shortlisting x = {.step = *step, .runs = (uint32_t)ceil_div(step->vocab, LOGIT_RUN)};
    uint64_t all_runs = (uint64_t)plan->tokens * x.runs;
    x.peaks = plan_carve(plan, all_runs * sizeof *x.peaks);
    x.sums = plan_carve(plan, all_runs * sizeof *x.sums);
    x.counts = plan_carve(plan, all_runs * sizeof *x.counts);
    plan_launch(plan, KERNEL_candidates_scan, (grid_size){ceil_div(x.runs, SCAN_WARPS), plan->tokens, 1},
                SCAN_THREADS, 0, &x);
    plan_launch(plan, KERNEL_candidates_list, (grid_size){1, plan->tokens, 1},
                threads_for((uint64_t)x.runs * WARP), sizeof(candidates_space), &x);
}
