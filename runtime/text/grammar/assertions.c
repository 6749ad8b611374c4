/* Rewrites ^, $ and lookaheads as plain sets of texts. An assertion speaks of all that follows it, so a
 * pattern is rebuilt from its end: a lookahead becomes an intersection with the rest. */
#include "runtime/text/grammar/compiler.h"

enum { MAX_UNROLLED = 1000 };

/* What the rest of the text may be, if no character has come before it and if one has. */
typedef struct {
    term at_start, later;
} continuation;

typedef struct {
    term_pool *pool;
    const char *problem;
} resolver;

static continuation resolve(resolver *self, term t, continuation next);

static continuation either(term_pool *pool, continuation a, continuation b) {
    return (continuation){term_or(pool, a.at_start, b.at_start), term_or(pool, a.later, b.later)};
}

static continuation both(term_pool *pool, continuation a, continuation b) {
    return (continuation){term_and(pool, a.at_start, b.at_start), term_and(pool, a.later, b.later)};
}

static continuation resolve_plain(term_pool *pool, term t, continuation next) {
    term later = term_concat(pool, t, next.later);
    if (!term_at(pool, t).nullable || next.at_start == next.later)
        return (continuation){later, later};
    term moved = term_concat(pool, term_and(pool, t, term_not(pool, EMPTY)), next.later);
    return (continuation){term_or(pool, next.at_start, moved), later};
}

static continuation resolve_concat(resolver *self, term t, continuation next) {
    term_pool *pool = self->pool;
    size_t mark = term_mark(pool);
    for (term_node pair; (pair = term_at(pool, t)).kind == TERM_CONCAT; t = pair.b)
        term_push(pool, pair.a);
    next = resolve(self, t, next);
    while (pool->stack.count > mark)
        next = resolve(self, pool->stack.items[--pool->stack.count], next);
    return next;
}

static continuation resolve_any_of(resolver *self, term t, continuation next) {
    continuation any = {NOTHING, NOTHING};
    for (uint32_t i = 0; i < term_at(self->pool, t).b; i++)
        any = either(self->pool, any, resolve(self, term_item(self->pool, t, i), next));
    return any;
}

static continuation resolve_loop(resolver *self, term body, continuation next) {
    term_pool *pool = self->pool;
    if (term_at(pool, body).nullable) {
        self->problem = "it repeats an assertion without a character";
        return next;
    }
    term loop = term_rule(pool, term_at(pool, next.later).nullable);
    continuation whole = either(pool, next, resolve(self, body, (continuation){loop, loop}));
    term_define(pool, loop, whole.later);
    return whole;
}

static continuation resolve_repeat(resolver *self, term_node node, continuation next) {
    if ((node.c == UNBOUNDED ? node.b : node.c) > MAX_UNROLLED) {
        self->problem = "it repeats an assertion too many times";
        return next;
    }
    continuation rest = node.c == UNBOUNDED ? resolve_loop(self, node.a, next) : next;
    for (uint32_t i = node.b; node.c != UNBOUNDED && i < node.c && !self->pool->quota->failure; i++)
        rest = either(self->pool, next, resolve(self, node.a, rest));
    for (uint32_t i = 0; i < node.b && !self->pool->quota->failure; i++)
        rest = resolve(self, node.a, rest);
    return rest;
}

static continuation resolve_lookahead(resolver *self, term_node node, continuation next) {
    continuation seen = resolve(self, node.a, (continuation){ANYTHING, ANYTHING});
    if (node.b)
        seen = (continuation){term_not(self->pool, seen.at_start), term_not(self->pool, seen.later)};
    return both(self->pool, seen, next);
}

static continuation resolve(resolver *self, term t, continuation next) {
    term_node node = term_at(self->pool, t);
    if (!quota_spend(self->pool->quota, 1) || !node.has_assertion)
        return resolve_plain(self->pool, t, next);
    switch (node.kind) {
    case TERM_START:
        return (continuation){next.at_start, NOTHING};
    case TERM_END:
        return (continuation){term_at(self->pool, next.at_start).nullable ? EMPTY : NOTHING,
                              term_at(self->pool, next.later).nullable ? EMPTY : NOTHING};
    case TERM_LOOKAHEAD:
        return resolve_lookahead(self, node, next);
    case TERM_CONCAT:
        return resolve_concat(self, t, next);
    case TERM_ANY_OF:
        return resolve_any_of(self, t, next);
    default:
        return resolve_repeat(self, node, next);
    }
}

term resolve_assertions(term_pool *pool, term t, const char **problem) {
    resolver self = {.pool = pool};
    continuation found = resolve(&self, t, (continuation){ANYTHING, ANYTHING});
    *problem = self.problem;
    return resolve_plain(pool, ANYTHING, found).at_start;
}
