/* Quantized weights times int8 activations.
 *
 * A lane is a row, so a slice of LANES rows of a tile meets four activations broadcast to every lane, and
 * nothing is summed across lanes. A block of slices by tokens keeps its sums in registers, and unpacks each
 * vector of codes once for all of its tokens.
 *
 * A part's dot product, less its zero point, is exact in a float. The only roundings are in scaling it and
 * adding it to its row, in the order of the parts, so every instruction set and block shape gives the same
 * bits. */
#ifndef RUNTIME_KERNELS_VECTOR_QUANTIZED_H
#define RUNTIME_KERNELS_VECTOR_QUANTIZED_H

#include "runtime/kernels/vector/unpack.h"

enum {
    BAND_SLICES = TILE_ROWS / LANES,
    BLOCK_SLICES = BAND_SLICES > 2 ? BAND_SLICES : 2,
    BLOCK_TOKENS = REGISTERS / 2 / BLOCK_SLICES,
    FEW_TOKENS = 3, /* up to this many, memory bandwidth is the limit */
    /* Zen 4 reads fastest as one stream, with a hint in every fourth line to open each page ahead of its own
     * prefetcher. Zen 3, which lacks AVX-512, is twice as fast with four streams and a hint in every line.
     * Intel's cores want four streams too, and prefetch_pages gives them that for any number of tokens. */
    STREAMS = LANES == 16 ? 1 : 4,
    HINT_DISTANCE = LANES == 16 ? 4096 : 1024,
    HINT_STRIDE = (LANES == 16 ? 4 : 1) * CACHE_LINE,
    MAX_PAGED_TOKENS = 16, /* with more, memory keeps up anyway, and the inputs need the first-level cache */
};

/* Eight columns of a slice. */
typedef struct {
    vint first, second;
} octet;

/* Each instruction set defines these. Over a part, finish_sums(add_octet(... start_sums())) is the dot
 * product of the inputs with the levels plus code_offset(). */
INLINE vint start_sums(const input_group *input, weight_type type);
INLINE vint add_octet(vint sums, octet codes, const int8_t *inputs, weight_type type);
INLINE vint finish_sums(vint sums, weight_type type);

/* A set that multiplies two tokens at once defines PAIRS_TOKENS and these, which share two vectors of sums
 * between the tokens in an order of their own until unpair_sums(). */
#ifdef PAIRS_TOKENS
INLINE void add_octet_pair(vint *sums, vint *more_sums, octet codes, const int8_t *inputs,
                           const int8_t *more_inputs);
INLINE void unpair_sums(vint *sums, vint *more_sums);
#endif

INLINE vint splat_lane(const void *four_bytes) {
    int32_t lane;
    memcpy(&lane, four_bytes, sizeof lane);
    return (vint){0} + lane;
}

/* Reading two neighbouring bands at once slows memory, so a few tokens take one band even if two would
 * fit. */
INLINE int slices_for(size_t tokens) {
    return tokens <= FEW_TOKENS ? BAND_SLICES : BLOCK_SLICES;
}

/* One pass of some tokens over a block's rows. */
typedef struct {
    const uint8_t *bands[BLOCK_SLICES / BAND_SLICES];
    size_t groups;
    const void *const *inputs;
    float *const *outputs;
    size_t row, rows;        /* where the outputs go, and how many are left */
    const uint8_t *upcoming; /* weights to fetch meanwhile... */
    size_t pace;             /* ...at this many bytes a group */
    bool by_pages;           /* with prefetch_pages */
} block_pass;

INLINE const input_group *input_of(const block_pass *pass, int token, size_t group) {
    return (const input_group *)pass->inputs[token] + group;
}

INLINE const uint8_t *tile_of(const block_pass *pass, int slice, size_t group, weight_type type) {
    return pass->bands[slice / BAND_SLICES] + group * tile_bytes(type);
}

INLINE size_t row_in_tile(int slice) {
    return (size_t)slice % BAND_SLICES * LANES;
}

INLINE void add_octets(vint sums[][BLOCK_SLICES], const octet *codes, const block_pass *pass, size_t group,
                       size_t column, weight_type type, int tokens) {
    int paired = 0;
#ifdef PAIRS_TOKENS
    paired = tokens / 2 * 2;
    UNROLLED_FOR (int t = 0; t < paired; t += 2)
        UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
            add_octet_pair(&sums[t][s], &sums[t + 1][s], codes[s], input_of(pass, t, group)->codes + column,
                           input_of(pass, t + 1, group)->codes + column);
#endif
    UNROLLED_FOR (int t = paired; t < tokens; t++)
        UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
            sums[t][s] = add_octet(sums[t][s], codes[s], input_of(pass, t, group)->codes + column, type);
}

INLINE octet unpack_octet(const block_pass *pass, int slice, size_t group, size_t quarter, int field,
                          weight_type type) {
    const uint8_t *codes = tile_of(pass, slice, group, type) + row_in_tile(slice) * LANE_BYTES;
    return (octet){unpack(codes, quarter, field, type), unpack(codes, quarter, field + 1, type)};
}

