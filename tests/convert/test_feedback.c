/* Quantizing with errors fed forward, judged by the outputs for the inputs themselves. */
#include "tests/support/test.h"

#include <math.h>

#include "base/hash.h"
#include "base/random.h"
#include "convert/quantize.h"
#include "convert/quantize/tile.h"

enum { ROWS = 21, COLUMNS = 299, PADDED_ROWS = 32, PADDED_COLUMNS = 320, TOKENS = 600, SOURCES = 12 };

static float values[ROWS][COLUMNS], inputs[TOKENS][COLUMNS], errors[ROWS][COLUMNS];
static float products[COLUMNS * (COLUMNS + 1) / 2];
static _Alignas(16) uint8_t encoded[PADDED_ROWS * PADDED_COLUMNS];
static sluice_error error;

/* Needs no maths library, so it is the same on every system. */
static float bell(random_state *generator) {
    double first = random_unit(generator);
    return (float)(first - random_unit(generator));
}

/* Inputs that are mostly mixtures of a few sources. */
static int make_data(void **state) {
    (void)state;
    random_state generator = {1};
    float mixing[SOURCES][COLUMNS];
    for (size_t column = 0; column < COLUMNS; column++) {
        for (size_t row = 0; row < ROWS; row++)
            values[row][column] = bell(&generator);
        for (size_t source = 0; source < SOURCES; source++)
            mixing[source][column] = bell(&generator);
    }
    for (size_t token = 0; token < TOKENS; token++) {
        for (size_t source = 0; source < SOURCES; source++) {
            float strength = bell(&generator);
            for (size_t column = 0; column < COLUMNS; column++)
                inputs[token][column] += strength * mixing[source][column] + bell(&generator) / 8;
        }
    }
    return 0;
}

static correlation factored(uint32_t block) {
    correlation result = {.width = COLUMNS, .block = block, .factors = products};
    assert_true(correlation_factor(&result, TOKENS));
    return result;
}

static correlation correlate(uint32_t block) {
    memset(products, 0, sizeof products);
    for (size_t token = 0; token < TOKENS; token++) {
        float *sum = products;
        for (uint32_t column = 0; column < COLUMNS; column++)
            for (uint32_t other = column / block * block; other <= column; other++)
                *sum++ += inputs[token][column] * inputs[token][other];
    }
    return factored(block);
}

/* Fills `errors`, and returns their sum of squares, which must be what the quantizer reports. */
static double round_trip(weight_type type, const error_costs *costs) {
    quantize_loss loss = {0};
    assert_ok(quantize_rows(type, values[0], ROWS, COLUMNS, costs, encoded, &loss, &error), &error);
    double sum = 0;
    for (uint32_t row = 0; row < PADDED_ROWS; row++) {
        float decoded[PADDED_COLUMNS];
        matrix_read_row(&(matrix){encoded, type, PADDED_ROWS, PADDED_COLUMNS}, row, decoded);
        for (size_t column = 0; column < PADDED_COLUMNS; column++) {
            if (row >= ROWS || column >= COLUMNS) {
                assert_true(decoded[column] == 0);
                continue;
            }
            errors[row][column] = values[row][column] - decoded[column];
            sum += errors[row][column] * errors[row][column];
        }
    }
    assert_true(fabs(sum - loss.squared_error) < 1e-4 * sum);
    return sum;
}

/* For inputs that are stronger by the square root of `importance`, which may be NULL. */
static double output_error(weight_type type, const error_costs *costs, const float *importance) {
    round_trip(type, costs);
    for (size_t row = 0; importance && row < ROWS; row++)
        for (size_t column = 0; column < COLUMNS; column++)
            errors[row][column] *= sqrtf(importance[column]);
    double sum = 0;
    for (size_t i = 0; i < ROWS * TOKENS; i++) {
        double miss = 0;
        for (size_t column = 0; column < COLUMNS; column++)
            miss += errors[i / TOKENS][column] * inputs[i % TOKENS][column];
        sum += miss * miss;
    }
    return sum;
}

