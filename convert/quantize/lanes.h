/* Groups of weights side by side, one in each lane of a vector: loading them, and storing their codes. */

#define LANE_FUNCTION static inline __attribute__((always_inline)) TARGET

#define MIN_SCALE 0x1p-24f /* of f16 */
#define MIN_NORMAL_SCALE 0x1p-14f
#define Q8_TOP_CODE 127.0f

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ints __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* One group in each lane. */
typedef struct {
    floats values[GROUP_SIZE];
    floats low, high; /* the range, widened to take in 0 */
    floats squared_norm;
    const float *importance;
    uint32_t columns;
} groups;

/* value = scale * (code - zero) */
typedef struct {
    floats scale, zero;
    floats gain; /* by how much the weighted squared error is below that of storing zeros */
} fit;

LANE_FUNCTION floats splat(float value) {
    return value - (floats){0};
}

LANE_FUNCTION floats choose(ints condition, floats yes, floats no) {
#ifdef CHOOSE
    return CHOOSE(condition, yes, no);
#else
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
#endif
}

#ifndef LESSER
#define LESSER(a, b) choose((a) < (b), a, b)
#define GREATER(a, b) choose((a) > (b), a, b)
#endif

LANE_FUNCTION floats clamp(floats value, float least, float most) {
    floats raised = GREATER(value, splat(least));
    return LESSER(raised, splat(most));
}

/* Floats as large as this constant have no fraction, so adding and subtracting it rounds to an integer. */
LANE_FUNCTION floats nearest(floats value) {
    return value + 0x1.8p23f - 0x1.8p23f;
}

LANE_FUNCTION fit better(fit old, fit rival) {
    ints wins = rival.gain > old.gain;
    return (fit){choose(wins, rival.scale, old.scale), choose(wins, rival.zero, old.zero),
                 choose(wins, rival.gain, old.gain)};
}

LANE_FUNCTION void load_groups(const tile_source *source, uint32_t first_row, groups *loaded) {
    if (source->rows < first_row + LANES || source->columns < GROUP_SIZE)
        memset(loaded->values, 0, sizeof loaded->values);
    for (uint32_t lane = 0; lane < LANES && first_row + lane < source->rows; lane++) {
        const float *row = source->values + (first_row + lane) * source->stride;
        char *column_of_lane = (char *)loaded->values + lane * sizeof(float);
#pragma GCC unroll 8
        for (size_t column = 0; column < source->columns; column++)
            memcpy(column_of_lane + column * sizeof(floats), &row[column], sizeof(float));
    }
    floats low = {0}, high = {0}, squared_norm = {0};
    for (uint32_t column = 0; column < source->columns; column++) {
        floats value = loaded->values[column];
        low = LESSER(low, value);
        high = GREATER(high, value);
        squared_norm += value * value;
    }
    loaded->low = low;
    loaded->high = high;
    loaded->squared_norm = squared_norm;
    loaded->importance = source->importance;
    loaded->columns = source->columns;
}

/* Subnormal scales are coarse, and one that is rounded down would cut the largest weights short. */
LANE_FUNCTION uint16_t storable_scale(float scale) {
    uint16_t half = f32_to_f16(scale);
    return half + (fabsf(scale) < MIN_NORMAL_SCALE && fabsf(f16_to_f32(half)) < fabsf(scale));
}

/* Returns the fit as it is stored. */
LANE_FUNCTION fit store_fit(const code_grid *grid, fit chosen, uint32_t first_row, loose_tile *tile) {
    for (uint32_t lane = 0; lane < LANES; lane++) {
        uint16_t scale = storable_scale(chosen.scale[lane]);
        chosen.scale[lane] = f16_to_f32(scale);
        tile->scales[first_row + lane] = scale;
        tile->zeros[first_row + lane] = grid ? (uint8_t)(chosen.zero[lane] * grid->zero_parts) : 0;
    }
    return chosen;
}

