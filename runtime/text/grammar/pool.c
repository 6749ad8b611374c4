/* Where terms are kept: each once, for as long as it is needed. */
#include "runtime/text/grammar/pool.h"

#include <string.h>

#include "base/hash.h"

enum { FIRST_SLOTS = 256, KNOWN_DERIVATIVES = 2048, INTERN_STEPS = 4 };

static bool has_list(term_node node) {
    return node.kind == TERM_SET || node.kind == TERM_ANY_OF || node.kind == TERM_ALL_OF;
}

static uint64_t hash_node(term_node node, const uint32_t *list) {
    return list ? hash_seeded(list, node.b * sizeof *list, node.kind)
                : hash_seeded((uint32_t[]){node.a, node.b, node.c}, 3 * sizeof(uint32_t), node.kind);
}

static bool is_same(const term_pool *pool, term_node held, term_node node, const uint32_t *list) {
    if (held.kind != node.kind || held.b != node.b)
        return false;
    return list ? memcmp(pool->lists.items + held.a, list, node.b * sizeof *list) == 0
                : held.a == node.a && held.c == node.c;
}

/* The node's slot, or the free one where it belongs, which holds NOTHING. */
static term *find_slot(const term_pool *pool, term_node node, const uint32_t *list) {
    for (size_t at = hash_node(node, list);; at++) {
        term *slot = &pool->slots.items[at & (pool->slots.capacity - 1)];
        if (!*slot || is_same(pool, term_at(pool, *slot), node, list))
            return slot;
    }
}

static bool rebuild_slots(term_pool *pool) {
    size_t wanted = FIRST_SLOTS;
    while (wanted <= 2 * pool->nodes.count)
        wanted *= 2;
    if (!QUOTA_RESIZE(pool->quota, pool->slots, wanted))
        return false;
    memset(pool->slots.items, 0, pool->slots.capacity * sizeof(term));
    for (term t = pool->first; t < term_pool_end(pool); t++) {
        term_node node = term_at(pool, t);
        if (node.kind != TERM_NOTHING)
            *find_slot(pool, node, has_list(node) ? pool->lists.items + node.a : NULL) = t;
    }
    return true;
}

term term_pool_intern(term_pool *pool, term_node node, const uint32_t *list) {
    quota *limits = pool->quota;
    if (!quota_spend(limits, INTERN_STEPS + (list ? node.b : 0)) ||
        (2 * pool->nodes.count >= pool->slots.capacity && !rebuild_slots(pool)))
        return NOTHING;
    term *slot = find_slot(pool, node, list);
    if (*slot)
        return *slot;
    if (list) {
        if (!QUOTA_RESERVE(limits, pool->lists, pool->lists.count + node.b))
            return NOTHING;
        node.a = (uint32_t)pool->lists.count;
        memcpy(pool->lists.items + node.a, list, node.b * sizeof *list);
        pool->lists.count += node.b;
    }
    if (QUOTA_APPEND(limits, pool->nodes, node))
        *slot = term_pool_end(pool) - 1;
    return *slot;
}

static void forget_derivatives(term_pool *pool) {
    memset(pool->derivatives.items, 0, pool->derivatives.capacity * sizeof *pool->derivatives.items);
}

bool term_pool_open(term_pool *pool, const term_pool *base, quota *limits) {
    static const term_node constants[] = {[NOTHING] = {.kind = TERM_NOTHING},
                                          [EMPTY] = {.kind = TERM_EMPTY, .nullable = true},
                                          [ANYTHING] = {.kind = TERM_NOT, .nullable = true, .a = NOTHING}};
    *pool = (term_pool){.quota = limits, .base = base, .first = base ? term_pool_end(base) : 0};
    for (size_t i = 0; !base && i < COUNT_OF(constants); i++)
        if (!QUOTA_APPEND(limits, pool->nodes, constants[i]))
            return false;
    if (!QUOTA_RESIZE(limits, pool->derivatives, KNOWN_DERIVATIVES))
        return false;
    forget_derivatives(pool);
    return rebuild_slots(pool);
}

void term_pool_freeze(term_pool *pool) {
    QUOTA_FREE(pool->quota, pool->slots);
    QUOTA_FREE(pool->quota, pool->stack);
    QUOTA_FREE(pool->quota, pool->derivatives);
    QUOTA_TRIM(pool->quota, pool->nodes);
    QUOTA_TRIM(pool->quota, pool->lists);
    QUOTA_TRIM(pool->quota, pool->states);
    QUOTA_TRIM(pool->quota, pool->edges);
}

