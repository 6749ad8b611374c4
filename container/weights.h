/* Weight types, in the one layout that the file, the caches and every kernel share.
 *
 * Float matrices are plain rows. Quantized matrices are tiles of 16 rows by 64 columns, padded to fill them.
 * The tiles of 16 rows lie side by side and form a band; bands follow one another.
 *
 * A tile is its codes, then its f16 scales, then any zero points of a byte each. A row of a tile has 1, 2 or
 * 4 parts, each with its own scale and zero point: [parts][TILE_ROWS]. Codes are split into planes of 8, 4, 2
 * or 1 bits, the widest first and holding the lowest bits: q6 is a plane of 4 and one of 2. A plane is a
 * series of steps, each with a lane of 4 bytes for every row. The lowest bits of a lane's bytes hold four
 * consecutive columns, the bits above them the next four, and so on. A shift and a mask thus give the operand
 * of any int8 dot-product instruction, or four indexes into a table of levels. container/trellis.h has the
 * exception. */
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
    WEIGHT_Q3,
    WEIGHT_Q2T,
    WEIGHT_Q4G32,
    WEIGHT_FP4,
    WEIGHT_NL4,
    WEIGHT_FP4G16,
    WEIGHT_TYPES
} weight_type;

/* X(type, name, bits) */
#define FLOAT_TYPES(X)                                                                                       \
    X(WEIGHT_F32, f32, 32)                                                                                   \
    X(WEIGHT_BF16, bf16, 16)

/* What codes stand for. A uniform code is its own level, and is signed if it has 8 bits: -127 to 127. */
typedef enum {
    LEVELS_UNIFORM,
    LEVELS_TRELLIS3,
    LEVELS_TRELLIS2,
    LEVELS_E2M1,
    LEVELS_NL,
    LEVEL_SETS
} level_set;

/* The trellises' levels are fitted to Gaussian weights. */
#define TRELLIS3_LEVELS -31, -22, -16, -12, -9, -6, -4, -1, 1, 4, 6, 9, 12, 16, 22, 31
#define TRELLIS2_LEVELS -13, -7, -4, -1, 1, 4, 7, 13, -13, -7, -4, -1, 1, 4, 7, 13
/* Twice the values of MXFP4 and NVFP4. */
#define E2M1_LEVELS 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
/* Those of GGUF's IQ4_NL and IQ4_XS. */
#define NL_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* X(type, name, bits, zero_steps, parts, levels), where w = scale * (level - zero / zero_steps). The decoder
 * and every processor's kernels are made from these rows. */
#define QUANTIZED_TYPES(X)                                                                                   \
    X(WEIGHT_Q8, q8, 8, 0, 1, LEVELS_UNIFORM)                                                                \
    X(WEIGHT_Q6, q6, 6, 4, 1, LEVELS_UNIFORM)                                                                \
    X(WEIGHT_Q4, q4, 4, 16, 1, LEVELS_UNIFORM)                                                               \
    X(WEIGHT_Q2, q2, 2, 16, 1, LEVELS_UNIFORM)                                                               \
    X(WEIGHT_Q3, q3, 3, 0, 1, LEVELS_TRELLIS3)                                                               \
    X(WEIGHT_Q2T, q2t, 2, 0, 1, LEVELS_TRELLIS2)                                                             \
    X(WEIGHT_Q4G32, q4g32, 4, 16, 2, LEVELS_UNIFORM)                                                         \
    X(WEIGHT_FP4, fp4, 4, 0, 2, LEVELS_E2M1)                                                                 \
    X(WEIGHT_NL4, nl4, 4, 0, 2, LEVELS_NL)                                                                   \
    X(WEIGHT_FP4G16, fp4g16, 4, 0, 4, LEVELS_E2M1)

enum { TILE_ROWS = 16, GROUP_SIZE = 64, LANE_BYTES = 4, STEP_BYTES = TILE_ROWS * LANE_BYTES };
enum { QUARTERS = 4, QUARTER_SIZE = GROUP_SIZE / QUARTERS, TABLE_LEVELS = 16 };

/* The bytes that so many bits of every code take in a tile, and so the offset of whatever follows them. */
#define CODE_BYTES(bits) ((bits) * (TILE_ROWS * GROUP_SIZE / 8))
#define ZEROS_OFFSET(bits, parts) (CODE_BYTES(bits) + 2 * TILE_ROWS * (parts))
#define TILE_BYTES(bits, zero_steps, parts)                                                                  \
    (ZEROS_OFFSET(bits, parts) + ((zero_steps) ? TILE_ROWS * (parts) : 0))

#define IS_TRELLIS(levels) ((levels) == LEVELS_TRELLIS3 || (levels) == LEVELS_TRELLIS2)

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
    uint32_t bits, zero_steps, parts;
    level_set levels;
    uint32_t scales_offset, zeros_offset; /* in a tile */
} weight_format;

// clang-format off
#define FLOAT_FORMAT(type, name, bits) \
    [type] = {#name, ACTIVATIONS_F32, 1, 1, (bits) / 8, bits, 0, 0, LEVELS_UNIFORM, 0, 0},
#define QUANTIZED_FORMAT(type, name, bits, zero_steps, parts, levels) \
    [type] = {#name, ACTIVATIONS_INT8, TILE_ROWS, GROUP_SIZE, TILE_BYTES(bits, zero_steps, parts), \
              bits, zero_steps, parts, levels, CODE_BYTES(bits), ZEROS_OFFSET(bits, parts)},

/* In the header, so that a kernel made for one type gets its format as constants. */
static const weight_format WEIGHT_FORMATS[WEIGHT_TYPES] = {
    FLOAT_TYPES(FLOAT_FORMAT)
    QUANTIZED_TYPES(QUANTIZED_FORMAT)
};
// clang-format on

static const int8_t LEVEL_TABLES[LEVEL_SETS][TABLE_LEVELS] = {
    [LEVELS_TRELLIS3] = {TRELLIS3_LEVELS},
    [LEVELS_TRELLIS2] = {TRELLIS2_LEVELS},
    [LEVELS_E2M1] = {E2M1_LEVELS},
    [LEVELS_NL] = {NL_LEVELS},
};

static inline bool weight_is_quantized(weight_type type) {
    return WEIGHT_FORMATS[type].activations == ACTIVATIONS_INT8;
}

static inline bool weight_has_zeros(weight_type type) {
    return WEIGHT_FORMATS[type].zero_steps != 0;
}

/* NULL if the type's codes are uniform. */
static inline const int8_t *weight_levels(weight_type type) {
    level_set levels = WEIGHT_FORMATS[type].levels;
    return levels == LEVELS_UNIFORM ? NULL : LEVEL_TABLES[levels];
}

static inline bool weight_is_trellis(weight_type type) {
    return IS_TRELLIS(WEIGHT_FORMATS[type].levels);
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

/* One row of a tile: w = scale * (level - zero), with the scale and the zero point of the column's part. */
typedef struct {
    int8_t levels[GROUP_SIZE];
    float scales[QUARTERS], zeros[QUARTERS];
} weight_group;

/* Group `index` of a row of a quantized matrix. */
weight_group matrix_read_group(const matrix *weights, uint32_t row, uint32_t index);

/* The same as floats, padding included. */
void matrix_decode_group(const matrix *weights, uint32_t row, uint32_t index, float values[GROUP_SIZE]);

/* Writes `columns` floats. */
void matrix_read_row(const matrix *weights, uint32_t row, float *values);

#endif

#endif
