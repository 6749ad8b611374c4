/* The best path through the trellis of container/trellis.h, by Viterbi's algorithm.
 *
 * Errors are fed forward as in feedback.h, whose notation this follows. What a weight should be rounded to
 * then depends on the path so far, so each state's surviving path carries its own correction. Arrays are in
 * the order of the path bits. */
#include "container/trellis.h"

/* The best path into a state, which is the last path bit plus twice the one before. */
typedef struct {
    floats cost, carry; /* the carry is what its levels add to the next level~ */
    floats levels[TRELLIS_LENGTH];
} survivor;

/* A stretch of one path's length, in units of the scale. */
typedef struct {
    const code_grid *grid;
    const float *importance;
    const float *factors[TRELLIS_LENGTH + 1]; /* for its own columns; NULL without feedback, and at the end */
    floats targets[TRELLIS_LENGTH];
} stretch;

LANE_FUNCTION floats nearest_in_subset(const code_grid *grid, uint32_t subset, floats wanted) {
    floats level = splat(grid->levels[subset]);
    for (uint32_t i = subset + TRELLIS_SUBSET_COUNT; i < grid->level_count; i += TRELLIS_SUBSET_COUNT) {
        float lower = grid->levels[i - TRELLIS_SUBSET_COUNT], upper = grid->levels[i];
        level = choose(wanted > (lower + upper) / 2, splat(upper), level);
    }
    return level;
}

/* Extends the better of the two paths that lead to `state` by weight k. */
LANE_FUNCTION void extend(const stretch *path, uint32_t k, const survivor *before, uint32_t state,
                          survivor *after) {
    const survivor *from[2] = {&before[state / 2], &before[state / 2 + 2]};
    floats levels[2], costs[2];
    for (uint32_t oldest = 0; oldest < 2; oldest++) {
        floats wanted = path->targets[k] - from[oldest]->carry;
        levels[oldest] = nearest_in_subset(path->grid, 2 * (state % 2 ^ oldest) + state / 2, wanted);
        floats miss = wanted - levels[oldest];
        costs[oldest] = from[oldest]->cost + miss * miss * path->importance[k];
    }
    ints second = costs[1] < costs[0];
    after->cost = choose(second, costs[1], costs[0]);
    after->levels[k] = choose(second, levels[1], levels[0]);
    for (uint32_t j = 0; j < k; j++)
        after->levels[j] = choose(second, from[1]->levels[j], from[0]->levels[j]);
}

LANE_FUNCTION void set_carries(const float *factors, uint32_t count, survivor *paths) {
    floats carries[TRELLIS_STATES] = {0};
    for (uint32_t j = 0; factors && j < count; j++) {
#pragma GCC unroll 4
        for (uint32_t state = 0; state < TRELLIS_STATES; state++)
            carries[state] += paths[state].levels[j] * factors[j];
    }
#pragma GCC unroll 4
    for (uint32_t state = 0; state < TRELLIS_STATES; state++)
        paths[state].carry = carries[state];
}

/* A path starts in state 0, and may end anywhere. */
LANE_FUNCTION void find_path(const stretch *path, floats *levels) {
    survivor paths[2][TRELLIS_STATES];
    for (uint32_t state = 0; state < TRELLIS_STATES; state++) {
        paths[0][state].cost = splat(state ? INFINITY : 0);
        paths[0][state].carry = splat(0);
    }
    for (uint32_t k = 0; k < TRELLIS_LENGTH; k++) {
#pragma GCC unroll 4
        for (uint32_t state = 0; state < TRELLIS_STATES; state++)
            extend(path, k, paths[k % 2], state, &paths[(k + 1) % 2][state]);
        set_carries(path->factors[k + 1], k + 1, paths[(k + 1) % 2]);
    }
    const survivor *ends = paths[TRELLIS_LENGTH % 2];
    floats least = ends->cost;
    memcpy(levels, ends->levels, sizeof ends->levels);
    for (const survivor *end = ends + 1; end < ends + TRELLIS_STATES; end++) {
        for (uint32_t k = 0; k < TRELLIS_LENGTH; k++)
            levels[k] = choose(end->cost < least, end->levels[k], levels[k]);
        least = LESSER(end->cost, least);
    }
}

/* Adds what the levels from `first` to `end` feed into each later one. */
LANE_FUNCTION void feed_levels(const fed_groups *fed, const floats *levels, uint32_t first, uint32_t end,
                               floats *carries) {
    for (uint32_t j = first; fed->factors[0] && j < end; j++)
        for (uint32_t k = j + 1; k < GROUP_SIZE; k++)
            carries[k] += levels[j] * fed->factors[k][j];
}

/* Finds both paths for one scale, and then the best scale for those. */
LANE_FUNCTION void try_scale(const tile_source *source, const fed_groups *fed, floats scale,
                             coded_fit *result) {
    floats carries[GROUP_SIZE] = {0}, inverse = 1.0f / scale, squares = {0}, products = {0};
    for (uint32_t first = 0; first < GROUP_SIZE; first += TRELLIS_LENGTH) {
        stretch path = {.grid = source->grid, .importance = source->importance + first};
        for (uint32_t k = 0; k < TRELLIS_LENGTH; k++) {
            path.targets[k] = fed->targets[first + k] * inverse - carries[first + k];
            path.factors[k] = fed->factors[0] ? fed->factors[first + k] + first : NULL;
        }
        find_path(&path, result->codes + first);
        feed_levels(fed, result->codes, first, first + TRELLIS_LENGTH, carries);
    }
    for (uint32_t k = 0; k < GROUP_SIZE; k++) {
        floats level = result->codes[k] + carries[k], weighted = level * source->importance[k];
        squares += weighted * level;
        products += weighted * fed->targets[k];
    }
    result->fit = fit_scale(squares, products);
}

/* `rms` is that of each group. Feedback needs a whole group, in the order of trellis_column(). */
static TARGET __attribute__((noinline)) void encode_with_trellis(const tile_source *source,
                                                                 const groups *data, floats rms,
                                                                 uint32_t first_row, loose_tile *tile) {
    const code_grid *grid = source->grid;
    fed_groups fed;
    fed.factors[0] = NULL;
    if (source->feedback)
        feed_groups(source, data, first_row, &fed);
    else
        for (uint32_t k = 0; k < GROUP_SIZE; k++)
            fed.targets[k] = data->values[trellis_column(k)];
    coded_fit best, rival;
    for (size_t start = 0; start < grid->start_count; start++) {
        try_scale(source, &fed, GREATER(rms, splat(MIN_SCALE)) / grid->starts[start], start ? &rival : &best);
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
