#include "convert/family/gguf_map.h"

#include <stdio.h>

/* What follows "blk.N.". A second name serves if the file has that tensor. */
static const char *const NAMES[TENSOR_ROLES][2] = {
    [ROLE_EMBEDDING] = {"token_embd.weight"},
    [ROLE_FINAL_NORM] = {"output_norm.weight", "nextn.shared_head_norm.weight"},
    [ROLE_HEAD] = {"output.weight"},
    [ROLE_MIXER_NORM] = {"attn_norm.weight"},
    [ROLE_FFN_NORM] = {"ffn_norm.weight", "post_attention_norm.weight"},

    [ROLE_QUERY] = {"attn_q.weight"},
    [ROLE_KEY] = {"attn_k.weight"},
    [ROLE_VALUE] = {"attn_v.weight"},
    [ROLE_OUTPUT_GATE] = {"attn_q.weight"},
    [ROLE_OUTPUT] = {"attn_output.weight", "ssm_out.weight"},
    [ROLE_QUERY_BIAS] = {"attn_q.bias"},
    [ROLE_KEY_BIAS] = {"attn_k.bias"},
    [ROLE_VALUE_BIAS] = {"attn_v.bias"},
    [ROLE_OUTPUT_BIAS] = {"attn_output.bias"},
    [ROLE_QUERY_NORM] = {"attn_q_norm.weight"},
    [ROLE_KEY_NORM] = {"attn_k_norm.weight"},
    [ROLE_SINKS] = {"attn_sinks.weight"},

    [ROLE_LATENT_QUERY_DOWN] = {"attn_q_a.weight"},
    [ROLE_LATENT_QUERY_NORM] = {"attn_q_a_norm.weight"},
    [ROLE_LATENT_QUERY] = {"attn_q_b.weight", "attn_q.weight"},
    [ROLE_LATENT_KV_DOWN] = {"attn_kv_a_mqa.weight"},
    [ROLE_LATENT_KV_NORM] = {"attn_kv_a_norm.weight"},
    [ROLE_LATENT_ABSORB] = {"attn_k_b.weight", "attn_kv_b.weight"},
    [ROLE_LATENT_VALUE] = {"attn_v_b.weight", "attn_kv_b.weight"},

    [ROLE_INDEXER_QUERY] = {"indexer.attn_q_b.weight"},
    [ROLE_INDEXER_KEY] = {"indexer.attn_k.weight"},
    [ROLE_INDEXER_KEY_NORM] = {"indexer.k_norm.weight"},
    [ROLE_INDEXER_KEY_NORM_BIAS] = {"indexer.k_norm.bias"},
    [ROLE_INDEXER_WEIGHTS] = {"indexer.proj.weight"},

    [ROLE_DELTA_QKV] = {"attn_qkv.weight"},
    [ROLE_DELTA_CONV] = {"ssm_conv1d.weight"},
    [ROLE_DELTA_GATE] = {"attn_gate.weight"},
    [ROLE_DELTA_BETA] = {"ssm_beta.weight"},
    [ROLE_DELTA_STEP] = {"ssm_alpha.weight"},
    [ROLE_DELTA_STEP_BIAS] = {"ssm_dt.bias"},
    [ROLE_DELTA_LOG_RATE] = {"ssm_a"},
    [ROLE_DELTA_NORM] = {"ssm_norm.weight"},

    [ROLE_FFN_GATE] = {"ffn_gate.weight", "ffn_gate_shexp.weight"},
    [ROLE_FFN_UP] = {"ffn_up.weight", "ffn_up_shexp.weight"},
    [ROLE_FFN_DOWN] = {"ffn_down.weight", "ffn_down_shexp.weight"},
    [ROLE_FFN_GATE_BIAS] = {"ffn_gate.bias"},
    [ROLE_FFN_UP_BIAS] = {"ffn_up.bias"},
    [ROLE_FFN_DOWN_BIAS] = {"ffn_down.bias"},
    [ROLE_SHARED_GATE] = {"ffn_gate_inp_shexp.weight"},

    [ROLE_ROUTER] = {"ffn_gate_inp.weight"},
    [ROLE_ROUTER_BIAS] = {"ffn_gate_inp.bias"},
    [ROLE_SELECTION_BIAS] = {"exp_probs_b.bias"},

    [ROLE_PREDICTION_EMBEDDING_NORM] = {"nextn.enorm.weight"},
    [ROLE_PREDICTION_HIDDEN_NORM] = {"nextn.hnorm.weight"},
    [ROLE_PREDICTION_EMBEDDING] = {"nextn.eh_proj.weight"},
    [ROLE_PREDICTION_HIDDEN] = {"nextn.eh_proj.weight"},
};

