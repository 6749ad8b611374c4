/* How the time of a decode pass grows with its rows, learned from the passes that run. */
#ifndef RUNTIME_SESSION_PASS_COSTS_H
#define RUNTIME_SESSION_PASS_COSTS_H

#include <stdint.h>

/* Where a pass finds its experts. */
typedef enum { COSTS_RESIDENT, COSTS_STREAMED, COSTS_GPU } cost_tier;

enum { COST_OCTAVES = 6, MAX_COSTED_ROWS = 1 << COST_OCTAVES, COST_TERMS = COST_OCTAVES + 1 };

/* log2(seconds) is a level, plus a slope for each doubling of the rows. */
typedef struct {
    cost_tier tier;
    uint64_t passes;
    double terms[COST_TERMS]; /* the slopes, and then the level */
    double covariance[COST_TERMS][COST_TERMS];
    double noise; /* the variance of one measurement */
} pass_costs;

/* What is usual in the tier. */
pass_costs pass_costs_assume(cost_tier tier);
void pass_costs_learn(pass_costs *costs, uint32_t rows, double seconds);

/* In passes of one row. `rows` is 1 to MAX_COSTED_ROWS. */
double pass_cost(const pass_costs *costs, uint32_t rows);
/* What a pass of one row takes at the moment; 0 before any has been timed. */
double pass_costs_unit(const pass_costs *costs);

#endif
