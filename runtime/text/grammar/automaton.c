/* From a pattern to a deterministic automaton over characters. Only with all its states in view can those be
 * dropped from which nothing is accepted, and a reply must never be let into one. */
#include <stdlib.h>

#include "runtime/text/grammar/compiler.h"
#include "runtime/text/grammar/plain.h"

enum {
    MAX_STATES = 1 << 17,
    MAX_STEPS = MAX_GRAMMAR_STEPS / 4,
    FIRST_SURROGATE = 0xD800,
    LAST_SURROGATE = 0xDFFF,
    START = 1, /* after the state of NOTHING */
};

#define TOO_LARGE UINT32_MAX
#define NO_STATE (UINT32_MAX - 1)

typedef struct {
    uint32_t target, low, high;
} arc;

typedef struct {
    term pattern;
    uint32_t first_arc, end_arc;
    uint32_t distance; /* UNBOUNDED if nothing is accepted */
    uint32_t number;   /* among the grammar's states */
    bool takes_plain;  /* no plain character is a dead end */
} draft_state;

typedef struct {
    grammar_builder *builder;
    ARRAY_OF(draft_state) states;
    ARRAY_OF(arc) arcs;
    number_map numbers; /* of the states, by pattern */
} draft;

/* ---- Finding the states ---- */

static uint32_t state_of(draft *self, term pattern) {
    uint32_t state = (uint32_t)self->states.count;
    if (number_map_get(&self->numbers, pattern, &state))
        return state;
    bool accepts = term_at(&self->builder->patterns, pattern).nullable;
    number_map_put(&self->builder->quota, &self->numbers, pattern, state);
    (void)QUOTA_APPEND(&self->builder->quota, self->states,
                       (draft_state){.pattern = pattern, .distance = accepts ? 0 : UNBOUNDED});
    return state;
}

static void add_arcs(draft *self, term pattern, uint32_t low, uint32_t high) {
    grammar_builder *builder = self->builder;
    for (uint32_t last; low <= high && !builder->quota.failure; low = last + 1) {
        last = high;
        uint32_t target = state_of(self, term_derive(&builder->patterns, pattern, low, &last));
        arc *previous = self->arcs.count ? &self->arcs.items[self->arcs.count - 1] : NULL;
        if (previous && previous->target == target && previous->high + 1 == low)
            previous->high = last;
        else
            (void)QUOTA_APPEND(&builder->quota, self->arcs, (arc){target, low, last});
    }
}

static bool explore(draft *self, term pattern) {
    quota *limits = &self->builder->quota;
    uint64_t last_step = saturating_sub(limits->steps, MAX_STEPS);
    uint64_t most_memory = limits->memory.used + MAX_GRAMMAR_BYTES / 3;
    state_of(self, NOTHING);
    state_of(self, pattern);
    for (size_t i = START; i < self->states.count && !limits->failure; i++) {
        if (self->states.count > MAX_STATES || limits->steps < last_step || limits->memory.used > most_memory)
            return false;
        self->states.items[i].first_arc = (uint32_t)self->arcs.count;
        add_arcs(self, self->states.items[i].pattern, 0, FIRST_SURROGATE - 1);
        add_arcs(self, self->states.items[i].pattern, LAST_SURROGATE + 1, MAX_SYMBOL);
        self->states.items[i].end_arc = (uint32_t)self->arcs.count;
    }
    return true;
}

/* Most arcs lead to later states, so a few sweeps backwards settle all. */
static void measure_distances(draft *self) {
    for (bool shortened = true; shortened && quota_spend(&self->builder->quota, self->arcs.count / 4);) {
        shortened = false;
        for (size_t i = self->states.count; i-- > START;) {
            draft_state *state = &self->states.items[i];
            for (uint32_t k = state->first_arc; k < state->end_arc; k++) {
                uint64_t through = (uint64_t)self->states.items[self->arcs.items[k].target].distance + 1;
                shortened |= through < state->distance;
                state->distance = (uint32_t)min_u64(state->distance, through);
            }
        }
    }
}

/* ---- Adding them to the grammar ---- */

static bool is_alive(const draft *self, uint32_t state) {
    return self->states.items[state].distance != UNBOUNDED;
}

