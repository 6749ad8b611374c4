/* config.json from GGUF's metadata. Values are only copied here: the family's recipe judges them. */
#include <math.h>
#include <string.h>

#include "convert/source/gguf/gguf.h"

/* Settings that mean the same in every architecture that has them. */
static const gguf_alias SETTINGS[] = {
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"hidden_activation", "hidden_act"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.indexer.head_count", "index_n_heads"},
    {"attention.indexer.key_length", "index_head_dim"},
    {"attention.indexer.top_k", "index_topk"},
    {"leading_dense_block_count", "first_k_dense_replace"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"nextn_predict_layers", "num_nextn_predict_layers"},
    {0},
};

/* Any other value of these would change the model in a way that no block offers. */
static const struct {
    const char *key;
    double harmless;
} REFUSED_SETTINGS[] = {
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.rope_pattern", NAN},
    {"attention.temperature_scale", 0},
    {"rope.scaling.attn_factor", 1},
    {"rope.scaling.yarn_ext_factor", 1},
};

static bool has_tensor(const gguf_model *model, const char *name) {
    return stored_list_find(&model->tensors, name) != NULL;
}

/* 0 for anything but a count, which the recipe then refuses under the config's name for it. */
static json_int_t count_in(const json_t *value) {
    json_int_t count = json_integer_value(value);
    return count > 0 && count <= INT32_MAX ? count : 0;
}

static json_int_t count_of(const gguf_model *model, const char *key) {
    return count_in(gguf_setting(model, key));
}

/* Takes over the members, which are NULL if memory ran out. */
static bool put_settings(json_t *config, json_t *members, sluice_error *error) {
    return json_object_update_new(config, members) == 0 || fail_memory(error);
}

static bool copy(const gguf_model *model, const gguf_alias *aliases, json_t *config, sluice_error *error) {
    return gguf_copy_settings(model, model->architecture->name, aliases, config, error);
}

/* Turns a flag for each layer, if the metadata has them, into a name for each main layer. */
static bool put_layer_kinds(const json_t *flags, const char *key, const char *yes, const char *no,
                            json_t *config, sluice_error *error) {
    size_t layers = min_u64(json_array_size(flags), count_in(json_member(config, "num_hidden_layers")));
    json_t *kinds = flags ? json_array() : NULL;
    for (size_t i = 0; i < layers; i++) {
        const json_t *flag = json_array_get(flags, i);
        kinds = json_with_item(kinds, json_string(json_is_true(flag) || json_integer_value(flag) ? yes : no));
    }
    return !flags || put_setting(config, key, kinds, error);
}

/* ---- Architectures ---- */

static bool finish_llama(const gguf_model *model, json_t *config, sluice_error *error) {
    return put_setting(config, "mlp_bias", json_boolean(has_tensor(model, "blk.0.ffn_up.bias")), error);
}

static bool finish_granite(const gguf_model *model, json_t *config, sluice_error *error) {
    static const gguf_alias multipliers[] = {{"attention.scale", "attention_multiplier"},
                                             {"embedding_scale", "embedding_multiplier"},
                                             {"residual_scale", "residual_multiplier"},
                                             {"logit_scale", "logits_scaling"},
                                             {0}};
    return copy(model, multipliers, config, error);
}

static bool finish_gpt_oss(const gguf_model *model, json_t *config, sluice_error *error) {
    static const gguf_alias window[] = {{"attention.sliding_window", "sliding_window"}, {0}};
    json_t *rope = json_member(config, "rope_parameters");
    return copy(model, window, config, error) &&
           (json_member(rope, "truncate") || put_setting(rope, "truncate", json_false(), error));
}

static bool finish_glm4(const gguf_model *model, json_t *config, sluice_error *error) {
    return put_setting(config, "use_qk_norm", json_boolean(has_tensor(model, "blk.0.attn_q_norm.weight")),
                       error);
}

/* Early files of GLM-4.7-Flash name no scoring function, but only sigmoid scores have a bias. */
static bool scores_by_sigmoid(const gguf_model *model, const json_t *config) {
    enum { SIGMOID = 2 };
    char bias[48];
    snprintf(bias, sizeof bias, "blk.%d.exp_probs_b.bias",
             (int)count_in(json_member(config, "first_k_dense_replace")));
    json_int_t function = count_of(model, "expert_gating_func");
    return function ? function == SIGMOID : has_tensor(model, bias);
}

