#include "convert/repack.h"
#include "tests/support/test.h"

#include <float.h>

#include "base/half.h"
#include "base/hash.h"
#include "base/random.h"
#include "convert/quantize.h"
#include "convert/quantize/tile.h"

enum { ROWS = 256, COLUMNS = 1024, COUNT = ROWS * COLUMNS };

static float values[COUNT], decoded[COUNT];
static _Alignas(16) uint8_t encoded[COUNT * sizeof(float)];
static sluice_error error;

static void fill_gaussian(uint64_t seed, float deviation) {
    random_state generator = {seed};
    for (size_t i = 0; i < COUNT; i++)
        values[i] = deviation * random_gaussian(&generator);
}

static void decode(weight_type type, uint32_t rows, uint32_t columns) {
    for (uint32_t row = 0; row < rows; row++)
        matrix_read_row(&(matrix){encoded, type, rows, columns}, row, decoded + row * columns);
}

/* The relative error of what comes back, which must also be the one that the quantizer reports. */
static double round_trip(weight_type type, uint32_t rows, uint32_t columns, const float *importance) {
    quantize_loss loss = {0}, seen = {0};
    assert_ok(quantize_rows(type, values, rows, columns, &(error_costs){.importance = importance}, encoded,
                            &loss, &error),
              &error);
    decode(type, rows, columns);
    for (size_t i = 0; i < (size_t)rows * columns; i++) {
        seen.squared_error += pow((double)values[i] - decoded[i], 2);
        seen.squared_norm += pow(values[i], 2);
    }
    assert_true(fabs(loss.squared_error - seen.squared_error) <= 1e-5 * seen.squared_error);
    assert_true(fabs(loss.squared_norm - seen.squared_norm) <= 1e-5 * seen.squared_norm);
    return seen.squared_error > 0 ? sqrt(seen.squared_error / seen.squared_norm) : 0;
}

static const double GAUSSIAN_BOUNDS[WEIGHT_TYPES] = {
    [WEIGHT_F32] = 0,       [WEIGHT_BF16] = 0.0018, [WEIGHT_Q8] = 0.0061, [WEIGHT_Q6] = 0.0203,
    [WEIGHT_Q4] = 0.082,    [WEIGHT_Q2] = 0.325,    [WEIGHT_Q3] = 0.149,  [WEIGHT_Q2T] = 0.294,
    [WEIGHT_Q4G32] = 0.074, [WEIGHT_FP4] = 0.096,   [WEIGHT_NL4] = 0.077, [WEIGHT_FP4G16] = 0.084,
};

static void gaussian_error_is_within_bounds_at_any_scale(void **state) {
    (void)state;
    const float deviations[] = {0.001f, 0.02f, 1, 3000};
    for (size_t i = 0; i < COUNT_OF(deviations); i++) {
        fill_gaussian(i, deviations[i]);
        for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
            double relative = round_trip(type, ROWS, COLUMNS, NULL);
            if (relative > GAUSSIAN_BOUNDS[type])
                fail_msg("%s at deviation %g: %g", weight_type_name(type), deviations[i], relative);
        }
    }
}

static void weights_too_small_for_a_scale_do_not_grow(void **state) {
    (void)state;
    for (int exponent = -32; exponent < -20; exponent++) {
        fill_gaussian(1, ldexpf(1, exponent));
        for (weight_type type = 0; type < WEIGHT_TYPES; type++)
            assert_true(round_trip(type, TILE_ROWS, GROUP_SIZE, NULL) <= 1.01);
    }
}

/* Other types have no level of 0. */
static bool can_be_zero(weight_type type) {
    return !weight_levels(type) || weight_levels(type)[0] == 0;
}

static void assert_zero_padding(weight_type type, uint32_t rows, uint32_t columns) {
    uint32_t padded_rows = round_up(rows, TILE_ROWS), padded_columns = round_up(columns, GROUP_SIZE);
    decode(type, padded_rows, padded_columns);
    for (uint32_t row = 0; row < padded_rows; row++)
        for (uint32_t column = row < rows ? columns : 0; column < padded_columns; column++)
            assert_true(decoded[row * padded_columns + column] == 0);
}

