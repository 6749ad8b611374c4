/* Making terms. Each is simplified as it is made, which keeps the derivatives of a regular one finite. */
#include <stdlib.h>

#include "runtime/text/grammar/pool.h"

term term_make(term_pool *pool, term_node node) {
    return term_pool_intern(pool, node, NULL);
}

void term_push(term_pool *pool, term t) {
    (void)QUOTA_APPEND(pool->quota, pool->stack, t);
}

static int compare_numbers(const void *first, const void *second) {
    uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    return (a > b) - (a < b);
}

/* ---- Sets of symbols ---- */

void term_push_range(term_pool *pool, uint32_t low, uint32_t high) {
    if (low <= high && quota_spend(pool->quota, 1)) {
        term_push(pool, low);
        term_push(pool, high + 1);
    }
}

void term_push_set(term_pool *pool, term set, bool inside, uint32_t low, uint32_t high) {
    for (uint32_t last; low <= high; low = last + 1) {
        last = high;
        if (term_has(pool, set, low, &last) == inside)
            term_push_range(pool, low, last);
    }
}

term term_set(term_pool *pool, size_t mark) {
    size_t count = pool->stack.count - mark;
    pool->stack.count = mark;
    if (!count || pool->quota->failure)
        return NOTHING;
    uint32_t *ends = pool->stack.items + mark, kept = 2;
    qsort(ends, count / 2, 2 * sizeof *ends, compare_numbers);
    for (size_t i = 2; i < count; i += 2) {
        if (ends[i] > ends[kept - 1]) {
            ends[kept++] = ends[i];
            ends[kept++] = ends[i + 1];
        } else if (ends[i + 1] > ends[kept - 1]) {
            ends[kept - 1] = ends[i + 1];
        }
    }
    return term_pool_intern(pool, (term_node){.kind = TERM_SET, .b = kept}, ends);
}

term term_range(term_pool *pool, uint32_t low, uint32_t high) {
    return low > high
               ? NOTHING
               : term_pool_intern(pool, (term_node){.kind = TERM_SET, .b = 2}, (uint32_t[]){low, high + 1});
}

term term_other_symbols(term_pool *pool, term set) {
    size_t mark = term_mark(pool);
    term_push_set(pool, set, false, 0, MAX_SYMBOL);
    return term_set(pool, mark);
}

bool term_has(const term_pool *pool, term set, uint32_t symbol, uint32_t *last) {
    uint32_t count = term_at(pool, set).b, low = 0, high = count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (term_item(pool, set, middle) <= symbol)
            low = middle + 1;
        else
            high = middle;
    }
    if (low < count)
        *last = (uint32_t)min_u64(*last, term_item(pool, set, low) - 1);
    return low % 2;
}

/* ---- Sequences ---- */

static term make_pair(term_pool *pool, term head, term tail) {
    term_node a = term_at(pool, head), b = term_at(pool, tail);
    return term_make(pool, (term_node){.kind = TERM_CONCAT,
                                       .nullable = a.nullable && b.nullable,
                                       .has_assertion = a.has_assertion || b.has_assertion,
                                       .a = head,
                                       .b = tail});
}

static bool is_always_nullable(term_node node) {
    return node.nullable && !node.has_assertion;
}

term term_concat(term_pool *pool, term head, term tail) {
    if (head == NOTHING || tail == NOTHING)
        return NOTHING;
    if (head == EMPTY || tail == EMPTY)
        return head == EMPTY ? tail : head;
    if ((head == ANYTHING && is_always_nullable(term_at(pool, tail))) ||
        (tail == ANYTHING && is_always_nullable(term_at(pool, head))))
        return ANYTHING;
    /* (a b) c becomes a (b c), so that however deep a text nests, its next symbol is found at the top. */
    for (term_node pair; (pair = term_at(pool, head)).kind == TERM_CONCAT; head = pair.a)
        tail = make_pair(pool, pair.b, tail);
    return make_pair(pool, head, tail);
}

term term_sequence(term_pool *pool, size_t mark) {
    term whole = EMPTY;
    while (pool->stack.count > mark)
        whole = term_concat(pool, pool->stack.items[--pool->stack.count], whole);
    return whole;
}

term term_sequence_of(term_pool *pool, const term *terms, size_t count) {
    term whole = EMPTY;
    while (count > 0)
        whole = term_concat(pool, terms[--count], whole);
    return whole;
}

term term_bytes(term_pool *pool, const char *bytes, size_t size) {
    term whole = EMPTY;
    while (size > 0)
        whole = term_concat(pool, term_symbol(pool, (uint8_t)bytes[--size]), whole);
    return whole;
}