/* Newer files describe the cache as one head's, and the model's own heads under keys that end in _mla. */
static bool finish_latent(const gguf_model *model, json_t *config, sluice_error *error) {
    bool is_newer = gguf_setting(model, "attention.key_length_mla");
    json_int_t key = count_of(model, is_newer ? "attention.key_length_mla" : "attention.key_length");
    json_int_t value = count_of(model, is_newer ? "attention.value_length_mla" : "attention.value_length");
    json_int_t rope = count_of(model, "rope.dimension_count"),
               heads = count_of(model, "attention.head_count");
    json_object_del(config, "head_dim");
    return put_settings(config,
                        json_pack("{sI sI sI sI ss}", "qk_nope_head_dim", key - rope, "qk_rope_head_dim",
                                  rope, "v_head_dim", value, "num_key_value_heads", heads, "scoring_func",
                                  scores_by_sigmoid(model, config) ? "sigmoid" : "softmax"),
                        error);
}

/* Early files lack DeepSeek-V3's groups of experts and Kimi-K2's YaRN setting. The two are told by their
 * sizes. */
static bool finish_deepseek(const gguf_model *model, json_t *config, sluice_error *error) {
    json_int_t experts = count_of(model, "embedding_length") == 7168 ? count_of(model, "expert_count") : 0;
    json_t *rope = json_member(config, "rope_parameters");
    if (experts == 256 && !gguf_setting(model, "expert_group_count") &&
        !put_settings(config, json_pack("{si si}", "n_group", 8, "topk_group", 4), error))
        return false;
    if (experts == 384 && !json_member(rope, "beta_fast") &&
        !put_setting(rope, "beta_fast", json_real(1), error))
        return false;
    return finish_latent(model, config, error);
}

/* Early files do not say which layers have an indexer. llama.cpp tells GLM-5.2, which shares them, by its
 * context. */
static bool finish_indexed(const gguf_model *model, json_t *config, sluice_error *error) {
    const json_t *flags = gguf_setting(model, "attention.indexer.types");
    bool is_glm_5_2 = !flags && count_of(model, "context_length") >= 1 << 20;
    return finish_latent(model, config, error) &&
           put_layer_kinds(flags, "indexer_types", "full", "shared", config, error) &&
           (!is_glm_5_2 ||
            put_settings(config, json_pack("{si si}", "index_topk_freq", 4, "index_skip_topk_offset", 3),
                         error));
}

static bool finish_delta(const gguf_model *model, json_t *config, sluice_error *error) {
    static const gguf_alias sizes[] = {{"ssm.conv_kernel", "linear_conv_kernel_dim"},
                                       {"ssm.state_size", "linear_key_head_dim"},
                                       {"ssm.group_count", "linear_num_key_heads"},
                                       {"ssm.time_step_rank", "linear_num_value_heads"},
                                       {"full_attention_interval", "full_attention_interval"},
                                       {"nextn_predict_layers", "mtp_num_hidden_layers"},
                                       {0}};
    json_int_t heads = count_of(model, "ssm.time_step_rank");
    json_int_t value_dim = heads ? count_of(model, "ssm.inner_size") / heads : 0;
    return copy(model, sizes, config, error) &&
           put_setting(config, "linear_value_head_dim", json_integer(value_dim), error) &&
           put_layer_kinds(gguf_setting(model, "attention.recurrent_layers"), "layer_types",
                           "linear_attention", "full_attention", config, error);
}

#define MODEL(type, more) "{\"model_type\": \"" type "\"" more "}"
#define SIGMOID_DEFAULTS                                                                                     \
    ", \"first_k_dense_replace\": 0, \"n_group\": 1, \"topk_group\": 1, \"norm_topk_prob\": false, "         \
    "\"routed_scaling_factor\": 1.0, \"num_nextn_predict_layers\": 0"
#define LATENT_DEFAULTS SIGMOID_DEFAULTS ", \"q_lora_rank\": null"