static int compare_targets(const void *first, const void *second) {
    const arc *a = first, *b = second;
    return (a->target > b->target) - (a->target < b->target);
}

/* One edge for all the arcs to the same state. */
static void add_state(draft *self, draft_state *state, spelling style) {
    grammar_builder *builder = self->builder;
    term_pool *terms = &builder->terms;
    automaton_state added = {.first_edge = (uint32_t)terms->edges.count, .distance = state->distance};
    arc *at = self->arcs.items + state->first_arc, *end = self->arcs.items + state->end_arc;
    qsort(at, (size_t)(end - at), sizeof *at, compare_targets);
    state->takes_plain = true;
    while (at < end) {
        uint32_t target = at->target;
        size_t ranges = term_mark(&builder->patterns);
        for (; at < end && at->target == target; at++) {
            if (is_alive(self, target))
                term_push_range(&builder->patterns, at->low, at->high);
            else if (has_plain(at->low, at->high))
                state->takes_plain = false;
        }
        if (!is_alive(self, target))
            continue;
        automaton_edge edge = {spell_set(builder, term_set(&builder->patterns, ranges), style),
                               self->states.items[target].number};
        added.edge_count += QUOTA_APPEND(&builder->quota, terms->edges, edge);
    }
    (void)QUOTA_APPEND(&builder->quota, terms->states, added);
}

/* What a state needs after `run` + 1 plain characters, from what its successors need after `run`. */
static uint16_t plain_need(const draft *self, const draft_state *state, uint32_t run) {
    uint64_t most = state->takes_plain ? 0 : UINT16_MAX;
    for (uint32_t k = state->first_arc; k < state->end_arc && most < UINT16_MAX; k++) {
        arc one = self->arcs.items[k];
        if (!has_plain(one.low, one.high))
            continue;
        const automaton_state *next =
            &self->builder->terms.states.items[self->states.items[one.target].number];
        most = max_u64(most, 1 + (uint64_t)(run ? next->plain_needs[run - 1] : next->distance));
    }
    return (uint16_t)min_u64(most, UINT16_MAX);
}

/* Returns the number of the start. */
static uint32_t add_states(draft *self, spelling style) {
    term_pool *terms = &self->builder->terms;
    quota *limits = &self->builder->quota;
    uint32_t start = (uint32_t)terms->states.count, number = start;
    for (uint32_t i = START; i < self->states.count; i++)
        if (is_alive(self, i))
            self->states.items[i].number = number++;
    for (uint32_t i = START; i < self->states.count && !limits->failure; i++)
        if (is_alive(self, i))
            add_state(self, &self->states.items[i], style);
    for (uint32_t run = 0; run < MAX_PLAIN_RUN && quota_spend(limits, self->states.count); run++)
        for (uint32_t i = START; i < self->states.count; i++)
            if (is_alive(self, i))
                terms->states.items[self->states.items[i].number].plain_needs[run] =
                    plain_need(self, &self->states.items[i], run);
    return start;
}

/* Its start, NO_STATE if it accepts nothing, or TOO_LARGE. */
static uint32_t add_automaton(grammar_builder *builder, term pattern, spelling style) {
    draft self = {.builder = builder};
    uint32_t start = explore(&self, pattern) ? NO_STATE : TOO_LARGE;
    if (start == NO_STATE)
        measure_distances(&self);
    if (start == NO_STATE && !builder->quota.failure && pattern != NOTHING && is_alive(&self, START))
        start = add_states(&self, style);
    QUOTA_FREE(&builder->quota, self.states);
    QUOTA_FREE(&builder->quota, self.arcs);
    QUOTA_FREE(&builder->quota, self.numbers);
    return start;
}

bool spell_pattern(grammar_builder *builder, term pattern, uint32_t longest, spelling style, term *spelled) {
    uint64_t key = (uint64_t)style << 32 | pattern;
    uint32_t start;
    if (!number_map_get(&builder->automata, key, &start)) {
        start = add_automaton(builder, pattern, style);
        number_map_put(&builder->quota, &builder->automata, key, start);
    }
    bool has_states = start < NO_STATE && !builder->quota.failure;
    *spelled = has_states ? term_state(&builder->terms, start, longest) : NOTHING;
    return start != TOO_LARGE;
}
