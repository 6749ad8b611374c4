#include "container/schema.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"
#include "base/error.h"

/* With these limits no width passes 2^24, and a whole container stays below 2^63 bytes. */
enum {
    MAX_HIDDEN = 1 << 17,
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 4096,
    MAX_SINKHORN_ITERATIONS = 256,
    MAX_VOCAB = 1 << 24,
    MAX_CONTEXT = 1 << 24
};

#define FIELD(type, name, as) .key = #name, .kind = (as), .offset = offsetof(type, name)
#define COUNT(type, name, limit)                                                                             \
    { FIELD(type, name, FIELD_COUNT), .most = (limit) }
#define REAL(type, name)                                                                                     \
    { FIELD(type, name, FIELD_REAL) }
#define FLAG(type, name)                                                                                     \
    { FIELD(type, name, FIELD_FLAG), .most = 1 }
#define CHOICE(type, name, names)                                                                            \
    { FIELD(type, name, FIELD_CHOICE), .most = COUNT_OF(names) - 1, .choices = (names) }

_Static_assert(sizeof(mixer_kind) == sizeof(uint32_t), "choices are accessed as uint32_t");

static const char *const QK_NORMS[] = {"none", "per_head", "all_heads"};
static const char *const SCORINGS[] = {"softmax", "sigmoid"};
static const char *const MIXERS[] = {"attention", "latent", "delta"};
static const char *const FFNS[] = {"dense", "routed"};

const schema_field MODEL_FIELDS[] = {
    COUNT(model_desc, hidden, MAX_HIDDEN),
    COUNT(model_desc, vocab, MAX_VOCAB),
    COUNT(model_desc, context, MAX_CONTEXT),
    REAL(model_desc, norm_eps),
    REAL(model_desc, embedding_scale),
    REAL(model_desc, residual_scale),
    REAL(model_desc, logit_scale),
    FLAG(model_desc, tied_head),
    {FIELD(model_desc, prediction_layers, FIELD_COUNT), .most = MAX_PREDICTION_LAYERS, .later = true},
    {FIELD(model_desc, streams, FIELD_COUNT), .most = MAX_STREAMS, .later = true, .absent = 1},
    {FIELD(model_desc, rotated, FIELD_FLAG), .most = 1, .later = true},
    {0},
};

const schema_field LAYER_FIELDS[] = {
    CHOICE(layer_desc, mixer, MIXERS),
    CHOICE(layer_desc, ffn, FFNS),
    COUNT(layer_desc, window, MAX_CONTEXT),
    {.key = "indexer", .kind = FIELD_FLAG, .most = 1, .offset = offsetof(layer_desc, has_indexer)},
    {.key = "frequencies",
     .kind = FIELD_FLAG,
     .most = 1,
     .offset = offsetof(layer_desc, has_frequencies),
     .later = true},
    {0},
};

static const schema_field ROPE_FIELDS[] = {
    COUNT(rope_desc, dims, MAX_HEAD_DIM),
    FLAG(rope_desc, interleaved),
    REAL(rope_desc, gain),
    {0},
};

static const schema_field ATTENTION_FIELDS[] = {
    COUNT(attention_desc, heads, MAX_HEADS),
    COUNT(attention_desc, kv_heads, MAX_HEADS),
    COUNT(attention_desc, head_dim, MAX_HEAD_DIM),
    REAL(attention_desc, scale),
    CHOICE(attention_desc, qk_norm, QK_NORMS),
    FLAG(attention_desc, qkv_bias),
    FLAG(attention_desc, out_bias),
    FLAG(attention_desc, gated),
    FLAG(attention_desc, sinks),
    {0},
};

static const schema_field LATENT_FIELDS[] = {
    COUNT(latent_desc, heads, MAX_HEADS),
    {.key = "plain_dim",
     .kind = FIELD_COUNT,
     .most = MAX_HEAD_DIM,
     .offset = offsetof(latent_desc, qk_nope_dim)},
    COUNT(latent_desc, value_dim, MAX_HEAD_DIM),
    COUNT(latent_desc, kv_rank, MAX_HEAD_DIM),
    COUNT(latent_desc, query_rank, MAX_HIDDEN),
    REAL(latent_desc, scale),
    REAL(latent_desc, norm_eps),
    {0},
};

static const schema_field INDEXER_FIELDS[] = {
    COUNT(indexer_desc, heads, MAX_HEADS),
    COUNT(indexer_desc, head_dim, MAX_HEAD_DIM),
    COUNT(indexer_desc, top_k, MAX_CONTEXT),
    FLAG(indexer_desc, rope_interleaved),
    REAL(indexer_desc, norm_eps),
    {0},
};

static const schema_field DELTA_FIELDS[] = {
    COUNT(delta_desc, key_heads, MAX_HEADS),       COUNT(delta_desc, value_heads, MAX_HEADS),
    COUNT(delta_desc, key_dim, MAX_HEAD_DIM),      COUNT(delta_desc, value_dim, MAX_HEAD_DIM),
    COUNT(delta_desc, conv_width, MAX_CONV_WIDTH), {0},
};

