/* The state of a reply is one term. A mask is a walk over the vocabulary's trie, with the derivatives that it
 * meets kept in a table, so that a byte costs one lookup. All but the state is a cache: when the memory is
 * used up, it is dropped and the work is tried once more. */
#include "runtime/text/grammar/matcher.h"

#include <stdlib.h>

#include "runtime/text/grammar/forced.h"
#include "runtime/text/grammar/plain.h"
#include "runtime/text/text.h"

enum {
    MAX_ROWS = 2 * MAX_TRIE_DEPTH,
    MAX_STEPS = 20 * 1000 * 1000, /* for one call */
    KEPT_MASKS = 8,
    LONG_WALK = 4096, /* nodes; the mask of a shorter one is not worth keeping */
};

/* Rows are numbered from FIRST_ROW. */
enum { UNKNOWN_ROW, DEAD_ROW, FIRST_ROW };

typedef struct {
    term state; /* NOTHING if the place is free */
    uint64_t last_use;
} kept_mask;

struct matcher {
    const sluice_grammar *grammar;
    const token_trie *trie;
    quota quota;
    term_pool terms;
    term state;

    uint16_t (*rows)[256]; /* [MAX_ROWS]: the row after each byte */
    term row_terms[MAX_ROWS];
    uint16_t row_count;
    number_map row_numbers;            /* by term */
    uint16_t path[MAX_TRIE_DEPTH + 1]; /* the row at each depth of the walk */

    uint32_t *masks; /* [KEPT_MASKS + 1, words]; the last is the one being made */
    kept_mask kept[KEPT_MASKS];
    uint64_t uses;
};

/* ---- Memory ---- */

static uint64_t term_room(const sluice_grammar *grammar) {
    return 2 * MIB + 2 * grammar->quota.memory.used;
}

static size_t masks_size(const token_trie *trie) {
    return (KEPT_MASKS + 1) * trie->words * sizeof(uint32_t);
}

uint64_t sluice_grammar_generation_bytes(const sluice_grammar *grammar) {
    if (!grammar)
        return 0;
    uint64_t own_mask = grammar->trie->words * sizeof(uint32_t);
    return sizeof(matcher) + sizeof(uint16_t[MAX_ROWS][256]) + masks_size(grammar->trie) + own_mask +
           term_room(grammar) + FORCED_TOKENS_BYTES;
}

matcher *matcher_create(const sluice_grammar *grammar, sluice_error *error) {
    matcher *self = calloc(1, sizeof *self);
    if (!self)
        return no_memory(error);
    self->grammar = grammar;
    self->trie = grammar->trie;
    self->quota.memory.limit = term_room(grammar);
    self->state = grammar->whole;
    self->row_count = FIRST_ROW;
    self->rows = malloc(MAX_ROWS * sizeof *self->rows);
    self->masks = malloc(masks_size(self->trie));
    if (self->rows && self->masks && term_pool_open(&self->terms, &grammar->terms, &self->quota))
        return self;
    matcher_destroy(self);
    return no_memory(error);
}

void matcher_destroy(matcher *self) {
    if (!self)
        return;
    term_pool_close(&self->terms);
    QUOTA_FREE(&self->quota, self->row_numbers);
    free(self->rows);
    free(self->masks);
    free(self);
}

static void forget_rows(matcher *self) {
    QUOTA_FREE(&self->quota, self->row_numbers);
    self->row_count = FIRST_ROW;
}

/* Before each try at some work. Whatever was computed after a failure is wrong, and must go. */
static void refresh(matcher *self) {
    if (self->quota.failure) {
        self->quota.failure = WITHIN_QUOTA;
        forget_rows(self);
        memset(self->kept, 0, sizeof self->kept);
        self->state = term_pool_collect(&self->terms, self->state);
    }
    self->quota.steps = MAX_STEPS;
}

