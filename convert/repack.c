#include "convert/repack.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/half.h"
#include "convert/quantize/tile.h"

/* Fills one row of a tile's part, which starts at `column`. */
static bool fill_row(const coded_rows *source, uint32_t row, uint32_t column, uint32_t size, loose_tile *part,
                     sluice_error *error) {
    size_t group = row * ceil_div(source->columns, source->group_size) + column / source->group_size;
    size_t lane = row % TILE_ROWS;
    if (!isfinite(f16_to_f32(source->scales[group])))
        return fail(error, SLUICE_E_FORMAT, "a scale is not finite; the checkpoint is broken");
    part->scales[lane] = source->scales[group];
    part->zeros[lane] = source->zeros ? source->zeros[group] : 0;
    uint8_t codes[GROUP_SIZE];
    memset(codes, part->zeros[lane] / 16, sizeof codes);
    memcpy(codes, source->codes + (size_t)row * source->columns + column,
           min_u64(size, source->columns - column));
    for (size_t run = 0; run < size / LANE_BYTES; run++)
        memcpy(&part->lanes[run][lane], codes + run * LANE_BYTES, LANE_BYTES);
    return true;
}

static bool fill_tile(const coded_rows *source, uint32_t band, uint32_t column, uint32_t size,
                      loose_tile *parts, sluice_error *error) {
    memset(parts, 0, GROUP_SIZE / size * sizeof *parts);
    for (uint32_t first = column; first < min_u64(column + GROUP_SIZE, source->columns);
         first += size, parts++)
        for (uint32_t row = band; row < min_u64(band + TILE_ROWS, source->rows); row++)
            if (!fill_row(source, row, first, size, parts, error))
                return false;
    return true;
}

bool repack_codes(weight_type type, const coded_rows *source, void *encoded, sluice_error *error) {
    uint32_t size = GROUP_SIZE / WEIGHT_FORMATS[type].parts;
    if (!source->group_size || (source->group_size % size && source->group_size < source->columns))
        return fail(error, SLUICE_E_ARGUMENT, "groups of %u do not fit %s's groups of %u", source->group_size,
                    weight_type_name(type), size);
    uint8_t *out = encoded;
    for (uint32_t band = 0; band < source->rows; band += TILE_ROWS)
        for (uint32_t column = 0; column < source->columns; column += GROUP_SIZE) {
            loose_tile parts[QUARTERS];
            if (!fill_tile(source, band, column, size, parts, error))
                return false;
            out = pack_tile(type, parts, out);
        }
    return true;
}
