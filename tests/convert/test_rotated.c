/* Quantizing for a rotated model, judged by the weights that come back and by the outputs that they give. */
#include "tests/support/test.h"

#include <math.h>

#include "base/half.h"
#include "base/hash.h"
#include "base/random.h"
#include "container/rotation.h"
#include "convert/expert_inputs.h"
#include "convert/quantize.h"
#include "convert/quantize/tile.h"

/* An expert whose sizes fill neither a group nor a band. Even tokens choose it, and odd ones another. */
enum { HIDDEN = 150, WIDTH = 100, PADDED = 192, TOKENS = 2400, SOURCES = 10, BLOCK = 256 };

static const uint32_t ROWS[SLAB_MATRICES] = {WIDTH, WIDTH, HIDDEN},
                      COLUMNS[SLAB_MATRICES] = {HIDDEN, HIDDEN, WIDTH};
static const weight_type CALIBRATED[] = {WEIGHT_Q6, WEIGHT_Q4, WEIGHT_Q3, WEIGHT_Q2T};

static model_desc desc = {.hidden = HIDDEN, .experts = {.count = 2, .width = WIDTH}, .rotated = true};
static float weights[SLAB_MATRICES][HIDDEN * WIDTH], decoded[HIDDEN * WIDTH];
static float inputs[TOKENS][HIDDEN], inner[TOKENS][WIDTH], routing[TOKENS];
static float products[HIDDEN * (HIDDEN + 1) / 2], inner_squares[WIDTH];
static uint16_t stored_inputs[TOKENS][HIDDEN], choices[TOKENS];
static _Alignas(16) uint8_t encoded[2 * PADDED * PADDED];
static sluice_error error;

/* Needs no maths library, so it is the same on every system. */
static float bell(random_state *generator) {
    double first = random_unit(generator), second = random_unit(generator);
    return (float)(first + second + random_unit(generator) - 1.5);
}

static double dot(const float *a, const float *b, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void make_token(random_state *generator, size_t token, float mixing[SOURCES][HIDDEN]) {
    for (size_t source = 0; source < SOURCES; source++) {
        float strength = bell(generator);
        for (size_t column = 0; column < HIDDEN; column++)
            inputs[token][column] += strength * mixing[source][column] + bell(generator) / 16;
    }
    for (size_t i = 0, at = 0; i < HIDDEN; i++) {
        stored_inputs[token][i] = f32_to_bf16(inputs[token][i]);
        for (size_t j = 0; j <= i; j++)
            products[at++] += inputs[token][i] * inputs[token][j];
    }
    for (size_t i = 0; token % 2 == 0 && i < WIDTH; i++) {
        double gate = dot(weights[SLAB_GATE] + i * HIDDEN, inputs[token], HIDDEN);
        inner[token][i] =
            (float)(gate / (1 + exp(-gate)) * dot(weights[SLAB_UP] + i * HIDDEN, inputs[token], HIDDEN));
        inner_squares[i] += inner[token][i] * inner[token][i];
    }
    choices[token] = token % 2;
    routing[token] = 0.5f + (float)random_unit(generator) / 2;
}

/* Each expert's tokens are mostly mixtures of a few sources of its own. */
static int make_data(void **state) {
    (void)state;
    random_state generator = {1};
    static float mixing[2][SOURCES][HIDDEN];
    for (size_t i = 0; i < SLAB_MATRICES * HIDDEN * WIDTH; i++)
        weights[i % SLAB_MATRICES][i / SLAB_MATRICES] = bell(&generator) / 4;
    for (size_t i = 0; i < 2 * SOURCES * HIDDEN; i++)
        mixing[i % 2][i / 2 % SOURCES][i / 2 / SOURCES] = bell(&generator);
    for (size_t token = 0; token < TOKENS; token++)
        make_token(&generator, token, mixing[token % 2]);
    return 0;
}

/* The relative squared error of the weights that come back. */
static double read_back(weight_type type, const float *values, slab_part part, bool rotated) {
    double sum = 0;
    for (uint32_t row = 0; row < ROWS[part]; row++)
        matrix_read_original_row(&(matrix){encoded, type, ROWS[part], COLUMNS[part]}, rotated, row,
                                 decoded + row * COLUMNS[part]);
    for (size_t i = 0; i < HIDDEN * WIDTH; i++)
        sum += pow(values[i] - decoded[i], 2);
    return sum / dot(values, values, HIDDEN * WIDTH);
}

static double round_trip(weight_type type, const float *values, bool rotated) {
    quantize_loss loss = {0};
    assert_ok(rotated ? quantize_rotated_rows(type, values, WIDTH, HIDDEN, NULL, encoded, &loss, &error)
                      : quantize_rows(type, values, WIDTH, HIDDEN, NULL, encoded, &loss, &error),
              &error);
    return read_back(type, values, SLAB_GATE, rotated);
}

static void every_type_comes_back(void **state) {
    (void)state;
    for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
        double relative = round_trip(type, weights[0], true),
               bound = 2.5 * pow(4, -fmin(WEIGHT_FORMATS[type].bits, 8));
        if (!(relative <= bound))
            fail_msg("%s: %g", weight_type_name(type), relative);
    }
}

