#include "convert/estimate.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/stopwatch.h"
#include "convert/expert_inputs.h"
#include "convert/quantize.h"
#include "convert/quantize/tile.h"

/* The timed matrix has a band of rows, and one block of so many correlated columns. */
enum { TRIAL_COLUMNS = 256, TRIAL_WEIGHTS = TILE_ROWS * TRIAL_COLUMNS };
enum { TRIAL_PRODUCTS = TRIAL_COLUMNS * (TRIAL_COLUMNS + 1) / 2 };

/* Reading, widening, checking and writing a weight cost about as much as rounding it to q8 so many times. */
static const double HANDLING = 1;

/* ---- The quantizer's needs ---- */

/* In a rotated model, those of a padded input, and of one that routed experts need unfactored too. */
static uint64_t own_factor_bytes(const calibration_layout *layout, uint32_t layer, input_kind input) {
    const model_desc *desc = layout->desc;
    uint32_t width = input_width(desc, layer, input);
    bool is_shared =
        input == INPUT_FFN && desc->layers[layer].ffn == FFN_ROUTED && desc->experts.shared_width;
    return width % GROUP_SIZE || is_shared
               ? triangle_row(layout->block, round_up(width, GROUP_SIZE)) * sizeof(float)
               : 0;
}

uint64_t quantizer_bytes(const calibration_facts *calibration, uint32_t threads) {
    if (!calibration)
        return 0;
    const calibration_layout *layout = &calibration->layout;
    const model_desc *desc = layout->desc;
    if (!desc->rotated)
        return threads * triangle_row(layout->block, layout->block) * sizeof(float);
    uint64_t bytes =
        own_factor_bytes(layout, NO_LAYER, INPUT_HEAD) +
        threads * expert_inputs_bytes(desc, layout->block, desc->experts.count ? calibration->samples : 0);
    for (uint32_t layer = 0; layer < main_layers(desc); layer++)
        for (input_kind input = 0; input < INPUT_HEAD; input++)
            bytes += own_factor_bytes(layout, layer, input);
    return bytes + (desc->experts.count
                        ? layer_samples_bytes(calibration->samples, desc->hidden, experts_per_token(desc))
                        : 0);
}

/* The multiply-adds that a calibration adds to the search. */
typedef struct {
    double factoring, products;
} operation_counts;

static operation_counts count_operations(const conversion_survey *survey,
                                         const calibration_facts *calibration) {
    const model_desc *desc = calibration->layout.desc;
    double hidden = desc->hidden, width = desc->experts.width;
    double block = fmin(calibration->layout.block, hidden),
           inner_block = fmin(calibration->layout.block, width);
    operation_counts counts = {.factoring = (double)calibration->layout.count * block / 3};
    for (weight_type type = 0; type < WEIGHT_TYPES; type++)
        if (type_heeds_costs(type))
            counts.products += (double)survey->weights[type] * fmax(0, block - TRIAL_COLUMNS) / 2;
    for (uint32_t layer = 0; desc->rotated && layer < main_layers(desc); layer++) {
        if (desc->layers[layer].ffn != FFN_ROUTED)
            continue;
        double tokens = fmin((double)calibration->samples * desc->layers[layer].router.top_k,
                             (double)MAX_EXPERT_TOKENS * desc->experts.count);
        counts.factoring +=
            desc->experts.count * (hidden * block * block + width * inner_block * inner_block) / 6;
        counts.products += tokens * (hidden * block / 2 + 2 * hidden * width + width * inner_block / 2);
    }
    return counts;
}

/* ---- This machine's pace ---- */

typedef struct {
    float values[TRIAL_WEIGHTS], encoded[TRIAL_WEIGHTS], products[TRIAL_PRODUCTS];
    correlation inputs;
    weight_type type;
    bool is_calibrated, failed;
} trial;

static void round_weights(void *context) {
    trial *self = context;
    self->failed |= !quantize_rotated_rows(self->type, self->values, TILE_ROWS, TRIAL_COLUMNS,
                                           self->is_calibrated ? &self->inputs : NULL, self->encoded,
                                           &(quantize_loss){0}, NULL);
}

static double seconds_per_weight(trial *self, weight_type type, bool is_calibrated) {
    self->type = type;
    self->is_calibrated = is_calibrated && !self->failed;
    return quickest_seconds(round_weights, self) / TRIAL_WEIGHTS;
}

static void factor_products(void *context) {
    trial *self = context;
    for (size_t i = 0; i < TRIAL_PRODUCTS; i++)
        self->products[i] = 1;
    correlation_free(&self->inputs);
    self->inputs = (correlation){.width = TRIAL_COLUMNS, .block = TRIAL_COLUMNS, .factors = self->products};
    self->failed |= !correlation_factor(&self->inputs, TRIAL_COLUMNS);
}

static void multiply_values(void *context) {
    trial *self = context;
    product_side side = {self->values, 1, GROUP_SIZE};
    memset(self->encoded, 0, sizeof self->encoded);
    best_quantize_kernels()->add_products(&(product_job){self->encoded, GROUP_SIZE, side, side, GROUP_SIZE,
                                                         GROUP_SIZE, TRIAL_WEIGHTS / GROUP_SIZE, false});
}

/* Leaves the trial's inputs factored. */
static double operation_seconds(trial *self, operation_counts counts) {
    return counts.factoring * quickest_seconds(factor_products, self) /
               (TRIAL_PRODUCTS * (TRIAL_COLUMNS / 3.0)) +
           counts.products * quickest_seconds(multiply_values, self) / (TRIAL_WEIGHTS * (double)GROUP_SIZE);
}

bool conversion_seconds(const conversion_survey *survey, const calibration_facts *calibration,
                        double *seconds, sluice_error *error) {
    trial *self = calloc(1, sizeof *self);
    if (!self)
        return fail_memory(error);
    random_state generator = {0};
    for (size_t i = 0; i < TRIAL_WEIGHTS; i++)
        self->values[i] = (float)(random_unit(&generator) - random_unit(&generator));

    double handling = HANDLING * seconds_per_weight(self, WEIGHT_Q8, false);
    *seconds = calibration ? operation_seconds(self, count_operations(survey, calibration)) : 0;
    for (weight_type type = 0; type < WEIGHT_TYPES; type++)
        if (survey->weights[type])
            *seconds +=
                (double)survey->weights[type] * (handling + seconds_per_weight(self, type, calibration));
    bool ok = !self->failed || fail_memory(error);
    correlation_free(&self->inputs);
    free(self);
    return ok;
}
