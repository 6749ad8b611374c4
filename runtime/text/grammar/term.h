/* A term stands for a set of texts, and its derivative by a symbol for what may follow that symbol in them
 * (Brzozowski, 1964). Equal terms are one number, so a term also serves as the state of a parser: the tail of
 * a concatenation is its stack, and a union holds all the ways to read an ambiguous text.
 *
 * The symbols are bytes in a grammar, and code points in the patterns from which its strings are made. After
 * a pool's quota has failed, its results are meaningless but valid terms. */
#ifndef RUNTIME_TEXT_GRAMMAR_TERM_H
#define RUNTIME_TEXT_GRAMMAR_TERM_H

#include "runtime/text/grammar/quota.h"

typedef uint32_t term;

/* In every pool: no text, the text of no symbols, and all texts. */
enum { NOTHING, EMPTY, ANYTHING };

#define UNBOUNDED UINT32_MAX

enum {
    MAX_SYMBOL = 0x10FFFF,
    MAX_PLAIN_RUN = 16, /* see plain.h */
};

typedef enum {
    TERM_NOTHING,
    TERM_EMPTY,
    TERM_SET,    /* one symbol; its list has where each range begins and where it has ended, in order */
    TERM_ANY_OF, /* a sorted list of terms, as is the next */
    TERM_ALL_OF,
    TERM_CONCAT,   /* a, then b */
    TERM_NOT,      /* a */
    TERM_REPEAT,   /* a, from b to c times */
    TERM_RULE,     /* a, which is set later and so may hold the rule itself, after at least one symbol */
    TERM_STATE,    /* what the automaton accepts from state a within b characters */
    TERM_MULTIPLE, /* digits that bring the remainder b to a multiple of a; other symbols are skipped */

    /* These have no derivative. Assertions are resolved in regex.c, and facets in schema.c. */
    TERM_START,
    TERM_END,
    TERM_LOOKAHEAD, /* a follows, or if b is set, does not */
    TERM_FACET,     /* number a */
} term_kind;

typedef struct {
    uint8_t kind;
    bool nullable; /* it holds the text of no symbols */
    bool has_assertion;
    uint32_t a, b, c; /* a list has b items, from a on */
} term_node;

typedef struct {
    term spelling; /* of one character */
    uint32_t target;
} automaton_edge;

typedef struct {
    uint32_t first_edge, edge_count;
    uint32_t distance; /* the fewest characters to an accepting state */
    /* [n - 1]: the characters that suffice to be accepted after starting with any n plain ones. UINT16_MAX
     * if none do. */
    uint16_t plain_needs[MAX_PLAIN_RUN];
} automaton_state;

/* Holds for the symbols from `first` to `last`. */
typedef struct {
    term of, result;
    uint32_t first, last;
} known_derivative;

typedef ARRAY_OF(uint32_t) number_list;

typedef struct term_pool {
    quota *quota;
    const struct term_pool *base; /* has the terms below `first`, and the automata; or NULL */
    term first;
    ARRAY_OF(term_node) nodes;
    number_list lists;
    ARRAY_OF(automaton_state) states;
    ARRAY_OF(automaton_edge) edges;

    /* Only for making terms. */
    number_list slots; /* a hash table of the nodes */
    number_list stack;
    ARRAY_OF(known_derivative) derivatives;
    uint32_t depth;
} term_pool;

/* Close it after a failure too. */
bool term_pool_open(term_pool *pool, const term_pool *base, quota *quota);
void term_pool_close(term_pool *pool);
/* Keeps only what a base needs. */
void term_pool_freeze(term_pool *pool);
/* Drops the terms that `kept` does not use, and returns its new number. The pool has no rules of its own. */
term term_pool_collect(term_pool *pool, term kept);
/* Empties the terms from `first` on that hold no text because a rule never ends. */
void term_pool_prune(term_pool *pool, term first);

static inline term term_pool_end(const term_pool *pool) {
    return pool->first + (term)pool->nodes.count;
}

/* ---- Reading. Making a term may move the pool's arrays, so these give copies. ---- */

static inline term_node term_at(const term_pool *pool, term t) {
    return t < pool->first ? pool->base->nodes.items[t] : pool->nodes.items[t - pool->first];
}

static inline uint32_t term_item(const term_pool *pool, term list, uint32_t index) {
    return (list < pool->first ? pool->base : pool)->lists.items[term_at(pool, list).a + index];
}

static inline const term_pool *pool_of_automata(const term_pool *pool) {
    return pool->base ? pool->base : pool;
}

/* Whether the symbol is in a set, which may be NOTHING. Lowers `*last` to the last of which that holds. */
bool term_has(const term_pool *pool, term set, uint32_t symbol, uint32_t *last);

/* ---- Making ---- */

/* For the kinds that have neither a list nor a function here. */
term term_make(term_pool *pool, term_node node);

/* Both ends are included. */
term term_range(term_pool *pool, uint32_t low, uint32_t high);
term term_concat(term_pool *pool, term head, term tail);
term term_or(term_pool *pool, term a, term b);
term term_and(term_pool *pool, term a, term b);
term term_not(term_pool *pool, term t);
term term_repeat(term_pool *pool, term t, uint32_t least, uint32_t most);
term term_state(term_pool *pool, uint32_t state, uint32_t most);
term term_multiple(term_pool *pool, uint32_t divisor, uint32_t remainder);
/* A symbol for each byte. */
term term_bytes(term_pool *pool, const char *bytes, size_t size);
term term_rule(term_pool *pool, bool nullable);
void term_define(term_pool *pool, term rule, term body);

static inline term term_symbol(term_pool *pool, uint32_t symbol) {
    return term_range(pool, symbol, symbol);
}

static inline term term_optional(term_pool *pool, term t) {
    return term_or(pool, EMPTY, t);
}

/* Terms of many operands take what was pushed since a mark. */

static inline size_t term_mark(const term_pool *pool) {
    return pool->stack.count;
}

void term_push(term_pool *pool, term t);
term term_any_of(term_pool *pool, size_t mark);
term term_all_of(term_pool *pool, size_t mark);
term term_sequence(term_pool *pool, size_t mark);
term term_sequence_of(term_pool *pool, const term *terms, size_t count);

#define TERM_SEQUENCE(pool, ...)                                                                             \
    term_sequence_of(pool, (const term[]){__VA_ARGS__}, sizeof((const term[]){__VA_ARGS__}) / sizeof(term))

/* The operands of a set are ranges, which may overlap. */
void term_push_range(term_pool *pool, uint32_t low, uint32_t high);
/* Pushes the ranges from `low` to `high` that are in the set, or that are not. */
void term_push_set(term_pool *pool, term set, bool inside, uint32_t low, uint32_t high);
term term_set(term_pool *pool, size_t mark);
term term_other_symbols(term_pool *pool, term set);

/* ---- Derivatives ---- */

/* Lowers `*last` to a symbol up to which the result stays the same. */
term term_derive(term_pool *pool, term t, uint32_t symbol, uint32_t *last);
term term_after(term_pool *pool, term t, uint32_t symbol);

#endif
