/* Rounding to a table of levels. These types are meant for weights that come with their codes, so the search
 * is a plain one. */

LANE_FUNCTION floats nearest_level(const code_grid *grid, floats wanted) {
    floats best = splat(grid->levels[0]), least = (wanted - best) * (wanted - best);
    for (uint32_t i = 1; i < grid->level_count; i++) {
        floats miss = wanted - (float)grid->levels[i], cost = miss * miss;
        best = choose(cost < least, splat(grid->levels[i]), best);
        least = LESSER(cost, least);
    }
    return best;
}

/* `extreme` is the weight of the largest magnitude. */
static TARGET __attribute__((noinline)) void encode_with_table(const code_grid *grid, const groups *data,
                                                               floats extreme, uint32_t first_row,
                                                               loose_tile *tile) {
    coded_fit best = {0}, rival = {0};
    for (uint32_t k = 0; k < GROUP_SIZE; k++)
        best.codes[k] = rival.codes[k] = nearest_level(grid, splat(0));
    for (size_t start = 0; start < grid->start_count; start++) {
        floats inverse = 1.0f / storable_size(extreme / grid->starts[start]);
        floats squares = {0}, products = {0};
        for (uint32_t k = 0; k < data->columns; k++) {
            floats level = rival.codes[k] = nearest_level(grid, data->values[k] * inverse);
            squares += level * level;
            products += level * data->values[k];
        }
        rival.fit = fit_scale(squares, products);
        keep_better(&best, &rival);
    }
    store_levels(data, grid, store_fit(grid, best.fit, first_row, tile), best.codes, first_row, tile);
}
