/* The time of a token, from the bytes that it reads and the calls that it makes. */
#ifndef RUNTIME_PLAN_SPEED_H
#define RUNTIME_PLAN_SPEED_H

#include "container/summary.h"
#include "sluice/placement.h"

/* How many experts a routed layer chooses, on average; 0 for a dense model. */
double mean_top_k(const sluice_outline *summary);

/* Given the plans' bytes, hit rates and rates. `gpu` is all zeros for the CPU alone. */
double token_seconds(const sluice_outline *summary, const sluice_plan *plan, const sluice_gpu_plan *gpu);

#endif
