#include "tools/server/choice.h"

#include <stdlib.h>
#include <string.h>

/* Text is kept as it was written and in a JSON tree, and escaping can make it six times as long. */
enum { BYTES_PER_TEXT_BYTE = 10, BYTES_PER_CALL = 2048, USUAL_TOKEN_TEXT = 6 };

void job_request_free(job_request *request) {
    for (uint32_t i = 0; i < request->prompt_count; i++)
        token_list_free(&request->prompts[i]);
    free(request->prompts);
    free(request->biases);
    sluice_grammar_free(request->grammar);
    for (size_t i = 0; i < request->stop_string_count; i++)
        free(request->stop_strings[i]);
}

#define SCORED_TOKEN_BYTES (sizeof(sluice_logprobs) + 2 * sizeof(size_t))
/* A prompt does not wait for a slow reader, so all its events may be in buffers that double, too. */
#define PROMPT_TOKEN_BYTES (6 * SCORED_TOKEN_BYTES)

static uint64_t logprob_bytes(const job_request *request) {
    return request->sampling.logprobs && !request->stream ? SCORED_TOKEN_BYTES : 0;
}

/* A stream that repeats it has three copies on their way at once. */
static uint64_t text_bytes(const job_request *request, uint64_t size) {
    return size * BYTES_PER_TEXT_BYTE * (request->repeats_text ? 3 : 1);
}

uint64_t choice_usual_bytes(const choice *reply, size_t tokens) {
    return tokens * (logprob_bytes(reply->request) + text_bytes(reply->request, USUAL_TOKEN_TEXT)) +
           (reply->request->scores_prompt ? reply->prompt->count * PROMPT_TOKEN_BYTES : 0);
}

static void write_event(const choice *reply, reply_event event) {
    event.choice = reply->index;
    event_write(reply->events, &event);
}

static bool has_made_its_call(const choice *reply) {
    return reply->request->single_tool_call && reply->call_count;
}

static void on_part(void *context, const sluice_reply_part *part) {
    static const event_kind kinds[] = {[SLUICE_PART_REASONING] = EVENT_REASONING,
                                       [SLUICE_PART_CONTENT] = EVENT_CONTENT,
                                       [SLUICE_PART_CALL_START] = EVENT_CALL,
                                       [SLUICE_PART_CALL_ARGUMENTS] = EVENT_ARGUMENTS};
    choice *reply = context;
    if (has_made_its_call(reply))
        return;
    if (part->kind == SLUICE_PART_TOOL_CALL) {
        reply->call_count++;
        write_event(reply, (reply_event){.kind = EVENT_CALL_END});
        return;
    }
    bool is_start = part->kind == SLUICE_PART_CALL_START;
    reply->started_calls += is_start;
    reply->held_bytes += is_start ? BYTES_PER_CALL : 0;
    write_event(reply, (reply_event){kinds[part->kind], .text = part->text, .size = part->size,
                                     .name = is_start ? part->name : NULL});
}

bool choice_open(choice *reply, const sluice_text *text, const sluice_chat *chat, sluice_error *error) {
    const job_request *asked = reply->request;
    uint32_t each = asked->choices / asked->prompt_count;
    reply->prompt = &asked->prompts[reply->index / each];
    reply->place = reply->index % each;
    sluice_reply_options options = {asked->stream ? SLUICE_CALLS_STREAMED : SLUICE_CALLS_CHECKED,
                                    (const char *const *)asked->stop_strings, asked->stop_string_count,
                                    asked->has_format};
    reply->parser = sluice_reply_new_with(text, chat, &options, on_part, reply, error);
    return reply->parser != NULL;
}

void choice_close(choice *reply) {
    sluice_reply_free(reply->parser);
}

bool choice_add_prompt_token(choice *reply, int32_t id, const sluice_logprobs *logprobs,
                             sluice_error *error) {
    reply->held_bytes += PROMPT_TOKEN_BYTES;
    write_event(reply, (reply_event){EVENT_PROMPT_TOKEN, .id = id, .logprobs = logprobs});
    return !reply->events->failed || fail_memory(error);
}

bool choice_add(choice *reply, const sluice_token *token, sluice_error *error) {
    reply->held_bytes += logprob_bytes(reply->request) + text_bytes(reply->request, token->size);
    if (!sluice_reply_feed(reply->parser, token->text, token->size, error))
        return false;
    /* Evaluations ask for one new token and drop the last score, whichever token that is. */
    bool is_listed = !token->is_stop_id || reply->request->scores_prompt;
    write_event(reply,
                (reply_event){EVENT_TOKEN, .id = token->id, .logprobs = is_listed ? token->logprobs : NULL});
    return !reply->events->failed || fail_memory(error);
}

bool choice_is_complete(const choice *reply) {
    return has_made_its_call(reply) || sluice_reply_stop_string(reply->parser);
}

bool choice_finish(choice *reply, sluice_finish finish, sluice_error *error) {
    if (!sluice_reply_finish(reply->parser, error))
        return false;
    const char *stop = has_made_its_call(reply) ? NULL : sluice_reply_stop_string(reply->parser);
    write_event(reply, (reply_event){EVENT_END, .text = stop, .size = stop ? strlen(stop) : 0,
                                     .finish = stop ? SLUICE_FINISH_STOP_STRING : finish,
                                     .has_broken_call = reply->started_calls > reply->call_count});
    return !reply->events->failed || fail_memory(error);
}
