/* As in an LZ77 compressor, hash chains lead to the earlier places that end as the text does now, and the
 * longest match wins. A match is followed for as long as it stays right. When a long one breaks, as at an
 * edit in a file that is being copied, the text is likely to take it up again a little further on. */
#include "runtime/text/lookup.h"

#include <stdlib.h>

#include "base/checked.h"
#include "base/odds.h"

enum {
    CHAINS = 2,
    MAX_CANDIDATES = 16, /* from each chain */
    MAX_COMPARED = 32,   /* tokens; a match of this length is not given up for another */
    LONG_MATCH = 8,
    RESUME_REACH = 48,  /* how far past its break a long match is looked for */
    RESUME_BONUS = 3,   /* in tokens of match */
    MAX_EVIDENCE = 128, /* a longer match is no surer */
    LINKS_PER_HEAD = 4,
};

/* The tokens that each chain hashes. Common pairs fill the short one, and the long one sees past them. */
static const uint32_t ORDERS[CHAINS] = {5, 2};

/* The weights of the signs in signs_of, before a reply has shown its own. */
static const odds_terms USUAL_ODDS = {{0.25F, 1.2F, 0.25F, -1.3F}};
#define LEARNING_RATE 0.05F

/* A place is the position of the token that followed. So no place is 0, which stands for none. */
typedef struct {
    uint32_t place, length;
    bool resumes;      /* it takes up a long match that broke */
    bool is_contested; /* another, as good, goes on differently */
} match;

struct lookup {
    uint32_t length; /* of the text that it has seen */
    uint32_t window; /* a power of two */
    match best;
    uint32_t broke_at; /* the place of the last long match */
    odds_terms odds;
    uint32_t *heads[CHAINS]; /* [window / LINKS_PER_HEAD]; the latest place with each hash */
    uint32_t *links[CHAINS]; /* [window], by place; the one before it with the same hash */
    uint32_t tables[];
};

/* ---- The index ---- */

static uint32_t *head_of(const lookup *self, int chain, const int32_t *ids, uint32_t place) {
    uint64_t hash = 0;
    for (uint32_t i = place - ORDERS[chain]; i < place; i++)
        hash = (hash + (uint32_t)ids[i] + 1) * 0x9e3779b97f4a7c15;
    return &self->heads[chain][(hash >> 32) * (self->window / LINKS_PER_HEAD) >> 32];
}

static uint32_t *link_of(const lookup *self, int chain, uint32_t place) {
    return &self->links[chain][place & (self->window - 1)];
}

static void add_place(lookup *self, const int32_t *ids, uint32_t place) {
    for (int chain = 0; chain < CHAINS; chain++) {
        if (place < ORDERS[chain])
            continue;
        uint32_t *head = head_of(self, chain, ids, place);
        *link_of(self, chain, place) = *head;
        *head = place;
    }
}

lookup *lookup_create(const int32_t *prompt, size_t count, size_t max_length) {
    uint32_t window = LINKS_PER_HEAD;
    while (window < min_u64(max_length, LOOKUP_WINDOW))
        window *= 2;
    size_t entries = window + window / LINKS_PER_HEAD;
    lookup *self = calloc(1, sizeof *self + CHAINS * entries * sizeof *self->tables);
    if (!self)
        return NULL;
    *self = (lookup){.length = (uint32_t)count, .window = window, .odds = USUAL_ODDS};
    for (int chain = 0; chain < CHAINS; chain++) {
        self->links[chain] = self->tables + chain * entries;
        self->heads[chain] = self->links[chain] + window;
    }
    for (uint32_t place = (uint32_t)saturating_sub(count, window); place < count; place++)
        add_place(self, prompt, place);
    return self;
}

void lookup_destroy(lookup *self) {
    free(self);
}

/* ---- Matching ---- */

static uint32_t merit(match one) {
    return one.length + (one.resumes ? RESUME_BONUS : 0);
}

static void consider(lookup *self, const int32_t *ids, match other, uint32_t least_length) {
    uint32_t most = (uint32_t)min_u64(other.place, MAX_COMPARED);
    while (other.length < most && ids[other.place - 1 - other.length] == ids[self->length - 1 - other.length])
        other.length++;
    if (other.length < least_length)
        return;
    if (merit(other) > merit(self->best))
        self->best = other;
    else if (merit(other) == merit(self->best) && ids[other.place] != ids[self->best.place])
        self->best.is_contested = true;
}

/* Of equal matches the first is kept: the one that is being followed, the nearest to a break, or the latest.
 */
static void search(lookup *self, const int32_t *ids) {
    uint32_t end = (uint32_t)min_u64(self->broke_at + RESUME_REACH, self->length);
    for (uint32_t place = self->broke_at; place && place < end; place++)
        consider(self, ids, (match){place, .resumes = true}, 1);
    for (int chain = 0; chain < CHAINS; chain++) {
        uint32_t place = self->length < ORDERS[chain] ? 0 : *head_of(self, chain, ids, self->length);
        for (int i = 0; i < MAX_CANDIDATES && place && self->length - place <= self->window; i++) {
            consider(self, ids, (match){.place = place}, ORDERS[chain]);
            place = *link_of(self, chain, place);
        }
    }
}

/* The length counts by its logarithm, from that of a middling match. */
static odds_terms signs_of(match one) {
    float evidence = logf((float)min_u64(one.length, MAX_EVIDENCE) / 4);
    return (odds_terms){{1, evidence, one.resumes, one.is_contested}};
}

static match followed(match one) {
    return (match){one.place + 1, one.length + 1, .resumes = one.resumes};
}

static void take_token(lookup *self, const int32_t *ids) {
    match guess = self->best;
    bool was_right = guess.place && ids[guess.place] == ids[self->length];
    if (guess.place)
        odds_learn(&self->odds, signs_of(guess), was_right, LEARNING_RATE);
    if (!was_right && guess.length >= LONG_MATCH)
        self->broke_at = guess.place;
    self->best = was_right ? followed(guess) : (match){0};
    add_place(self, ids, self->length++);
    if (self->best.length < MAX_COMPARED)
        search(self, ids);
}

uint32_t lookup_guess(lookup *self, int32_t *ids, size_t count, float *chances, uint32_t capacity) {
    while (self->length < count)
        take_token(self, ids);
    match guess = self->best;
    if (!guess.place)
        return 0;
    /* A match that reaches the text's end goes on into its own guesses. */
    for (uint32_t i = 0; i < capacity; i++, guess = followed(guess)) {
        ids[count + i] = ids[guess.place];
        chances[i] = odds_chance(&self->odds, signs_of(guess));
    }
    return capacity;
}
