/* Activation quantizing and matrix products. matrix_read_row() defines what the weights are. */
#include "container/rotation.h"
#include "tests/runtime/kernels/harness.h"

static void randomize_tile(harness *self, uint8_t *tile, const weight_format *format) {
    for (size_t i = 0; i < format->block_bytes; i++) {
        uint8_t byte = (uint8_t)random_u64(&self->random);
        tile[i] = byte == 0x80 ? 0 : byte; /* q8 has no -128 */
    }
    for (size_t i = 0; i < (size_t)format->parts * TILE_ROWS; i++)
        ((uint16_t *)(tile + format->scales_offset))[i] =
            f32_to_f16((float)random_unit(&self->random) / 8 - 0.03F);
}

matrix random_matrix(harness *self, weight_type type, uint32_t rows, uint32_t columns) {
    size_t count = (size_t)rows * columns, bytes = matrix_bytes(type, rows, columns);
    if (type == WEIGHT_F32)
        return (matrix){random_floats(self, count, 1), type, rows, columns};
    void *data = new_bytes(self, bytes);
    if (type == WEIGHT_BF16)
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)data)[i] = f32_to_bf16((float)random_unit(&self->random) - 0.5F);
    else
        for (size_t at = 0; at < bytes; at += WEIGHT_FORMATS[type].block_bytes)
            randomize_tile(self, (uint8_t *)data + at, &WEIGHT_FORMATS[type]);
    return (matrix){data, type, rows, columns};
}

static input_group *quantized(harness *self, const cpu_kernels *kernels, const float *values, size_t count) {
    input_group *groups = new_bytes(self, ceil_div(count, GROUP_SIZE) * sizeof *groups);
    kernels->quantize(values, count, groups);
    return groups;
}

const void **matmul_inputs(harness *self, weight_type type, const float *values, size_t tokens,
                           size_t columns) {
    const void **inputs = new_bytes(self, tokens * sizeof *inputs);
    for (size_t t = 0; t < tokens; t++, values += columns)
        inputs[t] = weight_is_quantized(type) ? (void *)quantized(self, &self->kernels, values, columns)
                                              : (void *)copy_floats(self, values, columns);
    return inputs;
}

float **matmul_outputs(harness *self, size_t tokens, size_t rows) {
    float **outputs = new_bytes(self, tokens * sizeof *outputs);
    for (size_t t = 0; t < tokens; t++)
        outputs[t] = new_floats(self, rows);
    return outputs;
}

static void check_group(harness *self, const input_group *group, const float *values, size_t count) {
    double largest = 0;
    int sums[2] = {0}, quarters[QUARTERS] = {0};
    for (size_t i = 0; i < GROUP_SIZE; i++) {
        double value = i < count ? values[i] : 0;
        largest = fmax(largest, fabs(value));
        sums[i % LANE_BYTES >= 2] += group->codes[i];
        quarters[i / QUARTER_SIZE] += group->codes[i];
        expect(self, fabs(group->codes[i] * (double)group->scale - value) <= 0.5001 * group->scale + 1e-34,
               "a code");
    }
    expect_near(self, group->scale, largest / MAX_INPUT_CODE, largest / MAX_INPUT_CODE, 1);
    expect(self, group->code_sum == (float)(sums[0] + sums[1]), "the code sum");
    for (size_t i = 0; i < QUARTERS; i++)
        expect(self, group->quarter_sums[i] == (float)quarters[i], "a quarter's sum");
    expect(self, group->centering[0] == -8 * sums[0] && group->centering[1] == -8 * sums[1], "the centering");
}

static void check_quantize(harness *self, size_t count) {
    static const float spreads[] = {1, 0, 1e-42F, 2e-35F, FLT_MAX}, spoilers[] = {NAN, INFINITY, -INFINITY};
    begin_case(self, "quantize %zu", count);
    size_t groups = ceil_div(count, GROUP_SIZE);
    for (size_t s = 0; s < COUNT_OF(spreads); s++) {
        const float *values = random_floats(self, count, spreads[s]);
        const input_group *got = quantized(self, &self->kernels, values, count);
        expect_bits(self, got, quantized(self, &self->plain, values, count), groups * sizeof *got,
                    "plain C's groups");
        for (size_t g = 0; g < groups; g++)
            check_group(self, &got[g], values + g * GROUP_SIZE, count - g * GROUP_SIZE);
    }
    for (size_t s = 0; s < COUNT_OF(spoilers); s++) {
        float *values = random_floats(self, count, 1);
        size_t spoiled = random_below(&self->random, count);
        values[spoiled] = spoilers[s];
        const input_group *got = quantized(self, &self->kernels, values, count);
        for (size_t g = 0; g < groups; g++)
            expect(self, !isnan(got[g].scale) == (g != spoiled / GROUP_SIZE), "where the scale is NaN");
    }
    end_case(self);
}

static void check_rotated_group(harness *self, const input_group *group, const float *values, size_t count) {
    for (size_t i = 0; i < GROUP_SIZE; i++) {
        double sum = 0;
        for (size_t j = 0; j < min_u64(count, GROUP_SIZE); j++)
            sum += (__builtin_popcountll(i & j) + (ROTATION_SIGNS >> j)) % 2 ? -values[j] : values[j];
        expect(self, fabs(group->codes[i] * (double)group->scale - sum / 8) <= 0.5001 * group->scale,
               "a code");
    }
}

