/* The correlations of one routed expert's own inputs, in a rotated model.
 *
 * An expert sees a narrow slice of its layer's tokens, and counts for more in some than in others. So its
 * gate and up matrices are fitted to the sampled tokens that chose it, by their routing weights. Its down
 * matrix is fitted to the activations that those tokens give, which are computed here as the gate's and the
 * up's rows go by. */
#ifndef CONVERT_EXPERT_INPUTS_H
#define CONVERT_EXPERT_INPUTS_H

#include "convert/correlation.h"

/* Of an expert that more tokens chose, so many are taken, evenly spread. */
enum { MAX_EXPERT_TOKENS = 4096 };

/* What a calibration's sums say of an expert. */
typedef struct {
    const float *layer_products; /* of the input, over all the text's `tokens` */
    const float *inner_squares;  /* over the `expert_tokens` */
    float tokens, expert_tokens;
} expert_sums;

/* One thread's, for one expert after another. */
typedef struct expert_inputs expert_inputs;

expert_inputs *expert_inputs_new(const model_desc *desc, uint32_t block);
void expert_inputs_free(expert_inputs *self);
/* The most that one holds, when a layer has so many samples. */
uint64_t expert_inputs_bytes(const model_desc *desc, uint32_t block, uint64_t samples);

/* Copies what it needs of the samples, of which there may be none. False when out of memory. */
bool expert_inputs_begin(expert_inputs *self, const layer_samples *samples, uint32_t expert,
                         expert_sums sums);

/* For `count` rows of a matrix, from row `first`. They come in order: the gate's, the up's, and then the
 * down's. The result lasts until the next call. */
const correlation *expert_inputs_for(expert_inputs *self, slab_part part, const float *rows, uint32_t first,
                                     uint32_t count);

#endif