void term_pool_close(term_pool *pool) {
    pool->nodes.count = pool->lists.count = pool->states.count = pool->edges.count = 0;
    if (pool->quota)
        term_pool_freeze(pool);
}

/* ---- Collecting ---- */

/* The place of a node's next operand, or NULL after its last. */
static term *operand(term_pool *pool, term_node *node, uint32_t index) {
    switch (node->kind) {
    case TERM_ANY_OF:
    case TERM_ALL_OF:
        return index < node->b ? &pool->lists.items[node->a + index] : NULL;
    case TERM_CONCAT:
        return index == 0 ? &node->a : index == 1 ? &node->b : NULL;
    case TERM_NOT:
    case TERM_REPEAT:
    case TERM_RULE:
        return index == 0 ? &node->a : NULL;
    default:
        return NULL;
    }
}

/* Operands are older than their terms, so one sweep marks and another moves, and lists stay sorted. */
term term_pool_collect(term_pool *pool, term kept) {
    term *moved = memset(pool->slots.items, 0, pool->slots.capacity * sizeof(term)), *part;
    term first = pool->first;
    if (kept >= first)
        moved[kept - first] = true;
    for (size_t i = pool->nodes.count; i-- > 0;)
        for (uint32_t k = 0; moved[i] && (part = operand(pool, &pool->nodes.items[i], k)); k++)
            if (*part >= first)
                moved[*part - first] = true;

    size_t count = pool->nodes.count;
    pool->nodes.count = pool->lists.count = 0;
    for (size_t i = 0; i < count; i++) {
        term_node node = pool->nodes.items[i];
        if (!moved[i])
            continue;
        for (uint32_t k = 0; (part = operand(pool, &node, k)); k++)
            *part = *part < first ? *part : moved[*part - first];
        if (has_list(node)) {
            memmove(pool->lists.items + pool->lists.count, pool->lists.items + node.a, node.b * sizeof(term));
            node.a = (uint32_t)pool->lists.count;
            pool->lists.count += node.b;
        }
        moved[i] = term_pool_end(pool);
        pool->nodes.items[pool->nodes.count++] = node;
    }
    kept = kept < first ? kept : moved[kept - first];

    QUOTA_FREE(pool->quota, pool->stack);
    QUOTA_TRIM(pool->quota, pool->nodes);
    QUOTA_TRIM(pool->quota, pool->lists);
    forget_derivatives(pool);
    rebuild_slots(pool);
    return kept;
}

/* ---- Pruning ---- */

typedef struct {
    term_pool *pool;
    term first;
    ARRAY_OF(bool) has_text; /* as far as is known, for the terms from `first` on */
} pruning;

static bool is_known_to_have_text(const pruning *work, term t) {
    return t < work->first ? term_at(work->pool, t).kind != TERM_NOTHING
                           : work->has_text.items[t - work->first];
}

static bool has_text(const pruning *work, term_node node) {
    bool any = false, all = node.kind != TERM_NOTHING;
    const term *part;
    for (uint32_t k = 0; (part = operand(work->pool, &node, k)) && quota_spend(work->pool->quota, 1); k++) {
        any |= is_known_to_have_text(work, *part);
        all &= is_known_to_have_text(work, *part);
    }
    return node.nullable || (node.kind == TERM_ANY_OF ? any : all);
}

void term_pool_prune(term_pool *pool, term first) {
    pruning work = {.pool = pool, .first = first};
    size_t count = term_pool_end(pool) - first;
    if (!count || !QUOTA_RESIZE(pool->quota, work.has_text, count))
        return;
    memset(work.has_text.items, 0, count);
    for (bool found = true; found && quota_spend(pool->quota, count / 8);) {
        found = false;
        for (term i = 0; i < count; i++)
            if (!work.has_text.items[i] && has_text(&work, term_at(pool, first + i)))
                found = work.has_text.items[i] = true;
    }
    for (term i = 0; i < count; i++)
        if (!work.has_text.items[i])
            pool->nodes.items[first + i - pool->first] = (term_node){.kind = TERM_NOTHING};
    QUOTA_FREE(pool->quota, work.has_text);
}
