/* The rotation of a model whose description says `rotated`.
 *
 * Every group of 64 columns of a quantized matrix is stored as R w, and meets activations R x. R is
 * orthogonal, so the product is the same. But R spreads each value over its whole group, so that no outlier,
 * among the weights or among the activations, stretches a group's scale.
 *
 * R x = H (s * x) / 8, where H[i][j] = (-1)^popcount(i & j), and s[j] is -1 if bit j of ROTATION_SIGNS is
 * set. Without the signs, a group with a common offset would become a single outlier. */
#ifndef CONTAINER_ROTATION_H
#define CONTAINER_ROTATION_H

#include "container/weights.h"

/* Those of a bent function, so that neither a constant group nor any other row of H gathers in one place. */
#define ROTATION_SIGNS 0x963c5af066ccaa00ULL
#define ROTATION_GAIN 0.125f

#ifndef __cplusplus
/* s[column] / 8 */
static inline float rotation_factor(uint32_t column) {
    return ROTATION_SIGNS >> column & 1 ? -ROTATION_GAIN : ROTATION_GAIN;
}

/* Pads `count` values with zeros to a group, and rotates that. The arrays may be the same. */
void rotate_group(const float *values, size_t count, float rotated[GROUP_SIZE]);
void unrotate_group(float values[GROUP_SIZE]);

/* As matrix_read_row, but gives the weights as the checkpoint had them. */
void matrix_read_original_row(const matrix *weights, bool model_is_rotated, uint32_t row, float *values);
#endif

#endif
