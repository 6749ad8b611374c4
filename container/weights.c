#include "container/weights.h"

#include <string.h>

#include "base/buffer.h"
#include "base/half.h"
#include "container/trellis.h"

#define CHECK_ROW(type, name, bits, zero_steps, parts, levels)                                               \
    _Static_assert((levels) != LEVELS_UNIFORM ? (bits) <= 4 && (zero_steps) == 0                             \
                   : (bits) == 8              ? (zero_steps) == 0                                            \
                                              : (bits) <= 6 && (zero_steps) > 0,                                          \
                   #name ": the kernels take a table, 1 to 6 bits with a zero point, or 8 without");         \
    _Static_assert(QUARTERS % (parts) == 0, #name ": a part is a whole number of quarters");                 \
    _Static_assert(((1 << (bits)) - 1) * (zero_steps) <= UINT8_MAX &&                                        \
                       ((zero_steps) & ((zero_steps)-1)) == 0,                                               \
                   #name ": zero_steps must be a power of two that keeps a zero point within a byte");
QUANTIZED_TYPES(CHECK_ROW)

const char *weight_type_name(weight_type type) {
    return WEIGHT_FORMATS[type].name;
}

bool weight_type_parse(const char *name, weight_type *type) {
    for (weight_type candidate = 0; candidate < WEIGHT_TYPES; candidate++) {
        if (string_equal_ignoring_case(name, weight_type_name(candidate))) {
            *type = candidate;
            return true;
        }
    }
    return false;
}

/* Adds one plane's bits to a row's codes, four columns at a time. `lane` is the row's in the first step. */
static inline void unpack_plane(const uint8_t *lane, uint32_t bits, uint32_t width, uint32_t *runs) {
    if (!(bits & width))
        return;
    uint32_t shift = plane_shift(bits, width), mask = ((1u << width) - 1) * 0x01010101u;
    for (size_t run = 0; run < GROUP_SIZE / LANE_BYTES; run++) {
        uint32_t fields;
        memcpy(&fields, lane + CODE_BYTES((size_t)shift) + run * width / 8 * STEP_BYTES, sizeof fields);
        runs[run] |= (fields >> run * width % 8 & mask) << shift;
    }
}

static void unpack_trellis(const uint8_t *lane, uint32_t bits, uint32_t *runs) {
    for (uint32_t quarter = 0; quarter < QUARTERS; quarter++) {
        uint32_t upper, path;
        memcpy(&upper, lane + trellis_upper_step(bits, quarter) * STEP_BYTES, sizeof upper);
        memcpy(&path, lane + trellis_path_step(bits, quarter) * STEP_BYTES, sizeof path);
        upper >>= trellis_upper_shift(bits, quarter);
        uint32_t subsets = TRELLIS_SUBSETS(path << (1 - quarter % 2));
        for (uint32_t shift = 0; shift < 8; shift += 2)
            *runs++ = (subsets >> shift & 0x03030303) | (upper >> shift & 0x03030303) << 2;
    }
}

static void read_levels(const uint8_t *lane, weight_type type, int8_t levels[GROUP_SIZE]) {
    uint32_t runs[GROUP_SIZE / LANE_BYTES] = {0}, bits = WEIGHT_FORMATS[type].bits;
    if (weight_is_trellis(type))
        unpack_trellis(lane, bits, runs);
    else
        for (uint32_t width = 8; width; width /= 2)
            unpack_plane(lane, bits, width, runs);
    memcpy(levels, runs, sizeof runs);
    const int8_t *table = weight_levels(type);
    for (size_t i = 0; table && i < GROUP_SIZE; i++)
        levels[i] = table[levels[i]];
}

weight_group matrix_read_group(const matrix *weights, uint32_t row, uint32_t index) {
    const weight_format *format = &WEIGHT_FORMATS[weights->type];
    size_t row_in_tile = row % TILE_ROWS;
    size_t tile_index = row / TILE_ROWS * ceil_div(weights->columns, GROUP_SIZE) + index;
    const uint8_t *tile = (const uint8_t *)weights->data + tile_index * format->block_bytes;
    weight_group group = {0};
    read_levels(tile + row_in_tile * LANE_BYTES, weights->type, group.levels);
    for (size_t part = 0; part < format->parts; part++) {
        size_t place = part * TILE_ROWS + row_in_tile;
        group.scales[part] = f16_to_f32(((const uint16_t *)(tile + format->scales_offset))[place]);
        if (format->zero_steps)
            group.zeros[part] = (float)tile[format->zeros_offset + place] / (float)format->zero_steps;
    }
    return group;
}

void matrix_decode_group(const matrix *weights, uint32_t row, uint32_t index, float values[GROUP_SIZE]) {
    weight_group group = matrix_read_group(weights, row, index);
    for (size_t first = 0; first < GROUP_SIZE; first += QUARTER_SIZE) {
        size_t part = first * WEIGHT_FORMATS[weights->type].parts / GROUP_SIZE;
        for (size_t i = first; i < first + QUARTER_SIZE; i++)
            values[i] = group.scales[part] * ((float)group.levels[i] - group.zeros[part]);
    }
}

static void decode_tiles(const matrix *weights, uint32_t row, float *values) {
    for (uint32_t column = 0; column < weights->columns; column += GROUP_SIZE) {
        float group[GROUP_SIZE];
        matrix_decode_group(weights, row, column / GROUP_SIZE, group);
        memcpy(values + column, group, min_u64(GROUP_SIZE, weights->columns - column) * sizeof *group);
    }
}

static void decode_f32(const matrix *weights, uint32_t row, float *values) {
    memcpy(values, (const float *)weights->data + (size_t)row * weights->columns,
           weights->columns * sizeof(float));
}

static void decode_bf16(const matrix *weights, uint32_t row, float *values) {
    const uint16_t *stored = (const uint16_t *)weights->data + (size_t)row * weights->columns;
    for (uint32_t column = 0; column < weights->columns; column++)
        values[column] = bf16_to_f32(stored[column]);
}

#define FLOAT_DECODER(type, name, ...) [type] = decode_##name,
#define QUANTIZED_DECODER(type, ...) [type] = decode_tiles,
static void (*const DECODERS[WEIGHT_TYPES])(const matrix *weights, uint32_t row, float *values) = {
    FLOAT_TYPES(FLOAT_DECODER) QUANTIZED_TYPES(QUANTIZED_DECODER)};

void matrix_read_row(const matrix *weights, uint32_t row, float *values) {
    DECODERS[weights->type](weights, row, values);
}
