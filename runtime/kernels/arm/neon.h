/* The vector layer for ARM's 128-bit registers. */
#ifndef RUNTIME_KERNELS_ARM_NEON_H
#define RUNTIME_KERNELS_ARM_NEON_H

#include <arm_neon.h>

enum { LANES = 4, REGISTERS = 32 };

#include "runtime/kernels/vector/types.h"

#include "runtime/kernels/vector/quantized.h"

INLINE vfloat splat(float value) {
    return vdupq_n_f32(value);
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return vfmaq_f32(c, a, b);
}

INLINE vfloat at_least(vfloat value, vfloat low) {
    return vmaxq_f32(value, low);
}

INLINE vfloat at_most(vfloat value, vfloat high) {
    return vminq_f32(value, high);
}

INLINE vfloat larger(vfloat best, vfloat value) {
    return vbslq_f32(vcgtq_f32(value, best), value, best);
}

INLINE float lane_sum(vfloat values) {
    return vaddvq_f32(values);
}

INLINE float lane_max(vfloat values) {
    return vmaxvq_f32(values);
}

INLINE vfloat load_part(const float *from, size_t count, float padding) {
    return (vfloat){count > 0 ? from[0] : padding, count > 1 ? from[1] : padding,
                    count > 2 ? from[2] : padding, padding};
}

INLINE void store_part(float *to, vfloat values, size_t count) {
    UNROLLED_FOR (size_t lane = 0; lane < LANES - 1; lane++)
        if (lane < count)
            to[lane] = values[lane];
}

INLINE vfloat load_f16(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE vfloat splat_f16(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_dup_u16(from)));
}

INLINE vfloat load_bf16(const uint16_t *from) {
    return (vfloat)vshll_n_u16(vld1_u16(from), 16);
}

INLINE vfloat load_u8(const uint8_t *from) {
    uint16x8_t shorts = vmovl_u8(vget_low_u8((uint8x16_t)splat_lane(from)));
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(shorts)));
}

INLINE vfloat load_i8(const int8_t *from) {
    int16x8_t shorts = vmovl_s8(vget_low_s8((int8x16_t)splat_lane(from)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(shorts)));
}

INLINE void store_f16(uint16_t *to, vfloat values) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

INLINE vint look_up(level_table table, vbits indexes) {
    return (vint)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)(indexes & 0x0f0f0f0fU));
}

INLINE void store_i8(int8_t *to, vfloat values) {
    int16x4_t shorts = vmovn_s32(vcvtq_s32_f32(values));
    int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &bytes, LANES);
}

INLINE vint load_pairs(const int8_t *from) {
    /* The first codes of all lanes, and then the second ones. */
    return (vint)vmovl_s8(vtbl1_s8(vld1_s8(from), (int8x8_t){0, 2, 4, 6, 1, 3, 5, 7}));
}

INLINE vint add_pairs(vint sums, vint pairs, const int16_t *factors) {
    int16x8_t codes = (int16x8_t)pairs, both = (int16x8_t)splat_lane(factors);
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sums, vget_low_s16(codes), both, 0), codes, both, 1);
}

/* ARM multiplies signed bytes by signed bytes into 32 bits, which suits every weight type as it is. */
INLINE int code_offset(weight_type type) {
    (void)type;
    return 0;
}

INLINE vint start_sums(const input_group *input, weight_type type) {
    (void)input, (void)type;
    return (vint){0};
}

INLINE vint finish_sums(vint sums, weight_type type) {
    (void)type;
    return sums;
}

#endif
