/* Random matrices, and the reference for products. That carries a bound on each value's error along, since a
 * value that lies between two int8 codes may fairly become either. */
#ifndef TESTS_CUDA_STEPS_PRODUCTS_H
#define TESTS_CUDA_STEPS_PRODUCTS_H

#include "tests/cuda/steps/rig.h"

typedef struct {
    double value, error;
} bounded;

static const double ROUNDING = 4 * FLT_EPSILON;

/* Of those that the back end has, going round. */
weight_type later_type(weight_type type, uint32_t distance);
void fill_matrix(matrix weights);
matrix nth_matrix(matrix stack, uint32_t n);
input_rows random_input(size_t rows, uint32_t width, uint32_t stride, bool normed);

void read_input(const input_rows *input, size_t row, bounded *values);
void multiply_bounded(matrix weights, const float *bias, const bounded *input, bounded *outputs);

/* A projection to go before another step. Its parts are added one by one. */
project_step random_projection(uint32_t tokens, weight_type type);
void project_into(project_step *step, const float *outputs, uint32_t rows);
/* Leaves BEFORE as if the projection, if there is one, had run earlier by itself. The step itself changes the
 * first so many of its parts. */
void run_projected_step(gpu_step step, uint32_t overwritten_parts);

/* None for more tokens than decoding takes. */
handoff new_handoff(uint32_t tokens, uint32_t width, bool normed);
void expect_handoff(handoff next, const float *result, uint32_t tokens, uint32_t width);

#endif
