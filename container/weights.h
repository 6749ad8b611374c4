/* Weight types, in the one layout that the file, the caches and every kernel share.
 *
 * Float matrices are plain rows. Quantized matrices are tiles of 16 rows by 64 columns, padded with weights
 * of exactly zero. The tiles of 16 rows lie side by side and form a band; bands follow one another.
 *
 * A tile is its codes, then an f16 scale for each row, then any zero points, a byte for each row. Codes are
 * split into planes of 8, 4, 2 or 1 bits, the widest first and holding the lowest bits: q6 is a plane of 4
 * and one of 2. A plane is a series of steps, each with a lane of 4 bytes for every row. The lowest bits of a
 * lane's bytes hold four consecutive columns, the bits above them the next four, and so on. A shift and a
 * mask thus give the operand of any int8 dot-product instruction. */
#ifndef CONTAINER_WEIGHTS_H
#define CONTAINER_WEIGHTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The numbers are stored in containers. */
typedef enum {
    WEIGHT_F32,
    WEIGHT_BF16,
    WEIGHT_Q8,
    WEIGHT_Q6,
    WEIGHT_Q4,
    WEIGHT_Q2,
    WEIGHT_TYPES
} weight_type;

/* X(type, name, bits) */
#define FLOAT_TYPES(X)                                                                                       \
    X(WEIGHT_F32, f32, 32)                                                                                   \
    X(WEIGHT_BF16, bf16, 16)

/* X(type, name, bits, zero_steps), where w = scale * (code - zero / zero_steps). Codes of 8 bits are signed,
 * from -127 to 127, and have no zero point. The decoder and every processor's kernels are made from these
 * rows. */
#define QUANTIZED_TYPES(X)                                                                                   \
    X(WEIGHT_Q8, q8, 8, 0)                                                                                   \
    X(WEIGHT_Q6, q6, 6, 4)                                                                                   \
    X(WEIGHT_Q4, q4, 4, 16)                                                                                  \
    X(WEIGHT_Q2, q2, 2, 16)

enum { TILE_ROWS = 16, GROUP_SIZE = 64, LANE_BYTES = 4, STEP_BYTES = TILE_ROWS * LANE_BYTES };

/* The bytes that so many bits of every code take in a tile, and so the offset of whatever follows them. */
#define CODE_BYTES(bits) ((bits) * (TILE_ROWS * GROUP_SIZE / 8))
#define ZEROS_OFFSET(bits) (CODE_BYTES(bits) + 2 * TILE_ROWS)
#define TILE_BYTES(bits, zero_steps) (ZEROS_OFFSET(bits) + ((zero_steps) ? TILE_ROWS : 0))

/* A view of weights that someone else owns. A vector is one f32 row. */
typedef struct {
    const void *data; /* aligned to 16 bytes when quantized */
    weight_type type;
    uint32_t rows, columns; /* before padding */
} matrix;

/* GPU code cannot read a table of the host's, and makes its own from the rows above. */
#ifndef __cplusplus
#include "base/checked.h"

/* The activations that a type's kernels multiply by: floats, or int8 in groups of GROUP_SIZE. */
typedef enum { ACTIVATIONS_F32, ACTIVATIONS_INT8 } activation_format;

typedef struct {
    const char *name;
    activation_format activations;
    uint32_t block_rows, block_columns, block_bytes; /* a block is a tile, or a single float */
    uint32_t bits, zero_steps;
    uint32_t scales_offset, zeros_offset; /* in a tile */
} weight_format;

// clang-format off
#define FLOAT_FORMAT(type, name, bits) [type] = {#name, ACTIVATIONS_F32, 1, 1, (bits) / 8, bits, 0, 0, 0},
#define QUANTIZED_FORMAT(type, name, bits, zero_steps) \
    [type] = {#name, ACTIVATIONS_INT8, TILE_ROWS, GROUP_SIZE, TILE_BYTES(bits, zero_steps), \
              bits, zero_steps, CODE_BYTES(bits), ZEROS_OFFSET(bits)},

/* In the header, so that a kernel made for one type gets its format as constants. */
static const weight_format WEIGHT_FORMATS[WEIGHT_TYPES] = {
    FLOAT_TYPES(FLOAT_FORMAT)
    QUANTIZED_TYPES(QUANTIZED_FORMAT)
};
// clang-format on

static inline bool weight_is_quantized(weight_type type) {
    return WEIGHT_FORMATS[type].activations == ACTIVATIONS_INT8;
}

static inline bool weight_has_zeros(weight_type type) {
    return WEIGHT_FORMATS[type].zero_steps != 0;
}

/* The lowest bit of a code that is in the plane of this width. A type has that plane if `bits & width`. */
static inline uint32_t plane_shift(uint32_t bits, uint32_t width) {
    return bits & ~(2 * width - 1);
}

/* Padding included. Cannot overflow for dimensions that a valid description allows. */
static inline uint64_t matrix_bytes(weight_type type, uint32_t rows, uint32_t columns) {
    const weight_format *format = &WEIGHT_FORMATS[type];
    return ceil_div(rows, format->block_rows) * ceil_div(columns, format->block_columns) *
           format->block_bytes;
}

const char *weight_type_name(weight_type type);
/* Accepts any letter case. */
bool weight_type_parse(const char *name, weight_type *type);

/* One row of a tile: w = scale * (code - zero). */
typedef struct {
    int8_t codes[GROUP_SIZE];
    float scale, zero;
} weight_group;

/* Group `index` of a row of a quantized matrix. */
weight_group matrix_read_group(const matrix *weights, uint32_t row, uint32_t index);

/* The same as floats, padding included. */
void matrix_decode_group(const matrix *weights, uint32_t row, uint32_t index, float values[GROUP_SIZE]);

/* Writes `columns` floats. */
void matrix_read_row(const matrix *weights, uint32_t row, float *values);

#endif

#endif