static void check_quantize_rotated(harness *self, size_t count) {
    begin_case(self, "rotate and quantize %zu", count);
    size_t groups = ceil_div(count, GROUP_SIZE);
    input_group *got = new_bytes(self, groups * sizeof *got), *plain = new_bytes(self, groups * sizeof *got);
    float *values = random_floats(self, count, 1);
    self->kernels.quantize_rotated(values, count, got);
    self->plain.quantize_rotated(values, count, plain);
    expect_bits(self, got, plain, groups * sizeof *got, "plain C's groups");
    for (size_t g = 0; g < groups; g++)
        check_rotated_group(self, &got[g], values + g * GROUP_SIZE, count - g * GROUP_SIZE);
    values[count - 1] = count % 2 ? NAN : INFINITY;
    self->kernels.quantize_rotated(values, count, got);
    for (size_t g = 0; g < groups; g++)
        expect(self, !isnan(got[g].scale) == (g + 1 < groups), "where the scale is NaN");
    end_case(self);
}

static double input_value(const void *input, size_t column, weight_type type) {
    if (!weight_is_quantized(type))
        return ((const float *)input)[column];
    const input_group *group = (const input_group *)input + column / GROUP_SIZE;
    return (double)group->scale * group->codes[column % GROUP_SIZE];
}

/* The whole product must match the definition, and any part of it must have the same bits alone: for
 * quantized weights, even from another vector table. */
static void check_product(harness *self, const matrix *weights, const float *values, uint32_t tokens) {
    weight_type type = weights->type;
    uint32_t rows = weights->rows;
    const void **inputs = matmul_inputs(self, type, values, tokens, weights->columns);
    float **whole = matmul_outputs(self, tokens, rows), *row = new_floats(self, weights->columns);
    self->kernels.matmul[type](&(matmul_job){weights, 0, rows, tokens, inputs, whole});
    for (uint32_t r = 0; r < rows; r++) {
        matrix_read_row(weights, r, row);
        for (size_t t = 0; t < tokens; t++) {
            exact_sum sum = {0};
            for (size_t c = 0; c < weights->columns; c++)
                add_term(&sum, row[c] * input_value(inputs[t], c, type));
            expect_sum(self, whole[t][r], sum);
        }
    }
    const cpu_kernels *other = weight_is_quantized(type) ? &self->simplest : &self->kernels;
    for (uint32_t part = 0; part < 3; part++) {
        uint32_t first = (uint32_t)random_below(&self->random, ceil_div(rows, TILE_ROWS)) * TILE_ROWS;
        uint32_t count = 1 + (uint32_t)random_below(&self->random, rows - first);
        uint32_t token = (uint32_t)random_below(&self->random, tokens), few = part ? tokens - token : 1;
        float **alone = matmul_outputs(self, few, count);
        (part == 2 ? other : &self->kernels)
            ->matmul[type](&(matmul_job){weights, first, count, few, inputs + token, alone});
        for (size_t t = 0; t < few; t++)
            expect_bits(self, alone[t], whole[token + t] + first, count * sizeof(float), "a part alone");
    }
}

static void check_shape(harness *self, weight_type type, uint32_t rows, uint32_t columns, uint32_t tokens) {
    begin_case(self, "%s %ux%u by %u", weight_type_name(type), rows, columns, tokens);
    matrix weights = random_matrix(self, type, rows, columns);
    float *values = random_floats(self, (size_t)tokens * columns, 3);
    if (tokens > 8)
        values[2 * columns - 1] = NAN;
    check_product(self, &weights, values, tokens);
    end_case(self);
}

/* Every code at one end of its range, against inputs at theirs in each pattern of signs over a lane. */
static void check_saturation(harness *self, weight_type type, uint8_t codes) {
    enum { COLUMNS = 2 * GROUP_SIZE, PATTERNS = 1 << LANE_BYTES };
    begin_case(self, "%s with every byte %#x", weight_type_name(type), codes);
    matrix weights = random_matrix(self, type, TILE_ROWS, COLUMNS);
    for (size_t tile = 0; tile < COLUMNS / GROUP_SIZE; tile++)
        memset((uint8_t *)weights.data + tile * WEIGHT_FORMATS[type].block_bytes, codes,
               WEIGHT_FORMATS[type].scales_offset);
    float *values = new_floats(self, (size_t)PATTERNS * COLUMNS);
    for (size_t i = 0; i < (size_t)PATTERNS * COLUMNS; i++)
        values[i] = i / COLUMNS >> i % LANE_BYTES & 1 ? 5 : -5;
    check_product(self, &weights, values, PATTERNS);
    end_case(self);
}

void check_matmul(harness *self) {
    static const uint32_t shapes[][3] = {{1, 1, 1},     {16, 64, 1},  {15, 63, 2},    {17, 65, 19},
                                         {100, 203, 5}, {48, 768, 3}, {3, 16411, 21}, {70, 9, 33}};
    for (size_t count = 1; count < 200; count += 7) {
        check_quantize(self, count);
        check_quantize_rotated(self, count);
    }
    for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
        for (size_t s = 0; s < COUNT_OF(shapes); s++)
            check_shape(self, type, shapes[s][0], shapes[s][1], shapes[s][2]);
        for (uint32_t tokens = 1; tokens <= 9; tokens++)
            check_shape(self, type, 37, 130, tokens);
        if (weight_is_quantized(type)) {
            check_saturation(self, type, type == WEIGHT_Q8 ? 0x7f : 0xff);
            check_saturation(self, type, type == WEIGHT_Q8 ? 0x81 : 0x00);
            check_saturation(self, type, 0x77); /* the top of E2M1 */
        }
    }
}
