/* A few tokens against a panel of 64 weight rows of any type, without tensor cores. Several warps share the
 * columns. Each keeps a stretch of weights in its registers while the tokens go by, and adds to sums of its
 * own in shared memory. */
#ifndef CUDA_KERNELS_PANEL_CUH
#define CUDA_KERNELS_PANEL_CUH

#include "cuda/kernels/product.cuh"
#include "cuda/kernels/tiles.cuh"

/* A lane has four rows. Each half of the warp has all of them, for a group of its own. */
enum { LANE_ROWS = 4, PANEL_LANES = PANEL_ROWS / LANE_ROWS };
static_assert(PANEL_LANES * WARP_GROUPS == WARP);

struct panel {
    matrix weights;
    uint32_t first_row, rows;
};

DEVICE float *sums_of(const product &p, uint32_t warp, uint32_t token) {
    return (float *)(&shared_memory<panel_space>() + 1) + (warp * p.piece_tokens + token) * PANEL_ROWS;
}

DEVICE void add_four(float *sums, const float *more) {
    float4 before = load<float4>(sums);
    store(sums, float4{before.x + more[0], before.y + more[1], before.z + more[2], before.w + more[3]});
}

/* ---- Quantized weights ---- */

struct lane_weights {
    uint32_t codes[LANE_ROWS][GROUP_SIZE / 4];
    float scales[LANE_ROWS], zeros[LANE_ROWS]; /* w = scale * (code + zero) */
};

struct lane_input {
    uint4 codes[GROUP_SIZE / 16];
    float2 scale_and_sum;
};

DEVICE lane_input load_input(const quantized_group *group) {
    lane_input input;
    UNROLLED_FOR (int i = 0; i < GROUP_SIZE / 16; i++)
        input.codes[i] = load_constant<uint4>(group->codes + 16 * i);
    input.scale_and_sum = load_constant<float2>(&group->scale);
    return input;
}

DEVICE lane_weights load_weights(weight_type type, const uint8_t *tile, uint32_t row) {
    tile_format format = format_of(type);
    lane_weights w;
    UNROLLED_FOR (uint32_t eighth = 0; eighth < 8; eighth++) {
        uint4 a = load_constant<uint4>(tile + row * LANE_BYTES + first_step(type, eighth));
        uint4 b = has_second_step(type)
                      ? load_constant<uint4>(tile + row * LANE_BYTES + second_step(type, eighth))
                      : a;
        const uint32_t first[LANE_ROWS] = {a.x, a.y, a.z, a.w}, second[LANE_ROWS] = {b.x, b.y, b.z, b.w};
        UNROLLED_FOR (int r = 0; r < LANE_ROWS; r++) {
            uint2 codes = decode_lane(type, first[r], second[r], eighth);
            w.codes[r][2 * eighth] = codes.x, w.codes[r][2 * eighth + 1] = codes.y;
        }
    }
    uint2 scales = load_constant<uint2>(tile + format.scales + row * sizeof(uint16_t));
    uint32_t zeros = format.has_zeros ? load_constant<uint32_t>(tile + format.zeros + row) : 0;
    UNROLLED_FOR (int r = 0; r < LANE_ROWS; r++) {
        w.scales[r] = half_to_float((uint16_t)((r < 2 ? scales.x : scales.y) >> r % 2 * 16));
        w.zeros[r] = (float)(zeros >> 8 * r & 255) * (-1.0f / (float)format.zero_steps);
    }
    return w;
}

DEVICE float dot_of(const lane_weights &w, int r, const lane_input &input) {
    int dot = FLOAT_BIAS_BITS;
    UNROLLED_FOR (int i = 0; i < GROUP_SIZE / 16; i++) {
        const uint32_t words[4] = {input.codes[i].x, input.codes[i].y, input.codes[i].z, input.codes[i].w};
        UNROLLED_FOR (int j = 0; j < 4; j++)
            dot = __dp4a((int)w.codes[r][4 * i + j], (int)words[j], dot);
    }
    return fmaf(w.zeros[r], input.scale_and_sum.y, __uint_as_float(dot) - FLOAT_BIAS) * w.scales[r];
}

