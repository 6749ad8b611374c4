/* A Kalman filter. The level moves quickly, as the context grows, the cache warms or the machine gets busy.
 * The slopes move slowly, and are learned where passes of different sizes follow one another. */
#include "runtime/session/pass_costs.h"

#include <math.h>

enum { LEVEL = COST_OCTAVES };

/* A slope of 0 makes more rows free, and one of 1 makes them cost as much as passes of their own. */
static const double USUAL_SLOPES[][COST_OCTAVES] = {
    [COSTS_RESIDENT] = {0.45, 0.55, 0.65, 0.75, 0.85, 0.9},
    [COSTS_STREAMED] = {0.7, 0.7, 0.7, 0.7, 0.7, 0.7},
    [COSTS_GPU] = {0.25, 0.35, 0.45, 0.55, 1, 1},
};

#define SLOPE_VARIANCE 0.02 /* of each slope alone, and again of all together */
#define FIRST_NOISE 0.05
#define LEAST_NOISE 0.001
#define NOISE_WEIGHT (1.0 / 16) /* of the latest pass */
#define LEVEL_DRIFT (1.0 / 16)  /* the level's variance grows by this share of the noise in each pass */
#define OUTLIER 2.5             /* deviations; a pass that was interrupted counts for no more */
/* Slopes return to the usual ones over some thousands of passes, so sizes that were given up get another try.
 */
#define MEMORY (1 - 1.0 / 4096)

static double usual_covariance(int i, int j) {
    return SLOPE_VARIANCE * (1 + (i == j));
}

pass_costs pass_costs_assume(cost_tier tier) {
    pass_costs costs = {.tier = tier, .noise = FIRST_NOISE};
    for (int i = 0; i < COST_OCTAVES; i++) {
        costs.terms[i] = USUAL_SLOPES[tier][i];
        for (int j = 0; j < COST_OCTAVES; j++)
            costs.covariance[i][j] = usual_covariance(i, j);
    }
    costs.covariance[LEVEL][LEVEL] = 1e4;
    return costs;
}

/* How much of each term is in the time of so many rows. */
static void weigh_terms(uint32_t rows, double weights[COST_TERMS]) {
    double octaves = log2(rows);
    for (int i = 0; i < COST_OCTAVES; i++)
        weights[i] = fmin(fmax(octaves - i, 0), 1);
    weights[LEVEL] = 1;
}

static void let_time_pass(pass_costs *costs) {
    for (int i = 0; i < COST_OCTAVES; i++) {
        costs->terms[i] += (1 - MEMORY) * (USUAL_SLOPES[costs->tier][i] - costs->terms[i]);
        for (int j = 0; j < COST_OCTAVES; j++)
            costs->covariance[i][j] +=
                (1 - MEMORY * MEMORY) * (usual_covariance(i, j) - costs->covariance[i][j]);
        costs->covariance[LEVEL][i] = costs->covariance[i][LEVEL] *= MEMORY;
    }
    costs->covariance[LEVEL][LEVEL] += LEVEL_DRIFT * costs->noise;
}

void pass_costs_learn(pass_costs *costs, uint32_t rows, double seconds) {
    if (rows > MAX_COSTED_ROWS || !(seconds > 0))
        return;
    let_time_pass(costs);
    double weights[COST_TERMS], gains[COST_TERMS] = {0}, surprise = log2(seconds), variance = costs->noise;
    weigh_terms(rows, weights);
    for (int i = 0; i < COST_TERMS; i++) {
        for (int j = 0; j < COST_TERMS; j++)
            gains[i] += costs->covariance[i][j] * weights[j];
        surprise -= weights[i] * costs->terms[i];
        variance += weights[i] * gains[i];
    }
    double most = OUTLIER * sqrt(variance);
    surprise = fmin(fmax(surprise, -most), most);
    for (int i = 0; i < COST_TERMS; i++) {
        costs->terms[i] += gains[i] / variance * surprise;
        for (int j = 0; j < COST_TERMS; j++)
            costs->covariance[i][j] -= gains[i] * gains[j] / variance;
    }
    costs->noise *= 1 + NOISE_WEIGHT * (surprise * surprise / variance - 1);
    costs->noise = fmax(costs->noise, LEAST_NOISE);
    costs->passes++;
}

/* More rows never cost less, whatever the noise says. */
double pass_cost(const pass_costs *costs, uint32_t rows) {
    double weights[COST_TERMS], sum = 0;
    weigh_terms(rows, weights);
    for (int i = 0; i < COST_OCTAVES; i++)
        sum += weights[i] * fmax(costs->terms[i], 0);
    return exp2(sum);
}

double pass_costs_unit(const pass_costs *costs) {
    return costs->passes ? exp2(costs->terms[LEVEL]) : 0;
}