term term_repeat(term_pool *pool, term t, uint32_t least, uint32_t most) {
    if (least > most || (t == NOTHING && least > 0))
        return NOTHING;
    if (most == 0 || t == NOTHING || t == EMPTY)
        return EMPTY;
    if (least == 1 && most == 1)
        return t;
    term_node body = term_at(pool, t);
    return term_make(pool, (term_node){.kind = TERM_REPEAT,
                                       .nullable = least == 0 || body.nullable,
                                       .has_assertion = body.has_assertion,
                                       .a = t,
                                       .b = is_always_nullable(body) ? 0 : least,
                                       .c = most});
}

/* ---- Unions and intersections ---- */

/* Replaces the operands that are of the same kind with theirs, and drops those that change nothing. */
static void flatten(term_pool *pool, size_t mark, term_kind kind, term neutral) {
    size_t kept = mark;
    for (size_t i = mark; i < pool->stack.count && quota_spend(pool->quota, 1); i++) {
        term t = pool->stack.items[i];
        term_node node = term_at(pool, t);
        for (uint32_t k = 0; node.kind == kind && k < node.b; k++)
            term_push(pool, term_item(pool, t, k));
        if (node.kind != kind && t != neutral)
            pool->stack.items[kept++] = t;
    }
    pool->stack.count = kept;
}

static term combine(term_pool *pool, size_t mark, term_kind kind) {
    bool is_union = kind == TERM_ANY_OF;
    term neutral = is_union ? NOTHING : ANYTHING, absorbing = is_union ? ANYTHING : NOTHING;
    flatten(pool, mark, kind, neutral);
    size_t count = pool->stack.count - mark;
    pool->stack.count = mark;
    if (count <= 1)
        return count ? pool->stack.items[mark] : neutral;
    term *operands = pool->stack.items + mark;
    qsort(operands, count, sizeof *operands, compare_numbers);
    term_node node = {.kind = (uint8_t)kind, .nullable = !is_union};
    for (size_t i = 0; i < count; i++) {
        term_node one = term_at(pool, operands[i]);
        if (operands[i] == absorbing)
            return absorbing;
        if (node.b && operands[node.b - 1] == operands[i])
            continue;
        operands[node.b++] = operands[i];
        node.nullable = is_union ? node.nullable || one.nullable : node.nullable && one.nullable;
        node.has_assertion |= one.has_assertion;
    }
    return node.b == 1 ? operands[0] : term_pool_intern(pool, node, operands);
}

term term_any_of(term_pool *pool, size_t mark) {
    return combine(pool, mark, TERM_ANY_OF);
}

term term_all_of(term_pool *pool, size_t mark) {
    return combine(pool, mark, TERM_ALL_OF);
}

static term combine_two(term_pool *pool, term a, term b, term_kind kind) {
    size_t mark = term_mark(pool);
    term_push(pool, a);
    term_push(pool, b);
    return combine(pool, mark, kind);
}

term term_or(term_pool *pool, term a, term b) {
    return combine_two(pool, a, b, TERM_ANY_OF);
}

term term_and(term_pool *pool, term a, term b) {
    return combine_two(pool, a, b, TERM_ALL_OF);
}

term term_not(term_pool *pool, term t) {
    term_node node = term_at(pool, t);
    if (t == NOTHING || node.kind == TERM_NOT)
        return t == NOTHING ? ANYTHING : node.a;
    return term_make(pool, (term_node){.kind = TERM_NOT, .nullable = !node.nullable, .a = t});
}

/* ---- The rest ---- */

term term_state(term_pool *pool, uint32_t state, uint32_t most) {
    uint32_t distance = pool_of_automata(pool)->states.items[state].distance;
    if (distance > most)
        return NOTHING;
    return term_make(pool, (term_node){.kind = TERM_STATE, .nullable = !distance, .a = state, .b = most});
}

term term_multiple(term_pool *pool, uint32_t divisor, uint32_t remainder) {
    if (divisor == 1)
        return ANYTHING;
    return term_make(
        pool, (term_node){.kind = TERM_MULTIPLE, .nullable = !remainder, .a = divisor, .b = remainder});
}

term term_rule(term_pool *pool, bool nullable) {
    return term_make(pool, (term_node){.kind = TERM_RULE, .nullable = nullable, .b = term_pool_end(pool)});
}

void term_define(term_pool *pool, term rule, term body) {
    if (rule != NOTHING)
        pool->nodes.items[rule - pool->first].a = body;
}