static void wider_blocks_leave_less_error(void **state) {
    (void)state;
    for (weight_type type = WEIGHT_Q6; type <= WEIGHT_Q2; type++) {
        double before = output_error(type, NULL, NULL);
        for (uint32_t block = 64; block <= 512; block *= 8) {
            correlation shared = correlate(block);
            double after = output_error(type, &(error_costs){.correlation = &shared}, NULL);
            correlation_free(&shared);
            if (after > 0.7 * before)
                fail_msg("%s, blocks of %u: %g after %g", weight_type_name(type), block, after, before);
            before = after;
        }
    }
}

static void importance_rescales_the_correlation(void **state) {
    (void)state;
    float importance[COLUMNS];
    for (size_t column = 0; column < COLUMNS; column++)
        importance[column] = column % 5 ? 0.25f : 16;
    correlation shared = correlate(256);
    double both = output_error(WEIGHT_Q4, &(error_costs){&shared, importance}, importance);
    assert_true(both < 0.6 * output_error(WEIGHT_Q4, &(error_costs){&shared, NULL}, importance));
    assert_true(both < 0.6 * output_error(WEIGHT_Q4, &(error_costs){NULL, importance}, importance));
    correlation_free(&shared);
}

static void sums_that_no_text_could_give_cost_little(void **state) {
    (void)state;
    const float magnitudes[] = {0, 1e-42f, 1, 0x1p100f};
    double plain = round_trip(WEIGHT_Q4, NULL);
    random_state generator = {2};
    for (size_t i = 0; i < COUNT_OF(magnitudes); i++) {
        for (size_t j = 0; j < COUNT_OF(products); j++)
            products[j] = magnitudes[i] * bell(&generator);
        correlation shared = factored(128);
        assert_true(round_trip(WEIGHT_Q4, &(error_costs){.correlation = &shared}) < 1.5 * plain);
        correlation_free(&shared);
    }
}

static void every_instruction_set_gives_the_same_tiles(void **state) {
    (void)state;
    code_grid grid = code_grid_of(WEIGHT_Q4, true);
    correlation shared = correlate(512);
    float weights[GROUP_SIZE], carried[PADDED_COLUMNS][TILE_ROWS] = {0};
    for (size_t i = 0; i < GROUP_SIZE; i++)
        weights[i] = 1 / (float)(1 + i % 3);
    for (uint32_t column = 0; column < COLUMNS; column += GROUP_SIZE) {
        tile_feedback feedback = {column, products + triangle_row(512, column), shared.order + column,
                                  weights, carried};
        tile_source source = {
            &values[0][column], COLUMNS, TILE_ROWS - 3, min_u64(GROUP_SIZE, COLUMNS - column), weights, &grid,
            &feedback};
        uint64_t first = 0;
        for (size_t i = 0; usable_quantize_kernels(i); i++) {
            loose_tile tile;
            assert_true(usable_quantize_kernels(i)->encode_tile(&source, &tile));
            uint64_t hash = hash_seeded(&tile, sizeof tile, hash_bytes(carried, sizeof carried));
            first = i ? first : hash;
            assert_int_equal(hash, first);
        }
    }
    correlation_free(&shared);
}

static void the_bytes_are_the_same_everywhere(void **state) {
    (void)state;
    correlation shared = correlate(128);
    uint64_t hash = 0;
    for (weight_type type = WEIGHT_Q6; type <= WEIGHT_Q2; type++) {
        round_trip(type, &(error_costs){&shared, shared.squares});
        hash = hash_seeded(encoded, matrix_bytes(type, ROWS, COLUMNS), hash);
    }
    correlation_free(&shared);
    assert_int_equal(hash, 0x04cd3dd54863bfc6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wider_blocks_leave_less_error),
        cmocka_unit_test(importance_rescales_the_correlation),
        cmocka_unit_test(sums_that_no_text_could_give_cost_little),
        cmocka_unit_test(every_instruction_set_gives_the_same_tiles),
        cmocka_unit_test(the_bytes_are_the_same_everywhere),
    };
    return cmocka_run_group_tests(tests, make_data, NULL);
}
