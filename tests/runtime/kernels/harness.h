/* Checks and times every kernel of every table that the processor can run. It needs only the C library,
 * so that it builds in seconds for another architecture.
 *
 * Every table, plain C included, must match the kernel's definition in double precision, within a few
 * roundings of the terms' magnitudes. Where kernels.h promises the same bits, they are compared as bits. */
#ifndef TESTS_RUNTIME_KERNELS_HARNESS_H
#define TESTS_RUNTIME_KERNELS_HARNESS_H

#include "base/checked.h"
#include "base/error.h"
#include "base/half.h"
#include "base/random.h"
#include "runtime/kernels/kernels.h"

#include <float.h>

typedef struct guarded guarded;

typedef struct {
    cpu_kernels kernels, plain;
    cpu_kernels simplest; /* the first vector table, if `kernels` is one */
    random_state random;
    char title[128]; /* of the case in hand */
    guarded *buffers;
    uint64_t comparisons, failures;
} harness;

void begin_case(harness *self, const char *format, ...) PRINTF_LIKE(2);
/* Checks the guards of the case's buffers, and frees them. */
void end_case(harness *self);

/* Filled and surrounded with NaN, so a stray read spoils the result. Never aligned to more than 16. */
void *new_bytes(harness *self, size_t size);
/* The same, but aligned only as floats must be. */
float *new_floats(harness *self, size_t count);
/* Uniform within `spread` of zero. */
float *random_floats(harness *self, size_t count, float spread);
float *copy_floats(harness *self, const float *values, size_t count);
matrix random_matrix(harness *self, weight_type type, uint32_t rows, uint32_t columns);
/* Rows of floats as a matmul takes them for weights of this type. */
const void **matmul_inputs(harness *self, weight_type type, const float *values, size_t tokens,
                           size_t columns);
float **matmul_outputs(harness *self, size_t tokens, size_t rows);
void *stored_kv(harness *self, kv_type type, const float *values, size_t rows, size_t dim);
/* Stored rows as keys. */
void *key_blocks(harness *self, kv_type type, const void *stored, uint32_t rows, uint32_t dim);

void expect(harness *self, bool holds, const char *what);
void expect_bits(harness *self, const void *got, const void *wanted, size_t size, const char *what);
/* Within `roundings` float roundings of `size`. NaN and infinities must match. */
void expect_near(harness *self, float got, double wanted, double size, double roundings);

/* A sum, with the sum of its terms' magnitudes, which bounds its rounding error. */
typedef struct {
    double value, size, terms;
} exact_sum;

static inline void add_term(exact_sum *sum, double term) {
    *sum = (exact_sum){sum->value + term, sum->size + fabs(term), sum->terms + 1};
}

static inline void expect_sum(harness *self, float got, exact_sum sum) {
    expect_near(self, got, sum.value, sum.size, 4 + sqrt(sum.terms));
}

void check_matmul(harness *self);
void check_mixers(harness *self);
void check_elementwise(harness *self);
/* Times the kernels whose titles contain `filter`. */
void time_kernels(harness *self, const char *filter);

#endif
