/* Derivatives: the one step that both matches a reply and turns a pattern into an automaton. */
#include "runtime/text/grammar/term.h"

/* Only ambiguity nests a term, as when two alternatives begin with the same recursive value. */
enum { MAX_DEPTH = 512 };

static uint32_t one_less(uint32_t count) {
    return count - (count > 0 && count != UNBOUNDED);
}

static void push_unless_nothing(term_pool *pool, term t) {
    if (t != NOTHING)
        term_push(pool, t);
}

static term derive_concat(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    size_t mark = term_mark(pool);
    for (term_node pair; (pair = term_at(pool, t)).kind == TERM_CONCAT;) {
        /* Joined anew, it has a simple head, so the recursion does not deepen as a text nests. */
        if (term_at(pool, pair.a).kind == TERM_CONCAT) {
            t = term_concat(pool, pair.a, pair.b);
            continue;
        }
        push_unless_nothing(pool, term_concat(pool, term_derive(pool, pair.a, symbol, last), pair.b));
        if (!term_at(pool, pair.a).nullable)
            return term_any_of(pool, mark);
        t = pair.b;
    }
    push_unless_nothing(pool, term_derive(pool, t, symbol, last));
    return term_any_of(pool, mark);
}

static term derive_any_of(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    size_t mark = term_mark(pool);
    for (uint32_t i = 0, count = term_at(pool, t).b; i < count; i++)
        push_unless_nothing(pool, term_derive(pool, term_item(pool, t, i), symbol, last));
    return term_any_of(pool, mark);
}

static term derive_all_of(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    size_t mark = term_mark(pool);
    term rest = ANYTHING;
    for (uint32_t i = 0, count = term_at(pool, t).b; i < count && rest != NOTHING; i++)
        term_push(pool, rest = term_derive(pool, term_item(pool, t, i), symbol, last));
    return term_all_of(pool, mark);
}

static term derive_repeat(term_pool *pool, term_node node, uint32_t symbol, uint32_t *last) {
    term rest = term_derive(pool, node.a, symbol, last);
    return rest == NOTHING
               ? NOTHING
               : term_concat(pool, rest, term_repeat(pool, node.a, one_less(node.b), one_less(node.c)));
}

static term derive_state(term_pool *pool, term_node node, uint32_t symbol, uint32_t *last) {
    const term_pool *automata = pool_of_automata(pool);
    const automaton_state *state = &automata->states.items[node.a];
    size_t mark = term_mark(pool);
    for (uint32_t i = 0; node.b > 0 && i < state->edge_count; i++) {
        automaton_edge edge = automata->edges.items[state->first_edge + i];
        term rest = term_derive(pool, edge.spelling, symbol, last);
        if (rest != NOTHING)
            term_push(pool, term_concat(pool, rest, term_state(pool, edge.target, one_less(node.b))));
    }
    return term_any_of(pool, mark);
}

static term derive_multiple(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    term_node node = term_at(pool, t);
    if (symbol <= '9')
        *last = (uint32_t)min_u64(*last, max_u64(symbol, '0' - 1));
    if (symbol < '0' || symbol > '9')
        return t;
    return term_multiple(pool, node.a, (uint32_t)(((uint64_t)node.b * 10 + symbol - '0') % node.a));
}

static term derive_anew(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    term_node node = term_at(pool, t);
    switch (node.kind) {
    case TERM_CONCAT:
        return derive_concat(pool, t, symbol, last);
    case TERM_ANY_OF:
        return derive_any_of(pool, t, symbol, last);
    case TERM_ALL_OF:
        return derive_all_of(pool, t, symbol, last);
    case TERM_NOT:
        return term_not(pool, term_derive(pool, node.a, symbol, last));
    case TERM_REPEAT:
        return derive_repeat(pool, node, symbol, last);
    case TERM_RULE:
        return term_derive(pool, node.a, symbol, last);
    case TERM_STATE:
        return derive_state(pool, node, symbol, last);
    case TERM_MULTIPLE:
        return derive_multiple(pool, t, symbol, last);
    default:
        return NOTHING;
    }
}

term term_derive(term_pool *pool, term t, uint32_t symbol, uint32_t *last) {
    if (!quota_spend(pool->quota, 1) || t <= ANYTHING)
        return t == ANYTHING ? ANYTHING : NOTHING;
    if (term_at(pool, t).kind == TERM_SET)
        return term_has(pool, t, symbol, last) ? EMPTY : NOTHING;

    /* Alternatives share their operands, and deriving those once keeps ambiguity from doubling the work. */
    known_derivative *known = &pool->derivatives.items[t & (pool->derivatives.capacity - 1)];
    if (known->of != t || symbol < known->first || symbol > known->last) {
        if (pool->depth == MAX_DEPTH)
            return quota_fail(pool->quota, TOO_DEEP);
        uint32_t own_last = MAX_SYMBOL;
        pool->depth++;
        term result = derive_anew(pool, t, symbol, &own_last);
        pool->depth--;
        *known = (known_derivative){t, result, symbol, own_last};
    }
    *last = (uint32_t)min_u64(*last, known->last);
    return known->result;
}

term term_after(term_pool *pool, term t, uint32_t symbol) {
    uint32_t last = MAX_SYMBOL;
    return term_derive(pool, t, symbol, &last);
}