static const schema_field DENSE_FIELDS[] = {
    COUNT(dense_desc, width, MAX_WIDTH),
    FLAG(dense_desc, bias),
    {0},
};

static const schema_field ROUTER_FIELDS[] = {
    COUNT(router_desc, top_k, MAX_TOP_K),
    CHOICE(router_desc, scoring, SCORINGS),
    FLAG(router_desc, bias),
    FLAG(router_desc, selection_bias),
    FLAG(router_desc, renormalize),
    REAL(router_desc, scale),
    COUNT(router_desc, groups, MAX_EXPERTS),
    COUNT(router_desc, top_groups, MAX_EXPERTS),
    {0},
};

static const schema_field EXPERTS_FIELDS[] = {
    COUNT(experts_desc, count, MAX_EXPERTS),
    COUNT(experts_desc, width, MAX_WIDTH),
    FLAG(experts_desc, bias),
    COUNT(experts_desc, shared_width, MAX_WIDTH),
    FLAG(experts_desc, shared_gated),
    {0},
};

static const schema_field ACTIVATION_FIELDS[] = {
    REAL(activation_desc, limit),
    REAL(activation_desc, sharpness),
    {0},
};

static const schema_field HYPER_FIELDS[] = {
    COUNT(hyper_desc, sinkhorn_iterations, MAX_SINKHORN_ITERATIONS),
    REAL(hyper_desc, eps),
    FLAG(hyper_desc, weighted_head),
    COUNT(hyper_desc, gate_rank, MAX_HIDDEN),
    {0},
};

static bool uses_rope(const layer_desc *layer) {
    return layer->mixer != MIXER_DELTA;
}

static bool uses_attention(const layer_desc *layer) {
    return layer->mixer == MIXER_ATTENTION;
}

static bool uses_latent(const layer_desc *layer) {
    return layer->mixer == MIXER_LATENT;
}

static bool uses_delta(const layer_desc *layer) {
    return layer->mixer == MIXER_DELTA;
}

static bool uses_dense(const layer_desc *layer) {
    return layer->ffn == FFN_DENSE;
}

static bool uses_router(const layer_desc *layer) {
    return layer->ffn == FFN_ROUTED;
}

const schema_block LAYER_BLOCKS[] = {
    {"rope", offsetof(layer_desc, rope), ROPE_FIELDS, uses_rope},
    {"attention", offsetof(layer_desc, attention), ATTENTION_FIELDS, uses_attention},
    {"latent", offsetof(layer_desc, latent), LATENT_FIELDS, uses_latent},
    {"indexer", offsetof(layer_desc, indexer), INDEXER_FIELDS, uses_latent},
    {"delta", offsetof(layer_desc, delta), DELTA_FIELDS, uses_delta},
    {"dense", offsetof(layer_desc, dense), DENSE_FIELDS, uses_dense},
    {"router", offsetof(layer_desc, router), ROUTER_FIELDS, uses_router},
    {0},
};

const schema_block MODEL_BLOCKS[] = {
    {"experts", offsetof(model_desc, experts), EXPERTS_FIELDS, NULL},
    {"activation", offsetof(model_desc, experts.activation), ACTIVATION_FIELDS, NULL},
    {"hyper", offsetof(model_desc, hyper), HYPER_FIELDS, NULL},
    {0},
};

const void *usual_block(const schema_block *block, const model_desc *desc) {
    static const layer_desc BLANK;
    for (uint32_t layer = 0; layer < desc->layer_count; layer++)
        if (block->is_used(&desc->layers[layer]))
            return block_in(block, &desc->layers[layer]);
    return block_in(block, &BLANK);
}

double field_get(const schema_field *field, const void *record) {
    const void *place = (const char *)record + field->offset;
    if (field->kind == FIELD_REAL)
        return *(const float *)place;
    if (field->kind == FIELD_FLAG)
        return *(const bool *)place;
    return *(const uint32_t *)place;
}

void field_set(const schema_field *field, void *record, double value) {
    void *place = (char *)record + field->offset;
    if (field->kind == FIELD_REAL)
        *(float *)place = (float)value;
    else if (field->kind == FIELD_FLAG)
        *(bool *)place = value != 0;
    else
        *(uint32_t *)place = (uint32_t)value;
}

bool fields_equal(const schema_field *fields, const void *a, const void *b) {
    while (fields->key && field_get(fields, a) == field_get(fields, b))
        fields++;
    return !fields->key;
}

void copy_fields(const schema_field *fields, void *to, const void *from) {
    for (const schema_field *field = fields; field->key; field++)
        field_set(field, to, field_get(field, from));
}

bool field_check(const schema_field *field, const char *block, double value, sluice_error *error) {
    bool real = field->kind == FIELD_REAL;
    if (!(value >= 0 && value <= FLT_MAX) || (!real && value != floor(value)))
        return fail(error, SLUICE_E_FORMAT, "%s.%s is %g, but must be a %s number that is not negative",
                    block, field->key, value, real ? "finite" : "whole");
    if (!real && value > field->most)
        return fail(error, SLUICE_E_LIMIT, "%s.%s is %.0f, past the limit of %u", block, field->key, value,
                    field->most);
    return true;
}
