/* The quantizer's kernels for AVX2. */
#include "convert/quantize/tile.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2")))
#define KERNELS QUANTIZE_AVX2
#define CHOOSE(condition, yes, no) _mm256_blendv_ps(no, yes, (__m256)(condition))
#define LESSER _mm256_min_ps
#define GREATER _mm256_max_ps
#include "convert/quantize/all.h"
#endif
