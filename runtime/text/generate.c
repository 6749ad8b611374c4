/* One generation: its beginning, turning logits into tokens and text, and its end. */
#include <stdlib.h>

#include "base/os.h"
#include "runtime/text/generation.h"

/* ---- Beginning ---- */

static bool check_request(const sluice_text *text, const sluice_request *request, uint32_t context,
                          sluice_error *error) {
    if (request->prompt_count == 0)
        return fail(error, SLUICE_E_ARGUMENT,
                    "the prompt is empty; the model needs a token to continue from");
    if (request->prompt_count >= context)
        return fail(
            error, SLUICE_E_CONTEXT,
            "the prompt has %zu tokens, which leaves no room in a context of %u; shorten it or raise --ctx",
            request->prompt_count, context);
    return check_stop_strings(text, request->stop_strings, request->stop_string_count, error);
}

static void generation_free(sluice_generation *self) {
    if (!self)
        return;
    sampler_destroy(self->sampler);
    stream_free(&self->stream);
    free(self->ids);
    free(self->allowed);
    matcher_destroy(self->matcher);
    free(self->draft_logits);
    lookup_destroy(self->lookup);
    free(self);
}

static bool copy_request(sluice_generation *self, const sluice_request *request,
                         const sluice_model_info *model, sluice_error *error) {
    const sluice_text *text = self->text;
    const sluice_sampling *sampling = request->sampling ? request->sampling : &text->info.sampling;
    self->request = *request;
    self->request.prompt = NULL;
    self->request.sampling = NULL;
    self->stream = (text_stream){.stops = request->stop_strings, .stop_count = request->stop_string_count};
    self->wants_logprobs = sampling->logprobs;
    self->vocabulary = model->vocabulary;
    /* Rows past the tokenizer's ids are padding, whose logits can be anything. */
    self->choices =
        text->tokenizer ? (uint32_t)min_u64(text->info.vocabulary, model->vocabulary) : model->vocabulary;
    self->sampler = sampler_create(sampling, self->choices, error);
    if (!self->sampler)
        return false;

    size_t room = model->context - request->prompt_count;
    self->length = request->prompt_count;
    self->max_length = self->length + (request->max_tokens ? min_u64(request->max_tokens, room) : room);
    self->ids = malloc(self->max_length * sizeof *self->ids);
    if (!self->ids)
        return fail_memory(error);
    memcpy(self->ids, request->prompt, self->length * sizeof *self->ids);
    return true;
}

static bool copy_reply(sluice_generation *self, const int32_t *reply, size_t count, sluice_error *error) {
    if (count >= self->max_length - self->length)
        return fail(error, SLUICE_E_ARGUMENT,
                    "a reply of %zu tokens has ended already, so it cannot be resumed", count);
    for (size_t i = 0; i < count; i++) {
        if ((uint32_t)reply[i] >= self->choices)
            return fail(error, SLUICE_E_ARGUMENT,
                        "token id %d cannot be part of a reply, whose ids are 0 to %u", reply[i],
                        self->choices - 1);
        self->ids[self->length + i] = reply[i];
    }
    self->given_length = self->length + count;
    return true;
}

static bool index_prompt(sluice_generation *self, sluice_error *error) {
    if (!drafting_may_look_up(sluice_session_model(self->session)))
        return true;
    self->lookup = lookup_create(self->ids, self->length, self->max_length);
    return self->lookup || fail_memory(error);
}

static bool prefill(sluice_generation *self, sluice_error *error) {
    double start = os_seconds();
    if (!sluice_session_prefill(self->session, self->ids, self->given_length, &self->outcome.reused_count,
                                self->request.monitor, error))
        return false;
    self->outcome.prefill_seconds = os_seconds() - start;
    self->outcome.prompt_count = self->length;
    self->outcome.reused_count = min_u64(self->outcome.reused_count, self->length);
    sampler_add_prompt(self->sampler, self->ids, self->length);
    return true;
}

sluice_generation *sluice_generation_begin(const sluice_text *text, sluice_session *session,
                                           const sluice_request *request, sluice_error *error) {
    return sluice_generation_resume(text, session, request, NULL, 0, error);
}

sluice_generation *sluice_generation_resume(const sluice_text *text, sluice_session *session,
                                            const sluice_request *request, const int32_t *reply, size_t count,
                                            sluice_error *error) {
    const sluice_model_info *model = sluice_model_describe(sluice_session_model(session));
    if (!check_request(text, request, model->context, error))
        return NULL;
    sluice_generation *self = malloc(sizeof *self);
    if (!self)
        return no_memory(error);
    *self = (sluice_generation){.text = text, .session = session};
    if (copy_request(self, request, model, error) && copy_reply(self, reply, count, error) &&
        index_prompt(self, error) && prefill(self, error))
        return self;
    generation_free(self);
    return NULL;
}

uint64_t sluice_generation_bytes(const sluice_model *model, size_t length) {
    /* The sampler's tables and the struct; each token's id, and its places in the index that drafts come
     * from. */
    enum { BYTES_PER_ID = 28, FIXED_BYTES = 16 * KIB, BYTES_PER_TOKEN = 4 + 20 };
    return FIXED_BYTES + (uint64_t)sluice_model_describe(model)->vocabulary * BYTES_PER_ID +
           (uint64_t)length * BYTES_PER_TOKEN;
}

