#include "runtime/text/draft.h"

/* That the model spells forced text as it was guessed. The last token may join with what follows it. */
#define FORCED_CHANCE 0.9F
#define LAST_FORCED_CHANCE 0.7F

static void offer_lookup(sluice_generation *self, draft_offer *offer) {
    *offer = (draft_offer){0};
    if (self->lookup && !self->draft)
        offer->count = lookup_guess(self->lookup, self->ids, self->length, offer->chances,
                                    generation_draft_room(self, SLUICE_MAX_ROLLBACK));
}

/* Where forced text and the guesses so far part, the likelier is kept. */
static void offer_forced(sluice_generation *self, draft_offer *offer) {
    int32_t forced[SLUICE_MAX_ROLLBACK], *drafts = self->ids + self->length;
    offer->count = generation_allowed_drafts(self, offer->count);
    uint32_t count =
        self->draft ? 0
                    : generation_forced_drafts(self, forced, generation_draft_room(self, COUNT_OF(forced)));
    for (uint32_t i = 0; i < count; i++) {
        float chance = i + 1 < count ? FORCED_CHANCE : LAST_FORCED_CHANCE;
        if (i < offer->count && drafts[i] == forced[i]) {
            offer->chances[i] = fmaxf(offer->chances[i], chance);
        } else if (i >= offer->count || offer->chances[i] < chance) {
            drafts[i] = forced[i];
            offer->chances[i] = chance;
            offer->count = i + 1;
        } else {
            break;
        }
    }
}

/* A generation with drafts needs a row of logits for each, and one for its last token. */
static bool lend_logits(decode_pass *pass, const draft_offer *offers) {
    sluice_session *sessions[MAX_PASS_GENERATIONS];
    uint32_t rows = 0, count = 0;
    for (size_t i = 0; i < pass->count; i++) {
        sessions[count] = pass->feeds[i].session;
        count += offers[i].chosen > 0;
        rows += offers[i].chosen + (offers[i].chosen > 0);
    }
    float *logits = count ? drafting_borrow_logits(sessions, count, rows) : NULL;
    for (size_t i = 0, used = 0; logits && i < pass->count; i++) {
        if (!offers[i].chosen)
            continue;
        sluice_feed *feed = &pass->feeds[i];
        feed->rollback = offers[i].chosen;
        feed->count += offers[i].chosen;
        feed->logits = logits + used * pass->generations[i]->vocabulary;
        used += feed->count;
    }
    return logits;
}

static void drop_failed(decode_pass *pass, draft_offer *offers) {
    size_t kept = 0;
    for (size_t i = 0; i < pass->count; i++) {
        if (pass->generations[i]->failure.status)
            continue;
        pass->generations[kept] = pass->generations[i];
        pass->feeds[kept] = pass->feeds[i];
        pass->wanted[kept] = pass->wanted[i];
        offers[kept++] = offers[i];
    }
    pass->count = kept;
}

bool add_drafts(decode_pass *pass) {
    sluice_model *model = pass->model;
    if (drafting_mode(model) == SLUICE_DRAFT_OFF || pass_rows(pass) > MAX_COSTED_ROWS)
        return false;
    draft_setting setting = {drafting_costs(model), pass_rows(pass), .row_limit = drafting_row_limit(model)};
    draft_offer offers[MAX_PASS_GENERATIONS];
    for (size_t i = 0; i < pass->count; i++) {
        offer_lookup(pass->generations[i], &offers[i]);
        offer_forced(pass->generations[i], &offers[i]);
    }
    offer_predictions(pass, offers, setting, plan_drafts(offers, pass->count, setting));
    drop_failed(pass, offers);
    for (size_t i = 0; i < pass->count; i++)
        offers[i].chosen = generation_allowed_drafts(pass->generations[i], offers[i].chosen);
    return lend_logits(pass, offers);
}
