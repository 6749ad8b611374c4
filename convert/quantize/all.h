/* The body of a table of quantize_kernels. The file that includes it first defines:
 *
 *     LANES                    floats in a vector
 *     TARGET                   the attribute that enables its instructions
 *     KERNELS                  the table's name
 *     LESSER(a, b), GREATER    optional: instructions for a < b ? a : b, and for a > b ? a : b
 *     CHOOSE(mask, yes, no)    optional: one that picks by a mask of whole lanes */
#include <math.h>
#include <string.h>

#include "base/half.h"
#include "convert/quantize/tile.h"

/* Each builds on those before it. */
#include "convert/quantize/lanes.h"

#include "convert/quantize/search.h"

#include "convert/quantize/feedback.h"

#include "convert/quantize/products.h"
#include "convert/quantize/table.h"
#include "convert/quantize/viterbi.h"

/* What the search measures its scales against. */
LANE_FUNCTION floats reference_of(const code_grid *grid, const groups *data) {
    floats reference = choose(data->high > -data->low, data->high, data->low);
    for (uint32_t lane = 0; grid->is_trellis && lane < LANES; lane++)
        reference[lane] = sqrtf(data->squared_norm[lane] / GROUP_SIZE);
    return reference;
}

/* The range's min and max can miss a NaN, but it always makes the norm NaN. */
LANE_FUNCTION bool can_store(const groups *data, floats scale) {
    ints fits = (GREATER(scale, -scale) <= F16_MAX) & (data->squared_norm >= 0);
    for (uint32_t lane = 0; lane < LANES; lane++)
        if (!fits[lane])
            return false;
    return true;
}

LANE_FUNCTION bool encode_levels(const tile_source *source, const groups *data, uint32_t first_row,
                                 loose_tile *tile) {
    const code_grid *grid = source->grid;
    floats reference = reference_of(grid, data);
    if (!can_store(data, reference / grid->starts[0]))
        return false;
    if (grid->is_trellis)
        encode_with_trellis(source, data, reference, first_row, tile);
    else
        encode_with_table(grid, data, reference, first_row, tile);
    return true;
}

LANE_FUNCTION bool encode_uniform(const tile_source *source, const groups *data, uint32_t first_row,
                                  loose_tile *tile) {
    const code_grid *grid = source->grid;
    floats largest = GREATER(data->high, -data->low);
    floats step = grid ? (data->high - data->low) / grid->top_code : largest / Q8_TOP_CODE;
    if (!can_store(data, step))
        return false;
    if (grid && source->feedback) {
        encode_with_feedback(source, data, first_row, tile);
        return true;
    }
    step = GREATER(step, splat(MIN_SCALE));
    fit chosen = grid ? search(data, grid, step) : (fit){.scale = step};
    store_codes(data, grid, store_fit(grid, chosen, first_row, tile), NULL, first_row, tile);
    return true;
}

static TARGET bool encode_tile(const tile_source *source, loose_tile *tile) {
    bool ok = true;
    for (uint32_t first_row = 0; ok && first_row < TILE_ROWS; first_row += LANES) {
        groups data;
        load_groups(source, first_row, &data);
        ok = source->grid && source->grid->levels ? encode_levels(source, &data, first_row, tile)
                                                  : encode_uniform(source, &data, first_row, tile);
    }
    return ok;
}

const quantize_kernels KERNELS = {encode_tile, add_products};
