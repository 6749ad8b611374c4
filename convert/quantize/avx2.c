/* The quantizer's kernels for AVX2. */
#include "convert/quantize/tile.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2")))
#define KERNELS QUANTIZE_AVX2
#define LESSER _mm256_min_ps
#define GREATER _mm256_max_ps
#include "convert/quantize/all.h"
#endif
