/* The KV cache: where things lie in it, and the kernels that fill it. They give a warp to each head, in a
 * grid of tokens by blocks of heads. */
#ifndef CUDA_KERNELS_CACHE_CUH
#define CUDA_KERNELS_CACHE_CUH

#include "cuda/kernels/common.cuh"

DEVICE uint32_t position_of(const position_view &position, uint32_t token) {
    return load_constant<uint32_t>((const uint8_t *)position.start + token * position.stride) +
           position.offset + (position.stride ? 0 : token);
}

/* That of the token's sequence. */
template <class STEP> DEVICE cache_view cache_of(const STEP &step, uint32_t token) {
    cache_view cache = step.cache;
    cache.pages += token * step.position.stride / sizeof *cache.pages;
    return cache;
}

/* Elements of the cache, `stride` apart. It must read and write each of KERNEL_KV_TYPES. */
struct cached_row {
    uint8_t *first;
    uint32_t stride;
    kv_type type;

    METHOD float read(uint32_t i) const {
        return type == KV_F32 ? ((const float *)first)[i * stride]
                              : half_to_float(((const uint16_t *)first)[i * stride]);
    }

    METHOD void write(uint32_t i, float value) const {
        if (type == KV_F32)
            ((float *)first)[i * stride] = value;
        else
            ((uint16_t *)first)[i * stride] = float_to_half(value);
    }
};

DEVICE uint32_t element_bytes(kv_type type) {
#define BYTES_IF(which, name, bytes) +(type == (which) ? (bytes) : 0)
    return 0 KV_TYPE_ROWS(BYTES_IF);
#undef BYTES_IF
}

DEVICE uint8_t *cache_element(const cache_view &cache, uint32_t position, uint64_t start, size_t element) {
    uint8_t *page = (uint8_t *)load_constant<uint64_t>(cache.pages + position / CACHE_PAGE);
    return page + start + element * element_bytes(cache.type);
}

DEVICE cached_row cached_key(const cache_view &cache, uint32_t head, uint32_t dim, uint32_t position) {
    uint32_t lane = position % CACHE_KEY_BLOCK;
    size_t element = (size_t)(head * CACHE_PAGE + position % CACHE_PAGE - lane) * dim + lane;
    return {cache_element(cache, position, cache.keys, element), CACHE_KEY_BLOCK, cache.type};
}

DEVICE cached_row cached_value(const cache_view &cache, uint32_t head, uint32_t dim, uint32_t position) {
    size_t element = (size_t)(head * CACHE_PAGE + position % CACHE_PAGE) * dim;
    return {cache_element(cache, position, cache.values, element), 1, cache.type};
}

/* The warp copies a head and rotates its start. One lane both reads and writes an element, so that may be in
 * place. */
template <class READ, class WRITE>
DEVICE void rotate_head(const rope_view &rope, uint32_t position, uint32_t dim, READ read, WRITE write) {
    uint32_t pairs = rope.form.dims / 2;
    for (uint32_t i = lane_index(); i < pairs; i += WARP) {
        uint32_t first = rope.form.interleaved ? 2 * i : i,
                 second = first + (rope.form.interleaved ? 1 : pairs);
        float x = read(first), y = read(second), sine, cosine;
        sincosf((float)position * rope.frequencies[i], &sine, &cosine);
        sine *= rope.form.gain, cosine *= rope.form.gain;
        write(first, x * cosine - y * sine);
        write(second, y * cosine + x * sine);
    }
    for (uint32_t d = rope.form.dims + lane_index(); d < dim; d += WARP)
        write(d, read(d));
}

enum head_kind { QUERY_HEAD, KEY_HEAD, VALUE_HEAD, HEAD_KINDS };

DEVICE uint32_t head_count(const cache_heads_step &s, head_kind kind) {
    return kind == QUERY_HEAD ? s.shape.heads : s.shape.kv_heads;
}

DEVICE const float *heads_of(const cache_heads_step &s, head_kind kind, size_t token) {
    const float *rows = kind == QUERY_HEAD ? s.queries : kind == KEY_HEAD ? s.keys : s.values;
    return rows + token * head_count(s, kind) * s.shape.head_dim;
}