INLINE void add_quarter(vint sums[][BLOCK_SLICES], const block_pass *pass, size_t group, size_t quarter,
                        weight_type type, int tokens) {
    UNROLLED_FOR (int field = 0; field < 4; field += 2) {
        octet codes[BLOCK_SLICES];
        UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
            codes[s] = unpack_octet(pass, s, group, quarter, field, type);
        add_octets(sums, codes, pass, group, QUARTER_SIZE * quarter + LANE_BYTES * (size_t)field, type,
                   tokens);
    }
}

/* For one token, when unpacking two slices at once would take more registers than there are. */
INLINE void add_quarter_by_slices(vint *sums, const block_pass *pass, size_t group, size_t quarter,
                                  weight_type type) {
    const int8_t *inputs = input_of(pass, 0, group)->codes + QUARTER_SIZE * quarter;
    UNROLLED_FOR (int s = 0; s < BAND_SLICES; s++)
        UNROLLED_FOR (int field = 0; field < 4; field += 2)
            sums[s] = add_octet(sums[s], unpack_octet(pass, s, group, quarter, field, type),
                                inputs + LANE_BYTES * (size_t)field, type);
}

INLINE void dot_part(vint sums[][BLOCK_SLICES], const block_pass *pass, size_t group, size_t part,
                     weight_type type, int tokens) {
    UNROLLED_FOR (int t = 0; t < tokens; t++)
        UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
            sums[t][s] = start_sums(input_of(pass, t, group), type);
    /* The two quarters of a path are unpacked with different shifts. */
    size_t span = weight_is_trellis(type) ? 2 : 1, spans = QUARTERS / parts_of(type) / span;
    ROLLED_FOR (size_t i = part * spans; i < (part + 1) * spans; i++)
        UNROLLED_FOR (size_t quarter = 0; quarter < span; quarter++)
            if (tokens == 1 && weight_is_trellis(type))
                add_quarter_by_slices(sums[0], pass, group, i * span + quarter, type);
            else
                add_quarter(sums, pass, group, i * span + quarter, type, tokens);
#ifdef PAIRS_TOKENS
    UNROLLED_FOR (int t = 0; t < tokens / 2 * 2; t += 2)
        UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
            unpair_sums(&sums[t][s], &sums[t + 1][s]);
#endif
}

INLINE void scale_part(vfloat totals[][BLOCK_SLICES], vint sums[][BLOCK_SLICES], const block_pass *pass,
                       size_t group, size_t part, weight_type type, int tokens) {
    const weight_format *format = &WEIGHT_FORMATS[type];
    UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++) {
        const uint8_t *tile = tile_of(pass, s, group, type);
        size_t place = part * TILE_ROWS + row_in_tile(s);
        vfloat scales = load_f16((const uint16_t *)(tile + format->scales_offset) + place);
        vfloat minus_zeros = splat((float)-code_offset(type));
        if (format->zero_steps)
            minus_zeros = fused(load_u8(tile + format->zeros_offset + place),
                                splat(-1.0F / (float)format->zero_steps), minus_zeros);
        UNROLLED_FOR (int t = 0; t < tokens; t++) {
            const input_group *input = input_of(pass, t, group);
            vfloat dot = __builtin_convertvector(finish_sums(sums[t][s], type), vfloat);
            if (format->zero_steps || code_offset(type))
                dot = fused(minus_zeros, splat(part_sum(input, part, format->parts)), dot);
            totals[t][s] = fused(dot, scales * input->scale, totals[t][s]);
        }
    }
}

/* A tile of several planes is read out of order, which a core's own prefetcher cannot follow. */
INLINE size_t hint_stride(weight_type type) {
    return __builtin_popcount(bits_of(type)) > 1 || weight_is_trellis(type) ? CACHE_LINE : HINT_STRIDE;
}

INLINE void prefetch_weights(const block_pass *pass, size_t group, weight_type type, int tokens) {
    const uint8_t *tile = tile_of(pass, 0, group, type), *upcoming = pass->upcoming + group * pass->pace;
    if (tokens <= FEW_TOKENS && pass->by_pages)
        prefetch_pages(tile, tile_bytes(type));
    else if (tokens <= FEW_TOKENS)
        UNROLLED_FOR (size_t at = 0; at < tile_bytes(type); at += hint_stride(type))
            prefetch(tile + HINT_DISTANCE + at, 1, 1);
    else if (pass->by_pages)
        prefetch_pages(upcoming, pass->pace);
    else
        prefetch(upcoming, pass->pace, CACHE_LINE);
}