static void rotation_tames_outliers(void **state) {
    (void)state;
    static float spiked[HIDDEN * WIDTH];
    for (size_t i = 0; i < COUNT_OF(spiked); i++)
        spiked[i] = weights[0][i] + (i % 61 == 0 ? 1.5f : 0);
    assert_true(round_trip(WEIGHT_Q6, spiked, true) < 0.5 * round_trip(WEIGHT_Q6, spiked, false));
}

static void a_constant_group_is_spread_evenly(void **state) {
    (void)state;
    float group[GROUP_SIZE];
    for (size_t i = 0; i < GROUP_SIZE; i++)
        group[i] = 3;
    rotate_group(group, GROUP_SIZE, group);
    for (size_t i = 0; i < GROUP_SIZE; i++)
        assert_true(fabsf(group[i]) == 3);
}

/* Over the tokens that chose the expert. */
static double output_error(weight_type type, slab_part part) {
    read_back(type, weights[part], part, true);
    for (size_t i = 0; i < HIDDEN * WIDTH; i++)
        decoded[i] -= weights[part][i];
    double sum = 0;
    for (size_t token = 0; token < TOKENS; token += 14)
        for (size_t row = 0; row < ROWS[part]; row++)
            sum += pow(dot(decoded + row * COLUMNS[part], part == SLAB_DOWN ? inner[token] : inputs[token],
                           COLUMNS[part]),
                       2);
    return sum;
}

typedef struct {
    double errors[SLAB_MATRICES];
    uint64_t hash;
} outcome;

/* In runs of `run_rows`, and with the first `samples` tokens as samples; not calibrated if that is negative.
 */
static outcome quantize_expert(weight_type type, int samples, uint32_t block, uint32_t run_rows) {
    outcome result = {0};
    expert_inputs *expert = expert_inputs_new(&desc, block);
    static float blocked[COUNT_OF(products)];
    for (uint32_t i = 0; i < HIDDEN; i++)
        memcpy(blocked + triangle_row(block, i), products + triangle_row(BLOCK, i) + i / block * block,
               (i % block + 1) * sizeof(float));
    layer_samples sampled = {.tokens = samples < 0 ? 0 : samples,
                             .top_k = 1,
                             .inputs = stored_inputs[0],
                             .experts = choices,
                             .weights = routing};
    assert_true(expert && expert_inputs_begin(expert, &sampled, 0,
                                              (expert_sums){blocked, inner_squares, TOKENS, TOKENS / 2.0f}));
    for (slab_part part = 0; part < SLAB_MATRICES; part++) {
        for (uint32_t first = 0; first < ROWS[part]; first += run_rows) {
            uint32_t count = min_u64(run_rows, ROWS[part] - first);
            const float *rows = weights[part] + first * COLUMNS[part];
            const correlation *seen =
                samples < 0 ? NULL : expert_inputs_for(expert, part, rows, first, count);
            assert_ok(quantize_rotated_rows(type, rows, count, COLUMNS[part], seen,
                                            encoded + matrix_bytes(type, first, COLUMNS[part]),
                                            &(quantize_loss){0}, &error),
                      &error);
        }
        result.errors[part] = output_error(type, part);
        result.hash = hash_seeded(encoded, matrix_bytes(type, ROWS[part], COLUMNS[part]), result.hash);
    }
    expert_inputs_free(expert);
    return result;
}

static void an_experts_own_tokens_leave_the_least_error(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(CALIBRATED); i++) {
        outcome plain = quantize_expert(CALIBRATED[i], -1, BLOCK, PADDED),
                sums = quantize_expert(CALIBRATED[i], 0, BLOCK, PADDED);
        outcome own = quantize_expert(CALIBRATED[i], TOKENS, BLOCK, PADDED);
        assert_true(sums.errors[SLAB_GATE] < 0.1 * plain.errors[SLAB_GATE]);
        assert_true(own.errors[SLAB_GATE] < 0.8 * sums.errors[SLAB_GATE]);
        assert_true(own.errors[SLAB_DOWN] < 0.8 * sums.errors[SLAB_DOWN]);
    }
}

static void every_block_of_a_narrow_calibration_helps(void **state) {
    (void)state;
    outcome plain = quantize_expert(WEIGHT_Q3, -1, BLOCK, PADDED),
            sums = quantize_expert(WEIGHT_Q3, 0, GROUP_SIZE, PADDED);
    outcome own = quantize_expert(WEIGHT_Q3, TOKENS, GROUP_SIZE, PADDED);
    assert_true(own.errors[SLAB_GATE] < 0.2 * plain.errors[SLAB_GATE]);
    assert_true(own.errors[SLAB_DOWN] < 0.9 * sums.errors[SLAB_DOWN]);
}

