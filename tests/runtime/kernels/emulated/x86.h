/* Included ahead of runtime/kernels/ to run its AVX-512 and AVX-VNNI kernels on any processor with AVX2.
 * SIMDe stands in for the instructions, and the processor claims to have them. */
#ifndef TESTS_RUNTIME_KERNELS_EMULATED_X86_H
#define TESTS_RUNTIME_KERNELS_EMULATED_X86_H

#include <cpuid.h>
#include <immintrin.h>

#define EMULATED_TARGET "avx2,fma,f16c"
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define __get_cpuid_count(leaf, subleaf, a, b, c, d)                                                         \
    ((void)(leaf), (void)(subleaf), *(a) = *(b) = *(c) = *(d) = ~0U)
#define _xgetbv(index) ~0ULL
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

/* What SIMDe 0.7 lacks, as the same operation on each half. */
typedef union {
    simde__m512 floats;
    simde__m512i ints;
    __m256 float_halves[2];
    __m256i int_halves[2];
} split_vector;

#define LOW_HALF(values) (((split_vector){.floats = (values)}).float_halves[0])
#define HIGH_HALF(values) (((split_vector){.floats = (values)}).float_halves[1])
#define WIDEN(widen, low, high) ((split_vector){.int_halves = {(__m256i)widen(low), (__m256i)widen(high)}})
#define WIDEN_SHORTS(widen, shorts)                                                                          \
    WIDEN(widen, _mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1))

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#undef _mm512_mask_loadu_ps
#undef _mm512_mask_storeu_ps
#define _mm512_cvtph_ps(shorts) WIDEN_SHORTS(_mm256_cvtph_ps, shorts).floats
#define _mm512_cvtps_ph(values, mode)                                                                        \
    _mm256_set_m128i(_mm256_cvtps_ph(HIGH_HALF(values), mode), _mm256_cvtps_ph(LOW_HALF(values), mode))
#define _mm512_cvtepu16_epi32(shorts) WIDEN_SHORTS(_mm256_cvtepu16_epi32, shorts).ints
#define _mm512_cvtepu8_epi32(bytes) WIDEN(_mm256_cvtepu8_epi32, bytes, _mm_srli_si128(bytes, 8)).ints
#define _mm512_cvtepi8_epi32(bytes) WIDEN(_mm256_cvtepi8_epi32, bytes, _mm_srli_si128(bytes, 8)).ints
#define _mm512_reduce_add_ps(values) emulated_reduce(values, 0)
#define _mm512_reduce_max_ps(values) emulated_reduce(values, 1)
#define _mm512_mask_loadu_ps emulated_masked_load
#define _mm512_mask_storeu_ps emulated_masked_store

static inline float emulated_reduce(simde__m512 values, int maximum) {
    for (int width = 8; width > 0; width /= 2)
        for (int lane = 0; lane < width; lane++) {
            float a = values[lane], b = values[lane + width];
            values[lane] = !maximum ? a + b : a > b ? a : b;
        }
    return values[0];
}

static inline simde__m512 emulated_masked_load(simde__m512 values, unsigned mask, const float *from) {
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            values[lane] = from[lane];
    return values;
}

static inline void emulated_masked_store(float *to, unsigned mask, simde__m512 values) {
    for (int lane = 0; lane < 16; lane++)
        if (mask >> lane & 1)
            to[lane] = values[lane];
}

#endif
