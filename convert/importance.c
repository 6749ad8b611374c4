#include "convert/importance.h"

#include <stdlib.h>

#include "container/calibration_reader.h"
#include "convert/expert_inputs.h"

/* A rarely chosen expert has noisy statistics, so they are smoothed with a prior worth this many tokens: the
 * layer's statistics for its input, and a uniform one for its inner activations. */
#define PRIOR_TOKENS 32.0f

/* Caps the manifest's heat at the half-life of learned heat, so that real use can outweigh it. */
#define MAX_HEAT_TOKENS 20000.0f

typedef struct {
    float *importance;     /* of an unrotated expert's columns */
    expert_inputs *expert; /* of a rotated one... */
    const piece *slab;     /* ...which is this */
} worker_state;

struct importance_matrix {
    calibration_reader *file;
    calibration_facts facts;
    float *sums, *heat;
    correlation *inputs; /* [layers + 1][INPUT_KINDS]; a width of 0 for one that is not needed */
    size_t input_count;
    parallel_job *parallel;
    worker_state workers[MAX_WORKERS];

    os_mutex *lock; /* guards the samples, which are those of the layer that was last asked for */
    layer_samples samples;
    uint32_t sampled_layer;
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
    self->lock = os_mutex_new();
    self->sampled_layer = NO_LAYER;
    return (self->inputs && self->lock && scale_heat(self)) || fail_memory(error);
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
    for (worker_state *worker = self->workers; worker < self->workers + MAX_WORKERS; worker++) {
        free(worker->importance);
        expert_inputs_free(worker->expert);
    }
    layer_samples_free(&self->samples);
    os_mutex_free(self->lock);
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

/* A rotated model's experts need their layer's sums as they are. */
static bool factor(const importance_matrix *self, correlation *input, size_t index) {
    const model_desc *desc = self->facts.layout.desc;
    if (!desc->rotated)
        return correlation_factor(input, self->facts.tokens);
    bool feeds_experts =
        index % INPUT_KINDS == INPUT_FFN && desc->layers[index / INPUT_KINDS].ffn == FFN_ROUTED;
    return correlation_rotate_and_factor(input, self->facts.tokens, feeds_experts);
}

static bool factor_input(void *context, unsigned worker, size_t index, sluice_error *error) {
    (void)worker;
    importance_matrix *self = context;
    correlation *input = &self->inputs[index];
    uint64_t bytes = triangle_row(self->facts.layout.block, input->width) * sizeof(float);
    return (!input->width || factor(self, input, index) || fail_memory(error)) &&
           parallel_job_advance(self->parallel, bytes, error);
}

bool importance_prepare(importance_matrix *self, const piece *pieces, size_t count,
                        const weight_type experts[SLAB_MATRICES], parallel_job *parallel, unsigned threads,
                        sluice_error *error) {
    const calibration_layout *layout = &self->facts.layout;
    uint64_t floats = 0;
    /* A rotated model's experts each factor their own. */
    bool slabs_need_it = !layout->desc->rotated &&
                         (type_heeds_costs(experts[SLAB_GATE]) || type_heeds_costs(experts[SLAB_UP]));
    for (const piece *part = pieces; part < pieces + count; part++) {
        input_kind input = input_of(self, part);
        if (input == INPUT_KINDS ||
            !(part->kind == PIECE_SLAB ? slabs_need_it : type_heeds_costs(part->type)))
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

static expert_sums sums_of(const importance_matrix *self, const piece *slab) {
    const calibration_layout *layout = &self->facts.layout;
    return (expert_sums){
        .layer_products = self->sums + calibration_products_at(layout, slab->layer, INPUT_FFN),
        .inner_squares =
            self->sums + calibration_squares_at(layout, slab->layer, slab->expert) + layout->desc->hidden,
        .tokens = (float)self->facts.tokens,
        .expert_tokens = self->sums[(size_t)slab->layer * layout->desc->experts.count + slab->expert]};
}

static bool unrotated_costs(const importance_matrix *self, worker_state *worker, const matrix_slot *slot,
                            error_costs *costs, sluice_error *error) {
    const model_desc *desc = self->facts.layout.desc;
    if (!worker->importance)
        worker->importance = malloc(max_u64(desc->hidden, desc->experts.width) * sizeof(float));
    if (!worker->importance)
        return fail_memory(error);
    expert_sums sums = sums_of(self, slot->piece);
    costs->importance = worker->importance;
    if (slot->index == SLAB_DOWN) {
        weigh_inner(sums.inner_squares, desc->experts.width, sums.expert_tokens, worker->importance);
        return true;
    }
    costs->correlation = correlation_at(self, slot->piece->layer, INPUT_FFN);
    weigh_input(self, costs->correlation, sums.inner_squares - desc->hidden, sums.expert_tokens,
                worker->importance);
    return true;
}

/* Workers take slabs in order, so a layer is seldom read twice. */
static bool begin_expert(importance_matrix *self, expert_inputs *expert, const piece *slab,
                         sluice_error *error) {
    os_mutex_lock(self->lock);
    if (self->sampled_layer != slab->layer) {
        layer_samples_free(&self->samples);
        self->sampled_layer =
            calibration_read_samples(self->file, slab->layer, &self->samples, error) ? slab->layer : NO_LAYER;
    }
    bool ok = self->sampled_layer == slab->layer &&
              (expert_inputs_begin(expert, &self->samples, slab->expert, sums_of(self, slab)) ||
               fail_memory(error));
    os_mutex_unlock(self->lock);
    return ok;
}

static bool rotated_costs(importance_matrix *self, worker_state *worker, const matrix_slot *slot,
                          const row_run *run, error_costs *costs, sluice_error *error) {
    if (!worker->expert)
        worker->expert = expert_inputs_new(self->facts.layout.desc, self->facts.layout.block);
    if (!worker->expert)
        return fail_memory(error);
    if (worker->slab != slot->piece && !begin_expert(self, worker->expert, slot->piece, error))
        return false;
    worker->slab = slot->piece;
    costs->correlation = expert_inputs_for(worker->expert, slot->index, run->values, run->first, run->count);
    return true;
}

bool importance_costs(importance_matrix *self, const matrix_slot *slot, const row_run *run,
                      error_costs *costs, sluice_error *error) {
    *costs = (error_costs){0};
    input_kind input = input_of(self, slot->piece);
    if (input == INPUT_KINDS || !type_heeds_costs(slot->type))
        return true;
    if (slot->piece->kind == PIECE_TENSOR) {
        costs->correlation = correlation_at(self, slot->piece->layer, input);
        return true;
    }
    worker_state *worker = &self->workers[run->worker];
    return self->facts.layout.desc->rotated ? rotated_costs(self, worker, slot, run, costs, error)
                                            : unrotated_costs(self, worker, slot, costs, error);
}
