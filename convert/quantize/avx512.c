/* The quantizer's kernels for AVX-512. */
#include "convert/quantize/tile.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f")))
#define KERNELS QUANTIZE_AVX512
#define LESSER _mm512_min_ps
#define GREATER _mm512_max_ps
#include "convert/quantize/all.h"
#endif
