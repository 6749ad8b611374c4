/* A run of quantized rows against quantized weights, on tensor cores. The input is staged in shared memory,
 * and a warp's tiles go straight from the container's layout to its registers.
 *
 * A sum does not care about the order of its terms, so a lane simply takes two eighths, by its place, of both
 * sides. Its quad picks rows 2 * quad and the next, which play the instruction's rows quad and quad + 8. */
#ifndef CUDA_KERNELS_MULTIPLY_TILES_CUH
#define CUDA_KERNELS_MULTIPLY_TILES_CUH

#include "cuda/kernels/product.cuh"
#include "cuda/kernels/tiles.cuh"

enum { OCTETS = RUN_TOKENS / 8 };

/* A lane's eighths are neighbours, unless each instruction must keep to one half of the tile. */
template <class FORMAT> DEVICE uint32_t own_eighth(uint32_t half) {
    return FORMAT::PARTS == 1 ? lane_index() % 4 * 2 + half : lane_index() % 4 + half * 4;
}

template <class FORMAT> struct stored_rows {
    uint2 first[2], second[2];
    uint32_t scales[FORMAT::PARTS], zeros[FORMAT::PARTS];

    METHOD void load(const uint8_t *tile) {
        uint32_t row = lane_index() / 4 * 2;
        UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
            uint32_t eighth = own_eighth<FORMAT>(half);
            first[half] = load_constant<uint2>(tile + FORMAT::first_step(eighth) + row * LANE_BYTES);
            if (FORMAT::HAS_SECOND_STEP)
                second[half] = load_constant<uint2>(tile + FORMAT::second_step(eighth) + row * LANE_BYTES);
        }
        UNROLLED_FOR (uint32_t part = 0; part < FORMAT::PARTS; part++) {
            scales[part] = load_constant<uint32_t>(tile + FORMAT::scale_offset(part, row));
            if (FORMAT::HAS_ZEROS)
                zeros[part] = load_constant<uint16_t>(tile + FORMAT::zero_offset(part, row));
        }
    }
};

template <class FORMAT> struct decoded_rows {
    uint32_t levels[2][4];
    float scales[FORMAT::PARTS][2], offsets[FORMAT::PARTS][2]; /* w = scale * level + offset */

    METHOD void decode(const stored_rows<FORMAT> &rows) {
        UNROLLED_FOR (uint32_t half = 0; half < 2; half++) {
            uint2 even = FORMAT::decode(rows.first[half].x, rows.second[half].x, own_eighth<FORMAT>(half));
            uint2 odd = FORMAT::decode(rows.first[half].y, rows.second[half].y, own_eighth<FORMAT>(half));
            levels[half][0] = even.x, levels[half][1] = odd.x;
            levels[half][2] = even.y, levels[half][3] = odd.y;
        }
        UNROLLED_FOR (uint32_t part = 0; part < FORMAT::PARTS; part++) {
            UNROLLED_FOR (int r = 0; r < 2; r++) {
                scales[part][r] = half_to_float((uint16_t)(rows.scales[part] >> 16 * r));
                offsets[part][r] = FORMAT::shift_of(rows.zeros[part] >> 8 * r) * scales[part][r];
            }
        }
    }
};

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

/* The lane's two eighths of its quad's token. */
template <class FORMAT> DEVICE uint4 load_eighths(const int8_t (*codes)[GROUP_SIZE]) {
    const int8_t *row = codes[lane_index() / 4];
    if (FORMAT::PARTS == 1)
        return load<uint4>(row + 8 * own_eighth<FORMAT>(0));
    uint2 first = load<uint2>(row + 8 * own_eighth<FORMAT>(0)),
          second = load<uint2>(row + 8 * own_eighth<FORMAT>(1));
    return {first.x, first.y, second.x, second.y};
}

/* The sums over one part, each plus FLOAT_BIAS. An instruction spans half a tile, so for a quarter half of
 * the lanes give it zeros. */
