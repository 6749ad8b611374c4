/* All that the kernels ask of a GPU beyond CUDA's own intrinsics. The probe compares it with plain
 * arithmetic.
 *
 * In the matrix instructions, a lane is in quad lane / 4 and has place lane % 4 there. */
#ifndef CUDA_KERNELS_HARDWARE_CUH
#define CUDA_KERNELS_HARDWARE_CUH

#include "cuda/kernels/arguments.h"

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED_BY(count) PRAGMA(unroll count)

/* The block's only shared memory. */
template <class T> DEVICE T &shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return *(T *)dynamic_shared;
}

/* These three need addresses that are aligned to the size of T. */
template <class T> DEVICE T load(const void *address) {
    return *(const T *)address;
}

/* From global memory that this kernel does not write. */
template <class T> DEVICE T load_constant(const void *address) {
    return __ldg((const T *)address);
}

template <class T> DEVICE void store(void *address, T value) {
    *(T *)address = value;
}

enum { SECTOR_BYTES = 32 };

/* Asks the L2 cache for the sector around an address, and does not wait for it. */
DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/* Starts copying 8 or 16 bytes from global to shared memory, or zeros if they are not `wanted`. */
template <class T> DEVICE void start_copy(void *to, const void *from, bool wanted) {
#if __CUDA_ARCH__ >= 800
    uint32_t target = (uint32_t)__cvta_generic_to_shared(to), bytes = wanted ? sizeof(T) : 0;
    size_t source = __cvta_generic_to_global(from);
    if (sizeof(T) == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(bytes)
                     : "memory");
#else
    store(to, wanted ? load_constant<T>(from) : T{});
#endif
}

/* Waits for this thread's copies. Other threads see them after the next barrier. */
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

DEVICE float half_to_float(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE uint16_t float_to_half(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

/* These two take words as pairs of f16. */
DEVICE uint32_t subtract_halves(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* c[16 x 8] += a[16 x 32] b[32 x 8]. A word is the four steps of the sum from 4 * place on, and 16 further on
 * in a[2], a[3] and b1. The row is `quad` in a[0], a[2], c[0] and c[1], and 8 more in the rest. The column is
 * `quad` in b, 2 * place in c[0] and c[2], and the next in c[1] and c[3]. */
DEVICE void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                 "{%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLLED_FOR (int i = 0; i < 4; i++)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                     : "r"(a[i]), "r"(i < 2 ? b0 : b1));
#endif
}

/* c[16 x 8] += a[16 x 16] b[16 x 8] in f16. Likewise, but a word is two steps, and the further ones 8 on. */
DEVICE void mma_half(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                 "{%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLLED_FOR (int i = 0; i < 2; i++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
                     "{%0, %1, %2, %3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

/* Loads four 8 x 8 matrices of f16 from shared memory. Lane 8m + r points at row r of matrix m. Word m
 * receives columns 2 * place and the next of row `quad`, or those rows of that column if TRANSPOSED. */
template <bool TRANSPOSED> DEVICE void load_matrices(uint32_t (&words)[4], const uint16_t *row) {
    uint32_t address = (uint32_t)__cvta_generic_to_shared(row);
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address)
                     : "memory");
}

/* For last_to_arrive, which leaves them zero. Each open device loads a module of its own and launches on one
 * stream, so no two kernels use them at once. */
static __device__ uint32_t arrival_counters[ARRIVAL_COUNTERS];

#endif
