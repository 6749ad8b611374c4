/* Softmax attention over the cache, for both grouped-query and latent layers, one sequence at a time.
 *
 * The query heads that share a key head form a tile, with those of a few more tokens if there are any, so
 * each key is loaded once for all. A tile meets one page at a time, and the pages' results are merged in
 * order. Threads may split the pages or the tiles: the arithmetic is the same. */
#include <math.h>
#include <string.h>

#include "runtime/cpu/pass.h"

enum { TILE_QUERIES = 64 };

/* A softmax over part of the positions, before its division. */
typedef struct {
    float *peaks, *sums; /* [queries]; a sum of 0 means that the query saw no position */
    float *mixes;        /* [queries, value_dim] */
} partial;

typedef struct {
    float *queries, *scores;
    partial latest, merged;
    uint8_t *keys, *values; /* a page of latent rows, gathered */
} thread_buffers;

typedef struct {
    const cpu_pass *p;
    const attend_op *op;
    segment rows; /* tokens count from its start */
    const float *queries;
    float *outputs;
    uint32_t group, tile_tokens;
    uint32_t first_page, pages; /* that any token sees */
    scratch threads, partials;  /* the first of each; the next starts a stride later */
    uint64_t thread_stride, partial_stride;
} attending;

typedef struct {
    uint32_t kv_head, first_token, tokens, queries;
} tile;

/* Places in the cache or, for a token with a selection, in that. */
typedef struct {
    uint32_t begin, end;
} range;

static partial carve_partial(scratch *space, uint32_t queries, uint32_t value_dim) {
    partial part;
    part.peaks = CARVE(space, float, queries, 1);
    part.sums = CARVE(space, float, queries, 1);
    part.mixes = CARVE(space, float, queries, value_dim);
    return part;
}

static thread_buffers carve_thread(scratch *space, const attending *work) {
    uint32_t queries = work->tile_tokens * work->group;
    uint32_t gathered = work->op->latent ? KV_PAGE * sizeof(float) : 0;
    thread_buffers own;
    own.queries = CARVE(space, float, queries, work->op->key_dim);
    own.scores = CARVE(space, float, queries, KV_PAGE);
    own.latest = carve_partial(space, queries, work->op->value_dim);
    own.merged = carve_partial(space, queries, work->op->value_dim);
    own.keys = CARVE(space, uint8_t, gathered, work->op->key_dim);
    own.values = CARVE(space, uint8_t, gathered, work->op->value_dim);
    return own;
}

static thread_buffers buffers_of(const attending *work, uint32_t thread) {
    scratch space = {work->threads.memory, work->threads.used + thread * work->thread_stride};
    return carve_thread(&space, work);
}

static partial partial_of(const attending *work, size_t index) {
    scratch space = {work->partials.memory, work->partials.used + index * work->partial_stride};
    return carve_partial(&space, work->group, work->op->value_dim);
}

static bool has_selection(const attending *work, uint32_t token) {
    return work->op->top_k && work->rows.position + token >= work->op->top_k;
}

static range visible(const attending *work, uint32_t token) {
    if (has_selection(work, token))
        return (range){0, work->op->top_k};
    uint32_t end = work->rows.position + token + 1, window = work->op->window;
    return (range){window ? (uint32_t)saturating_sub(end, window) : 0, end};
}

/* The part of a range that lies in a page, counted from the page's start. */
static range within(range whole, uint32_t page) {
    uint64_t start = (uint64_t)page * KV_PAGE;
    return (range){(uint32_t)min_u64(saturating_sub(whole.begin, start), KV_PAGE),
                   (uint32_t)min_u64(saturating_sub(whole.end, start), KV_PAGE)};
}

static void gather_latents(const attending *work, const thread_buffers *own, uint32_t token, uint32_t page,
                           uint32_t count) {
    const cpu_pass *p = work->p;
    kv_type type = cache_type(p);
    size_t value_bytes = kv_bytes(type, work->op->value_dim), row_bytes = kv_bytes(type, work->op->key_dim);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t position = page * KV_PAGE + i;
        if (has_selection(work, token))
            position = selection_of(p, work->rows.first_row + token, work->op->top_k)[position];
        const uint8_t *row =
            kv_values(work->rows.sequence->kv, p->layer, position) + position % KV_PAGE * row_bytes;
        place_key(type, row, work->op->key_dim, own->keys, i);
        memcpy(own->values + i * value_bytes, row, value_bytes);
    }
}