/* Tensors that llama.cpp may store end to end, under one name. */
typedef struct {
    const char *name;
    size_t count;
    tensor_role roles[3];
} fusion;

static const fusion FUSIONS[] = {
    {"attn_qkv.weight", 3, {ROLE_QUERY, ROLE_KEY, ROLE_VALUE}},
    {"attn_qkv.bias", 3, {ROLE_QUERY_BIAS, ROLE_KEY_BIAS, ROLE_VALUE_BIAS}},
    {"attn_qkv_gate.weight", 2, {ROLE_DELTA_QKV, ROLE_DELTA_GATE}},
    {"ssm_beta_alpha.weight", 2, {ROLE_DELTA_BETA, ROLE_DELTA_STEP}},
};

/* Names the tensor, and says whether the file has it. */
static bool try_name(const gguf_model *file, uint32_t layer, const char *name, mapped_tensor *mapped) {
    if (layer == NO_LAYER)
        snprintf(mapped->name, sizeof mapped->name, "%s", name);
    else
        snprintf(mapped->name, sizeof mapped->name, "blk.%u.%s", layer, name);
    return stored_list_find(&file->tensors, mapped->name) != NULL;
}

static bool try_fusion(const gguf_model *file, const tensor_map *map, uint32_t layer, tensor_role role,
                       const fusion *fused, mapped_tensor *mapped) {
    size_t place = 0;
    while (place < fused->count && fused->roles[place] != (role == ROLE_OUTPUT_GATE ? ROLE_QUERY : role))
        place++;
    if (place == fused->count || !try_name(file, layer, fused->name, mapped))
        return false;
    selection *outputs = mapped->rank == 1 ? &mapped->view.columns : &mapped->view.rows;
    mapped->shape[0] = 0;
    for (size_t i = 0; i < fused->count; i++) {
        outputs->first += i == place ? mapped->shape[0] : 0;
        mapped->shape[0] += map_tensor(map, layer, fused->roles[i], 0).shape[0];
    }
    return true;
}

/* Ends with the usual name if the file has none of them, so that the error names that. */
static void locate(const gguf_model *file, const tensor_map *map, uint32_t layer, tensor_role role,
                   mapped_tensor *mapped) {
    const char *const *names = NAMES[role];
    if (try_name(file, layer, names[0], mapped) || (names[1] && try_name(file, layer, names[1], mapped)))
        return;
    for (size_t i = 0; i < COUNT_OF(FUSIONS); i++)
        if (try_fusion(file, map, layer, role, &FUSIONS[i], mapped))
            return;
    try_name(file, layer, names[0], mapped);
}

/* Some rows of `count` matrices that lie end to end. */
static void take_from_stack(mapped_tensor *mapped, uint32_t count, uint32_t height, uint32_t columns,
                            selection rows) {
    mapped->rank = 3;
    mapped->shape[0] = count, mapped->shape[1] = height, mapped->shape[2] = columns;
    mapped->view = (source_view){.rows = rows, .columns = range_of(0, columns)};
}

/* RoPE turns element i of a head with element i + half. llama.cpp puts the two side by side. */
static void restore_halves(const attention_desc *attention, tensor_role role, source_view *view) {
    shuffle halves = {.height = 2, .width = attention->head_dim / 2, .unit = 1};
    if (role == ROLE_QUERY || role == ROLE_KEY)
        view->row_order = halves;
    if (role == ROLE_QUERY_BIAS || role == ROLE_KEY_BIAS)
        view->column_order = halves;
}

