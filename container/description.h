/* A model as blocks and their options, with no trace of the family that it came from.
 *
 *   x = embedding[token] * embedding_scale
 *   for each layer:  x += residual_scale * mixer(rms_norm(x));  x += residual_scale * ffn(rms_norm(x))
 *   logits = head(rms_norm(x)) * logit_scale
 *
 * A prediction layer guesses the token after the next one, from the output h of a final norm and the token
 * that follows it:
 *
 *   x = W_embedding . rms_norm(embedding[token] * embedding_scale) + W_hidden . rms_norm(h)
 *   one layer as above, and then the head with that layer's own final norm
 *
 * Each layer has its own settings. Those of a block that it does not use mean nothing, and are not stored:
 * a description that was read from a container has zeros there. */
#ifndef CONTAINER_DESCRIPTION_H
#define CONTAINER_DESCRIPTION_H

#include "sluice/common.h"

enum { MAX_LAYERS = 1024, MAX_EXPERTS = 4096, MAX_TOP_K = 64, MAX_HEAD_DIM = 1024, MAX_CONV_WIDTH = 16 };
enum { MAX_STREAMS = 8, MAX_PREDICTION_LAYERS = 8 };

/* The frequencies are a tensor, so every kind of RoPE scaling is folded away by the converter. */
typedef struct {
    uint32_t dims;    /* how many dimensions of a head rotate; even */
    bool interleaved; /* pairs are (2i, 2i+1), not (i, i + dims/2) */
    float gain;       /* multiplies cosine and sine */
} rope_desc;

typedef enum { QK_NORM_NONE, QK_NORM_PER_HEAD, QK_NORM_ALL_HEADS } qk_norm_kind;

/* Grouped-query attention. The first rope.dims of each head rotate. */
typedef struct {
    uint32_t heads, kv_heads, head_dim;
    float scale; /* multiplies the scores */
    qk_norm_kind qk_norm;
    bool qkv_bias, out_bias;
    bool gated; /* the heads' output is multiplied by the sigmoid of a projection of the input */
    bool sinks; /* each head has one more logit in its softmax, with no value */
} attention_desc;

/* Latent attention. A query head is qk_nope_dim values and then rope.dims that rotate. */
typedef struct {
    uint32_t heads, qk_nope_dim, value_dim, kv_rank;
    uint32_t query_rank; /* 0 when queries come straight from the input */
    float scale, norm_eps;
} latent_desc;

/* Picks the top_k positions that latent attention sees; top_k is 0 where it sees them all.
 * score = sum over heads of weight * relu(query . key). The first rope.dims of each rotate. */
typedef struct {
    uint32_t heads, head_dim, top_k;
    bool rope_interleaved;
    float norm_eps;
} indexer_desc;

/* Gated delta net. Value head j uses key head j / (value_heads / key_heads). */
typedef struct {
    uint32_t key_heads, value_heads, key_dim, value_dim, conv_width;
} delta_desc;

typedef struct {
    uint32_t width;
    bool bias;
} dense_desc;

typedef enum { SCORING_SOFTMAX, SCORING_SIGMOID } scoring_kind;

/* Scores the experts, takes the best top_k, and weights them by their scores times `scale`. */
typedef struct {
    uint32_t top_k;
    scoring_kind scoring;
    bool bias;           /* added to the logits */
    bool selection_bias; /* added to the scores for choosing, but not for weighting */
    bool renormalize;    /* the chosen scores are divided by their sum */
    float scale;
    uint32_t groups, top_groups; /* choose within the groups whose best two sum highest; 1 and 1 for all */
} router_desc;

/* silu(gate) * up, or with a limit: g * sigmoid(sharpness * g) * (clamp(up, limit) + 1), where
 * g = min(gate, limit). */
typedef struct {
    float limit; /* 0 for the plain form */
    float sharpness;
} activation_desc;

