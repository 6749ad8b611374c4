/* Each expert has moving averages of its use, from the last token alone to the last few hundred. Its
 * chance is a blend of them. Models differ in how much the recent past matters, and so do layers, so each
 * layer fits its own blend as it goes: online expectation-maximization of a mixture. */
#include "runtime/store/forecast.h"

#include <math.h>
#include <stdlib.h>

enum { AVERAGES = 5 };

/* The share of each average that one token replaces. */
static const float STEPS[AVERAGES] = {1.0F, 0.3F, 0.06F, 0.015F, 0.003F};
/* A blend's learning rate, and the share of it that is spread evenly, so that no weight can reach zero. */
static const float BLEND_STEP = 0.016F, BLEND_FLOOR = 0.03F;

/* How many tokens the initial estimate counts as, without and with heat. */
static const float BLANK_TOKENS = 4, SEEDED_TOKENS = 48;
/* A pass counts as no more tokens than this, so that a long prompt does not erase the history. */
static const float MAX_PASS_TOKENS = 64;
static const float MIN_CHANCE = 1e-6F;

typedef struct {
    float blend[AVERAGES];
    float evidence; /* in tokens */
} layer_state;

struct forecast {
    routing_shape shape;
    float *uses;    /* [layers, AVERAGES, experts], so that the loops over experts take vectors */
    float *chances; /* by key */
    layer_state *layers;
};

static float *uses_of(const forecast *self, uint32_t layer, int average) {
    return self->uses + ((size_t)layer * AVERAGES + average) * self->shape.experts;
}

/* An expert's averages lie `stride` apart. */
static inline float blended(const float *blend, const float *uses, size_t stride) {
    float chance = 0;
#pragma GCC unroll AVERAGES
    for (int average = 0; average < AVERAGES; average++)
        chance += blend[average] * uses[average * stride];
    return chance;
}

static void blend_layer(forecast *self, uint32_t layer) {
    const float *uses = uses_of(self, layer, 0), *blend = self->layers[layer].blend;
    size_t experts = self->shape.experts;
    float *chances = self->chances + layer * experts;
#pragma omp simd
    for (size_t expert = 0; expert < experts; expert++) {
        float chance = blended(blend, uses + expert, experts);
        chance = chance < MIN_CHANCE ? MIN_CHANCE : chance;
        chances[expert] = chance > 1 ? 1 : chance;
    }
}

/* `heat` is the layer's own, or NULL. */
static void start_layer(forecast *self, uint32_t layer, const float *heat) {
    uint32_t experts = self->shape.experts;
    double total = 0;
    for (uint32_t expert = 0; heat && expert < experts; expert++)
        total += heat[expert];
    for (uint32_t expert = 0; expert < experts; expert++) {
        double share = heat && total > 0 ? heat[expert] / total : 1.0 / experts;
        for (int average = 0; average < AVERAGES; average++)
            uses_of(self, layer, average)[expert] = fminf(share * self->shape.top_k, 1);
    }
    for (int average = 0; average < AVERAGES; average++)
        self->layers[layer].blend[average] = 1.0F / AVERAGES;
    self->layers[layer].evidence = total > 0 ? SEEDED_TOKENS : BLANK_TOKENS;
    blend_layer(self, layer);
}

forecast *forecast_new(routing_shape shape) {
    forecast *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->shape = shape;
    self->uses = calloc(routing_keys(shape), AVERAGES * sizeof *self->uses);
    self->chances = calloc(routing_keys(shape), sizeof *self->chances);
    self->layers = calloc(shape.layers, sizeof *self->layers);
    if (!self->uses || !self->chances || !self->layers) {
        forecast_free(self);
        return NULL;
    }
    for (uint32_t layer = 0; layer < shape.layers; layer++)
        start_layer(self, layer, NULL);
    return self;
}

void forecast_free(forecast *self) {
    if (!self)
        return;
    free(self->uses);
    free(self->chances);
    free(self->layers);
    free(self);
}

void forecast_seed(forecast *self, const float *heat) {
    for (uint32_t layer = 0; layer < self->shape.layers; layer++)
        start_layer(self, layer, heat + (size_t)layer * self->shape.experts);
}

/* One EM step: moves each blend weight towards the share of this pass's choices that its average
 * predicted. */
static void fit_blend(layer_state *state, const float *uses, size_t experts, const expert_demand *demands,
                      size_t count) {
    float credit[AVERAGES] = {0}, total = 0;
    for (size_t i = 0; i < count; i++) {
        const float *past = uses + demands[i].expert;
        float chance = blended(state->blend, past, experts);
        if (chance < MIN_CHANCE)
            continue;
        for (int average = 0; average < AVERAGES; average++)
            credit[average] += state->blend[average] * past[average * experts] / chance * demands[i].tokens;
        total += demands[i].tokens;
    }
    for (int average = 0; total > 0 && average < AVERAGES; average++) {
        float target = (1 - BLEND_FLOOR) * credit[average] / total + BLEND_FLOOR / AVERAGES;
        state->blend[average] += BLEND_STEP * (target - state->blend[average]);
    }
}

static void fade(float *uses, size_t count, float kept) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        float use = uses[i] * kept;
        uses[i] = use < MIN_CHANCE ? 0 : use; /* denormals are slow */
    }
}

void forecast_observe(forecast *self, uint32_t layer, const expert_demand *demands, size_t count,
                      pass_shape pass) {
    layer_state *state = &self->layers[layer];
    if (pass.phase == PHASE_DECODE)
        fit_blend(state, uses_of(self, layer, 0), self->shape.experts, demands, count);

    float tokens = fminf((float)pass.rows, MAX_PASS_TOKENS);
    state->evidence += tokens;
    for (int average = 0; average < AVERAGES; average++) {
        /* Until there are enough tokens to fill its window, an average is their plain mean. */
        float step = fmaxf(1 - powf(1 - STEPS[average], tokens), tokens / state->evidence);
        float *uses = uses_of(self, layer, average);
        fade(uses, self->shape.experts, 1 - step);
        for (size_t i = 0; i < count; i++)
            uses[demands[i].expert] += step * demands[i].tokens / pass.rows;
    }
    blend_layer(self, layer);
}

const float *forecast_chances(const forecast *self) {
    return self->chances;
}
