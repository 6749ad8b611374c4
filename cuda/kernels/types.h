/* The weight and cache types that the kernels read, a bit for each. The runtime gives them no others. */
#ifndef CUDA_KERNELS_TYPES_H
#define CUDA_KERNELS_TYPES_H

#include "runtime/backend/steps.h"

#define TYPE_BIT(type, name, bits, zero_steps, parts, levels) | 1 << (type)

enum {
    KERNEL_FLOAT_TYPES = 1 << WEIGHT_F32 | 1 << WEIGHT_BF16,  /* by fetch_weights, in product.cuh */
    KERNEL_QUANTIZED_TYPES = 0 QUANTIZED_TYPES(TYPE_BIT),     /* by tiles.cuh, or it does not compile */
    KERNEL_KV_TYPES = 1 << KV_F16 | 1 << KV_F32 | 1 << KV_Q8, /* by kv_rows.cuh */
};

#endif