/* Turns scores into weights, which are 0 for the positions that a query may not see. */
static void weigh(const attending *work, tile part, uint32_t page, uint32_t count, float *scores,
                  partial out) {
    const cpu_kernels *kernels = work->p->kernels;
    for (uint32_t q = 0; q < part.queries; q++, scores += KV_PAGE) {
        range seen = within(visible(work, part.first_token + q / work->group), page);
        out.sums[q] = 0;
        if (seen.begin < seen.end) {
            out.peaks[q] = kernels->max(scores + seen.begin, seen.end - seen.begin);
            out.sums[q] = kernels->exp_sum(scores + seen.begin, seen.end - seen.begin, out.peaks[q]);
        }
        memset(scores, 0, seen.begin * sizeof *scores);
        memset(scores + seen.end, 0, (count - seen.end) * sizeof *scores);
    }
}

static void attend_page(const attending *work, const thread_buffers *own, tile part, const float *queries,
                        uint32_t page, partial out) {
    const cpu_pass *p = work->p;
    const attend_op *op = work->op;
    kv_type type = cache_type(p);
    uint32_t count = within(visible(work, part.first_token + part.tokens - 1), page).end;
    const uint8_t *keys = own->keys, *values = own->values;
    if (op->latent) {
        gather_latents(work, own, part.first_token, page, count);
    } else {
        const kv_sequence *kv = work->rows.sequence->kv;
        uint64_t head_start = (uint64_t)part.kv_head * KV_PAGE;
        keys = kv_keys(kv, p->layer, page * KV_PAGE) + head_start * kv_bytes(type, op->key_dim);
        values = kv_values(kv, p->layer, page * KV_PAGE) + head_start * kv_bytes(type, op->value_dim);
    }
    p->kernels->score_keys[type](&(score_job){.queries = queries,
                                              .keys = keys,
                                              .scores = own->scores,
                                              .query_count = part.queries,
                                              .dim = op->key_dim,
                                              .blocks = (uint32_t)ceil_div(count, KEY_BLOCK),
                                              .score_stride = KV_PAGE});
    weigh(work, part, page, count, own->scores, out);
    p->kernels->mix_values[type](&(mix_job){.weights = own->scores,
                                            .values = values,
                                            .outputs = out.mixes,
                                            .query_count = part.queries,
                                            .dim = op->value_dim,
                                            .positions = count,
                                            .weight_stride = KV_PAGE});
}

/* A sink is a first position that has a score and no value. */
static void start_merging(const attending *work, tile part, partial merged) {
    const float *sinks = vector_of(work->p, ROLE_SINKS);
    for (uint32_t q = 0; q < part.queries; q++) {
        merged.peaks[q] = sinks ? sinks[part.kv_head * work->group + q % work->group] : -INFINITY;
        merged.sums[q] = sinks ? 1 : 0;
    }
    memset(merged.mixes, 0, (size_t)part.queries * work->op->value_dim * sizeof *merged.mixes);
}

static void merge(const attending *work, tile part, partial merged, partial next) {
    size_t dim = work->op->value_dim;
    for (uint32_t q = 0; q < part.queries; q++) {
        if (next.sums[q] == 0)
            continue;
        float *mix = merged.mixes + q * dim;
        if (next.peaks[q] > merged.peaks[q]) {
            float fade = expf(merged.peaks[q] - next.peaks[q]);
            work->p->kernels->scale(mix, mix, fade, dim);
            merged.sums[q] *= fade;
            merged.peaks[q] = next.peaks[q];
        }
        float share = expf(next.peaks[q] - merged.peaks[q]);
        work->p->kernels->add_scaled(mix, next.mixes + q * dim, share, dim);
        merged.sums[q] += next.sums[q] * share;
    }
}

/* The index in [tokens, heads] of a tile's query. */
static size_t head_of(const attending *work, tile part, uint32_t q) {
    return (size_t)(part.first_token + q / work->group) * work->op->heads + part.kv_head * work->group +
           q % work->group;
}

static void finish_merging(const attending *work, tile part, partial merged) {
    size_t dim = work->op->value_dim;
    for (uint32_t q = 0; q < part.queries; q++)
        work->p->kernels->scale(work->outputs + head_of(work, part, q) * dim, merged.mixes + q * dim,
                                1 / merged.sums[q], dim);
}

