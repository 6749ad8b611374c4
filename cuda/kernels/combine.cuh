/* Adding the experts' outputs to the residual. */
#ifndef CUDA_KERNELS_COMBINE_CUH
#define CUDA_KERNELS_COMBINE_CUH

#include "cuda/kernels/eights.cuh"

/* Eight columns of one token. Every lane of the warp must come. */
DEVICE void combine_eight(const combining &c, size_t token, uint32_t column, bool exists) {
    const combine_step &s = c.step;
    uint32_t width = exists ? s.hidden : 0;
    float values[8], sums[8];
    read_eight(s.residual + token * s.hidden, column, width, values);
    read_eight(s.branch + token * s.hidden, column, s.branch ? width : 0, sums);
    UNROLLED_FOR (int i = 0; i < 8; i++)
        sums[i] = s.branch_gates ? gated(sums[i], s.branch_gates[token]) : sums[i];
    UNROLLED_BY(4)
    for (size_t slot = token * s.top_k; slot < (token + 1) * s.top_k; slot++) {
        bool counts = !s.chosen_slabs || !s.chosen_slabs[slot] == s.of_misses;
        float outputs[8];
        read_eight(s.outputs + slot * s.hidden, column, counts ? width : 0, outputs);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            sums[i] += s.weights[slot] * outputs[i];
    }
    UNROLLED_FOR (int i = 0; i < 8; i++)
        values[i] += s.scale * sums[i];
    write_eight(s.residual + token * s.hidden, column, width, values);
    hand_off(c.next, token, column, s.hidden, values, exists);
}

/* The grid is tokens by pieces of a row. */
DEVICE void run_combine_experts(const combining &c) {
    combine_eight(c, blockIdx.x, (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8, true);
}

#endif
