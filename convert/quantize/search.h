/* Finding the scale and zero point of uniform codes. */

/* What every fit of the same groups shares. */
typedef struct {
    floats value; /* the weighted sum of the values */
    float weight; /* the sum of the importances */
    float top_code, zero_parts;
} fit_terms;

/* The caller adds the sums. A padded group needs an integer zero point, so that its padding decodes to 0. */
LANE_FUNCTION fit_terms terms_of(const groups *data, const code_grid *grid) {
    return (fit_terms){.top_code = grid->top_code,
                       .zero_parts = data->columns < grid->part_size ? 1 : grid->zero_parts};
}

/* Weighted sums of the codes, of their squares, and of their products with the values. */
typedef struct {
    floats sum, squares, products;
} code_sums;

/* Least squares for fixed codes: finds the best zero point, rounds it to one that can be stored, and then
 * finds the best scale for that. */
LANE_FUNCTION fit least_squares(const fit_terms *terms, code_sums codes, fit start) {
    floats sum = codes.sum, squares = codes.squares, products = codes.products;
    /* Where the codes hardly vary, as in a constant group, they say nothing about the zero. */
    floats covariance = terms->weight * products - sum * terms->value;
    ints varied = covariance > start.scale * (terms->weight * terms->weight / 64);
    floats zero = (sum * products - squares * terms->value) / choose(varied, covariance, splat(1));
    zero = clamp(choose(varied, zero, start.zero), 0, terms->top_code);
    zero = nearest(zero * terms->zero_parts) * (1 / terms->zero_parts);

    floats agreement = products - zero * terms->value;
    floats spread = squares - zero * (2.0f * sum - zero * terms->weight);
    floats scale = clamp(agreement / GREATER(spread, splat(0x1p-10f)), MIN_SCALE, F16_MAX);
    return (fit){scale, zero, scale * (2.0f * agreement - scale * spread)};
}

LANE_FUNCTION fit refit(const groups *data, const fit_terms *terms, fit start) {
    floats inverse = 1.0f / start.scale;
    code_sums codes = {0};
    for (uint32_t column = 0; column < data->columns; column++) {
        floats value = data->values[column];
        floats code = nearest(clamp(value * inverse + start.zero, 0, terms->top_code));
        floats weighted = code * data->importance[column];
        codes.sum += weighted;
        codes.squares += weighted * code;
        codes.products += weighted * value;
    }
    return least_squares(terms, codes, start);
}

LANE_FUNCTION fit trimmed(const code_grid *grid, const range_trim *trim, floats low, floats step) {
    floats scale = step * (1 - (trim->low + trim->high) / grid->top_code);
    return (fit){.scale = scale, .zero = -(low + step * trim->low) / scale};
}

LANE_FUNCTION fit search(const groups *data, const code_grid *grid, floats step) {
    fit_terms terms = terms_of(data, grid);
    for (uint32_t column = 0; column < data->columns; column++) {
        terms.weight += data->importance[column];
        terms.value += data->values[column] * data->importance[column];
    }
    fit best = {.scale = step};
    for (const range_trim *trim = grid->trims; trim < grid->trims + grid->trim_count; trim++)
        best = better(best, refit(data, &terms, trimmed(grid, trim, data->low, step)));
    return better(best, refit(data, &terms, best));
}
