/* The best path through the trellis of container/trellis.h, by Viterbi's algorithm.
 *
 * Errors are fed forward as in feedback.h, whose notation this follows. What a weight should be rounded to
 * then depends on the path so far, so each state's surviving path carries its own correction. Arrays are in
 * the order of the path bits. */
#include "container/trellis.h"

/* What every scale's search of the same groups shares. */
typedef struct {
    fed_groups fed;
    bool has_feedback;
    float feeds[GROUP_SIZE][GROUP_SIZE]; /* [j][k] is the factor of column j in column k */
    float levels[TABLE_LEVELS],
        midpoints[TABLE_LEVELS]; /* a midpoint lies below its level, within the subset */
    uint32_t level_count;
    const float *importance;
} trellis_search;

/* The best path into a state, which is the last path bit plus twice the one before. */
typedef struct {
    floats cost;
    floats wanted[TRELLIS_LENGTH]; /* what the weights still to come should be rounded to, in units of the
                                      scale */
} survivor;

/* How that path took its last step. */
typedef struct {
    floats level, miss;
    ints oldest; /* the path bit that left the state, as a mask */
} branch;

LANE_FUNCTION floats nearest_in_subset(const trellis_search *search, uint32_t subset, floats wanted) {
    floats level = splat(search->levels[subset]);
#pragma GCC unroll 3
    for (uint32_t i = subset + TRELLIS_SUBSET_COUNT; i < TABLE_LEVELS; i += TRELLIS_SUBSET_COUNT)
        if (i < search->level_count)
            level = choose(wanted > search->midpoints[i], splat(search->levels[i]), level);
    return level;
}

/* Extends the better of the two paths that lead to `state` by weight k of the path that starts at `first`. */
LANE_FUNCTION branch extend(const trellis_search *search, uint32_t first, uint32_t k, const survivor *before,
                            uint32_t state, survivor *after) {
    const survivor *from[2] = {&before[state / 2], &before[state / 2 + 2]};
    floats levels[2], misses[2], costs[2];
#pragma GCC unroll 2
    for (uint32_t oldest = 0; oldest < 2; oldest++) {
        floats wanted = search->has_feedback ? from[oldest]->wanted[k] : before->wanted[k];
        levels[oldest] = nearest_in_subset(search, 2 * (state % 2 ^ oldest) + state / 2, wanted);
        misses[oldest] = wanted - levels[oldest];
        costs[oldest] = from[oldest]->cost + misses[oldest] * misses[oldest] * search->importance[first + k];
    }
    ints oldest = costs[1] < costs[0];
    branch taken = {choose(oldest, levels[1], levels[0]), choose(oldest, misses[1], misses[0]), oldest};
    after->cost = LESSER(costs[1], costs[0]);
    return taken;
}

/* Gives each state the corrections of the path that it came from, and that of its new level. */
LANE_FUNCTION void feed_paths(const float *feeds, uint32_t k, const branch *taken, const survivor *before,
                              survivor *after) {
    for (size_t later = k + 1; later < TRELLIS_LENGTH; later++) {
#pragma GCC unroll 4
        for (uint32_t state = 0; state < TRELLIS_STATES; state++)
            after[state].wanted[later] = choose(taken[state].oldest, before[state / 2 + 2].wanted[later],
                                                before[state / 2].wanted[later]) -
                                         taken[state].level * feeds[later];
    }
}

/* The value for each lane's state, whose bits are given as masks. */
#define OF_STATE(taken, field, last, previous)                                                               \
    choose(previous, choose(last, (floats)(taken)[3].field, (floats)(taken)[2].field),                       \
           choose(last, (floats)(taken)[1].field, (floats)(taken)[0].field))

/* Follows each lane's cheapest path back from its end, which may be in any state. */
LANE_FUNCTION void trace_back(const survivor *ends, branch taken[][TRELLIS_STATES], floats *levels,
                              floats *misses) {
    ints previous = LESSER(ends[3].cost, ends[2].cost) < LESSER(ends[1].cost, ends[0].cost);
    ints last = choose(previous, ends[3].cost, ends[1].cost) < choose(previous, ends[2].cost, ends[0].cost);
    for (uint32_t k = TRELLIS_LENGTH; k-- > 0;) {
        levels[k] = OF_STATE(taken[k], level, last, previous);
        misses[k] = OF_STATE(taken[k], miss, last, previous);
        ints oldest = (ints)OF_STATE(taken[k], oldest, last, previous);
        last = previous;
        previous = oldest;
    }
}

