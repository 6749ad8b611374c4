#include "convert/correlation.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "container/rotation.h"
#include "container/trellis.h"

/* Regularization, since a short calibration text shows correlations that are mere chance. Every diagonal
 * entry gains a share of the average one, and is then enlarged, which shrinks all correlations. */
#define MIN_SHARE 0.01f
#define PRIOR_TOKENS 16.0f
#define MIN_SHRINKING 0.05f
#define PADDING_SHARE 0.1f
#define ROTATED_SHRINKING 0.15f
#define SHRINKING_PER_COLUMN 0.5f /* divided by the number of tokens */

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

static size_t row_at(size_t row) {
    return row * (row + 1) / 2;
}

damping damping_for(uint32_t columns, float tokens, float least_shrinking) {
    return (damping){least_shrinking + SHRINKING_PER_COLUMN * (float)columns / tokens,
                     MIN_SHARE + PRIOR_TOKENS / tokens};
}

static void damp_squares(correlation *self, float tokens) {
    double total = 0;
    for (uint32_t column = 0; column < self->width; column++) {
        self->squares[column] = fmaxf(0, self->factors[triangle_row(self->block, column + 1) - 1]);
        total += self->squares[column];
    }
    float share = (float)(total / self->width) * damping_for(self->width, tokens, MIN_SHRINKING).floor;
    for (uint32_t column = 0; column < self->width; column++)
        self->squares[column] += fmaxf(share, 0x1p-60f);
}

/* Columns with the largest inputs are rounded first, while many others remain to absorb their errors. */
static void order_group(const float *squares, uint32_t count, uint8_t *order) {
    for (uint32_t column = 0; column < count; column++) {
        uint32_t place = column;
        for (; place > 0 && squares[order[place - 1]] < squares[column]; place--)
            order[place] = order[place - 1];
        order[place] = (uint8_t)column;
    }
}

static void subtract_scaled(float *sums, const float *values, float factor, size_t count) {
    size_t i = 0;
    for (; i + 4 <= count; i += 4)
        *(quad *)(sums + i) -= *(const quad *)(values + i) * factor;
    for (; i < count; i++)
        sums[i] -= values[i] * factor;
}

/* LDL factorization, from the last row up. With genuine sums every pivot exceeds its damping, so one below
 * half of that means that the sums are invalid or spoiled by rounding. */
static bool eliminate(float *rows, uint32_t count, const float *dampings) {
    for (uint32_t k = count; k-- > 0;) {
        float *row = rows + row_at(k), pivot = row[k];
        if (!(pivot > dampings[k] / 2))
            return false;
        for (uint32_t i = k; i-- > 0;) {
            float factor = row[i] / pivot;
            subtract_scaled(rows + row_at(i), row, factor, i + 1);
            row[i] = factor;
        }
    }
    return true;
}

/* If a block cannot be factored, its columns are treated as uncorrelated. */
static void factor_block(correlation *self, uint32_t first, float tokens, float *sums) {
    uint32_t count = (uint32_t)min_u64(self->block, self->width - first), columns[MAX_CALIBRATION_BLOCK];
    float *rows = self->factors + triangle_row(self->block, first), dampings[MAX_CALIBRATION_BLOCK] = {0};
    float shrinking = damping_for(count, tokens, MIN_SHRINKING).shrinking;
    const float *squares = self->squares + first;
    memcpy(sums, rows, row_at(count) * sizeof *sums);
    for (uint32_t k = 0; k < count; k++) {
        columns[k] = k / GROUP_SIZE * GROUP_SIZE + self->order[first + k];
        for (uint32_t j = 0; j < k; j++)
            rows[row_at(k) + j] =
                sums[row_at(max_u64(columns[k], columns[j])) + min_u64(columns[k], columns[j])];
        dampings[k] = squares[columns[k]] * shrinking;
        rows[row_at(k) + k] = squares[columns[k]] + dampings[k];
    }
    if (eliminate(rows, count, dampings))
        return;
    memset(rows, 0, row_at(count) * sizeof *rows);
    for (uint32_t k = 0; k < count; k++)
        rows[row_at(k) + k] = squares[columns[k]];
}

bool correlation_factor(correlation *self, uint64_t tokens) {
    self->order = malloc(self->width);
    self->squares = malloc(self->width * sizeof *self->squares);
    float *sums = malloc(row_at(self->block) * sizeof *sums);
    bool ok = self->order && self->squares && sums;
    if (ok) {
        damp_squares(self, (float)tokens);
        for (uint32_t first = 0; first < self->width; first += GROUP_SIZE)
            order_group(self->squares + first, (uint32_t)min_u64(GROUP_SIZE, self->width - first),
                        self->order + first);
        for (uint32_t first = 0; first < self->width; first += self->block)
            factor_block(self, first, (float)tokens, sums);
    }
    free(sums);
    return ok;
}