template <class FORMAT>
DEVICE void multiply_part(const uint32_t (&levels)[2][4], uint4 input, uint32_t part, float (&biased)[4]) {
    int dots[4] = {FLOAT_BIAS_BITS, FLOAT_BIAS_BITS, FLOAT_BIAS_BITS, FLOAT_BIAS_BITS};
    if (FORMAT::PARTS == 4 && lane_index() / 2 % 2 != part % 2)
        input = {};
    if (2 * part < FORMAT::PARTS)
        mma_int8(dots, levels[0], input.x, input.y);
    if (2 * (part + 1) > FORMAT::PARTS)
        mma_int8(dots, levels[1], input.z, input.w);
    UNROLLED_FOR (int i = 0; i < 4; i++)
        biased[i] = __uint_as_float(dots[i]);
}

/* The first part's sums of the lane's two tokens begin as those of the whole group. */
template <class FORMAT> DEVICE void split_code_sums(uint4 input, float (&code_sums)[FORMAT::PARTS][2]) {
    const uint32_t ones[2][4] = {{FOUR_ONES, 0, FOUR_ONES, 0}, {FOUR_ONES, 0, FOUR_ONES, 0}};
    UNROLLED_FOR (int part = 1; part < (int)FORMAT::PARTS; part++) {
        float biased[4];
        multiply_part<FORMAT>(ones, input, part, biased);
        UNROLLED_FOR (int t = 0; t < 2; t++)
            code_sums[0][t] -= code_sums[part][t] = biased[t] - FLOAT_BIAS;
    }
}

/* One group of eight tokens. */
template <class FORMAT>
DEVICE void add_octet(const decoded_rows<FORMAT> (&weights)[WARP_BANDS], const int8_t (*codes)[GROUP_SIZE],
                      const group_scale *scales, float (&sums)[WARP_BANDS][4]) {
    uint4 input = load_eighths<FORMAT>(codes);
    float4 pair = load<float4>(scales + lane_index() % 4 * 2);
    float token_scales[2] = {pair.x, pair.z}, code_sums[FORMAT::PARTS][2] = {{pair.y, pair.w}};
    if (FORMAT::HAS_ZEROS)
        split_code_sums<FORMAT>(input, code_sums);
    UNROLLED_FOR (int band = 0; band < WARP_BANDS; band++) {
        float dots[4], biased[4];
        UNROLLED_FOR (uint32_t part = 0; part < FORMAT::PARTS; part++) {
            multiply_part<FORMAT>(weights[band].levels, input, part, biased);
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                float scale = weights[band].scales[part][i / 2]; /* of 11 bits: times the bias, it is exact */
                dots[i] = part ? fmaf(biased[i] - FLOAT_BIAS, scale, dots[i])
                               : fmaf(biased[i], scale, -FLOAT_BIAS * scale);
                if (FORMAT::HAS_ZEROS)
                    dots[i] += weights[band].offsets[part][i / 2] * code_sums[part][i % 2];
            }
        }
        UNROLLED_FOR (int i = 0; i < 4; i++)
            sums[band][i] += dots[i] * token_scales[i % 2];
    }
}

typedef float run_sums[OCTETS][WARP_BANDS][4];

template <class FORMAT>
DEVICE void add_bands(const matrix &weights, uint32_t count, uint32_t first_band, run_sums &sums) {
    uint32_t groups = divide_up(weights.columns, GROUP_SIZE);
    uint32_t last_band = (weights.rows - 1) / TILE_ROWS;
    const uint8_t *tiles[WARP_BANDS];
    stored_rows<FORMAT> stored[WARP_BANDS] = {};
    UNROLLED_FOR (uint32_t band = 0; band < WARP_BANDS; band++) {
        tiles[band] = (const uint8_t *)weights.data +
                      (size_t)min(first_band + band, last_band) * groups * FORMAT::BYTES;
        stored[band].load(tiles[band]);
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
        decoded_rows<FORMAT> decoded[WARP_BANDS];
        UNROLLED_FOR (int band = 0; band < WARP_BANDS; band++) {
            decoded[band].decode(stored[band]);
            tiles[band] += group + 1 < groups ? FORMAT::BYTES : 0;
            stored[band].load(tiles[band]);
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
    with_format(weights.type,
                [&](auto format) { add_bands<decltype(format)>(weights, run.count, first_band, sums); });
    write_sums(p, part.what, run.count, first_band, sums);
}

#endif
