#include "container/rotation.h"

#include <string.h>

/* The kernels take the stages in this order too, and so give the same bits. */
static void hadamard(float values[GROUP_SIZE]) {
#pragma GCC unroll 6
    for (size_t stride = 1; stride < GROUP_SIZE; stride *= 2)
        for (float *low = values; low < values + GROUP_SIZE; low += 2 * stride)
            for (size_t i = 0; i < stride; i++) {
                float a = low[i], b = low[i + stride];
                low[i] = a + b;
                low[i + stride] = a - b;
            }
}

void rotate_group(const float *values, size_t count, float rotated[GROUP_SIZE]) {
    for (uint32_t i = 0; i < GROUP_SIZE; i++)
        rotated[i] = (i < count ? values[i] : 0) * rotation_factor(i);
    hadamard(rotated);
}

void unrotate_group(float values[GROUP_SIZE]) {
    hadamard(values);
    for (uint32_t i = 0; i < GROUP_SIZE; i++)
        values[i] *= rotation_factor(i);
}

void matrix_read_original_row(const matrix *weights, bool model_is_rotated, uint32_t row, float *values) {
    if (!model_is_rotated || !weight_is_quantized(weights->type)) {
        matrix_read_row(weights, row, values);
        return;
    }
    for (uint32_t column = 0; column < weights->columns; column += GROUP_SIZE) {
        float group[GROUP_SIZE];
        matrix_decode_group(weights, row, column / GROUP_SIZE, group);
        unrotate_group(group);
        memcpy(values + column, group, min_u64(GROUP_SIZE, weights->columns - column) * sizeof *group);
    }
}