typedef struct {
    uint32_t count, width;
    bool bias;
    activation_desc activation; /* of routed experts; dense and shared ones are always plain */
    uint32_t shared_width;      /* 0 without a shared expert */
    bool shared_gated;          /* its output is multiplied by the sigmoid of a projection of the input */
} experts_desc;

/* Hyper-connections, which a residual of several streams has in place of `x +=`: each block reads a weighted
 * sum of the streams, and adds its output to each with a weight. They come in two forms. The Sinkhorn form
 * weights whole streams, and also mixes them. The gated form weights each channel. */
typedef struct {
    uint32_t sinkhorn_iterations; /* 0 in the gated form, like the next two */
    float eps;
    bool weighted_head; /* the head reads a weighted sum too, and not the streams' mean */
    uint32_t gate_rank; /* 0 in the Sinkhorn form */
} hyper_desc;

typedef enum { MIXER_ATTENTION, MIXER_LATENT, MIXER_DELTA } mixer_kind;
typedef enum { FFN_DENSE, FFN_ROUTED } ffn_kind;

typedef struct {
    mixer_kind mixer;
    ffn_kind ffn;
    uint32_t window;      /* attention sees this many positions, its own included; 0 for all */
    bool has_indexer;     /* without one, a latent layer with indexer.top_k reuses the latest selection */
    bool has_frequencies; /* it has a ROLE_ROPE_FREQUENCIES tensor of its own, and ignores the model's */
    rope_desc rope;       /* of grouped-query and latent attention */
    attention_desc attention;
    latent_desc latent;
    indexer_desc indexer; /* of latent attention, with or without has_indexer */
    delta_desc delta;
    dense_desc dense;
    router_desc router;
} layer_desc;

/* About 160 KB, so keep it off the stack. */
typedef struct {
    char family[64]; /* for people only */
    uint32_t hidden, vocab, context, layer_count;
    uint32_t prediction_layers; /* the last so many of layer_count predict tokens after the next */
    uint32_t streams;           /* the residual is this many vectors of `hidden` */
    float norm_eps, embedding_scale, residual_scale, logit_scale;
    bool tied_head;       /* the embedding serves as the head */
    bool rotated;         /* every quantized matrix is, as container/rotation.h says; spares are not */
    experts_desc experts; /* the same in every routed layer, since all slabs share a layout */
    hyper_desc hyper;     /* all zeros with one stream */
    layer_desc layers[MAX_LAYERS];
} model_desc;

/* The layers that compute the next token's logits: all but the prediction layers. */
static inline uint32_t main_layers(const model_desc *desc) {
    return desc->layer_count - desc->prediction_layers;
}

static inline bool is_prediction_layer(const model_desc *desc, uint32_t layer) {
    return layer >= main_layers(desc) && layer < desc->layer_count;
}

/* Leaves the main model. */
static inline void drop_prediction_layers(model_desc *desc) {
    desc->layer_count = main_layers(desc);
    desc->prediction_layers = 0;
}

/* The largest router.top_k of any routed layer; 0 in a dense model. */
uint32_t experts_per_token(const model_desc *desc);
/* Their sum over the main layers. */
uint64_t choices_per_token(const model_desc *desc);

/* rope.dims of the layers that use the model's frequencies; 0 if none does. */
uint32_t shared_rope_dims(const model_desc *desc);

/* After this, no size that derives from the description overflows, no width exceeds 2^24, and no
 * option contradicts another. */
bool description_validate(const model_desc *desc, sluice_error *error);

/* How many numbers a layer remembers of each token. A latent layer's keys are its indexer's. */
uint64_t cached_key_width(const layer_desc *layer);
uint64_t cached_value_width(const layer_desc *layer);

/* The earliest version of the format that can store the description. */
uint32_t description_format(const model_desc *desc);

/* Deterministic JSON, which the caller frees. */
char *description_to_json(const model_desc *desc, sluice_error *error);
/* Validates too. */
bool description_from_json(const char *text, size_t size, model_desc *desc, sluice_error *error);

#endif