/* The passes, which are over different rows, take their groups in turn. */
INLINE void run_passes(const block_pass *passes, int count, weight_type type, int tokens) {
    vfloat totals[STREAMS][BLOCK_TOKENS][BLOCK_SLICES];
    UNROLLED_FOR (int i = 0; i < count; i++)
        UNROLLED_FOR (int t = 0; t < tokens; t++)
            UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++)
                totals[i][t][s] = splat(0);
    for (size_t group = 0; group < passes->groups; group++)
        UNROLLED_FOR (int i = 0; i < count; i++) {
            const block_pass *pass = &passes[i];
            prefetch_weights(pass, group, type, tokens);
            ROLLED_FOR (size_t part = 0; part < parts_of(type); part++) {
                vint sums[BLOCK_TOKENS][BLOCK_SLICES];
                dot_part(sums, pass, group, part, type, tokens);
                scale_part(totals[i], sums, pass, group, part, type, tokens);
            }
        }
    UNROLLED_FOR (int i = 0; i < count; i++)
        UNROLLED_FOR (int t = 0; t < tokens; t++)
            UNROLLED_FOR (int s = 0; s < slices_for(tokens); s++) {
                size_t row = (size_t)s * LANES;
                if (row < passes[i].rows)
                    store_some(passes[i].outputs[t] + passes[i].row + row, totals[i][t][s],
                               passes[i].rows - row);
            }
}

INLINE block_pass start_block(const matmul_job *job, size_t row, weight_type type) {
    block_pass pass = {.groups = ceil_div(job->weights->columns, GROUP_SIZE),
                       .inputs = job->inputs,
                       .outputs = job->outputs,
                       .row = row,
                       .rows = job->row_count - row};
    size_t band_bytes = pass.groups * tile_bytes(type);
    const uint8_t *weights =
        (const uint8_t *)job->weights->data + (job->first_row + row) / TILE_ROWS * band_bytes;
    UNROLLED_FOR (size_t band = 0; band < COUNT_OF(pass.bands); band++)
        pass.bands[band] = band * TILE_ROWS < pass.rows ? weights + band * band_bytes : weights;
    return pass;
}

/* For one token: reads STREAMS equal runs of whole bands side by side. Returns the number of rows done. */
INLINE size_t multiply_streams(const matmul_job *job, weight_type type) {
    size_t length = job->row_count / (STREAMS * TILE_ROWS) * TILE_ROWS;
    for (size_t row = 0; row < length; row += TILE_ROWS) {
        block_pass passes[STREAMS];
        UNROLLED_FOR (size_t i = 0; i < STREAMS; i++)
            passes[i] = start_block(job, i * length + row, type);
        run_passes(passes, STREAMS, type, 1);
    }
    return STREAMS * length;
}

/* Only the first pass over a block reads memory, so each pass prefetches a share of the next block. */
INLINE void multiply_block(const matmul_job *job, size_t row, size_t token, size_t tokens, weight_type type,
                           bool is_intel) {
    block_pass pass = start_block(job, row, type);
    pass.by_pages = is_intel ? tokens <= MAX_PAGED_TOKENS : STREAMS > 1 && tokens <= FEW_TOKENS;
    size_t bands = slices_for(tokens) / BAND_SLICES;
    pass.upcoming = pass.bands[0] + bands * pass.groups * tile_bytes(type);
    pass.pace = ceil_div(bands * tile_bytes(type), ceil_div(tokens, BLOCK_TOKENS));
    for (size_t end = token + tokens, count; token < end; token += count) {
        count = next_piece(end - token, BLOCK_TOKENS);
        pass.inputs = job->inputs + token;
        pass.outputs = job->outputs + token;
        CALL_WITH_CONSTANT(count, BLOCK_TOKENS, run_passes, &pass, 1, type);
        pass.upcoming += pass.groups * pass.pace;
    }
}

INLINE void matmul_quantized(const matmul_job *job, weight_type type, bool is_intel) {
    _Static_assert(BLOCK_SLICES == BAND_SLICES || FEW_TOKENS < BLOCK_TOKENS / 2,
                   "a block's passes have one height");
    size_t limit = tokens_in_cache(ceil_div(job->weights->columns, GROUP_SIZE) * sizeof(input_group));
    size_t first_row = STREAMS > 1 && job->tokens == 1 && !is_intel ? multiply_streams(job, type) : 0;
    for (size_t token = 0, count; token < job->tokens; token += count) {
        count = min_u64(round_up(next_piece(job->tokens - token, limit), BLOCK_TOKENS), job->tokens - token);
        for (size_t row = first_row; row < job->row_count; row += (size_t)slices_for(count) * LANES)
            multiply_block(job, row, token, count, type, is_intel);
    }
}

#define QUANTIZED_KERNEL(type, name, ...)                                                                    \
    KERNEL __attribute__((noinline)) void multiply_##name(const matmul_job *job, bool is_intel) {            \
        matmul_quantized(job, type, is_intel);                                                               \
    }                                                                                                        \
    KERNEL void matmul_##name(const matmul_job *job) {                                                       \
        multiply_##name(job, false);                                                                         \
    }                                                                                                        \
    KERNEL void matmul_intel_##name(const matmul_job *job) {                                                 \
        multiply_##name(job, true);                                                                          \
    }
QUANTIZED_TYPES(QUANTIZED_KERNEL)

static void fill_quantized(cpu_kernels *kernels) {
#define FILL_QUANTIZED(type, name, ...)                                                                      \
    kernels->matmul[type] = kernels->is_intel ? matmul_intel_##name : matmul_##name;
    QUANTIZED_TYPES(FILL_QUANTIZED)
}

#endif