void correlation_free(correlation *self) {
    free(self->order);
    free(self->squares);
    free(self->own_factors);
}

/* ---- Rotated ---- */

void square_load(const square_block *square, const float *triangles, uint32_t block, float factor) {
    size_t stride = square_stride(block);
    memset(square->sums, 0, round_up(square->count, GROUP_SIZE) * stride * sizeof(float));
    for (uint32_t i = 0; triangles && i < square->count; i++) {
        const float *row = triangles + triangle_row(block, square->first + i);
        for (uint32_t j = 0; j <= i; j++)
            square->sums[i * stride + j] = row[j] * factor;
    }
}

/* Damps the diagonal, and returns the factor that brings its mean to 1; 0 if there is none. Padding meets no
 * input, so it gets the least damping, and takes up what error it can. */
static float damp_square(const square_block *square, size_t stride, damping added) {
    double total = 0;
    for (size_t i = 0; i < square->count; i++)
        total += square->sums[i * stride + i];
    float raise = (float)(total / square->count) * added.floor, growth = 1 + added.shrinking;
    float mean = ((float)(total / square->count) + raise) * growth;
    for (size_t i = 0; i < round_up(square->count, GROUP_SIZE); i++) {
        float *sum = &square->sums[i * stride + i];
        *sum = i < square->count ? (*sum + raise) * growth : mean * PADDING_SHARE;
    }
    return mean > 0x1p-100f && mean < 0x1p100f ? 1 / mean : 0;
}

/* Writes R S R' of the 64 by 64 sums S at row `top` and column `left`, in the order of rounding. */
static void rotate_square_tile(const float *sums, size_t stride, size_t top, size_t left, float factor,
                               float *rows) {
    float tile[GROUP_SIZE][GROUP_SIZE], line[GROUP_SIZE];
    for (size_t j = 0; j < GROUP_SIZE; j++) {
        for (size_t i = 0; i < GROUP_SIZE; i++)
            line[i] = sums[max_u64(top + i, left + j) * stride + min_u64(top + i, left + j)] * factor;
        rotate_group(line, GROUP_SIZE, tile[j]);
    }
    for (uint32_t k = 0; k < GROUP_SIZE; k++) {
        for (size_t j = 0; j < GROUP_SIZE; j++)
            line[j] = tile[j][trellis_column(k)];
        rotate_group(line, GROUP_SIZE, line);
        for (uint32_t j = 0; j < GROUP_SIZE && left + j <= top + k; j++)
            rows[row_at(top + k) + left + j] = line[trellis_column(j)];
    }
}

void correlation_factor_rotated(correlation *self, const square_block *square, damping added) {
    uint32_t count = (uint32_t)round_up(square->count, GROUP_SIZE);
    size_t stride = square_stride(self->block);
    float *rows = self->factors + triangle_row(self->block, square->first),
          dampings[MAX_CALIBRATION_BLOCK] = {0};
    float factor = damp_square(square, stride, added);
    for (uint32_t k = 0; k < count; k++) {
        self->order[square->first + k] = (uint8_t)trellis_column(k % GROUP_SIZE);
        dampings[k] = MIN_SHARE / 2;
    }
    for (size_t top = 0; top < count; top += GROUP_SIZE)
        for (size_t left = 0; left <= top; left += GROUP_SIZE)
            rotate_square_tile(square->sums, stride, top, left, factor, rows);
    if (eliminate(rows, count, dampings))
        return;
    memset(rows, 0, row_at(count) * sizeof *rows);
    for (uint32_t k = 0; k < count; k++)
        rows[row_at(k) + k] = 1;
}

static bool factor_rotated_blocks(correlation *self, const float *sums, uint32_t width, float tokens) {
    square_block square = {.sums = malloc(self->block * square_stride(self->block) * sizeof(float))};
    damping added = damping_for((uint32_t)min_u64(self->block, width), tokens, ROTATED_SHRINKING);
    for (uint32_t i = 0; square.sums && i < ceil_div(width, self->block); i++) {
        square.first = i * self->block;
        square.count = (uint32_t)min_u64(self->block, width - square.first);
        square_load(&square, sums, self->block, 1);
        correlation_factor_rotated(self, &square, added);
    }
    bool ok = square.sums != NULL;
    free(square.sums);
    return ok;
}

bool correlation_rotate_and_factor(correlation *self, uint64_t tokens, bool keep_sums) {
    const float *sums = self->factors;
    uint32_t width = self->width;
    self->width = (uint32_t)round_up(width, GROUP_SIZE);
    if (keep_sums || self->width != width)
        self->factors = self->own_factors = malloc(triangle_row(self->block, self->width) * sizeof(float));
    self->order = malloc(self->width);
    return self->factors && self->order && factor_rotated_blocks(self, sums, width, (float)tokens);
}
