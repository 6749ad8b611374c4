#include "tests/cuda/steps/products.h"

#include "container/rotation.h"

static float typical_weight(uint32_t columns) {
    return 1 / sqrtf((float)columns);
}

weight_type later_type(weight_type type, uint32_t distance) {
    while (distance) {
        type = (type + 1) % WEIGHT_TYPES;
        distance -= backend_has_weight_type(rig.backend.table, type);
    }
    return type;
}

/* From its lowest level to its highest. */
static float span_of(weight_type type) {
    const int8_t *table = weight_levels(type);
    int lowest = 0, highest = table ? 0 : 1 << WEIGHT_FORMATS[type].bits;
    for (size_t i = 0; table && i < TABLE_LEVELS; i++) {
        lowest = table[i] < lowest ? table[i] : lowest;
        highest = table[i] > highest ? table[i] : highest;
    }
    return (float)(highest - lowest);
}

static void fill_tiles(uint8_t *bytes, size_t size, weight_type type, float spread) {
    const weight_format *format = &WEIGHT_FORMATS[type];
    float span = span_of(type);
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)random_u64(&rig.random);
        bytes[i] += format->bits == 8 && bytes[i] == 0x80;
    }
    for (uint8_t *tile = bytes; tile < bytes + size; tile += format->block_bytes)
        for (size_t i = 0; i < (size_t)format->parts * TILE_ROWS; i++) {
            ((uint16_t *)(tile + format->scales_offset))[i] = f32_to_f16(random_float(spread) * 2 / span);
            if (format->zero_steps)
                tile[format->zeros_offset + i] %= format->zero_steps << format->bits;
        }
}

void fill_matrix(matrix weights) {
    uint8_t *bytes = (uint8_t *)BEFORE((const uint8_t *)weights.data);
    float spread = 2 * typical_weight(weights.columns);
    if (weight_is_quantized(weights.type)) {
        fill_tiles(bytes, matrix_bytes(weights.type, weights.rows, weights.columns), weights.type, spread);
        return;
    }
    for (size_t i = 0; i < (size_t)weights.rows * weights.columns; i++)
        if (weights.type == WEIGHT_F32)
            ((float *)bytes)[i] = random_float(spread);
        else
            ((uint16_t *)bytes)[i] = f32_to_bf16(random_float(spread));
}

matrix nth_matrix(matrix stack, uint32_t n) {
    stack.data = (const uint8_t *)stack.data + n * matrix_bytes(stack.type, stack.rows, stack.columns);
    return stack;
}

input_rows random_input(size_t rows, uint32_t width, uint32_t stride, bool normed) {
    float *values = new_floats(rows * stride);
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < width; i++) /* the second group of the second row is all zeros */
            BEFORE(values)
    [row * stride + i] = row == 1 && i / GROUP_SIZE == 1 ? 0 : random_float(1.0f + row % 3);
    return (input_rows){values,
                        width,
                        stride,
                        normed ? random_floats(width, 2) : NULL,
                        .norm_eps = 0.01f,
                        .rotated = rig.rotated};
}

void read_input(const input_rows *input, size_t row, bounded *values) {
    const float *stored = BEFORE(input->values) + row * input->stride;
    double factor =
        1 / sqrt(rig.plain.dot(stored, stored, input->width) / (double)input->width + input->norm_eps);
    for (size_t i = 0; i < input->width; i++) {
        double value = input->norm ? stored[i] * factor * BEFORE(input->norm)[i] : stored[i];
        values[i] = (bounded){value, ROUNDING * fabs(value)};
    }
}

/* What is rounded to int8: the values padded to a group and, if the case wants it, rotated by the definition.
 */
static void prepare_group(const bounded *values, size_t count, bounded group[GROUP_SIZE]) {
    for (size_t i = 0; i < GROUP_SIZE; i++) {
        group[i] = i < count && !rig.rotated ? values[i] : (bounded){0};
        for (size_t j = 0; rig.rotated && j < count; j++) {
            bool is_negated = __builtin_parityll(i & j) != (ROTATION_SIGNS >> j & 1);
            group[i].value += (is_negated ? -values[j].value : values[j].value) / 8;
            group[i].error += (values[j].error + ROUNDING * fabs(values[j].value)) / 8;
        }
    }
}

static void quantize_group(bounded values[GROUP_SIZE]) {
    float floats[GROUP_SIZE];
    double worst = 0;
    for (size_t i = 0; i < GROUP_SIZE; i++) {
        floats[i] = (float)values[i].value;
        worst = fmax(worst, values[i].error);
    }
    input_group group;
    rig.plain.quantize(floats, GROUP_SIZE, &group);
    for (size_t i = 0; i < GROUP_SIZE; i++) {
        double value = (double)group.scale * group.codes[i],
               drift = worst * abs(group.codes[i]) / MAX_INPUT_CODE;
        double doubt = values[i].error + drift + worst / MAX_INPUT_CODE;
        bool may_flip = fabs(values[i].value - value) + doubt >= group.scale / 2.0;
        values[i] = (bounded){value, drift + (may_flip ? group.scale + doubt : 0)};
    }
}

