/* Where a GGUF file has a container's matrices. llama.cpp gives every family the same names. */
#ifndef CONVERT_FAMILY_GGUF_MAP_H
#define CONVERT_FAMILY_GGUF_MAP_H

#include "convert/family/tensor_map.h"
#include "convert/source/gguf/gguf.h"

/* As map_tensor and map_expert. Where llama.cpp has several layouts, they give the one that the file has. */
mapped_tensor gguf_map_tensor(const gguf_model *file, const tensor_map *map, uint32_t layer, tensor_role role,
                              uint32_t index);
mapped_tensor gguf_map_expert(const gguf_model *file, const model_desc *desc, expert_part which);

#endif