/* The value heads of one key head are neighbours. llama.cpp deals them out to the key heads in turn. */
static void restore_value_heads(const delta_desc *delta, tensor_role role, source_view *view) {
    uint32_t sharing = delta->value_heads / delta->key_heads, keys = delta->key_heads * delta->key_dim;
    shuffle heads = {0, delta->key_heads, sharing, 1},
            values = {0, delta->key_heads, sharing, delta->value_dim};
    if (role == ROLE_DELTA_QKV || role == ROLE_DELTA_CONV)
        view->row_order = (shuffle){2 * keys, delta->key_heads, sharing, delta->value_dim};
    else if (role == ROLE_DELTA_GATE)
        view->row_order = values;
    else if (role == ROLE_OUTPUT)
        view->column_order = values;
    else if (role == ROLE_DELTA_BETA || role == ROLE_DELTA_STEP)
        view->row_order = heads;
    else if (role == ROLE_DELTA_STEP_BIAS || role == ROLE_DELTA_LOG_RATE)
        view->column_order = heads;
}

/* As the file's shapes are given. */
static mapped_tensor without_outer_ones(mapped_tensor mapped) {
    uint32_t rank = 0;
    for (uint32_t i = 0; i < mapped.rank; i++)
        if (mapped.shape[i] != 1 || i + 1 == mapped.rank)
            mapped.shape[rank++] = mapped.shape[i];
    mapped.rank = rank;
    return mapped;
}

/* Starts from the checkpoint's tensor, and follows what llama.cpp's converter does to it. */
mapped_tensor gguf_map_tensor(const gguf_model *file, const tensor_map *map, uint32_t layer, tensor_role role,
                              uint32_t index) {
    mapped_tensor mapped = map_tensor(map, layer, role, index);
    locate(file, map, layer, role, &mapped);
    mapped.view.addend = 0; /* its norms are folded as a container's are */
    mapped.view.negated_exp = role == ROLE_DELTA_LOG_RATE;
    tensor_shape shape;
    bool is_per_head = role == ROLE_LATENT_ABSORB || role == ROLE_LATENT_VALUE;
    if (is_per_head && !string_ends_with(mapped.name, NAMES[role][1]) &&
        tensor_shape_of(map->desc, layer, role, &shape))
        take_from_stack(&mapped, shape.count, shape.rows, shape.columns,
                        range_of((uint64_t)index * shape.rows, shape.rows));
    if (layer != NO_LAYER && file->architecture->pairs_rope)
        restore_halves(&map->desc->layers[layer].attention, role, &mapped.view);
    if (layer != NO_LAYER && map->desc->layers[layer].mixer == MIXER_DELTA)
        restore_value_heads(&map->desc->layers[layer].delta, role, &mapped.view);
    return without_outer_ones(mapped);
}

mapped_tensor gguf_map_expert(const gguf_model *file, const model_desc *desc, expert_part which) {
    static const char *const names[2][SLAB_MATRICES] = {
        {"ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight"},
        {"ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"}};
    bool down = which.part == SLAB_DOWN;
    uint32_t outputs = down ? desc->hidden : desc->experts.width,
             inputs = down ? desc->experts.width : desc->hidden;
    uint32_t rows = which.bias ? 1 : outputs;
    mapped_tensor mapped = {0};
    bool fused = !down && !which.bias && try_name(file, which.layer, "ffn_gate_up_exps.weight", &mapped);
    if (!fused)
        try_name(file, which.layer, names[which.bias][which.part], &mapped);
    uint32_t height = fused ? 2 * rows : rows, first = fused && which.part == SLAB_UP ? rows : 0;
    take_from_stack(&mapped, desc->experts.count, height, which.bias ? outputs : inputs,
                    range_of((uint64_t)which.expert * height + first, rows));
    return without_outer_ones(mapped);
}
