#include "tools/draft_costs.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/os.h"
#include "base/random.h"
#include "tools/speed.h"

static const uint32_t DRAFTS[DRAFT_SIZES] = {0, 1, 2, 3, 5, 7, LONGEST_TIMED_DRAFT};

enum { MAX_ROWS = LONGEST_TIMED_DRAFT + 1, PROMPT_ROWS = 512 };

/* ---- Timing ---- */

typedef struct {
    sluice_session *session, *predictor; /* the second may be NULL */
    random_state generator;
    uint32_t vocabulary;
    int32_t ids[PROMPT_ROWS];
    float *logits; /* [MAX_ROWS, vocabulary] */
    float *hidden; /* [PROMPT_ROWS, hidden size], with a predictor */
} rig;

/* The first round is not timed. */
static uint32_t rounds_for(uint32_t passes) {
    return 1 + (uint32_t)ceil_div(passes, DRAFT_SIZES);
}

uint64_t time_drafts_context(uint32_t depth, uint32_t passes) {
    return depth + (uint64_t)rounds_for(passes) * DRAFT_SIZES + LONGEST_TIMED_DRAFT;
}

static bool feed_random(rig *self, sluice_feed feed, sluice_phase phase, sluice_error *error) {
    for (size_t i = 0; i < feed.count; i++)
        self->ids[i] = (int32_t)random_below(&self->generator, self->vocabulary);
    feed.ids = self->ids;
    feed.hidden = self->hidden;
    feed.input_hidden = feed.session == self->predictor ? self->hidden : NULL;
    return sluice_sessions_feed(&feed, 1, phase, NULL, error);
}

static bool read_prompt(rig *self, uint32_t depth, sluice_error *error) {
    for (uint32_t done = 0; done < depth; done += PROMPT_ROWS) {
        size_t rows = min_u64(PROMPT_ROWS, depth - done);
        if (!feed_random(self, (sluice_feed){self->session, .count = rows}, SLUICE_PHASE_PREFILL, error) ||
            (self->predictor && !feed_random(self, (sluice_feed){self->predictor, .count = rows},
                                             SLUICE_PHASE_PREFILL, error)) ||
            !report_progress(cli_monitor(CLI_TOKENS), "reading the prompt", done + rows, depth, error))
            return false;
    }
    return true;
}

static bool time_pass(rig *self, uint32_t drafts, double *seconds, sluice_error *error) {
    sluice_feed feed = {self->session, .count = 1 + drafts, drafts ? self->logits : NULL, drafts};
    size_t held;
    sluice_session_ids(self->session, &held);
    double start = os_seconds();
    bool ok = feed_random(self, feed, SLUICE_PHASE_DECODE, error) &&
              sluice_session_truncate(self->session, held + 1, error);
    *seconds += os_seconds() - start;
    return ok;
}

static bool time_guess(rig *self, double *seconds, sluice_error *error) {
    double start = os_seconds();
    bool ok = feed_random(self, (sluice_feed){self->predictor, .count = 1}, SLUICE_PHASE_DECODE, error);
    *seconds += os_seconds() - start;
    return ok;
}

static bool time_rounds(rig *self, uint32_t rounds, draft_costs *costs, sluice_error *error) {
    for (uint32_t round = 0; round < rounds; round++) {
        if (round <= 1)
            *costs = (draft_costs){0};
        for (size_t size = 0; size < DRAFT_SIZES; size++)
            if (!time_pass(self, DRAFTS[size], &costs->passes[size], error) ||
                (self->predictor && !time_guess(self, &costs->guess, error)))
                return false;
        if (!report_progress(cli_monitor(CLI_STEPS), "drafts", round + 1, rounds, error))
            return false;
    }
    for (size_t size = 0; size < DRAFT_SIZES; size++)
        costs->passes[size] /= rounds - 1;
    costs->guess /= (rounds - 1) * DRAFT_SIZES;
    return true;
}