bool sluice_generation_set_draft(sluice_generation *generation, sluice_draft_hook hook, void *context,
                                 uint32_t max_drafts, sluice_error *error) {
    if (hook && (max_drafts < 1 || max_drafts > SLUICE_MAX_ROLLBACK))
        return fail(error, SLUICE_E_ARGUMENT, "a step can check from 1 to %d drafted tokens, not %u",
                    SLUICE_MAX_ROLLBACK, max_drafts);
    float *logits = hook ? malloc((size_t)(max_drafts + 1) * generation->vocabulary * sizeof *logits) : NULL;
    if (hook && !logits)
        return fail_memory(error);
    free(generation->draft_logits);
    generation->draft_logits = logits;
    generation->draft = hook;
    generation->draft_context = context;
    generation->max_drafts = hook ? max_drafts : 0;
    return true;
}

/* ---- A token ---- */

static bool sample(sluice_generation *self, const float *logits, int32_t *id, sluice_logprobs *logprobs) {
    const candidate_list *best = session_candidates(self->session, self->length);
    if (best && sampler_next_among(self->sampler, best, id, logprobs))
        return true;
    if (!session_fetch_logits(self->session)) {
        if (!sluice_session_prefill(self->session, self->ids, self->length, NULL, NULL, &self->failure))
            return false;
        logits = NULL;
    }
    return sampler_next(self->sampler, logits ? logits : sluice_session_logits(self->session), id, logprobs,
                        &self->failure);
}

static void finish_if(sluice_generation *self, bool condition, sluice_finish reason) {
    if (condition && !self->finished) {
        self->finished = true;
        self->outcome.finish = reason;
    }
}

bool generation_add_token(sluice_generation *self, const float *logits) {
    const sluice_request *request = &self->request;
    sluice_logprobs logprobs;
    bool is_given = self->length < self->given_length;
    sluice_token token = {.logprobs = self->wants_logprobs && !is_given ? &logprobs : NULL};
    if (is_given)
        sampler_skip(self->sampler, token.id = self->ids[self->length]);
    else if (!generation_update_mask(self) || !sample(self, logits, &token.id, &logprobs))
        return false;
    self->ids[self->length++] = token.id;
    if (!generation_follow_grammar(self))
        return false;
    token.is_stop_id = (!request->ignore_stop_ids || self->matcher) && text_is_stop_id(self->text, token.id);
    /* A model without stop ids has no other way to end a grammar. */
    bool stops =
        token.is_stop_id || (self->matcher && !self->text->stop_ids.count && matcher_is_over(self->matcher));
    bool is_last = self->length == self->max_length;

    marked_text bytes = marked_trusted("");
    if (!token.is_stop_id)
        bytes.bytes = sluice_token_bytes(self->text, token.id, &bytes.size);
    size_t sent = self->stream.released;
    if (!stream_add(&self->stream, bytes, stops || is_last))
        return fail_memory(&self->failure);
    token.text = buffer_text(&self->stream.text) + sent;
    token.size = self->stream.released - sent;

    finish_if(self, stops, SLUICE_FINISH_STOP_ID);
    finish_if(self, self->stream.stopped, SLUICE_FINISH_STOP_STRING);
    finish_if(self, generation_reply_length(self) == request->max_tokens, SLUICE_FINISH_LENGTH);
    finish_if(self, is_last, SLUICE_FINISH_CONTEXT);
    finish_if(self, request->on_token && !request->on_token(request->context, &token),
              SLUICE_FINISH_CALLBACK);
    return true;
}

void generation_add_first_tokens(sluice_generation *self) {
    while (self->length <= self->given_length && !sluice_generation_is_done(self))
        generation_add_token(self, NULL);
}

/* ---- Ending ---- */

sluice_draft_stats sluice_generation_draft_stats(const sluice_generation *generation) {
    return generation->draft_stats;
}

bool sluice_generation_is_done(const sluice_generation *generation) {
    return generation->finished || generation->failure.status;
}

static bool hand_over(sluice_generation *self, sluice_outcome *outcome, sluice_error *error) {
    if (self->failure.status) {
        if (error)
            *error = self->failure;
        return false;
    }
    finish_if(self, true, SLUICE_FINISH_CANCELLED);
    /* When the caller ends a reply, what is held back was never sent, so it is no part of the text. */
    buffer_truncate(&self->stream.text, self->stream.released);
    if (!text_hand_over(&self->stream.text, &self->outcome.text, &self->outcome.size, error))
        return false;
    *outcome = self->outcome;
    outcome->count = generation_reply_length(self);
    outcome->ids = memmove(self->ids, self->ids + outcome->prompt_count, outcome->count * sizeof *self->ids);
    self->ids = NULL;
    return true;
}

bool sluice_generation_end(sluice_generation *generation, sluice_outcome *outcome, sluice_error *error) {
    sluice_outcome result = {0};
    bool ok = generation
                  ? hand_over(generation, &result, error)
                  : fail(error, SLUICE_E_ARGUMENT, "the generation is NULL; end only one that has begun");
    generation_free(generation);
    if (outcome)
        *outcome = result;
    else
        sluice_outcome_free(&result);
    return ok;
}

bool sluice_generate(const sluice_text *text, sluice_session *session, const sluice_request *request,
                     sluice_outcome *outcome, sluice_error *error) {
    *outcome = (sluice_outcome){0};
    sluice_generation *generation = sluice_generation_begin(text, session, request, error);
    if (!generation)
        return false;
    while (!sluice_generation_is_done(generation))
        sluice_generations_step(&generation, 1, NULL); /* a list of one is never refused */
    return sluice_generation_end(generation, outcome, error);
}

void sluice_outcome_free(sluice_outcome *outcome) {
    free(outcome->ids);
    free(outcome->text);
    *outcome = (sluice_outcome){0};
}
