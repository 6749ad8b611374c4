/* RoPE, and the operations that fill the KV cache. Each row knows its sequence, so all are one loop. */
#include <math.h>

#include "runtime/cpu/pass.h"

static void set_angles(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const angle_table *table = context;
    float *cosines = table->values + row * table->rope.dims, *sines = cosines + table->rope.dims / 2;
    for (uint32_t i = 0; i < table->rope.dims / 2; i++) {
        float angle = (float)table->places[row].position * table->frequencies[i]; /* in f32, as in training */
        cosines[i] = cosf(angle) * table->rope.gain;
        sines[i] = sinf(angle) * table->rope.gain;
    }
}

void prepare_rope(const cpu_pass *p, rope_desc rope) {
    angle_table *table = p->angles;
    const float *frequencies = rope_frequencies(p->cpu->weights, p->layer);
    if (table->frequencies == frequencies && table->rope.dims == rope.dims && table->rope.gain == rope.gain)
        return;
    table->frequencies = frequencies;
    table->rope = rope;
    for_each(p, table->rows, set_angles, table);
}

void rotate_head(const cpu_pass *p, size_t row, float *head, rope_desc rope) {
    const float *cosines = p->angles->values + (p->slice->first_row + row) * rope.dims;
    p->kernels->rotate(head, cosines, cosines + rope.dims / 2, rope.dims / 2, rope.interleaved);
}

void cache_key(const cpu_pass *p, size_t row, uint32_t head, const float *key, uint32_t dim) {
    float converted[MAX_HEAD_DIM];
    kv_type type = cache_type(p);
    row_place place = p->places[row];
    uint8_t *blocks =
        kv_keys(place.kv, p->layer, place.position) + (uint64_t)head * KV_PAGE * kv_bytes(type, dim);
    p->kernels->store_kv[type](key, dim, converted);
    place_key(type, converted, dim, blocks, place.position % KV_PAGE);
}

static void cache_value(const cpu_pass *p, size_t row, uint32_t head, const float *value, uint32_t dim) {
    kv_type type = cache_type(p);
    row_place place = p->places[row];
    uint64_t skip = ((uint64_t)head * KV_PAGE + place.position % KV_PAGE) * kv_bytes(type, dim);
    p->kernels->store_kv[type](value, dim, kv_values(place.kv, p->layer, place.position) + skip);
}

typedef struct {
    const cpu_pass *p;
    const operation *op;
} caching;

/* ---- Grouped-query attention ---- */

static void norm_and_rotate(const cpu_pass *p, const cache_heads_op *op, size_t row, value_id value,
                            tensor_role norm) {
    size_t dim = op->shape.head_dim, width = p->list->widths[value];
    float *heads = value_row(p, value, row);
    if (op->shape.qk_norm == QK_NORM_ALL_HEADS)
        p->kernels->rms_norm(heads, heads, vector_of(p, norm), width, op->norm_eps);
    for (float *head = heads; head < heads + width; head += dim) {
        if (op->shape.qk_norm == QK_NORM_PER_HEAD)
            p->kernels->rms_norm(head, head, vector_of(p, norm), dim, op->norm_eps);
        rotate_head(p, row, head, op->rope);
    }
}

static void cache_heads_of_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const cpu_pass *p = ((const caching *)context)->p;
    const cache_heads_op *op = &((const caching *)context)->op->cache_heads;
    uint32_t dim = op->shape.head_dim;
    float *queries = value_row(p, op->queries, row);
    norm_and_rotate(p, op, row, op->queries, ROLE_QUERY_NORM);
    p->kernels->scale(queries, queries, op->shape.scale, op->shape.heads * dim);
    norm_and_rotate(p, op, row, op->keys, ROLE_KEY_NORM);
    for (uint32_t head = 0; head < op->shape.kv_heads; head++) {
        cache_key(p, row, head, value_row(p, op->keys, row) + head * dim, dim);
        cache_value(p, row, head, value_row(p, op->values, row) + head * dim, dim);
    }
}

static bool run_cache_heads(const cpu_pass *p, const operation *op, sluice_error *error) {
    (void)error;
    prepare_rope(p, op->cache_heads.rope);
    for_each(p, p->rows, cache_heads_of_row, &(caching){p, op});
    return true;
}

const cpu_operation CPU_CACHE_HEADS = {run_cache_heads, no_scratch};

/* ---- Latent attention ---- */

static void cache_latents_of_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const cpu_pass *p = ((const caching *)context)->p;
    const cache_latents_op *op = &((const caching *)context)->op->cache_latents;
    uint32_t rank = op->shape.kv_rank, nope_dim = op->shape.qk_nope_dim, dims = op->rope.dims;
    float *compressed = value_row(p, op->compressed, row);
    p->kernels->rms_norm(compressed, compressed, vector_of(p, ROLE_LATENT_KV_NORM), rank, op->shape.norm_eps);
    rotate_head(p, row, compressed + rank, op->rope);
    cache_value(p, row, 0, compressed, rank + dims);

    for (size_t head = 0; head < op->shape.heads; head++) {
        const float *query = value_row(p, op->queries, row) + head * (nope_dim + dims);
        float *rotated = value_row(p, op->absorbed, row) + head * (rank + dims) + rank;
        p->kernels->scale(rotated, query + nope_dim, op->shape.scale, dims);
        rotate_head(p, row, rotated, op->rope);
    }
}

static bool run_cache_latents(const cpu_pass *p, const operation *op, sluice_error *error) {
    (void)error;
    prepare_rope(p, op->cache_latents.rope);
    for_each(p, p->rows, cache_latents_of_row, &(caching){p, op});
    return true;
}

const cpu_operation CPU_CACHE_LATENTS = {run_cache_latents, no_scratch};