static bool open_rig(rig *self, sluice_model *model, sluice_error *error) {
    bool predicts = sluice_model_prediction_layers(model);
    size_t logits = (size_t)MAX_ROWS * self->vocabulary * sizeof(float);
    size_t hidden = predicts ? (size_t)PROMPT_ROWS * sluice_model_hidden_size(model) * sizeof(float) : 0;
    if (!sluice_model_reserve(model, logits + hidden, error) ||
        !(self->session = sluice_session_new(model, error)) ||
        (predicts && !(self->predictor = sluice_session_new_predictor(model, 0, error))))
        return false;
    self->logits = malloc(logits);
    self->hidden = predicts ? malloc(hidden) : NULL;
    return (self->logits && (self->hidden || !predicts)) || fail_memory(error);
}

bool time_drafts(sluice_model *model, uint32_t depth, uint32_t passes, uint64_t seed, draft_costs *costs,
                 sluice_error *error) {
    /* The tokens differ from those of the other phases, whose experts are still in the cache. */
    rig self = {.generator = {~seed}, .vocabulary = sluice_model_describe(model)->vocabulary};
    bool ok = open_rig(&self, model, error) && read_prompt(&self, depth, error) &&
              time_rounds(&self, rounds_for(passes), costs, error);
    sluice_session_free(self.session);
    sluice_session_free(self.predictor);
    free(self.logits);
    free(self.hidden);
    return ok;
}

/* ---- Reporting ---- */

/* In plain passes, with the guesses. */
static double cost_of(const draft_costs *costs, size_t size) {
    return ratio(costs->passes[size] + DRAFTS[size] * costs->guess, costs->passes[0]);
}

/* If each draft is right with this chance when those before it are. */
static double tokens_expected(uint32_t drafts, double acceptance) {
    double tokens = 1;
    while (drafts--)
        tokens = 1 + acceptance * tokens;
    return tokens;
}

/* The acceptance at which a pass yields a token for each plain pass that it costs; above 1 if none does. */
static double break_even(const draft_costs *costs, size_t size) {
    double low = 0, high = 2;
    for (int halving = 0; halving < 30; halving++) {
        double middle = (low + high) / 2;
        *(tokens_expected(DRAFTS[size], middle) < cost_of(costs, size) ? &low : &high) = middle;
    }
    return low;
}

void print_draft_costs(const draft_costs *costs) {
    if (!(costs->passes[0] > 0))
        return;
    printf("\n%-10sa pass without any takes %.2f ms", "drafts", 1000 * costs->passes[0]);
    if (costs->guess > 0)
        printf(", and each guess of the prediction layer %.2f ms", 1000 * costs->guess);
    putchar('\n');
    for (size_t size = 1; size < DRAFT_SIZES; size++) {
        printf("  %-8u%.2f ms; in all %.2f times a pass without, which ", (unsigned)DRAFTS[size],
               1000 * costs->passes[size], cost_of(costs, size));
        if (break_even(costs, size) < 1)
            printf("pays if over %.0f%% are accepted\n", 100 * break_even(costs, size));
        else
            puts("never pays");
    }
}

json_t *draft_costs_to_json(const draft_costs *costs) {
    if (!(costs->passes[0] > 0))
        return json_null();
    json_t *passes = json_array();
    for (size_t size = 0; size < DRAFT_SIZES; size++) {
        double acceptance = break_even(costs, size);
        passes =
            json_with_item(passes, json_pack("{s:i, s:f, s:f, s:o}", "drafts", (int)DRAFTS[size], "seconds",
                                             costs->passes[size], "cost", cost_of(costs, size), "break_even",
                                             size && acceptance < 1 ? json_real(acceptance) : json_null()));
    }
    return json_pack("{s:o, s:o}", "guess_seconds", costs->guess > 0 ? json_real(costs->guess) : json_null(),
                     "passes", passes);
}
