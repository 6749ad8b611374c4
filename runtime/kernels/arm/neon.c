/* NEON as every 64-bit ARM processor has it, without dot products. */
#include "runtime/kernels/tables.h"

#ifdef __aarch64__
#define TARGET "+simd"
#include "runtime/kernels/arm/neon.h"

#include "runtime/kernels/vector/all.h"

/* Two products fit in 16 bits for every type, and four unless the levels span a byte. */
INLINE vint add_octet(vint sums, octet codes, const int8_t *inputs, weight_type type) {
    int8x16_t a = (int8x16_t)codes.first, x = (int8x16_t)splat_lane(inputs);
    int8x16_t b = (int8x16_t)codes.second, y = (int8x16_t)splat_lane(inputs + LANE_BYTES);
    int16x8_t low = vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(x)), vget_low_s8(b), vget_low_s8(y));
    int16x8_t high = vmlal_high_s8(vmull_high_s8(a, x), b, y);
    if (spans_byte(type))
        return sums + vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
    return vpadalq_s16(sums, vpaddq_s16(low, high));
}

void fill_neon(cpu_kernels *kernels) {
    fill_all(kernels);
}
#endif
