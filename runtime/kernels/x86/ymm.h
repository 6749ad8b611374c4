/* The vector layer for x86's 256-bit registers. */
#ifndef RUNTIME_KERNELS_X86_YMM_H
#define RUNTIME_KERNELS_X86_YMM_H

#include <immintrin.h>

enum { LANES = 8, REGISTERS = 16 };

#include "runtime/kernels/vector/types.h"

INLINE vfloat splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vfloat at_least(vfloat value, vfloat low) {
    return _mm256_max_ps(low, value);
}

INLINE vfloat at_most(vfloat value, vfloat high) {
    return _mm256_min_ps(high, value);
}

INLINE vfloat larger(vfloat best, vfloat value) {
    return _mm256_max_ps(value, best);
}

INLINE float lane_sum(vfloat values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float lane_max(vfloat values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ps(two, _mm_movehdup_ps(two))[0];
}

INLINE __m256i first_lanes(size_t count) {
    return (__m256i)((vint){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count);
}

INLINE vfloat load_part(const float *from, size_t count, float padding) {
    return _mm256_blendv_ps(splat(padding), _mm256_maskload_ps(from, first_lanes(count)),
                            (vfloat)first_lanes(count));
}

INLINE void store_part(float *to, vfloat values, size_t count) {
    _mm256_maskstore_ps(to, first_lanes(count), values);
}

INLINE vfloat load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE vfloat splat_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_set1_epi16((short)*from));
}

INLINE vfloat load_bf16(const uint16_t *from) {
    return (vfloat)((vbits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)) << 16);
}

INLINE vfloat load_u8(const uint8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

INLINE vfloat load_i8(const int8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

INLINE void store_f16(uint16_t *to, vfloat values) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vint look_up(level_table table, vbits indexes) {
    return (vint)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indexes);
}

INLINE void store_i8(int8_t *to, vfloat values) {
    __m256i whole = _mm256_cvttps_epi32(values);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE vint load_pairs(const int8_t *from) {
    return (vint)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from));
}

INLINE vint add_pairs(vint sums, vint pairs, const int16_t *factors) {
    int32_t both;
    memcpy(&both, factors, sizeof both);
    return sums + (vint)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(both));
}

#endif
