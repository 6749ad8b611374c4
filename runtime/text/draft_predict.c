/* Guesses from the model's prediction layer. It runs once for each token of a draft, on its own hidden state
 * after the first, for as long as the plan expects one more run to pay. Where lookup has a guess too, the
 * likelier is kept, and the two together are surer than either. */
#include "base/os.h"
#include "runtime/text/draft.h"

#define USUAL_WEIGHT (1.0F / 32) /* of the latest guess, in the usual chance */
/* Later guesses are only made while they seem to pay. So their usual chance drifts back to this share of the
 * first's, and they get another try. */
#define LATER_SHARE 0.8F
#define LATER_DRIFT (1.0F / 256)
/* Keeping the layer's cache up to date, as a share of a pass. */
#define FOLLOWING_COST 0.02

/* ---- Chances ---- */

static odds_terms signs_of(float confidence, uint32_t depth, bool lookup_agrees) {
    float bounded = fminf(fmaxf(confidence, 0.01F), 0.99F);
    return (odds_terms){{1, logf(bounded / (1 - bounded)), depth > 0, lookup_agrees}};
}

/* The first guesses teach the most. */
static float learning_rate(predictor_record *record) {
    return 0.03F + 4 / (20 + (float)record->guesses++);
}

/* Scores the guesses of the last step, as far as the reply went the way that they assumed. */
static void learn_from_reply(predictor_record *record, sluice_generation *self) {
    predicted_draft *last = &self->predicted;
    for (uint32_t depth = 0; depth < last->count && last->position + depth < self->length; depth++) {
        const predicted_token *guess = &last->tokens[depth];
        int32_t token = self->ids[last->position + depth];
        odds_learn(&record->odds, guess->signs, token == guess->id, learning_rate(record));
        record->usual[depth > 0] += USUAL_WEIGHT * ((float)(token == guess->id) - record->usual[depth > 0]);
        record->usual[1] += LATER_DRIFT * (LATER_SHARE * record->usual[0] - record->usual[1]);
        if (token != guess->drafted)
            break;
    }
    last->position = self->length;
    last->count = 0;
}

static float offered_chance(const draft_offer *offer, uint32_t depth) {
    return depth < offer->count ? offer->chances[depth] : 0;
}

static void take_guess(const predictor_record *record, sluice_generation *self, draft_offer *offer,
                       const float *logits) {
    uint32_t depth = self->predicted.count++;
    predicted_token *guess = &self->predicted.tokens[depth];
    int32_t *drafted = &self->ids[self->length + depth];
    float confidence = sampler_guess(self->sampler, logits, &guess->id);
    bool agrees = depth < offer->count && *drafted == guess->id;
    guess->signs = signs_of(confidence, depth, agrees);
    float chance = odds_chance(&record->odds, guess->signs);
    if (depth == offer->count || chance > offer->chances[depth]) {
        *drafted = guess->id;
        offer->chances[depth] = chance;
        offer->count = agrees ? offer->count : depth + 1;
    }
    guess->drafted = *drafted;
}

/* ---- One run of the layer ---- */

typedef struct {
    decode_pass *pass;
    draft_offer *offers;
    draft_setting setting;
    predictor_record *record;
    bool is_asked_for; /* so there is always a first guess */
    uint32_t depth;

    size_t members[MAX_PASS_GENERATIONS], count; /* of the pass: those that go on to this depth */
} predicting;

static float usual_chance(const predicting *work) {
    return work->record->usual[work->depth > 0];
}

static bool could_improve(const predicting *work, size_t i) {
    return generation_draft_room(work->pass->generations[i], SLUICE_MAX_ROLLBACK) > work->depth &&
           offered_chance(&work->offers[i], work->depth) <= usual_chance(work);
}

static double run_cost(const predicting *work) {
    return work->record->cost * pass_cost(work->setting.costs, (uint32_t)max_u64(work->count, 1));
}

static void choose_first_members(predicting *work) {
    for (size_t i = 0; i < work->pass->count; i++) {
        const sluice_generation *self = work->pass->generations[i];
        if (!self->draft && could_improve(work, i) && prediction_begin(self->session))
            work->members[work->count++] = i;
    }
}

/* Plans as if each member had one more guess of the usual chance, and keeps those whose guess would be used.
 */
static void choose_later_members(predicting *work, double rate_so_far) {
    draft_offer hoped[MAX_PASS_GENERATIONS];
    memcpy(hoped, work->offers, work->pass->count * sizeof *hoped);
    for (const size_t *i = work->members; i < work->members + work->count; i++) {
        if (!could_improve(work, *i))
            continue;
        hoped[*i].chances[work->depth] = usual_chance(work);
        hoped[*i].count = (uint32_t)max_u64(hoped[*i].count, work->depth + 1);
    }
    draft_setting dearer = work->setting;
    dearer.overhead += run_cost(work);
    bool pays = plan_drafts(hoped, work->pass->count, dearer) > rate_so_far;
    size_t kept = 0;
    for (const size_t *i = work->members; pays && i < work->members + work->count; i++)
        if (could_improve(work, *i) && hoped[*i].chosen > work->depth)
            work->members[kept++] = *i;
    work->count = kept;
}

/* False if there were no guesses. */
static bool run_layer(predicting *work, sluice_error *error) {
    double start = os_seconds();
    prediction steps[MAX_PASS_GENERATIONS];
    for (size_t m = 0; m < work->count; m++) {
        const sluice_generation *self = work->pass->generations[work->members[m]];
        steps[m] = (prediction){self->session, .ids = self->ids};
    }
    if (!work->count || !predictions_step(steps, work->count, error) || !steps->logits)
        return false;
    for (size_t m = 0; m < work->count; m++) {
        size_t i = work->members[m];
        take_guess(work->record, work->pass->generations[i], &work->offers[i], steps[m].logits);
        work->offers[i].least = work->is_asked_for;
    }
    work->setting.overhead += run_cost(work);
    drafting_time_prediction(work->pass->model, (uint32_t)work->count, os_seconds() - start);
    return true;
}

/* ---- A step ---- */

static double planned_cost(const predicting *work) {
    uint32_t rows = work->setting.rows;
    for (size_t i = 0; i < work->pass->count; i++)
        rows += work->offers[i].chosen;
    return pass_cost(work->setting.costs, rows) + work->setting.overhead;
}

static void give_up(const predicting *work, const sluice_error *cause) {
    for (size_t m = 0; work->is_asked_for && m < work->count; m++)
        work->pass->generations[work->members[m]]->failure = *cause;
    if (!work->is_asked_for)
        drafting_retire_predictor(work->pass->model, cause);
}

void offer_predictions(decode_pass *pass, draft_offer *offers, draft_setting setting, double rate_without) {
    predicting work = {pass, offers, setting, drafting_predictor(pass->model),
                       .is_asked_for = drafting_mode(pass->model) == SLUICE_DRAFT_MTP};
    if (!work.record)
        return;
    for (size_t i = 0; i < pass->count; i++)
        learn_from_reply(work.record, pass->generations[i]);
    if (setting.rows < setting.row_limit)
        choose_first_members(&work);
    double rate = rate_without;
    sluice_error problem = {0};
    while (run_layer(&work, &problem)) {
        rate = plan_drafts(offers, pass->count, work.setting);
        work.depth++;
        choose_later_members(&work, rate);
    }
    for (size_t i = 0; i < pass->count; i++)
        prediction_end(pass->generations[i]->session);
    if (problem.status)
        give_up(&work, &problem);
    else
        drafting_credit_predictor(pass->model,
                                  planned_cost(&work) * (rate / rate_without - 1 - FOLLOWING_COST));
}
