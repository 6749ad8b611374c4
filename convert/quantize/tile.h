/* Quantizing one tile. Every instruction set compiles the same source, all.h, with a row in each lane
 * of its vectors. Lanes never mix, so the width of the vectors cannot change a single bit. */
#ifndef CONVERT_QUANTIZE_TILE_H
#define CONVERT_QUANTIZE_TILE_H

#include "container/weights.h"

/* A range to try: the group's own, narrowed at each end by so many steps. */
typedef struct {
    float low, high;
} range_trim;

/* The search settings for any type but q8. */
typedef struct {
    uint32_t part_size; /* the columns that share a scale */

    /* Of uniform codes. */
    float top_code;
    float zero_parts; /* a stored zero counts in 1 / zero_parts of a code */
    const range_trim *trims;
    size_t trim_count;

    /* Of a table or a trellis. */
    const int8_t *levels;
    uint32_t level_count;
    bool is_trellis;
    const float
        *starts; /* the scales to try, as the level that a group's extreme gets, or in a trellis its RMS */
    size_t start_count;
} code_grid;

/* How the errors of a band pass from column to column: see convert/correlation.h. Arrays are in the order
 * of rounding, and so is the source's importance. */
typedef struct {
    uint32_t earlier;           /* columns of the block before this tile */
    const float *factors;       /* the row of the tile's first column */
    const uint8_t *order;       /* [columns] */
    const float *gains;         /* [columns]: how much larger the inputs are than the factors assume */
    float (*errors)[TILE_ROWS]; /* [block], times their gains; the tile adds its own */
} tile_feedback;

typedef struct {
    const float *values; /* the tile's first */
    size_t stride;       /* from row to row */
    uint32_t rows, columns;
    const float *importance;       /* [columns], each in (0, 1] */
    const code_grid *grid;         /* NULL for q8 */
    const tile_feedback *feedback; /* may be NULL; needs a grid */
} tile_source;

/* One part of a tile before packing: codes take a byte each, laid out as in q8. */
typedef struct {
    uint32_t lanes[GROUP_SIZE / LANE_BYTES][TILE_ROWS];
    uint16_t scales[TILE_ROWS];
    uint8_t zeros[TILE_ROWS];
    float squared_errors[TILE_ROWS], squared_norms[TILE_ROWS];
} loose_tile;

enum { PRODUCT_ROWS = 4, PRODUCT_COLUMNS = 32 };

/* Element [i][k] is values[i * stride + k * depth_stride]. */
typedef struct {
    const float *values;
    size_t stride, depth_stride;
} product_side;

/* sums[i * stride + j] += the sum over k of left[i][k] * right[j][k] */
typedef struct {
    float *sums; /* with room for columns up to a multiple of PRODUCT_COLUMNS */
    size_t stride;
    product_side left, right;
    size_t rows, columns, depth; /* rows come in multiples of PRODUCT_ROWS */
    bool is_lower;               /* only sums with j <= i are wanted */
} product_job;

typedef struct {
    /* False if a value is not finite, or needs a scale that f16 cannot hold. */
    bool (*encode_tile)(const tile_source *source, loose_tile *tile);
    void (*add_products)(const product_job *job);
} quantize_kernels;

extern const quantize_kernels QUANTIZE_BASELINE, QUANTIZE_AVX2, QUANTIZE_AVX512;

/* Those that this processor can run, slowest first; NULL past the last. */
const quantize_kernels *usable_quantize_kernels(size_t index);
const quantize_kernels *best_quantize_kernels(void);

/* For a type other than q8. A `thorough` search tries more ranges, which pays when calibration weights the
 * errors. */
code_grid code_grid_of(weight_type type, bool thorough);

/* Writes a tile from its type's `parts`, whose codes each begin at their first lane. Returns where it ends.
 */
uint8_t *pack_tile(weight_type type, const loose_tile *parts, uint8_t *out);

#endif
