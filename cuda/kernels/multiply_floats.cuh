/* A run of rows against f32 or bf16 weights, in full precision. A thread sums four tokens by four rows. */
#ifndef CUDA_KERNELS_MULTIPLY_FLOATS_CUH
#define CUDA_KERNELS_MULTIPLY_FLOATS_CUH

#include "cuda/kernels/product.cuh"

DEVICE void add_staged(const floats_space &space, uint32_t token, uint32_t row, float (&sums)[4][4]) {
    UNROLLED_BY(8)
    for (int column = 0; column < FLOATS_DEPTH; column++) {
        float inputs[4], weights[4];
        unpack(load<float4>(&space.inputs[column][token]), inputs);
        unpack(load<float4>(&space.weights[column][row]), weights);
        UNROLLED_FOR (int i = 0; i < 16; i++)
            sums[i / 4][i % 4] += inputs[i / 4] * weights[i % 4];
    }
}

DEVICE void run_multiply_floats(const product &p) {
    floats_space &space = shared_memory<floats_space>();
    expert_group run = run_of(p);
    if (!run.count)
        return;
    product_part part = part_in(p, part_index(p, blockIdx.x), run.slab);
    const matrix &weights = part.what.weights;
    uint32_t first_row = (blockIdx.x - part.first_block) * FLOATS_ROWS;
    uint32_t own_token = threadIdx.x / 16 * 4, own_row = threadIdx.x % 16 * 4;

    /* A quad stages one line of each side, and fetches the next piece while this one is summed. */
    uint32_t line = threadIdx.x / 4, offset = threadIdx.x % 4 * 8;
    uint32_t row = input_row(p, run.first + min(line, run.count - 1));
    float sums[4][4] = {}, squares = 0;
    for (uint32_t column = 0;; column += FLOATS_DEPTH) {
        eight_weights values = fetch_weights(weights, first_row + line, column + offset);
        eight_inputs input = fetch_input(p, row, column + offset);
        if (column && own_token < run.count)
            add_staged(space, own_token, own_row, sums);
        if (column >= weights.columns)
            break;
        finish_input(p, input, squares);
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            space.inputs[offset + i][line] = input.values[i];
            space.weights[offset + i][line] = values.at(weights.type, i);
        }
        __syncthreads();
    }
    squares = lanes_sum<1, 4>(squares);
    if (offset == 0)
        space.factors[line] = norm_factor(p, squares);
    __syncthreads();

    UNROLLED_FOR (uint32_t i = 0; i < 16; i++) {
        uint32_t token = own_token + i / 4, weight_row = first_row + own_row + i % 4;
        if (token >= run.count || weight_row >= weights.rows)
            continue;
        float *output =
            part.what.outputs + (size_t)output_row(p, run.first + token) * part.what.stride + weight_row;
        float sum =
            sums[i / 4][i % 4] * space.factors[token] + (part.what.bias ? part.what.bias[weight_row] : 0);
        *output = (p.accumulate ? *output : 0) + p.scale * sum;
    }
}

#endif
