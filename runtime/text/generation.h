/* The state of a sluice_generation. generate.c samples its tokens, and step.c runs the passes. */
#ifndef RUNTIME_TEXT_GENERATION_H
#define RUNTIME_TEXT_GENERATION_H

#include "runtime/session/logits.h"
#include "runtime/text/sampler.h"
#include "runtime/text/stream.h"
#include "runtime/text/text.h"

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
    text_stream stream;

    sluice_mask_hook mask;
    void *mask_context;
    uint32_t *allowed; /* a bit for each of `choices` */

    sluice_draft_hook draft;
    void *draft_context;
    uint32_t max_drafts;
    float *draft_logits; /* [max_drafts + 1, vocabulary] */

    bool finished;
    sluice_outcome outcome; /* without its ids and its text, until the end */
    sluice_error failure;   /* SLUICE_OK unless it has failed */
};

static inline size_t generation_reply_length(const sluice_generation *self) {
    return self->length - self->request.prompt_count;
}

/* Samples the next token, appends it and reports it. `logits` is its row of the feed's buffer, or NULL for
 * the session's own. If a GPU was lost with that row, the session drops any later drafts. False after filling
 * `failure`. */
bool generation_add_token(sluice_generation *self, const float *logits);

#endif