static bool check_quota(const matcher *self, sluice_error *error) {
    if (self->quota.failure == OUT_OF_MEMORY)
        return fail_memory(error);
    return !self->quota.failure ||
           fail(error, SLUICE_E_LIMIT,
                "the reply nests too deeply, or fits the grammar in too many ways, to be followed; simplify "
                "the schema");
}

/* ---- One token ---- */

static term after_bytes(matcher *self, term state, int32_t token) {
    marked_text text = tokenizer_bytes(self->grammar->text->tokenizer, token);
    for (size_t i = 0; i < text.size && state != NOTHING; i++)
        state = term_after(&self->terms, state, (uint8_t)text.bytes[i]);
    return state;
}

static term after_token(matcher *self, term state, int32_t token) {
    term_pool *terms = &self->terms;
    unsigned readings = (uint32_t)token < self->trie->vocabulary ? self->trie->readings[token] : 0;
    term as_added = readings & (READ_AS_ADDED | READ_AS_STOP)
                        ? after_bytes(self, term_after(terms, state, ADDED_TOKEN_BYTE), token)
                        : NOTHING;
    if (readings & READ_AS_STOP)
        return term_at(terms, state).nullable || term_at(terms, as_added).nullable ? EMPTY : NOTHING;
    return term_or(terms, as_added, readings & READ_AS_TEXT ? after_bytes(self, state, token) : NOTHING);
}

bool matcher_take(matcher *self, int32_t token, sluice_error *error) {
    term next;
    int tries = 2;
    do {
        refresh(self);
        next = after_token(self, self->state, token);
    } while (self->quota.failure && --tries);
    if (!check_quota(self, error))
        return false;
    if (next == NOTHING)
        return fail(error, SLUICE_E_ARGUMENT, "the grammar does not allow token %d here", token);
    self->state = next;
    return true;
}

bool matcher_is_over(const matcher *self) {
    return self->state == EMPTY;
}

size_t matcher_count_allowed(matcher *self, const int32_t *tokens, size_t count) {
    refresh(self);
    term state = self->state;
    for (size_t i = 0; i < count; i++)
        if ((state = after_token(self, state, tokens[i])) == NOTHING || self->quota.failure)
            return i;
    return count;
}

size_t matcher_guess(matcher *self, const int32_t *reply, size_t count, int32_t *tokens, size_t capacity) {
    refresh(self);
    const tokenizer *model_tokenizer = self->grammar->text->tokenizer;
    size_t found = forced_tokens(&self->terms, self->state, model_tokenizer, reply, count, tokens, capacity);
    return matcher_count_allowed(self, tokens, found);
}

/* ---- The table of derivatives ---- */

/* There is room for one more. */
static uint16_t row_of(matcher *self, term t) {
    uint32_t row = DEAD_ROW;
    if (t == NOTHING || self->quota.failure || number_map_get(&self->row_numbers, t, &row))
        return (uint16_t)row;
    row = self->row_count++;
    number_map_put(&self->quota, &self->row_numbers, t, row);
    self->row_terms[row] = t;
    memset(self->rows[row], UNKNOWN_ROW, sizeof *self->rows);
    return (uint16_t)row;
}

/* A full table starts again with the rows of the walk's path. */
static void make_room_for_row(matcher *self, size_t path_length) {
    if (self->row_count < MAX_ROWS)
        return;
    term path[COUNT_OF(self->path)];
    for (size_t i = 0; i < path_length; i++)
        path[i] = self->row_terms[self->path[i]];
    forget_rows(self);
    for (size_t i = 0; i < path_length; i++)
        self->path[i] = row_of(self, path[i]);
}

static uint16_t learn_transition(matcher *self, size_t depth, uint8_t byte) {
    make_room_for_row(self, depth + 1);
    uint32_t row = self->path[depth], last = UINT8_MAX;
    uint16_t next = row_of(self, term_derive(&self->terms, self->row_terms[row], byte, &last));
    for (uint32_t same = byte; same <= last; same++)
        self->rows[row][same] = next;
    return next;
}

/* ---- Masks ---- */

