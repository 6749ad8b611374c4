#include "convert/estimate.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/stopwatch.h"
#include "convert/quantize.h"

/* The timed matrix has a band of rows, and one block of so many correlated columns. */
enum { TRIAL_COLUMNS = 256, TRIAL_WEIGHTS = TILE_ROWS * TRIAL_COLUMNS };
enum { TRIAL_PRODUCTS = TRIAL_COLUMNS * (TRIAL_COLUMNS + 1) / 2 };

/* Reading, widening, checking and writing a weight cost about as much as rounding it to q8 so many times. */
static const double HANDLING = 2;

/* ---- The quantizer's needs ---- */

uint64_t quantizer_bytes(const calibration_facts *calibration, uint32_t threads) {
    if (!calibration)
        return 0;
    uint32_t block = calibration->layout.block;
    return threads * triangle_row(block, block) * sizeof(float);
}

/* The multiply-adds that a calibration adds to plain rounding. */
static double quantizer_operations(const conversion_survey *survey, const calibration_facts *calibration) {
    const calibration_layout *layout = &calibration->layout;
    double block = (double)min_u64(layout->block, layout->desc->hidden);
    double operations = (double)layout->count * block / 3; /* factoring */
    for (weight_type type = 0; type < WEIGHT_TYPES; type++)
        if (type_heeds_costs(type))
            operations += (double)survey->weights[type] * block / 2;
    return operations;
}

/* ---- This machine's pace ---- */

typedef struct {
    float values[TRIAL_WEIGHTS], encoded[TRIAL_WEIGHTS], products[TRIAL_PRODUCTS];
    weight_type type;
    bool failed;
} trial;

static void round_weights(void *context) {
    trial *self = context;
    self->failed |= !quantize_rows(self->type, self->values, TILE_ROWS, TRIAL_COLUMNS, NULL, self->encoded,
                                   &(quantize_loss){0}, NULL);
}

static double seconds_per_weight(trial *self, weight_type type) {
    self->type = type;
    return quickest_seconds(round_weights, self) / TRIAL_WEIGHTS;
}

static void factor_products(void *context) {
    trial *self = context;
    for (size_t i = 0; i < TRIAL_PRODUCTS; i++)
        self->products[i] = 1;
    correlation block = {.width = TRIAL_COLUMNS, .block = TRIAL_COLUMNS, .factors = self->products};
    self->failed |= !correlation_factor(&block, TRIAL_COLUMNS);
    correlation_free(&block);
}

static double seconds_per_operation(trial *self) {
    return quickest_seconds(factor_products, self) / (TRIAL_PRODUCTS * (TRIAL_COLUMNS / 3.0));
}

bool conversion_seconds(const conversion_survey *survey, const calibration_facts *calibration,
                        double *seconds, sluice_error *error) {
    trial *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error);
    random_state generator = {0};
    for (size_t i = 0; i < TRIAL_WEIGHTS; i++)
        self->values[i] = (float)(random_unit(&generator) - random_unit(&generator));

    double handling = HANDLING * seconds_per_weight(self, WEIGHT_Q8);
    *seconds = calibration ? quantizer_operations(survey, calibration) * seconds_per_operation(self) : 0;
    for (weight_type type = 0; type < WEIGHT_TYPES; type++)
        if (survey->weights[type])
            *seconds += (double)survey->weights[type] * (handling + seconds_per_weight(self, type));
    bool ok = !self->failed || fail_memory(error);
    free(self);
    return ok;
}
