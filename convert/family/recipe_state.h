/* The inside of a recipe, which recipe.c fills from the config and bind.c from the checkpoint. */
#ifndef CONVERT_FAMILY_RECIPE_STATE_H
#define CONVERT_FAMILY_RECIPE_STATE_H

#include "convert/family/recipe.h"

struct recipe {
    model_desc desc;
    float frequencies[MAX_HEAD_DIM / 2];
    tensor_map map;
    uint32_t offered_layers;  /* the prediction layers that the config counts in its family's way */
    uint32_t appended_layers; /* those that a checkpoint of any family may number after the main ones */

    const checkpoint *source;
    const struct gguf_model *gguf; /* NULL unless the source is one */
    bool only_head_is_stored;      /* of a tied pair */
    bool *zero_biases;             /* for each source tensor, whether it is a bias that can be left out */
    const expert_scheme *schemes[MAX_LAYERS];
    const source_tensor **spares;
    size_t spare_count;
};

#endif