static void odd_shapes_are_padded_with_exact_zeros(void **state) {
    (void)state;
    fill_gaussian(5, 1);
    random_state generator = {6};
    for (int trial = 0; trial < 200; trial++) {
        uint32_t rows = 9 + random_below(&generator, 40), columns = 1 + random_below(&generator, 200);
        weight_type type = WEIGHT_Q8 + trial % (WEIGHT_TYPES - WEIGHT_Q8);
        if (weight_is_trellis(type)) /* rotation fills its groups */
            columns = round_up(columns, GROUP_SIZE);
        memset(encoded, 0xa5, matrix_bytes(type, rows, columns) + 1);
        assert_true(round_trip(type, rows, columns, NULL) < 1.25 * GAUSSIAN_BOUNDS[type]);
        assert_int_equal(encoded[matrix_bytes(type, rows, columns)], 0xa5);
        if (can_be_zero(type))
            assert_zero_padding(type, rows, columns);
    }
}

static void constant_groups_are_close_to_exact(void **state) {
    (void)state;
    const float constants[] = {0, 1, -1, 0.0371f, -0.0371f, 12345, 1e-30f, -1e-42f};
    for (size_t i = 0; i < COUNT_OF(constants); i++) {
        for (size_t j = 0; j < 16 * 100; j++)
            values[j] = constants[i];
        for (weight_type type = WEIGHT_Q8; type < WEIGHT_TYPES; type++) {
            assert_ok(quantize_rows(type, values, 16, 100, NULL, encoded, &(quantize_loss){0}, &error),
                      &error);
            decode(type, 16, 100);
            /* A trellis is for rotated groups, which are constant only if they are 0. */
            for (size_t j = 0; j < 16 * 100 && (!weight_is_trellis(type) || constants[i] == 0); j++)
                assert_true(fabsf(decoded[j] - constants[i]) <= fmaxf(fabsf(constants[i]) / 2000, 1e-30f));
        }
    }
}

static void values_that_cannot_be_stored_are_refused(void **state) {
    (void)state;
    const float broken[] = {NAN, INFINITY, -INFINITY};
    quantize_loss loss = {0};
    for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
        for (size_t place = 0; place < 20 * 70; place += 233) {
            memset(values, 0, sizeof(float[20][70]));
            values[place] = broken[place % COUNT_OF(broken)];
            assert_fails(quantize_rows(type, values, 20, 70, NULL, encoded, &loss, &error), &error,
                         SLUICE_E_FORMAT, "not finite");
            values[place] = weight_is_quantized(type) ? -1e7f : FLT_MAX;
            if (type != WEIGHT_F32)
                assert_fails(quantize_rows(type, values, 20, 70, NULL, encoded, &loss, &error), &error,
                             SLUICE_E_FORMAT, "too large");
        }
    }
}

static double weighted_error(const float *importance) {
    double sum = 0;
    for (size_t i = 0; i < COUNT; i++)
        sum += importance[i % COLUMNS] * pow(values[i] - decoded[i], 2);
    return sum;
}

static void importance_moves_the_error_to_other_columns(void **state) {
    (void)state;
    float importance[COLUMNS] = {0};
    fill_gaussian(7, 1);
    assert_true(round_trip(WEIGHT_Q4, ROWS, COLUMNS, importance) < GAUSSIAN_BOUNDS[WEIGHT_Q4]);
    for (size_t column = 0; column < COLUMNS; column++)
        importance[column] = column % 16 ? 1e28f : 1e30f;
    double uniform = weighted_error(importance);
    round_trip(WEIGHT_Q4, ROWS, COLUMNS, importance);
    assert_true(weighted_error(importance) < 0.5 * uniform);
}