/* A name may have one row with experts and one without. */
static const gguf_architecture ARCHITECTURES[] = {
    {"deepseek2", MODEL("deepseek_v3", LATENT_DEFAULTS), "n_routed_experts", .finish = finish_deepseek},
    {"glm-dsa", MODEL("glm_moe_dsa", LATENT_DEFAULTS), "n_routed_experts", .finish = finish_indexed},
    {"glm4moe", MODEL("glm4_moe", SIGMOID_DEFAULTS), "n_routed_experts", .finish = finish_glm4},
    {"gpt-oss", MODEL("gpt_oss", ""), "num_local_experts", .finish = finish_gpt_oss},
    {"granitemoe", MODEL("granitemoe", ""), "num_local_experts", .pairs_rope = true,
     .finish = finish_granite},
    {"llama", MODEL("llama", ""), .pairs_rope = true, .finish = finish_llama},
    {"llama", MODEL("mixtral", ""), "num_local_experts", .pairs_rope = true},
    {"olmoe", MODEL("olmoe", ""), .expert_count = "num_experts"},
    {"qwen2", .assumed = MODEL("qwen2", "")},
    {"qwen3", .assumed = MODEL("qwen3", "")},
    {"qwen35", MODEL("qwen3_5_text", ""), .finish = finish_delta},
    {"qwen35moe", MODEL("qwen3_5_moe_text", ""), "num_experts", .finish = finish_delta},
    {"qwen3moe", MODEL("qwen3_moe", ", \"norm_topk_prob\": true"), .expert_count = "num_experts"},
};

const gguf_architecture *gguf_find_architecture(const gguf_model *model, sluice_error *error) {
    const char *name = json_string_value(json_member(model->header.metadata, "general.architecture"));
    char key[MAX_GGUF_NAME + 1], known[256] = "";
    snprintf(key, sizeof key, "%s.expert_count", name ? name : "");
    bool has_experts = count_in(json_member(model->header.metadata, key));
    const gguf_architecture *found = NULL;
    for (const gguf_architecture *row = ARCHITECTURES; row < ARCHITECTURES + COUNT_OF(ARCHITECTURES); row++) {
        if (name && strcmp(name, row->name) == 0 && (!found || has_experts))
            found = row;
        size_t used = strlen(known);
        if (!string_ends_with(known, row->name))
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", row->name);
    }
    if (!found)
        error_set(error, SLUICE_E_UNSUPPORTED, "the architecture \"%.64s\" is not supported; these are: %s",
                  name ? name : "", known);
    return found;
}

/* ---- The whole ---- */

static bool refuse_setting(const char *key, sluice_error *error) {
    return fail(
        error, SLUICE_E_UNSUPPORTED,
        "its setting %s is not supported, and the model would be wrong without it; see docs/gguf.md for "
        "what is",
        key);
}

static bool check_supported(const gguf_model *model, sluice_error *error) {
    static const char rotated[] = "prism.hadamard.version";
    for (size_t i = 0; i < COUNT_OF(REFUSED_SETTINGS); i++) {
        const json_t *value = gguf_setting(model, REFUSED_SETTINGS[i].key);
        if (value && (json_is_true(value) ? 1 : json_number_value(value)) != REFUSED_SETTINGS[i].harmless)
            return refuse_setting(REFUSED_SETTINGS[i].key, error);
    }
    return !json_member(model->header.metadata, rotated) || refuse_setting(rotated, error);
}

/* What the metadata leaves to the list of tensors, or counts in another way. */
static bool add_structure(const gguf_model *model, json_t *config, sluice_error *error) {
    const stored_tensor *embedding = stored_list_find(&model->tensors, "token_embd.weight");
    if (!embedding)
        return fail(error, SLUICE_E_FORMAT,
                    "it has no token_embd.weight, so it is no whole model; give the file "
                    "that holds the weights, not an adapter or a vocabulary");
    const gguf_alias experts[] = {{"expert_count", model->architecture->expert_count}, {0}};
    json_int_t layers = count_of(model, "block_count") - count_of(model, "nextn_predict_layers");
    bool has_bias = has_tensor(model, "blk.0.attn_q.bias") || has_tensor(model, "blk.0.attn_qkv.bias");
    return (!experts->setting || copy(model, experts, config, error)) &&
           put_settings(config,
                        json_pack("{sI sI sb sb}", "num_hidden_layers", layers, "vocab_size",
                                  (json_int_t)min_u64(embedding->rows, INT64_MAX), "attention_bias", has_bias,
                                  "tie_word_embeddings", !has_tensor(model, "output.weight")),
                        error);
}

bool gguf_make_config(const gguf_model *model, byte_buffer *text, sluice_error *error) {
    const gguf_architecture *architecture = model->architecture;
    json_t *config = json_from(architecture->assumed);
    bool ok = (config || fail_memory(error)) && check_supported(model, error) &&
              copy(model, SETTINGS, config, error) && add_structure(model, config, error) &&
              gguf_add_rope(model, config, error) &&
              (!architecture->finish || architecture->finish(model, config, error));
    if (ok)
        json_append(text, config, GGUF_JSON_STYLE);
    json_decref(config);
    return ok;
}
