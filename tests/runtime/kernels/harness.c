#include "tests/runtime/kernels/harness.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { GUARD_BYTES = 80, GUARD_VALUE = 0xff, FAILURES_SHOWN = 10 };

struct guarded {
    guarded *next;
    size_t size;
    uint8_t bytes[]; /* a guard, the buffer, and a guard */
};

void begin_case(harness *self, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->title, sizeof self->title, format, arguments);
    va_end(arguments);
}

void end_case(harness *self) {
    uint8_t intact[GUARD_BYTES];
    memset(intact, GUARD_VALUE, sizeof intact);
    while (self->buffers) {
        guarded *buffer = self->buffers;
        expect_bits(self, buffer->bytes, intact, GUARD_BYTES, "the bytes before a buffer");
        expect_bits(self, buffer->bytes + GUARD_BYTES + buffer->size, intact, GUARD_BYTES,
                    "the bytes after a buffer");
        self->buffers = buffer->next;
        free(buffer);
    }
}

void *new_bytes(harness *self, size_t size) {
    guarded *buffer = malloc(sizeof *buffer + GUARD_BYTES + size + GUARD_BYTES);
    if (!buffer)
        abort();
    buffer->next = self->buffers;
    buffer->size = size;
    memset(buffer->bytes, GUARD_VALUE, GUARD_BYTES + size + GUARD_BYTES);
    self->buffers = buffer;
    return buffer->bytes + GUARD_BYTES;
}

float *new_floats(harness *self, size_t count) {
    return (float *)new_bytes(self, (count + 1) * sizeof(float)) + 1;
}

float *random_floats(harness *self, size_t count, float spread) {
    float *values = new_floats(self, count);
    for (size_t i = 0; i < count; i++)
        values[i] = spread * (float)(2 * random_unit(&self->random) - 1);
    return values;
}

float *copy_floats(harness *self, const float *values, size_t count) {
    return memcpy(new_floats(self, count), values, count * sizeof *values);
}

void *stored_kv(harness *self, kv_type type, const float *values, size_t rows, size_t dim) {
    uint8_t *stored = new_bytes(self, rows * kv_bytes(type, dim));
    for (size_t row = 0; row < rows; row++)
        self->kernels.store_kv[type](values + row * dim, dim, stored + row * kv_bytes(type, dim));
    return stored;
}

void *key_blocks(harness *self, kv_type type, const void *stored, uint32_t rows, uint32_t dim) {
    void *blocks = new_bytes(self, rows * kv_bytes(type, dim));
    for (uint32_t row = 0; row < rows; row++)
        place_key(type, (const uint8_t *)stored + row * kv_bytes(type, dim), dim, blocks, row);
    return blocks;
}

void expect(harness *self, bool holds, const char *what) {
    self->comparisons++;
    if (!holds && self->failures++ < FAILURES_SHOWN)
        printf("FAILED %s, %s: %s\n", self->kernels.name, self->title, what);
}

void expect_bits(harness *self, const void *got, const void *wanted, size_t size, const char *what) {
    expect(self, memcmp(got, wanted, size) == 0, what);
}

void expect_near(harness *self, float got, double wanted, double size, double roundings) {
    bool holds = isfinite(wanted) ? fabs(got - wanted) <= roundings * size * (FLT_EPSILON / 2) + 1e-35
                                  : got == wanted || (isnan(got) && isnan(wanted));
    char what[80] = "";
    if (!holds)
        snprintf(what, sizeof what, "got %.9g, wanted %.9g", got, wanted);
    expect(self, holds, what);
}
