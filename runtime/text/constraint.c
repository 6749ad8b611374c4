/* What a generation may sample: its grammar and its mask hook, and the drafts that follow from the grammar.
 */
#include <stdlib.h>

#include "runtime/text/generation.h"

static size_t mask_words(const sluice_generation *self) {
    return ceil_div(self->choices, 32);
}

static bool allocate_mask(sluice_generation *self, sluice_error *error) {
    if (!self->allowed)
        self->allowed = malloc(mask_words(self) * sizeof *self->allowed);
    return self->allowed || fail_memory(error);
}

static void tell_sampler(sluice_generation *self) {
    sampler_set_mask(self->sampler, self->mask || self->matcher ? self->allowed : NULL);
}

bool sluice_generation_set_mask(sluice_generation *generation, sluice_mask_hook hook, void *context,
                                sluice_error *error) {
    if (hook && !allocate_mask(generation, error))
        return false;
    generation->mask = hook;
    generation->mask_context = context;
    tell_sampler(generation);
    return true;
}

bool sluice_generation_set_grammar(sluice_generation *generation, const sluice_grammar *grammar,
                                   sluice_error *error) {
    if (grammar && grammar->text != generation->text)
        return fail(error, SLUICE_E_ARGUMENT, "the grammar is of another sluice_text; make one for this one");
    matcher *fresh = NULL;
    if (grammar && (!allocate_mask(generation, error) || !(fresh = matcher_create(grammar, error))))
        return false;
    matcher_destroy(generation->matcher);
    generation->matcher = fresh;
    generation->matched = generation->length;
    tell_sampler(generation);
    return true;
}

/* ---- Masks ---- */

bool generation_follow_grammar(sluice_generation *self) {
    for (; self->matcher && self->matched < self->length; self->matched++)
        if (!matcher_take(self->matcher, self->ids[self->matched], &self->failure))
            return false;
    return true;
}

static bool ask_hook(sluice_generation *self) {
    sluice_error problem = {0};
    if (self->mask(self->mask_context, self->ids + self->request.prompt_count, generation_reply_length(self),
                   self->allowed, self->choices, &problem))
        return true;
    if (!problem.status)
        return fail(&self->failure, SLUICE_E_CANCELLED, "the token mask's hook ended the reply");
    self->failure = problem;
    return false;
}

static bool ask_grammar(sluice_generation *self) {
    const uint32_t *mask =
        generation_follow_grammar(self) ? matcher_mask(self->matcher, &self->failure) : NULL;
    for (size_t i = 0; mask && i < mask_words(self); i++)
        self->allowed[i] &= mask[i];
    return mask;
}

bool generation_update_mask(sluice_generation *self) {
    if (self->mask || self->matcher)
        memset(self->allowed, 0xff, mask_words(self) * sizeof *self->allowed);
    return (!self->mask || ask_hook(self)) && (!self->matcher || ask_grammar(self));
}

/* ---- Drafts ---- */

static bool is_matched(const sluice_generation *self) {
    return self->matcher && self->matched == self->length;
}

uint32_t generation_allowed_drafts(sluice_generation *self, uint32_t count) {
    return is_matched(self) ? (uint32_t)matcher_count_allowed(self->matcher, self->ids + self->length, count)
                            : count;
}

uint32_t generation_forced_drafts(sluice_generation *self, int32_t *drafts, uint32_t capacity) {
    if (!is_matched(self))
        return 0;
    size_t found = matcher_guess(self->matcher, self->ids + self->request.prompt_count,
                                 generation_reply_length(self), drafts, capacity);
    uint32_t count = 0;
    while (count < found && (uint32_t)drafts[count] < self->choices)
        count++;
    return count;
}