/* By one warp. `factor` is that of a norm over all heads. */
DEVICE void cache_head(const cache_heads_step &s, head_kind kind, uint32_t token, uint32_t head,
                       float factor) {
    uint32_t dim = s.shape.head_dim, position = position_of(s.position, token);
    const float *values = heads_of(s, kind, token) + head * dim;
    if (kind == VALUE_HEAD) {
        cached_row target = cached_value(cache_of(s, token), head, dim, position);
        in_fours(
            lane_index(), dim, WARP, [&](uint32_t d) { return values[d]; },
            [&](uint32_t d, float value) { target.write(d, value); });
        return;
    }
    const float *norm = kind == QUERY_HEAD ? s.query_norm : s.key_norm;
    if (s.shape.qk_norm == QK_NORM_PER_HEAD) {
        factor = warp_rms_factor(values, dim, s.norm_eps);
        __syncwarp(); /* other lanes overwrite what this one has read, and a shuffle orders no memory */
    }
    uint32_t skip = s.shape.qk_norm == QK_NORM_ALL_HEADS ? head * dim : 0;
    cached_row target = kind == QUERY_HEAD ? cached_row{(uint8_t *)values, 1, KV_F32}
                                           : cached_key(cache_of(s, token), head, dim, position);
    rotate_head(
        s.rope, position, dim,
        [&](uint32_t d) {
            return s.shape.qk_norm == QK_NORM_NONE ? values[d] : values[d] * factor * norm[skip + d];
        },
        [&](uint32_t d, float value) {
            target.write(d, kind == QUERY_HEAD ? value * s.shape.scale : value);
        });
}

/* The grid's depth is the kind of head. A norm over all heads needs them in one block. */
DEVICE void run_cache_heads(const cache_heads_step &s) {
    head_kind kind = (head_kind)blockIdx.z;
    uint32_t count = head_count(s, kind), width = count * s.shape.head_dim;
    float factor = 1;
    if (s.shape.qk_norm == QK_NORM_ALL_HEADS && kind != VALUE_HEAD) {
        float squares = some_squares(heads_of(s, kind, blockIdx.x), width, threadIdx.x, HEAD_THREADS);
        factor = rms_factor(block_sum(squares, shared_memory<reduction_space>()), width, s.norm_eps);
    }
    for (uint32_t head = blockIdx.y * HEAD_WARPS + warp_index(); head < count; head += gridDim.y * HEAD_WARPS)
        cache_head(s, kind, blockIdx.x, head, factor);
}

/* The compressed row counts as one more head. */
DEVICE void run_cache_latents(const cache_latents_step &s) {
    uint32_t head = blockIdx.y * HEAD_WARPS + warp_index(), position = position_of(s.position, blockIdx.x);
    uint32_t rank = s.shape.kv_rank, dims = s.rope.form.dims;
    if (head > s.shape.heads)
        return;
    const float *source;
    cached_row target;
    float scale = 1;
    if (head < s.shape.heads) {
        size_t row = (size_t)blockIdx.x * s.shape.heads + head;
        source = s.queries + row * (s.shape.qk_nope_dim + dims) + s.shape.qk_nope_dim;
        target = {(uint8_t *)(s.absorbed + row * (rank + dims)), 1, KV_F32};
        scale = s.shape.scale;
    } else {
        const float *row = s.compressed + (size_t)blockIdx.x * (rank + dims);
        source = row + rank;
        target = cached_value(cache_of(s, blockIdx.x), 0, rank + dims, position);
        float factor = warp_rms_factor(row, rank, s.shape.norm_eps);
        UNROLLED_BY(8)
        for (uint32_t d = lane_index(); d < rank; d += WARP)
            target.write(d, load_constant<float>(row + d) * factor * load_constant<float>(s.norm + d));
    }
    rotate_head(
        s.rope, position, dims, [&](uint32_t d) { return source[d] * scale; },
        [&](uint32_t d, float value) { target.write(rank + d, value); });
}

/* The key counts as one more head. Only a token that selects needs its queries. */
DEVICE void run_cache_index(const index_step &s) {
    uint32_t head = blockIdx.y * HEAD_WARPS + warp_index(), position = position_of(s.position, blockIdx.x);
    uint32_t dim = s.shape.head_dim;
    if (head < s.shape.heads && position >= s.shape.top_k) {
        float *query = s.queries + ((size_t)blockIdx.x * s.shape.heads + head) * dim;
        rotate_head(
            s.rope, position, s.rope.form.dims, [&](uint32_t d) { return query[d]; },
            [&](uint32_t d, float value) { query[d] = value; });
    } else if (head == s.shape.heads) {
        const float *key = s.keys + (size_t)blockIdx.x * dim;
        float sum = 0, squares = 0;
        for (uint32_t d = lane_index(); d < dim; d += WARP)
            sum += key[d];
        float mean = lanes_sum(sum) / (float)dim;
        for (uint32_t d = lane_index(); d < dim; d += WARP)
            squares += (key[d] - mean) * (key[d] - mean);
        float factor = rms_factor(lanes_sum(squares), dim, s.shape.norm_eps);
        cached_row target = cached_key(cache_of(s, blockIdx.x), 0, dim, position);
        rotate_head(
            s.rope, position, dim,
            [&](uint32_t d) { return (key[d] - mean) * factor * s.norm[d] + s.norm_bias[d]; },
            [&](uint32_t d, float value) { target.write(d, value); });
    }
}

#endif
