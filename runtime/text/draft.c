/* The drafts that a model makes for its generations. */
#include "runtime/text/draft_plan.h"
#include "runtime/text/generation.h"

static void offer_lookup(sluice_generation *self, draft_offer *offer) {
    *offer = (draft_offer){0};
    if (self->lookup && !self->draft)
        offer->count = lookup_guess(self->lookup, self->ids, self->length, offer->chances,
                                    generation_draft_room(self, SLUICE_MAX_ROLLBACK));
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

bool add_drafts(decode_pass *pass) {
    sluice_model *model = pass->model;
    draft_setting setting = {.rows = pass_rows(pass), .row_limit = drafting_row_limit(model)};
    if (drafting_mode(model) == SLUICE_DRAFT_OFF || setting.rows >= setting.row_limit)
        return false;
    setting.costs = drafting_costs(model);
    draft_offer offers[MAX_PASS_GENERATIONS];
    for (size_t i = 0; i < pass->count; i++)
        offer_lookup(pass->generations[i], &offers[i]);
    plan_drafts(offers, pass->count, setting);
    return lend_logits(pass, offers);
}