static void whole_tile_task(const void *context, size_t item, uint32_t thread) {
    const attending *work = context;
    size_t runs = ceil_div(work->rows.rows, work->tile_tokens), dim = work->op->key_dim;
    tile part = {.kv_head = (uint32_t)(item / runs),
                 .first_token = (uint32_t)(item % runs) * work->tile_tokens};
    part.tokens = (uint32_t)min_u64(work->tile_tokens, work->rows.rows - part.first_token);
    part.queries = part.tokens * work->group;

    thread_buffers own = buffers_of(work, thread);
    for (uint32_t q = 0; q < part.queries; q++)
        memcpy(own.queries + q * dim, work->queries + head_of(work, part, q) * dim, dim * sizeof(float));
    uint32_t last_page = (visible(work, part.first_token + part.tokens - 1).end - 1) / KV_PAGE;
    start_merging(work, part, own.merged);
    for (uint32_t page = visible(work, part.first_token).begin / KV_PAGE; page <= last_page; page++) {
        attend_page(work, &own, part, own.queries, page, own.latest);
        merge(work, part, own.merged, own.latest);
    }
    finish_merging(work, part, own.merged);
}

/* A single token has too few tiles to share out, so its pages are tasks, in the cache's order. */
static void one_page_task(const void *context, size_t item, uint32_t thread) {
    const attending *work = context;
    tile part = {.kv_head = (uint32_t)(item % work->op->kv_heads), .tokens = 1, .queries = work->group};
    thread_buffers own = buffers_of(work, thread);
    attend_page(work, &own, part, work->queries + head_of(work, part, 0) * work->op->key_dim,
                work->first_page + (uint32_t)(item / work->op->kv_heads), partial_of(work, item));
}

static void merge_pages_task(const void *context, size_t kv_head, uint32_t thread) {
    const attending *work = context;
    tile part = {.kv_head = (uint32_t)kv_head, .tokens = 1, .queries = work->group};
    partial merged = buffers_of(work, thread).merged;
    start_merging(work, part, merged);
    for (size_t page = 0; page < work->pages; page++)
        merge(work, part, merged, partial_of(work, page * work->op->kv_heads + kv_head));
    finish_merging(work, part, merged);
}

static attending lay_out(const cpu_pass *p, const attend_op *op, scratch *space) {
    attending work = {.p = p, .op = op, .group = op->heads / op->kv_heads};
    work.tile_tokens = (uint32_t)max_u64(TILE_QUERIES / work.group, 1);
    scratch one_thread = {0}, one_partial = {0};
    carve_thread(&one_thread, &work);
    carve_partial(&one_partial, work.group, op->value_dim);
    work.thread_stride = one_thread.used;
    work.partial_stride = one_partial.used;

    work.threads = *space;
    carve_bytes(space, work.thread_stride * p->cpu->thread_count);
    work.partials = *space;
    carve_bytes(space, work.partial_stride * op->kv_heads * kv_pages_for(p->longest));
    return work;
}

static void attend_segment(attending work, segment rows) {
    const cpu_pass *p = work.p;
    uint32_t kv_heads = work.op->kv_heads;
    work.rows = rows;
    work.queries = value_row(p, work.op->queries, rows.first_row);
    work.outputs = value_row(p, work.op->outputs, rows.first_row);
    if (has_selection(&work, rows.rows - 1))
        work.tile_tokens = 1; /* no two tokens see the same positions */

    range seen = visible(&work, 0);
    work.first_page = seen.begin / KV_PAGE;
    work.pages = kv_pages_for(seen.end) - work.first_page;
    if (rows.rows == 1 && work.pages > 1) {
        for_each(p, (size_t)work.pages * kv_heads, one_page_task, &work);
        for_each(p, kv_heads, merge_pages_task, &work);
    } else {
        for_each(p, kv_heads * ceil_div(rows.rows, work.tile_tokens), whole_tile_task, &work);
    }
}

static void gate_row(const void *context, size_t row, uint32_t thread) {
    (void)thread;
    const attending *work = context;
    const cpu_pass *p = work->p;
    float *mixed = value_row(p, work->op->outputs, row);
    p->kernels->sigmoid_gate(mixed, mixed, value_row(p, work->op->gates, row),
                             p->list->widths[work->op->gates]);
}

static bool run_attend(const cpu_pass *p, const operation *op, sluice_error *error) {
    (void)error;
    scratch space = p->space;
    attending work = lay_out(p, &op->attend, &space);
    for (uint32_t i = 0; i < p->slice->count; i++)
        attend_segment(work, p->slice->segments[i]);
    if (op->attend.gates)
        for_each(p, p->rows, gate_row, &work);
    return true;
}

static uint64_t attend_scratch(const cpu_pass *p, const operation *op) {
    scratch space = p->space;
    lay_out(p, &op->attend, &space);
    return space.used;
}

const cpu_operation CPU_ATTEND = {run_attend, attend_scratch};
