#include "convert/importance.h"

#include <stdlib.h>

#include "container/calibration_reader.h"

/* A rarely chosen expert has noisy statistics, so they are smoothed with a prior worth this many tokens: the
 * layer's statistics for its input, and a uniform one for its inner activations. */
#define PRIOR_TOKENS 32.0f

/* Caps the manifest's heat at the half-life of learned heat, so that real use can outweigh it. */
#define MAX_HEAT_TOKENS 20000.0f

struct importance_matrix {
    calibration_reader *file;
    calibration_facts facts;
    float *sums, *heat;
    correlation *inputs; /* [layers + 1][INPUT_KINDS]; a width of 0 for one that is not needed */
    size_t input_count;
    parallel_job *parallel;
};

static bool scale_heat(importance_matrix *self) {
    const model_desc *desc = self->facts.layout.desc;
    uint64_t count = self->facts.layout.layers[0];
    float tokens = (float)self->facts.tokens, share = tokens > MAX_HEAT_TOKENS ? MAX_HEAT_TOKENS / tokens : 1;
    self->heat = calloc((size_t)desc->layer_count * desc->experts.count + 1, sizeof *self->heat);
    for (uint64_t i = 0; self->heat && i < count; i++)
        self->heat[i] = self->sums[i] * share;
    return self->heat != NULL;
}

static bool load(importance_matrix *self, const char *path, const model_desc *desc, sluice_error *error) {
    self->file = calibration_open(path, desc, error);
    if (!self->file)
        return false;
    self->facts = *calibration_facts_of(self->file);
    self->sums = calibration_sums(self->file);
    self->input_count = ((size_t)desc->layer_count + 1) * INPUT_KINDS;
    self->inputs = calloc(self->input_count, sizeof *self->inputs);
    return (self->inputs && scale_heat(self)) || fail_memory(error);
}

importance_matrix *importance_open(const char *path, const model_desc *desc, sluice_error *error) {
    importance_matrix *self = calloc(1, sizeof *self);
    if (self ? load(self, path, desc, error) : fail_memory(error))
        return self;
    importance_free(self);
    return NULL;
}

void importance_free(importance_matrix *self) {
    if (!self)
        return;
    for (size_t i = 0; self->inputs && i < self->input_count; i++)
        correlation_free(&self->inputs[i]);
    free(self->inputs);
    free(self->heat);
    calibration_close(self->file);
    free(self);
}

const calibration_facts *importance_facts(const importance_matrix *self) {
    return &self->facts;
}

const float *importance_heat(const importance_matrix *self) {
    return self->heat;
}

/* ---- Inputs ---- */

static input_kind input_of(const importance_matrix *self, const piece *part) {
    const model_desc *desc = self->facts.layout.desc;
    if (part->kind == PIECE_TENSOR)
        return input_of_tensor(desc, part->layer, part->role);
    return part->kind == PIECE_SLAB && !is_prediction_layer(desc, part->layer) ? INPUT_FFN : INPUT_KINDS;
}

static correlation *correlation_at(const importance_matrix *self, uint32_t layer, input_kind input) {
    return &self->inputs[min_u64(layer, self->facts.layout.desc->layer_count) * INPUT_KINDS + input];
}

static bool factor_input(void *context, unsigned worker, size_t index, sluice_error *error) {
    (void)worker;
    importance_matrix *self = context;
    correlation *input = &self->inputs[index];
    return (!input->width || correlation_factor(input, self->facts.tokens) || fail_memory(error)) &&
           parallel_job_advance(self->parallel,
                                triangle_row(self->facts.layout.block, input->width) * sizeof(float), error);
}

bool importance_prepare(importance_matrix *self, const piece *pieces, size_t count, weight_type experts,
                        parallel_job *parallel, unsigned threads, sluice_error *error) {
    const calibration_layout *layout = &self->facts.layout;
    uint64_t floats = 0;
    for (const piece *part = pieces; part < pieces + count; part++) {
        input_kind input = input_of(self, part);
        if (input == INPUT_KINDS || !type_heeds_costs(part->kind == PIECE_SLAB ? experts : part->type))
            continue;
        correlation *needed = correlation_at(self, part->layer, input);
        if (needed->width)
            continue;
        *needed = (correlation){.width = input_width(layout->desc, part->layer, input),
                                .block = layout->block,
                                .factors = self->sums + calibration_products_at(layout, part->layer, input)};
        floats += triangle_row(layout->block, needed->width);
    }
    self->parallel = parallel;
    parallel_job_begin_stage(parallel, "factoring", 0, floats * sizeof(float));
    return parallel_job_run(parallel, self->input_count, threads, factor_input, self, error);
}

/* ---- Experts ---- */

/* How much stronger each column is for this expert than for the whole layer. */
static void weigh_input(const importance_matrix *self, const correlation *layer, const float *squares,
                        float tokens, float *importance) {
    for (uint32_t column = 0; column < layer->width; column++) {
        float usual = layer->squares[column] / (float)self->facts.tokens;
        float ratio = (squares[column] / usual + PRIOR_TOKENS) / (tokens + PRIOR_TOKENS);
        importance[column] = ratio < 0.25f ? 0.25f : ratio > 16 ? 16 : ratio;
    }
}

static void weigh_inner(const float *squares, uint32_t width, float tokens, float *importance) {
    double total = 0;
    for (uint32_t column = 0; column < width; column++)
        total += squares[column];
    float prior = (float)(total / width) * PRIOR_TOKENS / (tokens > 1 ? tokens : 1);
    for (uint32_t column = 0; column < width; column++)
        importance[column] = squares[column] + prior;
}

error_costs importance_costs(const importance_matrix *self, const piece *part, uint32_t index, float *room) {
    input_kind input = input_of(self, part);
    if (input == INPUT_KINDS)
        return (error_costs){0};
    const correlation *shared = correlation_at(self, part->layer, input);
    if (part->kind == PIECE_TENSOR)
        return (error_costs){.correlation = shared};

    const model_desc *desc = self->facts.layout.desc;
    const float *squares =
        self->sums + calibration_squares_at(&self->facts.layout, part->layer, part->expert);
    float tokens = self->sums[(size_t)part->layer * desc->experts.count + part->expert];
    if (index == SLAB_DOWN)
        weigh_inner(squares + desc->hidden, desc->experts.width, tokens, room);
    else
        weigh_input(self, shared, squares, tokens, room);
    return (error_costs){.importance = room, .correlation = index == SLAB_DOWN ? NULL : shared};
}
