#include "runtime/executor/weights.h"

#include <stdlib.h>

static void bind_set(tensor_set *tensors, const host_trunk *trunk, uint32_t layer) {
    for (tensor_role role = 0; role < TENSOR_ROLES; role++)
        tensors->of[role] = trunk_matrix(trunk, layer, role);
}

model_weights *weights_bind(const host_trunk *trunk) {
    const model_desc *desc = container_description(trunk->file);
    uint32_t count = desc->layer_count;
    model_weights *weights = malloc(sizeof *weights + count * sizeof *weights->layers);
    if (!weights)
        return NULL;
    bind_set(&weights->global, trunk, NO_LAYER);
    for (uint32_t layer = 0; layer < count; layer++)
        bind_set(&weights->layers[layer], trunk, layer);
    /* A prediction layer puts the model's head behind its own final norm. */
    for (uint32_t layer = main_layers(desc); layer < count; layer++) {
        weights->layers[layer].of[ROLE_HEAD] = weights->global.of[ROLE_HEAD];
        weights->layers[layer].of[ROLE_EMBEDDING] = weights->global.of[ROLE_EMBEDDING];
    }
    return weights;
}

const float *rope_frequencies(const model_weights *weights, uint32_t layer) {
    const float *own = weights->layers[layer].of[ROLE_ROPE_FREQUENCIES].data;
    return own ? own : weights->global.of[ROLE_ROPE_FREQUENCIES].data;
}

ffn_weights dense_weights(const matrix *layer) {
    return (ffn_weights){
        .parts = {layer[ROLE_FFN_GATE], layer[ROLE_FFN_UP], layer[ROLE_FFN_DOWN]},
        .biases = {layer[ROLE_FFN_GATE_BIAS].data, layer[ROLE_FFN_UP_BIAS].data,
                   layer[ROLE_FFN_DOWN_BIAS].data},
    };
}