/* `wanted` becomes the misses. A path starts in state 0. */
LANE_FUNCTION void find_path(const trellis_search *search, uint32_t first, floats *wanted, floats *levels) {
    survivor paths[2][TRELLIS_STATES];
    branch taken[TRELLIS_LENGTH][TRELLIS_STATES];
    for (uint32_t state = 0; state < TRELLIS_STATES; state++) {
        paths[0][state].cost = splat(state ? INFINITY : 0);
        memcpy(search->has_feedback ? paths[0][state].wanted : paths[state % 2]->wanted, wanted,
               sizeof paths[0]->wanted);
    }
    for (uint32_t k = 0; k < TRELLIS_LENGTH; k++) {
        survivor *before = paths[k % 2], *after = paths[1 - k % 2];
        branch step[TRELLIS_STATES];
#pragma GCC unroll 4
        for (uint32_t state = 0; state < TRELLIS_STATES; state++)
            taken[k][state] = step[state] = extend(search, first, k, before, state, &after[state]);
        if (search->has_feedback)
            feed_paths(search->feeds[first + k] + first, k, step, before, after);
    }
    trace_back(paths[TRELLIS_LENGTH % 2], taken, levels, wanted);
}

LANE_FUNCTION void feed_second_path(const trellis_search *search, const floats *levels, floats *wanted) {
    for (uint32_t k = TRELLIS_LENGTH; k < GROUP_SIZE; k += 2 * ABREAST) {
        floats sums[2 * ABREAST] = {0};
        for (uint32_t j = 0; j < TRELLIS_LENGTH; j++) {
#pragma GCC unroll 8
            for (uint32_t i = 0; i < 2 * ABREAST; i++)
                sums[i] += levels[j] * search->feeds[j][k + i];
        }
#pragma GCC unroll 8
        for (uint32_t i = 0; i < 2 * ABREAST; i++)
            wanted[k + i] -= sums[i];
    }
}

/* Finds both paths for one scale, and then the best scale for those. */
LANE_FUNCTION void try_scale(const trellis_search *search, floats scale, coded_fit *result) {
    const floats *targets = search->fed.targets;
    floats misses[GROUP_SIZE], inverse = 1.0f / scale, squares = {0}, products = {0};
    for (uint32_t k = 0; k < GROUP_SIZE; k++)
        misses[k] = targets[k] * inverse;
    for (uint32_t first = 0; first < GROUP_SIZE; first += TRELLIS_LENGTH) {
        if (first && search->has_feedback)
            feed_second_path(search, result->codes, misses);
        find_path(search, first, misses + first, result->codes + first);
    }
    for (uint32_t k = 0; k < GROUP_SIZE; k++) {
        floats level =
            search->has_feedback ? targets[k] * inverse - misses[k] : result->codes[k]; /* level~ */
        squares += level * search->importance[k] * level;
        products += level * search->importance[k] * targets[k];
    }
    result->fit = fit_scale(squares, products);
}

LANE_FUNCTION void begin_search(const tile_source *source, const groups *data, uint32_t first_row,
                                trellis_search *search) {
    const code_grid *grid = source->grid;
    search->has_feedback = source->feedback != NULL;
    search->importance = source->importance;
    search->level_count = grid->level_count;
    for (uint32_t i = 0; i < grid->level_count; i++) {
        search->levels[i] = grid->levels[i];
        search->midpoints[i] =
            i < TRELLIS_SUBSET_COUNT ? 0 : (search->levels[i - TRELLIS_SUBSET_COUNT] + search->levels[i]) / 2;
    }
    if (!source->feedback) {
        for (uint32_t k = 0; k < GROUP_SIZE; k++)
            search->fed.targets[k] = data->values[trellis_column(k)];
        return;
    }
    feed_groups(source, data, first_row, &search->fed);
    for (uint32_t k = 0; k < GROUP_SIZE; k++)
        for (uint32_t j = 0; j < k; j++)
            search->feeds[j][k] = search->fed.factors[k][j];
}

/* `rms` is that of each group. Feedback needs a whole group, in the order of trellis_column(). */
static TARGET __attribute__((noinline)) void encode_with_trellis(const tile_source *source,
                                                                 const groups *data, floats rms,
                                                                 uint32_t first_row, loose_tile *tile) {
    const code_grid *grid = source->grid;
    trellis_search search;
    begin_search(source, data, first_row, &search);
    coded_fit best, rival;
    for (size_t start = 0; start < grid->start_count; start++) {
        try_scale(&search, storable_size(rms / grid->starts[start]), start ? &rival : &best);
        if (start)
            keep_better(&best, &rival);
    }
    fit stored = store_fit(grid, best.fit, first_row, tile);
    floats levels[GROUP_SIZE];
    for (uint32_t k = 0; k < GROUP_SIZE; k++) {
        levels[trellis_column(k)] = best.codes[k];
        floats error = data->values[trellis_column(k)] - stored.scale * best.codes[k];
        if (source->feedback)
            memcpy(&source->feedback->errors[source->feedback->earlier + k][first_row], &error, sizeof error);
    }
    store_levels(data, grid, stored, levels, first_row, tile);
}
