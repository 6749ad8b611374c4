/* AVX-512 with VNNI: the vector layer for 512-bit registers, where a vector spans a tile's rows. */
#include "runtime/kernels/tables.h"

#ifdef __x86_64__
#define TARGET "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni"
#include <immintrin.h>

enum { LANES = 16, REGISTERS = 32 };

#include "runtime/kernels/vector/types.h"

#include "runtime/kernels/vector/all.h"
#include "runtime/kernels/x86/vnni.h"

INLINE vfloat splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vfloat at_least(vfloat value, vfloat low) {
    return _mm512_max_ps(low, value);
}

INLINE vfloat at_most(vfloat value, vfloat high) {
    return _mm512_min_ps(high, value);
}

INLINE vfloat larger(vfloat best, vfloat value) {
    return _mm512_max_ps(value, best);
}

INLINE float lane_sum(vfloat values) {
    return _mm512_reduce_add_ps(values);
}

INLINE float lane_max(vfloat values) {
    return _mm512_reduce_max_ps(values);
}

INLINE __mmask16 first_lanes(size_t count) {
    return (__mmask16)((1U << count) - 1);
}

INLINE vfloat load_part(const float *from, size_t count, float padding) {
    return _mm512_mask_loadu_ps(splat(padding), first_lanes(count), from);
}

INLINE void store_part(float *to, vfloat values, size_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), values);
}

INLINE vfloat load_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

INLINE vfloat splat_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_set1_epi16((short)*from));
}

INLINE vfloat load_bf16(const uint16_t *from) {
    return (vfloat)((vbits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}

INLINE vfloat load_u8(const uint8_t *from) {
    return __builtin_convertvector((vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)), vfloat);
}

INLINE vfloat load_i8(const int8_t *from) {
    return __builtin_convertvector((vint)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)), vfloat);
}

INLINE void store_f16(uint16_t *to, vfloat values) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vint look_up(level_table table, vbits indexes) {
    return (vint)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indexes);
}

INLINE void store_i8(int8_t *to, vfloat values) {
    _mm_storeu_si128((void *)to, _mm512_cvtsepi32_epi8((__m512i) __builtin_convertvector(values, vint)));
}

INLINE vint load_pairs(const int8_t *from) {
    return (vint)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)from));
}

INLINE vint add_pairs(vint sums, vint pairs, const int16_t *factors) {
    return (vint)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, (__m512i)splat_lane(factors));
}

INLINE vint dpbusd(vint sums, vint codes, vint inputs) {
    return (vint)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

void fill_avx512(cpu_kernels *kernels) {
    fill_all(kernels);
}
#endif