static void every_instruction_set_gives_the_same_tiles(void **state) {
    (void)state;
    random_state generator = {8};
    float importance[GROUP_SIZE];
    for (int trial = 0; trial < 1000; trial++) {
        for (size_t i = 0; i < TILE_ROWS * GROUP_SIZE; i++)
            values[i] = ldexpf(random_gaussian(&generator) + trial % 3, trial % 37 - 26);
        for (size_t i = 0; i < GROUP_SIZE; i++)
            importance[i] = 1 - random_unit(&generator);
        weight_type type = WEIGHT_Q8 + trial % (WEIGHT_TYPES - WEIGHT_Q8);
        code_grid grid = code_grid_of(type, false);
        tile_source source = {values,
                              GROUP_SIZE,
                              TILE_ROWS - trial % 13,
                              GROUP_SIZE - trial % 7 * 9,
                              importance,
                              type == WEIGHT_Q8 ? NULL : &grid,
                              NULL};
        uint64_t first = 0;
        for (size_t i = 0; usable_quantize_kernels(i); i++) {
            loose_tile tile = {0};
            assert_true(usable_quantize_kernels(i)->encode_tile(&source, &tile));
            uint64_t hash = hash_bytes(&tile, sizeof tile);
            first = i ? first : hash;
            assert_int_equal(hash, first);
        }
    }
}

/* The input needs no maths library, so the hash holds on every system. */
static void the_bytes_are_the_same_everywhere(void **state) {
    (void)state;
    random_state generator = {9};
    for (size_t i = 0; i < 40 * 200; i++) {
        double first = random_unit(&generator);
        values[i] = (float)(first - random_unit(&generator));
    }
    uint64_t hash = 0;
    for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
        round_trip(type, 40, 200, NULL);
        hash = hash_seeded(encoded, matrix_bytes(type, 40, 200), hash);
        if (type == WEIGHT_Q2)
            assert_int_equal(hash, 0xc1ae59dd483acf03);
    }
    assert_int_equal(hash, 0xf19c19af6bfdb37d);
}

static void int4_is_repacked_exactly(void **state) {
    (void)state;
    enum { HEIGHT = 21, WIDTH = 300, GROUP = 128, GROUPS = 3 };
    uint8_t codes[HEIGHT * WIDTH], zeros[HEIGHT * GROUPS];
    uint16_t scales[HEIGHT * GROUPS];
    random_state generator = {10};
    for (size_t i = 0; i < COUNT_OF(codes); i++)
        codes[i] = random_below(&generator, 16);
    for (size_t i = 0; i < COUNT_OF(zeros); i++) {
        zeros[i] = 16 * random_below(&generator, 16);
        scales[i] = f32_to_f16(random_gaussian(&generator));
    }
    coded_rows source = {codes, scales, zeros, HEIGHT, WIDTH, GROUP};
    assert_ok(repack_codes(WEIGHT_Q4, &source, encoded, &error), &error);
    decode(WEIGHT_Q4, HEIGHT, WIDTH);
    for (size_t i = 0; i < COUNT_OF(codes); i++) {
        size_t group = i / WIDTH * GROUPS + i % WIDTH / GROUP;
        assert_true(decoded[i] == f16_to_f32(scales[group]) * (codes[i] - zeros[group] / 16.0f));
    }
    assert_zero_padding(WEIGHT_Q4, HEIGHT, WIDTH);

    scales[5] = f32_to_f16(INFINITY);
    assert_fails(repack_codes(WEIGHT_Q4, &source, encoded, &error), &error, SLUICE_E_FORMAT, "not finite");
    source.group_size = 32;
    assert_fails(repack_codes(WEIGHT_Q4, &source, encoded, &error), &error, SLUICE_E_ARGUMENT,
                 "groups of 32");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gaussian_error_is_within_bounds_at_any_scale),
        cmocka_unit_test(weights_too_small_for_a_scale_do_not_grow),
        cmocka_unit_test(odd_shapes_are_padded_with_exact_zeros),
        cmocka_unit_test(constant_groups_are_close_to_exact),
        cmocka_unit_test(values_that_cannot_be_stored_are_refused),
        cmocka_unit_test(importance_moves_the_error_to_other_columns),
        cmocka_unit_test(every_instruction_set_gives_the_same_tiles),
        cmocka_unit_test(the_bytes_are_the_same_everywhere),
        cmocka_unit_test(int4_is_repacked_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
