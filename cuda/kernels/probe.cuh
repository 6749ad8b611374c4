/* One warp tries everything in hardware.cuh against plain arithmetic. */
#ifndef CUDA_KERNELS_PROBE_CUH
#define CUDA_KERNELS_PROBE_CUH

#include "cuda/kernels/common.cuh"

/* Small numbers of both signs, with no symmetry that could hide a wrong layout. */
DEVICE int sample(uint32_t line, uint32_t step) {
    return (int)((line * 37 + step + 1) * (line + step * 11 + 5) * 2654435761u >> 24) - 128;
}

DEVICE uint32_t four_samples(uint32_t line, uint32_t step) {
    uint32_t word = 0;
    for (uint32_t i = 0; i < 4; i++)
        word |= (uint32_t)(sample(line, step + i) & 255) << 8 * i;
    return word;
}

DEVICE uint32_t two_samples(uint32_t line, uint32_t step) {
    return pack_halves((float)sample(line, step), (float)sample(line, step + 1));
}

/* The rows of a are lines 0 to 15, and the columns of b the lines after them. */
DEVICE int plain_product(uint32_t i, uint32_t depth) {
    int sum = (int)i;
    ROLLED_FOR (uint32_t step = 0; step < depth; step++)
        sum += sample(lane_index() / 4 + i / 2 * 8, step) * sample(16 + lane_index() % 4 * 2 + i % 2, step);
    return sum;
}

DEVICE bool products_agree() {
    uint32_t quad = lane_index() / 4, place = lane_index() % 4, bytes[4], halves[4];
    UNROLLED_FOR (uint32_t i = 0; i < 4; i++) {
        bytes[i] = four_samples(quad + i % 2 * 8, 4 * place + i / 2 * 16);
        halves[i] = two_samples(quad + i % 2 * 8, 2 * place + i / 2 * 8);
    }
    int integers[4] = {0, 1, 2, 3};
    float floats[4] = {0, 1, 2, 3};
    mma_int8(integers, bytes, four_samples(16 + quad, 4 * place), four_samples(16 + quad, 4 * place + 16));
    mma_half(floats, halves, two_samples(16 + quad, 2 * place), two_samples(16 + quad, 2 * place + 8));
    bool agree = true;
    UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
        agree &= integers[i] == plain_product(i, 32) && fabsf(floats[i] - (float)plain_product(i, 16)) < 0.5f;
    return agree;
}

DEVICE bool matrix_loads_agree(probe_space &space) {
    for (uint32_t i = lane_index(); i < 256; i += WARP)
        space.halves[i / 16][i % 16] = (uint16_t)i;
    __syncthreads();
    uint32_t plain[4], transposed[4], quad = lane_index() / 4, pair = lane_index() % 4 * 2;
    load_matrices<false>(plain, &space.halves[lane_index() % 16][lane_index() / 16 * 8]);
    load_matrices<true>(transposed, &space.halves[lane_index() % 16][lane_index() / 16 * 8]);
    bool agree = true;
    UNROLLED_FOR (uint32_t m = 0; m < 4; m++) {
        uint32_t corner = m % 2 * 128 + m / 2 * 8, across = corner + quad * 16 + pair,
                 down = corner + pair * 16 + quad;
        agree &= plain[m] == (across | (across + 1) << 16) && transposed[m] == (down | (down + 16) << 16);
    }
    return agree;
}

static __device__ const uint4 PROBE_WORDS = {1, 2, 3, 4};

DEVICE bool copies_agree(probe_space &space) {
    uint32_t *own = space.copied[lane_index()];
    bool wanted = lane_index() % 2, agree = true;
    for (uint32_t i = 0; i < 8; i++)
        own[i] = 9;
    __syncthreads();
    prefetch(&PROBE_WORDS);
    start_copy<uint4>(own, &PROBE_WORDS, wanted);
    start_copy<uint2>(own + 4, &PROBE_WORDS, wanted);
    finish_copies();
    __syncthreads();
    for (uint32_t i = 0; i < 8; i++)
        agree &= own[i] == (i >= 6 ? 9 : wanted ? i % 4 + 1 : 0);
    return agree;
}

/* Halves from 2048 on are 2 apart, and a tie goes to the even one. */
DEVICE bool halves_agree() {
    uint32_t lane = lane_index(), steps = lane / 2 + (lane % 4 == 3);
    return float_to_half((float)(2048 + lane)) == 0x6800 + steps &&
           half_to_float((uint16_t)(0x8000 + lane)) == (float)lane * -0x1p-24f;
}

DEVICE bool pairs_agree() {
    auto own = [](uint32_t step) { return (float)sample(lane_index(), step); };
    uint32_t a = two_samples(lane_index(), 0), b = two_samples(lane_index(), 2);
    return subtract_halves(a, b) == pack_halves(own(0) - own(2), own(1) - own(3)) &&
           multiply_halves(a, b) == pack_halves(own(0) * own(2), own(1) * own(3));
}

DEVICE void run_probe(const probing &p) {
    probe_space &space = shared_memory<probe_space>();
    bool agree = products_agree();
    agree &= matrix_loads_agree(space);
    agree &= copies_agree(space);
    agree &= halves_agree();
    agree &= pairs_agree();
    uint32_t votes = __ballot_sync(ALL_LANES, agree);
    if (lane_index() == 0)
        *p.verdict = votes == ALL_LANES ? p.passed : 0;
}

#endif