/* A band or a group past the last is the last again, and counts for nothing. */
template <weight_type TYPE> DEVICE void add_tiles(const product &p, const panel &own, uint32_t split) {
    const panel_space &space = shared_memory<panel_space>();
    uint32_t groups = divide_up(own.weights.columns, GROUP_SIZE),
             row = lane_index() % PANEL_LANES * LANE_ROWS;
    size_t band = min(own.first_row + row, own.weights.rows - 1) / TILE_ROWS;
    const uint8_t *tiles = (const uint8_t *)own.weights.data + band * groups * format_of(TYPE).bytes;
    ROLLED_FOR (uint32_t first = split * WARP_GROUPS; first < groups; first += p.splits * WARP_GROUPS) {
        uint32_t wanted = first + lane_index() / PANEL_LANES, group = min(wanted, groups - 1);
        const quantized_group *inputs = p.input.quantized + group;
        lane_input input = load_input(inputs + space.inputs[0] * groups);
        lane_weights w = load_weights(TYPE, tiles + group * format_of(TYPE).bytes, row % TILE_ROWS);
        float *sums = sums_of(p, warp_index(), 0) + row;
        ROLLED_FOR (uint32_t token = 0; token < space.count; token++, sums += PANEL_ROWS) {
            float dots[LANE_ROWS], scale = wanted < groups ? input.scale_and_sum.x : 0;
            UNROLLED_FOR (int r = 0; r < LANE_ROWS; r++)
                dots[r] = dot_of(w, r, input) * scale;
            if (token + 1 < space.count)
                input = load_input(inputs + space.inputs[token + 1] * groups);
            UNROLLED_FOR (int r = 0; r < LANE_ROWS; r++)
                dots[r] = lanes_sum<PANEL_LANES>(dots[r]);
            if (lane_index() < PANEL_LANES)
                add_four(sums, dots);
        }
    }
}

/* ---- f32 and bf16 ---- */

DEVICE void add_float_band(const product &p, const panel &own, uint32_t row, uint32_t column) {
    const panel_space &space = shared_memory<panel_space>();
    eight_weights weights[FLOAT_BAND_ROWS];
    UNROLLED_FOR (uint32_t r = 0; r < FLOAT_BAND_ROWS; r++)
        weights[r] = fetch_weights(own.weights, own.first_row + row + r, column);
    ROLLED_FOR (uint32_t token = 0; token < space.count; token++) {
        float dots[FLOAT_BAND_ROWS] = {}, unused_squares = 0;
        eight_inputs input = fetch_input(p, space.inputs[token], column);
        finish_input(p, input, unused_squares);
        UNROLLED_FOR (int r = 0; r < FLOAT_BAND_ROWS; r++) {
            UNROLLED_FOR (int i = 0; i < 8; i++)
                dots[r] += weights[r].at(own.weights.type, i) * input.values[i];
            dots[r] = lanes_sum(dots[r]);
        }
        UNROLLED_FOR (uint32_t r = 0; r < FLOAT_BAND_ROWS; r += LANE_ROWS)
            if (lane_index() * LANE_ROWS == row + r)
                add_four(sums_of(p, warp_index(), token) + row + r, dots + r);
    }
}

DEVICE void add_floats(const product &p, const panel &own, uint32_t split) {
    ROLLED_FOR (uint32_t first = split * WARP_FLOATS; first < own.weights.columns;
                first += p.splits * WARP_FLOATS)
        ROLLED_FOR (uint32_t row = 0; row < own.rows; row += FLOAT_BAND_ROWS)
            add_float_band(p, own, row, first + lane_index() * 8);
}

/* ---- A block's panels ---- */

DEVICE panel panel_of(const product_part &part, uint32_t number) {
    uint32_t first = number * part.panel_rows;
    return {part.what.weights, first, min(part.what.weights.rows - first, part.panel_rows)};
}