/* Every token chooses the expert `copies` times over, which no router would. */
static uint64_t hash_of_thinned(uint32_t copies) {
    static uint16_t same_inputs[MAX_EXPERT_TOKENS][HIDDEN], zeros[3 * MAX_EXPERT_TOKENS];
    static float weighted[3 * MAX_EXPERT_TOKENS];
    for (size_t slot = 0; slot < copies * MAX_EXPERT_TOKENS; slot++) {
        memcpy(same_inputs[slot / copies], stored_inputs[slot / copies % TOKENS], sizeof same_inputs[0]);
        weighted[slot] = routing[slot / copies % TOKENS];
    }
    layer_samples sampled = {.tokens = MAX_EXPERT_TOKENS,
                             .top_k = copies,
                             .inputs = same_inputs[0],
                             .experts = zeros,
                             .weights = weighted};
    expert_inputs *expert = expert_inputs_new(&desc, BLOCK);
    assert_true(expert && expert_inputs_begin(expert, &sampled, 0,
                                              (expert_sums){products, inner_squares, TOKENS, TOKENS}));
    uint64_t hash = hash_bytes(expert_inputs_for(expert, SLAB_GATE, weights[0], 0, 1)->factors,
                               triangle_row(BLOCK, PADDED) * sizeof(float));
    expert_inputs_free(expert);
    return hash;
}

static void too_many_tokens_are_thinned_evenly(void **state) {
    (void)state;
    assert_int_equal(hash_of_thinned(3), hash_of_thinned(1));
}

static void the_bytes_are_the_same_everywhere_and_in_any_runs(void **state) {
    (void)state;
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(CALIBRATED); i++) {
        outcome whole = quantize_expert(CALIBRATED[i], 601, BLOCK, PADDED);
        assert_int_equal(quantize_expert(CALIBRATED[i], 601, BLOCK, 3 * TILE_ROWS).hash, whole.hash);
        hash = hash_seeded(&whole.hash, sizeof whole.hash, hash);
    }
    assert_int_equal(hash, 0xc78ec8cc6b19fc4d);
}

static void every_instruction_set_gives_the_same_products(void **state) {
    (void)state;
    enum { HEIGHT = 12, COUNT = 37, STRIDE = 64 };
    float first[HEIGHT][STRIDE];
    for (size_t i = 0; usable_quantize_kernels(i); i++) {
        float sums[HEIGHT][STRIDE] = {0};
        usable_quantize_kernels(i)->add_products(&(product_job){
            sums[0], STRIDE, {inputs[0], HIDDEN, 1}, {weights[0], HIDDEN, 1}, HEIGHT, COUNT, HIDDEN, false});
        for (size_t at = 0; at < HEIGHT * COUNT; at++)
            assert_true(fabs(sums[at / COUNT][at % COUNT] -
                             dot(inputs[at / COUNT], weights[0] + at % COUNT * HIDDEN, HIDDEN)) < 1e-4);
        if (i == 0)
            memcpy(first, sums, sizeof sums);
        assert_memory_equal(sums, first, sizeof sums);
    }
}

static void every_instruction_set_finds_the_same_paths(void **state) {
    (void)state;
    correlation shared = {.width = HIDDEN, .block = BLOCK, .factors = products};
    assert_true(correlation_rotate_and_factor(&shared, TOKENS, true));
    code_grid grid = code_grid_of(WEIGHT_Q3, true);
    float ones[GROUP_SIZE], carried[GROUP_SIZE][TILE_ROWS];
    for (size_t i = 0; i < GROUP_SIZE; i++)
        ones[i] = 1;
    tile_feedback feedback = {0, shared.factors, shared.order, ones, carried};
    tile_source source = {weights[0], HIDDEN, TILE_ROWS, GROUP_SIZE, ones, &grid, &feedback};
    loose_tile first, tile;
    for (size_t i = 0; usable_quantize_kernels(i); i++) {
        assert_true(usable_quantize_kernels(i)->encode_tile(&source, &tile));
        first = i ? first : tile;
        assert_memory_equal(&tile, &first, sizeof tile);
    }
    correlation_free(&shared);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_comes_back),
        cmocka_unit_test(rotation_tames_outliers),
        cmocka_unit_test(a_constant_group_is_spread_evenly),
        cmocka_unit_test(an_experts_own_tokens_leave_the_least_error),
        cmocka_unit_test(every_block_of_a_narrow_calibration_helps),
        cmocka_unit_test(too_many_tokens_are_thinned_evenly),
        cmocka_unit_test(the_bytes_are_the_same_everywhere_and_in_any_runs),
        cmocka_unit_test(every_instruction_set_gives_the_same_products),
        cmocka_unit_test(every_instruction_set_finds_the_same_paths),
    };
    return cmocka_run_group_tests(tests, make_data, NULL);
}
