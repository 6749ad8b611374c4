/* Storing rows in q8, and scoring its keys. Queries are rounded to 16 bits, a group at a time, which is far
 * finer than the keys, and one instruction then multiplies a pair of codes in every lane. */
#ifndef RUNTIME_KERNELS_VECTOR_CACHE_Q8_H
#define RUNTIME_KERNELS_VECTOR_CACHE_Q8_H

#include "runtime/kernels/vector/elementwise.h"

#include <float.h>

enum {
    BLOCK_QUERIES = REGISTERS / 4,
    ROUNDED_GROUPS = 8, /* of each query at once */
    PAIR_BYTES = 2,
};

/* Of KV_GROUP values; NaN if any is not finite. */
INLINE float largest_in_group(const float *values) {
    vfloat largest = splat(0), poison = splat(0);
    UNROLLED_FOR (int i = 0; i < KV_GROUP; i += LANES) {
        largest = larger(largest, magnitude(load(values + i)));
        poison = fused(load(values + i), splat(0), poison);
    }
    return lane_max(largest) + lane_sum(poison);
}

KERNEL void store_kv_q8(const float *values, size_t dim, void *row) {
    int8_t *group = row;
    for (; dim >= KV_GROUP; dim -= KV_GROUP, values += KV_GROUP, group += KV_GROUP_BYTES) {
        float scale = kv_store_scale(group, largest_in_group(values));
        UNROLLED_FOR (int i = 0; i < KV_GROUP; i += LANES)
            store_i8(group + KV_SCALE_BYTES + i,
                     scale == 0 ? splat(0) : load(values + i) / scale + ROUNDER - ROUNDER);
    }
    if (dim)
        kv_encode_q8(values, dim, group);
}

/* value = scale * code */
typedef struct {
    int16_t codes[KV_GROUP];
    float scale;
} query_group;

KERNEL void round_query(const float *values, size_t count, query_group *group) {
    typedef int16_t vshort __attribute__((vector_size(2 * LANES)));
    float padded[KV_GROUP];
    if (count < KV_GROUP)
        values = memcpy(memset(padded, 0, sizeof padded), values, count * sizeof *values);
    group->scale = largest_in_group(values) / INT16_MAX;
    float factor = group->scale >= FLT_MIN ? 1 / group->scale : 0;
    UNROLLED_FOR (int i = 0; i < KV_GROUP; i += LANES) {
        vshort codes = __builtin_convertvector((vint)(load(values + i) * factor + ROUNDER), vshort);
        memcpy(group->codes + i, &codes, sizeof codes);
    }
}

/* Some groups of a block of queries, and of two vectors of keys. */
typedef struct {
    query_group queries[ROUNDED_GROUPS][BLOCK_QUERIES];
    const uint8_t *keys[2]; /* the first group's scales; a strip of one vector names it twice */
    float *scores[2];
    size_t score_stride, pairs;
    bool resume;             /* adds to the scores */
    const uint8_t *upcoming; /* to prefetch; NULL once an earlier block of queries has read the keys */
} key_strip;

INLINE void score_group(const key_strip *work, size_t group, int queries) {
    enum { ROW_BYTES = KEY_BLOCK * PAIR_BYTES, PACE = 2 * LANES * KV_GROUP_BYTES };
    size_t start = group * KV_GROUP_BYTES * KEY_BLOCK;
    size_t pairs = min_u64(work->pairs - group * (KV_GROUP / 2), KV_GROUP / 2);
    if (work->upcoming)
        prefetch(work->upcoming + group * PACE, PACE, CACHE_LINE);
    vint sums[BLOCK_QUERIES][2];
    UNROLLED_FOR (int q = 0; q < queries; q++)
        sums[q][0] = sums[q][1] = (vint){0};
    for (size_t i = 0; i < pairs; i++) {
        vint codes[2];
        UNROLLED_FOR (int v = 0; v < 2; v++)
            codes[v] = load_pairs((const int8_t *)work->keys[v] + start + (1 + i) * ROW_BYTES);
        UNROLLED_FOR (int q = 0; q < queries; q++)
            UNROLLED_FOR (int v = 0; v < 2; v++)
                sums[q][v] = add_pairs(sums[q][v], codes[v], work->queries[group][q].codes + 2 * i);
    }
    vfloat scales[2], totals[2];
    UNROLLED_FOR (int v = 0; v < 2; v++)
        scales[v] = load_f16((const uint16_t *)(work->keys[v] + start));
    UNROLLED_FOR (int q = 0; q < queries; q++) {
        UNROLLED_FOR (int v = 0; v < 2; v++)
            totals[v] =
                fused(__builtin_convertvector(sums[q][v], vfloat), scales[v] * work->queries[group][q].scale,
                      work->resume || group ? load(work->scores[v] + q * work->score_stride) : splat(0));
        UNROLLED_FOR (int v = 0; v < 2; v++)
            store(work->scores[v] + q * work->score_stride, totals[v]);
    }
}

INLINE void score_groups(const key_strip *work, int queries) {
    for (size_t group = 0; group * (KV_GROUP / 2) < work->pairs; group++)
        score_group(work, group, queries);
}

/* Adds to the scores of `count` queries what `dims` of their numbers give, from `first_dim` on. */
KERNEL void score_part(const score_job *job, size_t first, size_t count, size_t first_dim, size_t dims) {
    size_t positions = (size_t)job->blocks * KEY_BLOCK, key_bytes = kv_bytes(KV_Q8, job->dim);
    const uint8_t *keys = (const uint8_t *)job->keys + kv_scale_offset(first_dim) * KEY_BLOCK;
    key_strip work;
    for (size_t q = 0; q < count; q++)
        for (size_t d = 0; d < dims; d += KV_GROUP)
            round_query(job->queries + (first + q) * job->dim + first_dim + d, dims - d,
                        &work.queries[d / KV_GROUP][q]);
    work.score_stride = job->score_stride;
    work.pairs = ceil_div(dims, 2);
    work.resume = first_dim > 0;
    for (size_t start = 0; start < positions; start += 2 * LANES) {
        UNROLLED_FOR (size_t v = 0; v < 2; v++) {
            size_t position = min_u64(start + v * LANES, positions - LANES), lane = position % KEY_BLOCK;
            work.keys[v] = keys + (position - lane) * key_bytes + lane * PAIR_BYTES;
            work.scores[v] = job->scores + first * job->score_stride + position;
        }
        work.upcoming = first ? NULL : keys + (start + 4 * KEY_BLOCK) * key_bytes;
        CALL_WITH_CONSTANT(count, BLOCK_QUERIES, score_groups, &work);
    }
}

KERNEL void score_keys_q8(const score_job *job) {
    for (size_t first = 0, count; first < job->query_count; first += count) {
        count = next_piece(job->query_count - first, BLOCK_QUERIES);
        for (size_t d = 0; d < job->dim; d += ROUNDED_GROUPS * KV_GROUP)
            score_part(job, first, count, d, min_u64(job->dim - d, ROUNDED_GROUPS * KV_GROUP));
    }
}

#endif