/* Once the space lists the tokens, sums panel_at(0), panel_at(1) and so on. */
template <class PANEL_AT> DEVICE void sum_panels(const product &p, PANEL_AT panel_at) {
    /* The usual case spares the division. A block may have more warps than its panels take. */
    uint32_t index = p.panels == 1 && warp_index() < p.splits ? 0 : warp_index() / p.splits;
    if (index < p.panels) {
        panel own = panel_at(index);
        uint32_t split = warp_index() - index * p.splits;
        ROLLED_FOR (uint32_t token = 0; token < shared_memory<panel_space>().count; token++)
            if (lane_index() < PANEL_LANES)
                store(sums_of(p, warp_index(), token) + lane_index() * LANE_ROWS, float4{});
        if (format_of(own.weights.type).bits)
            with_constant_type(own.weights.type,
                               [&](auto type) { add_tiles<decltype(type)::TYPE>(p, own, split); });
        else
            add_floats(p, own, split);
    }
    __syncthreads();
}

/* The factor that the input's norm still owes, from the squares in its groups. By eight lanes. */
DEVICE float due_norm_factor(const product &p, uint32_t row) {
    if (!p.input.norm)
        return 1;
    float squares = 0;
    in_fours(
        threadIdx.x % GROUP_LANES, divide_up(p.input.width, GROUP_SIZE), GROUP_LANES,
        [&](uint32_t i) { return load_constant<float>(&quantized_row(p, row)[i].squares); },
        [&](uint32_t, float more) { squares += more; });
    return norm_factor(p, lanes_sum<1, GROUP_LANES>(squares));
}

/* This lane's eight rows of the block's panel `index`, with their bias. The first is weight row `row`. */
DEVICE void gather_eight(const product &p, const projection_part &part, uint32_t index, uint32_t row,
                         uint32_t token, float (&values)[8]) {
    float sums[8] = {}, factor = due_norm_factor(p, shared_memory<panel_space>().inputs[token]);
    read_eight(part.bias, row, part.bias ? part.weights.rows : 0, values);
    UNROLLED_BY(4)
    for (int split = 0; split < (int)p.splits; split++) {
        float more[8];
        load_eight(sums_of(p, index * p.splits + split, token) + column_in_group(), more);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            sums[i] += more[i];
    }
    UNROLLED_FOR (int i = 0; i < 8; i++)
        values[i] += sums[i] * factor;
}

/* A bias or a norm is read once a pass and so is never in the cache. Ask for it along with the weights. */
DEVICE void prefetch_panel(const float *vector, uint32_t first_row, uint32_t rows) {
    if (vector && threadIdx.x < GROUP_LANES && first_row + column_in_group() < rows)
        prefetch(vector + first_row + column_in_group());
}

/* Multiplies the part's panels from `first` on, and writes their outputs. */
DEVICE void multiply_panels(const product &p, const product_part &part, uint32_t first) {
    const panel_space &space = shared_memory<panel_space>();
    prefetch_panel(part.what.bias, first * part.panel_rows, part.what.weights.rows);
    prefetch_panel(part.first_block == 0 ? p.next.norm : nullptr, first * part.panel_rows,
                   part.what.weights.rows);
    sum_panels(p, [&](uint32_t index) { return panel_of(part, first + index); });
    each_group(space.count * p.panels, [&](uint32_t item, bool exists) {
        uint32_t token = item / p.panels, index = item % p.panels;
        panel own = panel_of(part, first + index);
        uint32_t row = own.first_row + column_in_group(), end = exists ? own.first_row + own.rows : 0;
        float *outputs = part.what.outputs + (size_t)space.outputs[token] * part.what.stride, values[8],
              before[8];
        read_eight(outputs, row, p.accumulate ? end : 0, before);
        gather_eight(p, part.what, index, row, token, values);
        UNROLLED_FOR (int i = 0; i < 8; i++)
            values[i] = before[i] + p.scale * values[i];
        write_eight(outputs, row, end, values);
        if (part.first_block == 0)
            hand_off(p.next, space.outputs[token], row, own.weights.rows, values, exists);
    });
}

#endif