/* Stores codes[GROUP_SIZE], or the nearest codes if that is NULL. */
LANE_FUNCTION void store_codes(const groups *data, const code_grid *grid, fit chosen, const floats *codes,
                               uint32_t first_row, loose_tile *tile) {
    float bottom = grid ? 0 : -Q8_TOP_CODE, top = grid ? grid->top_code : Q8_TOP_CODE;
    floats inverse = 1.0f / chosen.scale, squared_error = {0};
    for (uint32_t run = 0; run < (grid ? grid->part_size : GROUP_SIZE) / LANE_BYTES; run++) {
        words bytes = {0};
#pragma GCC unroll 4
        for (uint32_t place = 0; place < LANE_BYTES; place++) {
            floats value = data->values[run * LANE_BYTES + place];
            floats code = codes ? codes[run * LANE_BYTES + place]
                                : nearest(clamp(value * inverse + chosen.zero, bottom, top));
            floats miss = value - chosen.scale * (code - chosen.zero);
            squared_error += miss * miss;
            bytes |= ((words) __builtin_convertvector(code, ints) & 0xff) << 8 * place;
        }
        memcpy(&tile->lanes[run][first_row], &bytes, sizeof bytes);
    }
    memcpy(&tile->squared_errors[first_row], &squared_error, sizeof(floats));
    memcpy(&tile->squared_norms[first_row], &data->squared_norm, sizeof(floats));
}

/* Stores the indexes of levels[GROUP_SIZE] in the grid's table, each the first that has the level. */
LANE_FUNCTION void store_levels(const groups *data, const code_grid *grid, fit chosen, const floats *levels,
                                uint32_t first_row, loose_tile *tile) {
    floats squared_error = {0};
    for (uint32_t run = 0; run < GROUP_SIZE / LANE_BYTES; run++) {
        ints bytes = {0};
        for (uint32_t place = 0, column = run * LANE_BYTES; place < LANE_BYTES; place++, column++) {
            floats index = {0}, miss = data->values[column] - chosen.scale * levels[column];
            for (uint32_t i = grid->level_count; i-- > 0;)
                index = choose(levels[column] == (float)grid->levels[i], splat((float)i), index);
            bytes |= __builtin_convertvector(index, ints) << 8 * place;
            if (column < data->columns)
                squared_error += miss * miss;
        }
        memcpy(&tile->lanes[run][first_row], &bytes, sizeof bytes);
    }
    memcpy(&tile->squared_errors[first_row], &squared_error, sizeof(floats));
    memcpy(&tile->squared_norms[first_row], &data->squared_norm, sizeof(floats));
}

/* A fit with the codes or levels that it was made for. */
typedef struct {
    fit fit;
    floats codes[GROUP_SIZE];
} coded_fit;

LANE_FUNCTION void keep_better(coded_fit *best, const coded_fit *rival) {
    ints wins = rival->fit.gain > best->fit.gain;
    best->fit = better(best->fit, rival->fit);
    for (uint32_t k = 0; k < GROUP_SIZE; k++)
        best->codes[k] = choose(wins, rival->codes[k], best->codes[k]);
}

/* Keeps the sign, and raises the magnitude to the least that f16 has. */
LANE_FUNCTION floats storable_size(floats scale) {
    return choose(scale < 0, LESSER(scale, splat(-MIN_SCALE)), GREATER(scale, splat(MIN_SCALE)));
}

/* The best scale for levels, from the weighted sums of their squares and of their products with the values.
 */
LANE_FUNCTION fit fit_scale(floats squares, floats products) {
    floats scale = clamp(products / GREATER(squares, splat(0x1p-20f)), -F16_MAX, F16_MAX);
    scale = choose(GREATER(scale, -scale) < MIN_SCALE / 2, splat(0), scale);
    return (fit){.scale = scale, .gain = scale * (2.0f * products - scale * squares)};
}