/* How many plain characters, whichever they are, a term surely takes. It looks only near the top. */
static uint32_t plain_run(const term_pool *terms, term t, int *looks) {
    term_node node = term_at(terms, t);
    uint32_t run = 0;
    if (--*looks < 0)
        return 0;
    if (node.kind == TERM_STATE) {
        const uint16_t *needs = terms->base->states.items[node.a].plain_needs;
        while (run < MAX_PLAIN_RUN && needs[run] < UINT16_MAX && needs[run] <= node.b)
            run++;
    } else if (node.kind == TERM_ANY_OF) {
        for (uint32_t i = 0; i < node.b && run<MAX_PLAIN_RUN && * looks> 0; i++)
            run = (uint32_t)max_u64(run, plain_run(terms, term_item(terms, t, i), looks));
    } else if (node.kind == TERM_CONCAT || node.kind == TERM_REPEAT) {
        run = plain_run(terms, node.a, looks);
        if (node.kind == TERM_CONCAT && term_at(terms, node.a).nullable && run < MAX_PLAIN_RUN)
            run = (uint32_t)max_u64(run, plain_run(terms, node.b, looks));
    }
    return run;
}

static void allow(uint32_t *mask, uint32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

/* Returns how many nodes it has looked at. */
static size_t walk_trie(matcher *self, uint32_t *mask) {
    const token_trie *trie = self->trie;
    uint32_t run = plain_run(&self->terms, self->state, &(int){256});
    memcpy(mask, trie->plain_masks + run * trie->words, trie->words * sizeof *mask);
    make_room_for_row(self, 0);
    self->path[0] = row_of(self, self->state);
    size_t visits = 0;
    for (uint32_t at = 0, end = self->quota.failure ? 0 : trie->node_count; at < end; visits++) {
        trie_node node = trie->nodes[at];
        uint16_t next = node.longest <= run ? DEAD_ROW : self->rows[self->path[node.depth]][node.byte];
        if (next == UNKNOWN_ROW) {
            next = learn_transition(self, node.depth, node.byte);
            end = self->quota.failure ? 0 : end;
        }
        if (next == DEAD_ROW) {
            at = node.end;
            continue;
        }
        allow(mask, node.token);
        self->path[node.depth + 1] = next;
        at++;
    }
    mask[trie->vocabulary / 32] &= ~(1U << trie->vocabulary % 32);
    return visits;
}

static uint32_t *mask_at(const matcher *self, size_t place) {
    return self->masks + place * self->trie->words;
}

static const uint32_t *find_mask(matcher *self) {
    size_t oldest = 0;
    for (size_t i = 0; i < KEPT_MASKS; i++) {
        if (self->kept[i].state == self->state) {
            self->kept[i].last_use = ++self->uses;
            return mask_at(self, i);
        }
        oldest = self->kept[i].last_use < self->kept[oldest].last_use ? i : oldest;
    }
    uint32_t *mask = mask_at(self, KEPT_MASKS);
    size_t visits = walk_trie(self, mask);
    const id_list *stops = &self->grammar->text->stop_ids;
    for (size_t i = 0; i < stops->count; i++)
        if (after_token(self, self->state, stops->ids[i]) != NOTHING)
            allow(mask, (uint32_t)stops->ids[i]);
    if (visits >= LONG_WALK) {
        self->kept[oldest] = (kept_mask){self->state, ++self->uses};
        memcpy(mask_at(self, oldest), mask, self->trie->words * sizeof *mask);
    }
    return mask;
}

const uint32_t *matcher_mask(matcher *self, sluice_error *error) {
    const uint32_t *mask;
    int tries = 2;
    do {
        refresh(self);
        mask = find_mask(self);
    } while (self->quota.failure && --tries);
    if (!check_quota(self, error))
        return NULL;
    for (size_t i = 0; i < self->trie->words; i++)
        if (mask[i])
            return mask;
    error_set(error, SLUICE_E_UNSUPPORTED, "the model has no token for the text that the grammar needs next");
    return NULL;
}
