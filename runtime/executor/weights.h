/* The trunk's tensors by layer and role, which is how operations name them. */
#ifndef RUNTIME_EXECUTOR_WEIGHTS_H
#define RUNTIME_EXECUTOR_WEIGHTS_H

#include "container/trunk.h"
#include "runtime/executor/operations.h"

typedef struct {
    matrix of[TENSOR_ROLES]; /* all zeros where there is no such tensor */
} tensor_set;

typedef struct {
    tensor_set global; /* embedding, final norm, head and RoPE frequencies */
    tensor_set layers[];
} model_weights;

/* As they lie in the container's mapping. The caller frees it; NULL when out of memory. */
model_weights *weights_bind(const host_trunk *trunk);

/* `layer` may be NO_LAYER. */
static inline const matrix *weights_of(const model_weights *weights, uint32_t layer) {
    return layer == NO_LAYER ? weights->global.of : weights->layers[layer].of;
}

/* NULL for NO_VECTOR, or if the layer has no such tensor. */
static inline const float *vector_in(const matrix *layer, tensor_role role) {
    return role == NO_VECTOR ? NULL : layer[role].data;
}

const float *rope_frequencies(const model_weights *weights, uint32_t layer);

/* The dense FFN or shared expert, of a layer's tensors by role. */
ffn_weights dense_weights(const matrix *layer);

#endif
