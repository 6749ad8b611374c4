/* A run of quantized rows against quantized weights, on tensor cores. The input is staged in shared memory,
 * and a warp's tiles go straight from the container's layout to its registers.
 *
 * A sum does not care about the order of its terms, so a lane simply takes 16 columns, by its place, of both
 * sides. Its quad picks rows 2 * quad and the next, which play the instruction's rows quad and quad + 8. */
#ifndef CUDA_KERNELS_MULTIPLY_TILES_CUH
#define CUDA_KERNELS_MULTIPLY_TILES_CUH

#include "cuda/kernels/product.cuh"
#include "cuda/kernels/tiles.cuh"

enum { OCTETS = RUN_TOKENS / 8 };

struct stored_rows {
    uint2 first[2], second[2];
    uint32_t scales, zeros;
};

struct decoded_rows {
    uint32_t codes[2][4];
    float scales[2], offsets[2]; /* w = scale * code + offset */
};

DEVICE void load_rows(stored_rows &rows, weight_type type, const uint8_t *tile) {
    uint32_t row = lane_index() / 4 * 2;
    UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
        uint32_t eighth = lane_index() % 4 * 2 + half;
        rows.first[half] = load_constant<uint2>(tile + first_step(type, eighth) + row * LANE_BYTES);
        if (has_second_step(type))
            rows.second[half] = load_constant<uint2>(tile + second_step(type, eighth) + row * LANE_BYTES);
    }
    rows.scales = load_constant<uint32_t>(tile + format_of(type).scales + row * sizeof(uint16_t));
    if (format_of(type).has_zeros)
        rows.zeros = load_constant<uint16_t>(tile + format_of(type).zeros + row);
}

DEVICE decoded_rows decode_rows(const stored_rows &rows, weight_type type) {
    decoded_rows decoded;
    UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
        uint32_t eighth = lane_index() % 4 * 2 + half;
        uint2 even = decode_lane(type, rows.first[half].x, rows.second[half].x, eighth);
        uint2 odd = decode_lane(type, rows.first[half].y, rows.second[half].y, eighth);
        decoded.codes[half][0] = even.x, decoded.codes[half][1] = odd.x;
        decoded.codes[half][2] = even.y, decoded.codes[half][3] = odd.y;
    }
    float zero_unit = 1.0f / (float)format_of(type).zero_steps;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        decoded.scales[r] = half_to_float((uint16_t)(rows.scales >> 16 * r));
        decoded.offsets[r] = (float)(rows.zeros >> 8 * r & 255) * -zero_unit * decoded.scales[r];
    }
    return decoded;
}

/* Starts fetching STAGE_GROUPS groups of every row of the run. Rows past the last are zeros. */
DEVICE void stage_input(uint32_t count, uint32_t groups, uint32_t first_group) {
    tiles_space &space = shared_memory<tiles_space>();
    auto &stage = space.stages[first_group / STAGE_GROUPS % 2];
    auto source = [&](uint32_t token, uint32_t group) {
        return space.inputs[token] + min(first_group + group, groups - 1);
    };
    UNROLLED_FOR (uint32_t i = 0; i < RUN_TOKENS * STAGE_GROUPS * 4; i += TILES_THREADS) {
        uint32_t piece = i + threadIdx.x, byte = piece % 4 * 16;
        uint32_t group = piece / 4 % STAGE_GROUPS, token = piece / 4 / STAGE_GROUPS;
        start_copy<uint4>(&stage[group].codes[token][byte], source(token, group)->codes + byte,
                          token < count);
    }
    static_assert(RUN_TOKENS * STAGE_GROUPS == TILES_THREADS, "a thread copies one scale");
    uint32_t group = threadIdx.x % STAGE_GROUPS, token = threadIdx.x / STAGE_GROUPS;
    start_copy<uint2>(&stage[group].scales[token], &source(token, group)->scale, token < count);
}

/* One group of eight tokens. */
DEVICE void add_octet(const decoded_rows (&weights)[WARP_BANDS], const int8_t (*codes)[GROUP_SIZE],
                      const group_scale *scales, float (&sums)[WARP_BANDS][4]) {
    uint4 input = load<uint4>(&codes[lane_index() / 4][lane_index() % 4 * 16]);
    float4 pair = load<float4>(scales + lane_index() % 4 * 2);
    const group_scale of_token[2] = {{pair.x, pair.y}, {pair.z, pair.w}};
    UNROLLED_FOR (int band = 0; band < WARP_BANDS; band++) {
        int dots[4] = {FLOAT_BIAS_BITS, FLOAT_BIAS_BITS, FLOAT_BIAS_BITS, FLOAT_BIAS_BITS};
        mma_int8(dots, weights[band].codes[0], input.x, input.y);
        mma_int8(dots, weights[band].codes[1], input.z, input.w);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            float scale = weights[band].scales[i / 2]; /* of 11 bits, so its product with the bias is exact */
            float dot = fmaf(__uint_as_float(dots[i]), scale, -FLOAT_BIAS * scale);
            dot += weights[band].offsets[i / 2] * of_token[i % 2].code_sum;
            sums[band][i] += dot * of_token[i % 2].scale;
        }
    }
}

