/* CUDA's language and intrinsics, and cuda/kernels/hardware.cuh, on the CPU. The matrix instructions follow
 * the fragment layouts of the PTX manual. */
#ifndef TESTS_CUDA_EMULATOR_HARDWARE_H
#define TESTS_CUDA_EMULATOR_HARDWARE_H
#define CUDA_KERNELS_HARDWARE_CUH

#include <math.h>
#include <vector>

#include "base/half.h"
#include "cuda/kernels/arguments.h"
#include "tests/cuda/emulator/block.h"

#define DEVICE static inline
#define METHOD
#define UNROLLED_FOR for
#define ROLLED_FOR for
#define UNROLLED_BY(count)
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx (emulator::running->thread)
#define blockIdx (emulator::running->block)
#define blockDim (emulator::running->threads)
#define gridDim (emulator::running->grid)

#define CALLER int line = __builtin_LINE()

struct uint2 {
    uint32_t x, y;
};
struct uint4 {
    uint32_t x, y, z, w;
};
struct float2 {
    float x, y;
};
struct float4 {
    float x, y, z, w;
};

/* ---- Arithmetic ---- */

DEVICE uint32_t min(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

DEVICE uint32_t max(uint32_t a, uint32_t b) {
    return a > b ? a : b;
}

#define __float_as_uint f32_bits
#define __uint_as_float f32_from_bits
#define __popc __builtin_popcount
#define half_to_float f16_to_f32
#define float_to_half f32_to_f16

DEVICE int __float2int_rn(float value) {
    return isnan(value) ? 0 : (int)lrintf(value);
}

DEVICE float __fdividef(float a, float b) {
    return fabsf(b) > 0x1p126f ? a * 0 : a * (1 / b);
}

#define rsqrtf(value) (1 / sqrtf(value))

DEVICE int __dp4a(int a, int b, int sum) {
    return sum + (int8_t)a * (int8_t)b + (int8_t)(a >> 8) * (int8_t)(b >> 8) +
           (int8_t)(a >> 16) * (int8_t)(b >> 16) + (a >> 24) * (b >> 24);
}

/* ---- Memory ---- */

DEVICE void check_alignment(const void *address, size_t bytes) {
    if ((uintptr_t)address % bytes)
        emulator::trap("a misaligned address");
}

DEVICE bool is_shared(const void *address, size_t bytes) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)emulator::running->shared;
    return offset < emulator::running->shared_bytes && offset + bytes <= emulator::running->shared_bytes;
}

template <class T> DEVICE T &shared_memory() {
    if (sizeof(T) > emulator::running->shared_bytes)
        emulator::trap("the launch gives too little shared memory");
    return *(T *)emulator::running->shared;
}

template <class T> DEVICE T load(const void *address) {
    check_alignment(address, sizeof(T));
    T value;
    memcpy(&value, address, sizeof value);
    return value;
}

template <class T> DEVICE T load_constant(const void *address) {
    if (is_shared(address, 1))
        emulator::trap("a global load from shared memory");
    return load<T>(address);
}

template <class T> DEVICE void store(void *address, T value) {
    check_alignment(address, sizeof(T));
    memcpy(address, &value, sizeof value);
}

/* Hardware would forgive a wild address, but it would be a mistake all the same. */
DEVICE void prefetch(const void *address) {
    (void)*(const volatile char *)address;
}

template <class T> DEVICE void start_copy(void *to, const void *from, bool wanted) {
    check_alignment(to, sizeof(T));
    check_alignment(from, sizeof(T));
    if (!is_shared(to, sizeof(T)) || is_shared(from, 1))
        emulator::trap("a copy that is not from global to shared memory");
    emulator::defer_copy(to, wanted ? from : nullptr, sizeof(T));
}

#define finish_copies emulator::complete_copies

DEVICE uint32_t atomicAdd(uint32_t *word, uint32_t more) {
    return (*word += more) - more;
}

DEVICE uint32_t atomicInc(uint32_t *word, uint32_t most) {
    uint32_t before = *word;
    *word = before >= most ? 0 : before + 1;
    return before;
}

/* Blocks run one after another. */
DEVICE void __threadfence() {
}

/* Each device's kernels have a thread of their own. */
static thread_local std::vector<uint32_t> arrival_counters(ARRIVAL_COUNTERS);

/* ---- Instructions of a whole warp or block ---- */

using emulator::lane_words;

DEVICE lane_words &own_words(uint32_t mask = ~0u) {
    if (mask != ~0u)
        emulator::trap("only whole warps are emulated");
    return emulator::running->lanes[threadIdx.x % emulator::LANES];
}

