/* From an input's sums of products to the form in which the quantizer feeds errors forward.
 *
 * A row's error e costs e' H e, where H holds the sums of products. Factored, that is the sum over columns k
 * of pivot[k] * (e[k] + the sum over j < k of factor[k][j] * e[j])^2. So each column can be rounded to make
 * up for those before it, as in GPTQ and LDLQ. */
#ifndef CONVERT_CORRELATION_H
#define CONVERT_CORRELATION_H

#include "container/calibration.h"

typedef struct {
    uint32_t width, block;
    /* Row k, at triangle_row(block, k), is factor[k] and then pivot[k]. It is that of the k-th column to be
     * rounded. */
    float *factors;
    uint8_t *order;     /* [width]: that column's index in its group; largest inputs first */
    float *squares;     /* [width], by column: the sums of squares, damped; NULL if rotated */
    float *own_factors; /* `factors`, if they are not in the place of the sums */
} correlation;

/* A short text shows correlations that are mere chance, and other texts differ. So each sum of squares gains
 * `floor` times their mean, and then grows by the share `shrinking`. */
typedef struct {
    float shrinking, floor;
} damping;

/* For a block of so many columns, summed over so many tokens. */
damping damping_for(uint32_t columns, float tokens, float least_shrinking);

/* `factors` holds the sums over `tokens` tokens, and is rewritten in place. Any finite sums will do. False
 * when out of memory; free it either way. */
bool correlation_factor(correlation *self, uint64_t tokens);
void correlation_free(correlation *self);

/* ---- For a rotated model, whose width is a multiple of GROUP_SIZE ---- */

/* As correlation_factor, and pads the width. With `keep_sums`, the factors get room of their own. */
bool correlation_rotate_and_factor(correlation *self, uint64_t tokens, bool keep_sums);

/* One block's sums of products, unrotated. Only the lower triangle counts. */
typedef struct {
    float *sums;           /* [block][square_stride(block)] */
    uint32_t first, count; /* the block's columns, without padding */
} square_block;

/* A power of two would put a whole column into one set of the cache. */
static inline size_t square_stride(size_t columns) {
    return round_up(columns, GROUP_SIZE) + 16;
}

/* Fills `square` with `factor` times its block of a calibration's triangles, or with zeros for NULL. */
void square_load(const square_block *square, const float *triangles, uint32_t block, float factor);

/* Sets the block's factors and order to those of the rotated inputs, and spoils the square. The order is that
 * of a trellis, since rotation leaves no column much larger than another. */
void correlation_factor_rotated(correlation *self, const square_block *square, damping added);

#endif