typedef float run_sums[OCTETS][WARP_BANDS][4];

template <weight_type TYPE>
DEVICE void add_bands(const matrix &weights, uint32_t count, uint32_t first_band, run_sums &sums) {
    uint32_t groups = divide_up(weights.columns, GROUP_SIZE), tile_bytes = format_of(TYPE).bytes;
    uint32_t last_band = (weights.rows - 1) / TILE_ROWS;
    const uint8_t *tiles[WARP_BANDS];
    stored_rows stored[WARP_BANDS] = {};
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++) {
        tiles[band] =
            (const uint8_t *)weights.data + (size_t)min(first_band + band, last_band) * groups * tile_bytes;
        load_rows(stored[band], TYPE, tiles[band]);
    }
    ROLLED_FOR (uint32_t group = 0; group < groups; group++) {
        if (group % STAGE_GROUPS == 0) {
            finish_copies();
            __syncthreads();
            if (group + STAGE_GROUPS < groups)
                stage_input(count, groups, group + STAGE_GROUPS);
        }
        if (first_band > last_band)
            continue;
        decoded_rows decoded[WARP_BANDS];
        UNROLLED_FOR (int band = 0; band < WARP_BANDS; band++) {
            decoded[band] = decode_rows(stored[band], TYPE);
            tiles[band] += group + 1 < groups ? tile_bytes : 0;
            load_rows(stored[band], TYPE, tiles[band]);
        }
        const auto &input =
            shared_memory<tiles_space>().stages[group / STAGE_GROUPS % 2][group % STAGE_GROUPS];
        auto add_octets = [&](uint32_t first, uint32_t end) {
            UNROLLED_FOR (uint32_t octet = first; octet < end; octet++)
                add_octet(decoded, input.codes + 8 * octet, input.scales + 8 * octet, sums[octet]);
        };
        /* Between branches, instructions overlap. */
        add_octets(0, 2);
        if (count > 32)
            add_octets(2, OCTETS);
        else if (count > 16)
            add_octets(2, 4);
    }
}

/* Calls visit(sum, its place in the outputs) for each sum that has one. */
template <class VISIT>
DEVICE void each_sum(run_sums &sums, uint32_t count, uint32_t first_row, uint32_t rows, VISIT visit) {
    UNROLLED_FOR (uint32_t t = 0; t < 2 * OCTETS; t++) {
        uint32_t token = t / 2 * 8 + lane_index() % 4 * 2 + t % 2;
        float *outputs = shared_memory<tiles_space>().outputs[token] + first_row;
        UNROLLED_FOR (uint32_t i = 0; i < 2 * WARP_BANDS; i++)
            if (token < count && first_row + i / 2 * TILE_ROWS + i % 2 < rows)
                visit(sums[t / 2][i / 2][i % 2 * 2 + t % 2], outputs + i / 2 * TILE_ROWS + i % 2);
    }
}

DEVICE void write_sums(const product &p, const projection_part &part, uint32_t count, uint32_t first_band,
                       run_sums &sums) {
    uint32_t first_row = first_band * TILE_ROWS + lane_index() / 4 * 2;
    UNROLLED_FOR (uint32_t i = 0; i < 2 * WARP_BANDS; i++) {
        uint32_t row = first_row + i / 2 * TILE_ROWS + i % 2;
        float bias = part.bias && row < part.weights.rows ? part.bias[row] : 0;
        UNROLLED_FOR (uint32_t t = 0; t < 2 * OCTETS; t++) {
            float &sum = sums[t / 2][i / 2][i % 2 * 2 + t % 2];
            sum = p.scale * (sum + bias);
        }
    }
    /* All the loads come first, so that none waits for a store. */
    if (p.accumulate)
        each_sum(sums, count, first_row, part.weights.rows,
                 [](float &sum, const float *place) { sum += *place; });
    each_sum(sums, count, first_row, part.weights.rows, [](float sum, float *place) { *place = sum; });
}

DEVICE void run_multiply_tiles(const product &p) {
    tiles_space &space = shared_memory<tiles_space>();
    expert_group run = run_of(p);
    if (!run.count)
        return;
    product_part part = part_in(p, part_index(p, blockIdx.x), run.slab);
    const matrix &weights = part.what.weights;
    uint32_t groups = divide_up(weights.columns, GROUP_SIZE);
    if (threadIdx.x < RUN_TOKENS) {
        uint32_t place = run.first + min(threadIdx.x, run.count - 1);
        space.inputs[threadIdx.x] = quantized_row(p, input_row(p, place));
        space.outputs[threadIdx.x] = part.what.outputs + (size_t)output_row(p, place) * part.what.stride;
    }
    __syncthreads();
    stage_input(run.count, groups, 0);

    uint32_t first_band =
        (blockIdx.x - part.first_block) * (TILES_ROWS / TILE_ROWS) + warp_index() * WARP_BANDS;
    run_sums sums = {};
    with_constant_type(weights.type, [&](auto type) {
        add_bands<decltype(type)::TYPE>(weights, run.count, first_band, sums);
    });
    write_sums(p, part.what, run.count, first_band, sums);
}

#endif