DEVICE void __syncthreads(CALLER) {
    emulator::meet_block(line);
}

DEVICE void __syncwarp(CALLER) {
    emulator::meet_warp([](lane_words *) {}, line);
}

static void exchange_words(lane_words *lanes) {
    for (int lane = 0; lane < emulator::LANES; lane++)
        lanes[lane].out[0] = lanes[lanes[lane].in[1] % emulator::LANES].in[0];
}

template <class T> DEVICE T __shfl_sync(uint32_t mask, T value, uint32_t from, CALLER) {
    static_assert(sizeof(T) == sizeof(uint32_t));
    lane_words &own = own_words(mask);
    memcpy(own.in, &value, sizeof value);
    own.in[1] = from;
    emulator::meet_warp(exchange_words, line);
    memcpy(&value, own.out, sizeof value);
    return value;
}

template <class T> DEVICE T __shfl_xor_sync(uint32_t mask, T value, uint32_t flip, CALLER) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip, line);
}

static void count_votes(lane_words *lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < emulator::LANES; lane++)
        votes |= lanes[lane].in[0] << lane;
    for (int lane = 0; lane < emulator::LANES; lane++)
        lanes[lane].out[0] = votes;
}

DEVICE uint32_t __ballot_sync(uint32_t mask, bool vote, CALLER) {
    lane_words &own = own_words(mask);
    own.in[0] = vote;
    emulator::meet_warp(count_votes, line);
    return own.out[0];
}

DEVICE int widen(int8_t code) {
    return code;
}

DEVICE float widen(uint16_t half) {
    return f16_to_f32(half);
}

/* A lane's words are four of a, two of b and four of c. */
template <class ELEMENT, class SUM> static void multiply_fragments(lane_words *lanes) {
    constexpr int PER_WORD = 4 / sizeof(ELEMENT), DEPTH = 8 * PER_WORD;
    SUM a[16][DEPTH], b[DEPTH][8], sums[16][8] = {};
    for (int lane = 0; lane < emulator::LANES; lane++) {
        ELEMENT words[6][PER_WORD];
        memcpy(words, lanes[lane].in, sizeof words);
        for (int i = 0, k = lane % 4 * PER_WORD; i < PER_WORD; i++, k++) {
            for (int word = 0; word < 4; word++)
                a[lane / 4 + word % 2 * 8][k + word / 2 * DEPTH / 2] = widen(words[word][i]);
            for (int word = 0; word < 2; word++)
                b[k + word * DEPTH / 2][lane / 4] = widen(words[4 + word][i]);
        }
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < DEPTH; k++)
            for (int column = 0; column < 8; column++)
                sums[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < emulator::LANES; lane++) {
        SUM c[4];
        memcpy(c, lanes[lane].in + 6, sizeof c);
        for (int i = 0; i < 4; i++)
            c[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        memcpy(lanes[lane].out, c, sizeof c);
    }
}

template <class ELEMENT, class SUM>
DEVICE void mma(SUM (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, CALLER) {
    lane_words &own = own_words();
    memcpy(own.in, a, sizeof a);
    own.in[4] = b0;
    own.in[5] = b1;
    memcpy(own.in + 6, c, sizeof c);
    emulator::meet_warp(multiply_fragments<ELEMENT, SUM>, line);
    memcpy(c, own.out, sizeof c);
}

#define mma_int8 mma<int8_t, int>
#define mma_half mma<uint16_t, float>

template <bool TRANSPOSED> static void deal_matrices(lane_words *lanes) {
    for (int lane = 0; lane < emulator::LANES; lane++) {
        uint16_t halves[4][2];
        for (int m = 0; m < 4; m++)
            for (int i = 0; i < 2; i++) {
                int row = TRANSPOSED ? lane % 4 * 2 + i : lane / 4;
                int column = TRANSPOSED ? lane / 4 : lane % 4 * 2 + i;
                halves[m][i] = ((const uint16_t *)lanes[8 * m + row].address)[column];
            }
        memcpy(lanes[lane].out, halves, sizeof halves);
    }
}

template <bool TRANSPOSED> DEVICE void load_matrices(uint32_t (&words)[4], const uint16_t *row, CALLER) {
    check_alignment(row, 16);
    if (!is_shared(row, 16))
        emulator::trap("a matrix load from outside shared memory");
    lane_words &own = own_words();
    own.address = row;
    emulator::meet_warp(deal_matrices<TRANSPOSED>, line);
    memcpy(words, own.out, sizeof words);
}

#endif
