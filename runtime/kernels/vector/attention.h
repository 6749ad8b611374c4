/* Attention. Scoring keys and mixing values are one product: a float for each query, broadcast, times a
 * row of the cache. A block of queries shares each row, which is widened once. */
#ifndef RUNTIME_KERNELS_VECTOR_ATTENTION_H
#define RUNTIME_KERNELS_VECTOR_ATTENTION_H

#include "base/half.h"

enum {
    BLOCK_QUERIES = REGISTERS / 4,
    MIX_POSITIONS = 64, /* values are read a strip at a time, and this many stay in cache between strips */
};

/* out[q] = (resume ? out[q] : 0) + the sum over i < depth of factors[q][i] * rows[i], for a strip two vectors
 * wide. */
typedef struct {
    const float *factors;
    const uint8_t *rows[2]; /* of each vector; a strip of one vector names it twice */
    float *out[2];
    size_t factor_stride, row_bytes, out_stride, depth;
    bool resume;
    const uint8_t *upcoming; /* prefetched at the rate at which the strip is read */
} strip;

INLINE vfloat load_cached(const uint8_t *from, kv_type type) {
    return type == KV_F16 ? load_f16((const uint16_t *)from) : load((const float *)from);
}

INLINE void multiply_queries(const strip *work, size_t first, kv_type type, int queries) {
    vfloat sums[BLOCK_QUERIES][2];
    UNROLLED_FOR (int q = 0; q < queries; q++)
        UNROLLED_FOR (int v = 0; v < 2; v++)
            sums[q][v] = work->resume ? load(work->out[v] + (first + q) * work->out_stride) : splat(0);
    size_t pace = kv_bytes(type, 1) * 2 * LANES;
    for (size_t i = 0; i < work->depth; i++) {
        prefetch(work->upcoming + i * pace, pace, CACHE_LINE);
        vfloat row[2];
        UNROLLED_FOR (int v = 0; v < 2; v++)
            row[v] = load_cached(work->rows[v] + i * work->row_bytes, type);
        UNROLLED_FOR (int q = 0; q < queries; q++)
            UNROLLED_FOR (int v = 0; v < 2; v++)
                sums[q][v] =
                    fused(splat(work->factors[(first + q) * work->factor_stride + i]), row[v], sums[q][v]);
    }
    UNROLLED_FOR (int q = 0; q < queries; q++)
        UNROLLED_FOR (int v = 0; v < 2; v++)
            store(work->out[v] + (first + q) * work->out_stride, sums[q][v]);
}

INLINE void multiply_strip(strip *work, size_t queries, kv_type type) {
    for (size_t first = 0, count; first < queries; first += count) {
        count = next_piece(queries - first, BLOCK_QUERIES);
        CALL_WITH_CONSTANT(count, BLOCK_QUERIES, multiply_queries, work, first, type);
    }
    work->upcoming += work->depth * kv_bytes(type, 1) * 2 * LANES;
}

INLINE void score_keys(const score_job *job, kv_type type) {
    const uint8_t *keys = job->keys;
    size_t positions = (size_t)job->blocks * KEY_BLOCK, key_bytes = job->dim * kv_bytes(type, 1);
    strip work = {.factors = job->queries,
                  .factor_stride = job->dim,
                  .row_bytes = KEY_BLOCK * kv_bytes(type, 1),
                  .out_stride = job->score_stride,
                  .depth = job->dim,
                  .upcoming = keys + key_bytes * 2 * KEY_BLOCK};
    for (size_t first = 0; first < positions; first += 2 * LANES) {
        UNROLLED_FOR (size_t v = 0; v < 2; v++) {
            size_t position = min_u64(first + v * LANES, positions - LANES), lane = position % KEY_BLOCK;
            work.rows[v] = keys + (position - lane) * key_bytes + lane * kv_bytes(type, 1);
            work.out[v] = job->scores + position;
        }
        multiply_strip(&work, job->query_count, type);
    }
}

/* A vector of the cache, of which only `left` elements may be read. */
INLINE vfloat load_some_cached(const uint8_t *from, size_t left, kv_type type) {
    if (left >= LANES)
        return load_cached(from, type);
    vfloat padded = splat(0);
    memcpy(&padded, from, kv_bytes(type, left));
    return load_cached((const uint8_t *)&padded, type);
}

/* The columns past the last whole vector. The other lanes run into the next row, and are dropped. */
INLINE void mix_ragged_columns(const mix_job *job, size_t first, kv_type type) {
    size_t end = (size_t)job->positions * job->dim;
    for (size_t q = 0; first < job->dim && q < job->query_count; q++) {
        vfloat sums = splat(0);
        for (size_t p = 0, at = first; p < job->positions; p++, at += job->dim) {
            vfloat row = load_some_cached((const uint8_t *)job->values + kv_bytes(type, at), end - at, type);
            sums = fused(splat(job->weights[q * job->weight_stride + p]), row, sums);
        }
        store_part(job->outputs + q * job->dim + first, sums, job->dim - first);
    }
}

INLINE void mix_values(const mix_job *job, kv_type type) {
    size_t columns = job->dim - job->dim % LANES, position = 0;
    strip work = {.factor_stride = job->weight_stride,
                  .row_bytes = job->dim * kv_bytes(type, 1),
                  .out_stride = job->dim};
    do {
        const uint8_t *values = (const uint8_t *)job->values + position * work.row_bytes;
        work.factors = job->weights + position;
        work.depth = min_u64(job->positions - position, MIX_POSITIONS);
        work.resume = position > 0;
        work.upcoming = values + work.depth * work.row_bytes;
        for (size_t first = 0; first < columns; first += 2 * LANES) {
            UNROLLED_FOR (size_t v = 0; v < 2; v++) {
                size_t column = min_u64(first + v * LANES, columns - LANES);
                work.rows[v] = values + column * kv_bytes(type, 1);
                work.out[v] = job->outputs + column;
            }
            multiply_strip(&work, job->query_count, type);
        }
        position += work.depth;
    } while (position < job->positions);
    mix_ragged_columns(job, columns, type);
}

KERNEL void score_keys_f16(const score_job *job) {
    score_keys(job, KV_F16);
}

KERNEL void score_keys_f32(const score_job *job) {
    score_keys(job, KV_F32);
}

KERNEL void mix_values_f16(const mix_job *job) {
    mix_values(job, KV_F16);
}

KERNEL void mix_values_f32(const mix_job *job) {
    mix_values(job, KV_F32);
}

KERNEL void store_kv_f16(const float *values, size_t count, void *stored) {
    uint16_t *halves = stored;
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store_f16(halves + i, load(values + i));
    for (; i < count; i++)
        halves[i] = f32_to_f16(values[i]);
}

static void fill_attention(cpu_kernels *kernels) {
    kernels->store_kv[KV_F16] = store_kv_f16;
    kernels->score_keys[KV_F16] = score_keys_f16;
    kernels->score_keys[KV_F32] = score_keys_f32;
    kernels->mix_values[KV_F16] = mix_values_f16;
    kernels->mix_values[KV_F32] = mix_values_f32;
}

#endif
