/* The state of a sluice_generation. generate.c samples its tokens, constraint.c says which it may, step.c
 * runs the passes, and draft.c adds drafts to them. */
#ifndef RUNTIME_TEXT_GENERATION_H
#define RUNTIME_TEXT_GENERATION_H

#include "runtime/session/drafting.h"
#include "runtime/session/logits.h"
#include "runtime/text/grammar/matcher.h"
#include "runtime/text/lookup.h"
#include "runtime/text/sampler.h"
#include "runtime/text/stream.h"
#include "runtime/text/text.h"

typedef struct {
    int32_t id;      /* the prediction layer's guess ... */
    int32_t drafted; /* ... and what the draft had in its place */
    odds_terms signs;
} predicted_token;

/* Kept from one step to the next, to learn from. */
typedef struct {
    size_t position; /* of the first */
    uint32_t count;
    predicted_token tokens[SLUICE_MAX_ROLLBACK];
} predicted_draft;

struct sluice_generation {
    const sluice_text *text;
    sluice_session *session;
    sluice_request request; /* without its prompt and its sampling settings, which are copied */
    sampler *sampler;
    bool wants_logprobs;
    uint32_t vocabulary; /* logits in a row */
    uint32_t choices;    /* ids that may be sampled */

    /* The prompt and then the reply, with room for the longest one. Drafts are written past `length`. */
    int32_t *ids;
    size_t length, max_length;
    size_t given_length; /* that of the prompt, with any reply that it resumes */
    text_stream stream;

    sluice_mask_hook mask;
    void *mask_context;
    matcher *matcher;  /* NULL without a grammar */
    size_t matched;    /* it has taken the ids before this one */
    uint32_t *allowed; /* a bit for each of `choices` */

    sluice_draft_hook draft;
    void *draft_context;
    uint32_t max_drafts;
    float *draft_logits; /* [max_drafts + 1, vocabulary] */

    lookup *lookup; /* NULL unless the model drafts from the text */
    predicted_draft predicted;
    sluice_draft_stats draft_stats;

    bool finished;
    sluice_outcome outcome; /* without its ids and its text, until the end */
    sluice_error failure;   /* SLUICE_OK unless it has failed */
};

static inline size_t generation_reply_length(const sluice_generation *self) {
    return self->length - self->request.prompt_count;
}

/* The reply's last token is sampled but never fed, so it needs no draft. */
static inline uint32_t generation_draft_room(const sluice_generation *self, uint32_t most) {
    return (uint32_t)min_u64(most, self->max_length - self->length - 1);
}

/* Samples the next token, appends it and reports it. `logits` is its row of the feed's buffer, or NULL for
 * the session's own. If a GPU was lost with that row, the session drops any later drafts. False after filling
 * `failure`. */
bool generation_add_token(sluice_generation *self, const float *logits);

/* The first step, which needs no pass. */
void generation_add_first_tokens(sluice_generation *self);

/* Fills `allowed` for the next token, and brings the matcher up to `length`. False after filling `failure`.
 */
bool generation_update_mask(sluice_generation *self);
bool generation_follow_grammar(sluice_generation *self);

/* How many of the `count` drafts past `length` the grammar allows, if there is one. */
uint32_t generation_allowed_drafts(sluice_generation *self, uint32_t count);
/* Writes the tokens of the text that it forces next, and returns how many. */
uint32_t generation_forced_drafts(sluice_generation *self, int32_t *drafts, uint32_t capacity);

/* As many sequences as one pass can take. A longer list takes several. */
enum { MAX_PASS_GENERATIONS = 64 };

typedef struct {
    sluice_model *model;
    sluice_generation *generations[MAX_PASS_GENERATIONS];
    sluice_feed feeds[MAX_PASS_GENERATIONS];
    candidate_request wanted[MAX_PASS_GENERATIONS];
    size_t count;
} decode_pass;

static inline uint32_t pass_rows(const decode_pass *pass) {
    size_t rows = 0;
    for (size_t i = 0; i < pass->count; i++)
        rows += pass->feeds[i].count;
    return (uint32_t)rows;
}

#endif