void multiply_bounded(matrix weights, const float *bias, const bounded *input, bounded *outputs) {
    size_t padded = round_up(weights.columns, GROUP_SIZE);
    float *row = malloc(padded * sizeof *row);
    bounded *rounded = malloc(padded * sizeof *rounded);
    assert_true(row && rounded);
    if (weight_is_quantized(weights.type)) {
        for (size_t i = 0; i < weights.columns; i += GROUP_SIZE) {
            prepare_group(input + i, min_u64(weights.columns - i, GROUP_SIZE), rounded + i);
            quantize_group(rounded + i);
        }
        input = rounded;
        weights.columns = (uint32_t)padded; /* a rotation fills the padding */
    }
    /* A code and its zero point are rounded apart, so even a weight of zero adds error. */
    double size = 0;
    for (size_t i = 0; i < weights.columns; i++)
        size += fabs(input[i].value) * typical_weight(weights.columns);
    weights.data = BEFORE((const uint8_t *)weights.data);
    for (uint32_t r = 0; r < weights.rows; r++) {
        matrix_read_row(&weights, r, row);
        bounded sum = {bias ? BEFORE(bias)[r] : 0, 0};
        for (size_t i = 0; i < weights.columns; i++) {
            sum.value += row[i] * input[i].value;
            sum.error += fabsf(row[i]) * input[i].error;
        }
        outputs[r] = (bounded){sum.value, sum.error + ROUNDING * (size + fabs(sum.value))};
    }
    free(row);
    free(rounded);
}

project_step random_projection(uint32_t tokens, weight_type type) {
    return (project_step){random_input(tokens, 200, 200, true), 1, .parts[0].weights.type = type, .scale = 1};
}

void project_into(project_step *step, const float *outputs, uint32_t rows) {
    matrix weights = {NULL, step->parts[0].weights.type, rows, step->input.width};
    weights.data = new_bytes(matrix_bytes(weights.type, rows, weights.columns));
    fill_matrix(weights);
    step->parts[step->part_count++] =
        (projection_part){weights, random_floats(rows, 1), (float *)outputs, rows};
}

void run_projected_step(gpu_step step, uint32_t overwritten_parts) {
    float *alone[MAX_PROJECTION_PARTS];
    const projection_part *parts = step.project.parts;
    if (step.project.part_count)
        run_step((gpu_step){STEP_PROJECT, step.tokens, .project = step.project});
    for (uint32_t i = 0; i < step.project.part_count; i++) {
        size_t bytes = sizeof(float) * step.tokens * parts[i].stride;
        alone[i] = memcpy(temporary(bytes, 1), AFTER(parts[i].outputs), bytes);
    }
    run_step(step);
    for (uint32_t i = 0; i < step.project.part_count; i++)
        for (size_t j = 0; j < (size_t)step.tokens * parts[i].stride; j++)
            if (i < overwritten_parts)
                BEFORE(parts[i].outputs)[j] = alone[i][j];
            else
                expect_float(parts[i].outputs + j, alone[i][j], 4 * ROUNDING);
}

/* ---- Handoffs ---- */

handoff new_handoff(uint32_t tokens, uint32_t width, bool normed) {
    if (tokens > MAX_DECODE_ROWS)
        return (handoff){0};
    return (handoff){new_bytes(tokens * ceil_div(width, GROUP_SIZE) * sizeof(quantized_group)),
                     normed ? random_floats(width, 2) : NULL, rig.rotated};
}

static void expect_group(const quantized_group *place, const float *values, const float *norm, size_t count) {
    const quantized_group *group = AFTER(place);
    bounded weighed[GROUP_SIZE], wanted[GROUP_SIZE];
    double largest = 0, squares = 0, code_sum = 0;
    for (size_t i = 0; i < count; i++) {
        weighed[i] = (bounded){values[i] * (norm ? norm[i] : 1.0), 0};
        squares += (double)values[i] * values[i];
    }
    prepare_group(weighed, count, wanted);
    for (size_t i = 0; i < GROUP_SIZE; i++)
        largest = isfinite(wanted[i].value) && !isnan(largest) ? fmax(largest, fabs(wanted[i].value)) : NAN;
    expect_near(group->scale, largest / MAX_INPUT_CODE, ROUNDING * largest, place);
    for (size_t i = 0; i < GROUP_SIZE && !isnan(largest); i++) {
        expect_near(group->codes[i] * (double)group->scale, wanted[i].value, 0.5001 * group->scale, place);
        code_sum += group->codes[i];
    }
    expect_near(group->code_sum, code_sum, 0, place);
    if (norm && !isnan(largest))
        expect_near(group->squares, squares, 2 * ROUNDING * squares, place);
    accept_change(place, sizeof *place);
}

void expect_handoff(handoff next, const float *result, uint32_t tokens, uint32_t width) {
    for (size_t token = 0; next.groups && token < tokens; token++)
        for (size_t first = 0; first < width; first += GROUP_SIZE)
            expect_group(next.groups++, AFTER(result) + token * width + first,
                         next.norm ? BEFORE(next.norm) + first : NULL, min_u64(width - first, GROUP_SIZE));
}
