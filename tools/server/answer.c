#include "tools/server/answer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "tools/speed.h"

enum { MAX_ID_SIZE = 48 };

typedef struct {
    int32_t id;
    size_t offset; /* in characters of the text */
    sluice_logprobs logprobs;
} scored_token;

/* What a choice has yet to write. A stream empties it after every token. */
typedef struct {
    byte_buffer content, reasoning;
    json_t *calls; /* NULL once memory has run out */
    scored_token *scored;
    size_t scored_count, scored_capacity;
    size_t call_count, characters, token_start;
    bool role_written, has_failed;
    const char *finish_reason;
    size_t position; /* in its log-probabilities, while they are being written */
} choice_state;

struct answer {
    const server *owner;
    const completion_request *request;
    uint64_t id;
    int64_t created;
    uint32_t choices_written;  /* of a whole document */
    sluice_draft_stats drafts; /* once it has finished */
    choice_state choices[];
};

/* Takes over the value. Nine digits keep a float exact. */
static void write_json(byte_buffer *out, json_t *value) {
    json_append(out, value, JSON_COMPACT | JSON_REAL_PRECISION(9));
    json_decref(value);
}

/* The same for an object that is not empty, which is left open for more members. */
static void open_object(byte_buffer *out, json_t *object) {
    write_json(out, object);
    buffer_truncate(out, out->size - !out->failed);
}

/* And for the members that end it. */
static void close_object(byte_buffer *out, json_t *members) {
    size_t start = out->size;
    write_json(out, members);
    if (!out->failed)
        out->data[start] = ',';
}

static json_t *text_json(const byte_buffer *text) {
    return text->failed ? NULL : json_repaired_string(buffer_text(text), text->size);
}

static json_t *text_or_null(const char *text) {
    return text && text[0] ? json_repaired_string(text, strlen(text)) : json_null();
}

/* Log-probabilities */

static json_t *logprob_json(float logprob) {
    return json_real(fmaxf(logprob, -9999)); /* OpenAI's stand-in for minus infinity */
}

static json_t *token_text(const answer *reply, int32_t id) {
    size_t size;
    const char *bytes = sluice_token_bytes(reply->owner->text, id, &size);
    return json_repaired_string(size ? bytes : "", size);
}

static json_t *candidate_json(const answer *reply, int32_t id, float logprob) {
    size_t size;
    const char *bytes = sluice_token_bytes(reply->owner->text, id, &size);
    json_t *values = json_array();
    for (size_t i = 0; i < size; i++)
        values = json_with_item(values, json_integer((unsigned char)bytes[i]));
    return json_pack("{s:o, s:o, s:o}", "token", token_text(reply, id), "logprob", logprob_json(logprob),
                     "bytes", values);
}

/* An item of a chat's logprobs.content. */
static json_t *chat_candidates(const answer *reply, const scored_token *token) {
    const sluice_logprobs *logprobs = &token->logprobs;
    json_t *top = json_array();
    for (size_t k = 0; k < logprobs->top_count; k++)
        top = json_with_item(top, candidate_json(reply, logprobs->top[k].token, logprobs->top[k].logprob));
    return json_with_members(candidate_json(reply, token->id, logprobs->chosen),
                             json_pack("{s:o}", "top_logprobs", top));
}

/* An item of a text completion's logprobs.top_logprobs. */
static json_t *text_candidates(const answer *reply, const scored_token *token) {
    json_t *top = json_object();
    for (size_t k = 0; k < token->logprobs.top_count; k++) {
        sluice_token_logprob candidate = token->logprobs.top[k];
        json_t *key = token_text(reply, candidate.token);
        if (json_object_setn_new(top, json_string_value(key), json_string_length(key),
                                 logprob_json(candidate.logprob)) != 0) {
            json_decref(top);
            top = NULL;
        }
        json_decref(key);
    }
    return top;
}

static json_t *scored_text(const answer *reply, const scored_token *token) {
    return token_text(reply, token->id);
}

static json_t *scored_logprob(const answer *reply, const scored_token *token) {
    (void)reply;
    return logprob_json(token->logprobs.chosen);
}

static json_t *scored_offset(const answer *reply, const scored_token *token) {
    (void)reply;
    return json_integer((json_int_t)token->offset);
}

/* A member of "logprobs", with an item for each token. */
typedef struct {
    const char *name;
    json_t *(*item)(const answer *reply, const scored_token *token);
} logprob_list;

static const logprob_list chat_lists[] = {{"content", chat_candidates}};
static const logprob_list text_lists[] = {{"tokens", scored_text},
                                          {"token_logprobs", scored_logprob},
                                          {"text_offset", scored_offset},
                                          {"top_logprobs", text_candidates}};

/* Writes them item by item, since as one tree a long reply's would take ten times the memory of their text.
 * It stops once `out` has `enough` bytes, and is true at their end. */
static bool write_logprobs(const answer *reply, choice_state *state, size_t enough, byte_buffer *out) {
    if (!reply->request->job.sampling.logprobs) {
        buffer_append_text(out, "null");
        return true;
    }
    bool chat = reply->request->kind == ENDPOINT_CHAT;
    size_t per_list = state->scored_count + 1,
           end = per_list * (chat ? COUNT_OF(chat_lists) : COUNT_OF(text_lists));
    do {
        const logprob_list *list = (chat ? chat_lists : text_lists) + state->position / per_list;
        size_t item = state->position % per_list;
        if (item == 0) {
            buffer_printf(out, "%s\"%s\":[", state->position ? "]," : "{", list->name);
        } else {
            buffer_append_text(out, item > 1 ? "," : "");
            write_json(out, list->item(reply, &state->scored[item - 1]));
        }
    } while (++state->position < end && out->size < enough);
    buffer_append_text(out, state->position == end ? "]}" : "");
    return state->position == end;
}

/* Documents */

static json_t *message_json(const choice_state *state) {
    bool first = !state->role_written, has_calls = json_array_size(state->calls);
    bool has_content = state->content.size || (first && !has_calls);
    json_t *message = json_pack("{s:s*, s:o}", "role", first ? "assistant" : NULL, "content",
                                has_content ? text_json(&state->content) : json_null());
    if (state->reasoning.size)
        message =
            json_with_members(message, json_pack("{s:o}", "reasoning_content", text_json(&state->reasoning)));
    return has_calls ? json_with_members(message, json_pack("{s:O}", "tool_calls", state->calls)) : message;
}

static void forget_written(choice_state *state) {
    buffer_truncate(&state->content, 0);
    buffer_truncate(&state->reasoning, 0);
    json_array_clear(state->calls);
    state->scored_count = state->position = 0;
    state->role_written = true;
}

/* Writes all that is pending, and forgets it. False if it stopped at `enough`. */
static bool write_choice(answer *reply, uint32_t index, size_t enough, byte_buffer *out) {
    choice_state *state = &reply->choices[index];
    bool chat = reply->request->kind == ENDPOINT_CHAT;
    const char *key = !chat ? "text" : reply->request->job.stream ? "delta" : "message";
    if (state->position == 0) {
        open_object(out, json_pack("{s:i, s:o}", "index", (int)index, key,
                                   chat ? message_json(state) : text_json(&state->content)));
        buffer_append_text(out, ",\"logprobs\":");
    }
    out->failed |= state->content.failed || state->reasoning.failed || !state->calls || state->has_failed;
    if (!write_logprobs(reply, state, enough, out))
        return false;
    close_object(out, json_pack("{s:s?}", "finish_reason", state->finish_reason));
    forget_written(state);
    return true;
}

static double to_hundredths(double value) {
    return round(value * 100) / 100;
}

static json_t *usage_members(const sluice_outcome *outcome, sluice_draft_stats drafts) {
    json_int_t prompt = (json_int_t)outcome->prompt_count, completion = (json_int_t)outcome->count;
    // clang-format off
    return json_pack("{s:{s:I, s:I, s:I, s:{s:I}}, s:{s:f, s:f, s:I, s:I}}",
                     "usage", "prompt_tokens", prompt, "completion_tokens", completion,
                              "total_tokens", prompt + completion,
                              "prompt_tokens_details", "cached_tokens", (json_int_t)outcome->reused_count,
                     "timings", "prefill_tps", to_hundredths(prefill_rate(outcome)),
                                "decode_tps", to_hundredths(decode_rate(outcome)),
                                "drafted", (json_int_t)drafts.drafted, "accepted", (json_int_t)drafts.accepted);
    // clang-format on
}

/* Up to its first choice. In a stream it is a server-sent event. */
static void open_document(const answer *reply, byte_buffer *out) {
    bool chat = reply->request->kind == ENDPOINT_CHAT, stream = reply->request->job.stream;
    const char *chat_object = stream ? "chat.completion.chunk" : "chat.completion";
    char id[MAX_ID_SIZE];
    snprintf(id, sizeof id, "%s-%016" PRIx64, chat ? "chatcmpl" : "cmpl", reply->id);
    buffer_append_text(out, stream ? "data: " : "");
    // clang-format off
    open_object(out, json_pack("{s:s, s:s, s:I, s:o}",
                               "id", id,
                               "object", chat ? chat_object : "text_completion",
                               "created", (json_int_t)reply->created,
                               "model", text_or_null(reply->owner->name)));
    // clang-format on
    buffer_append_text(out, ",\"choices\":[");
}

/* `usage` may be NULL. */
static void close_document(const answer *reply, const sluice_outcome *usage, byte_buffer *out) {
    buffer_append_text(out, usage ? "]" : "]}");
    if (usage)
        close_object(out, usage_members(usage, reply->drafts));
    buffer_append_text(out, reply->request->job.stream ? "\n\n" : "\n");
}

static void write_chunk(answer *reply, uint32_t index, byte_buffer *out) {
    open_document(reply, out);
    write_choice(reply, index, SIZE_MAX, out);
    close_document(reply, NULL, out);
}

static bool has_pending(const answer *reply, const choice_state *state) {
    return state->content.size || state->reasoning.size || json_array_size(state->calls) ||
           state->scored_count || (reply->request->kind == ENDPOINT_CHAT && !state->role_written);
}

/* Taking in the events */

answer *answer_new(const server *owner, const completion_request *request, sluice_error *error) {
    answer *reply = malloc(sizeof *reply + request->job.choices * sizeof *reply->choices);
    if (!reply)
        return no_memory(error);
    *reply = (answer){.owner = owner, .request = request, .id = os_random_seed(), .created = os_unix_time()};
    for (uint32_t i = 0; i < request->job.choices; i++)
        reply->choices[i] = (choice_state){.calls = json_array()};
    return reply;
}

void answer_free(answer *reply) {
    for (uint32_t i = 0; reply && i < reply->request->job.choices; i++) {
        choice_state *state = &reply->choices[i];
        buffer_free(&state->content);
        buffer_free(&state->reasoning);
        json_decref(state->calls);
        free(state->scored);
    }
    free(reply);
}

static void add_call(const answer *reply, choice_state *state, const reply_event *event) {
    json_int_t index = (json_int_t)state->call_count++;
    char id[MAX_ID_SIZE];
    snprintf(id, sizeof id, "call_%016" PRIx64 "%" PRId64, reply->id + event->choice, (int64_t)index);
    // clang-format off
    json_t *call = json_pack("{s:s, s:s, s:{s:o, s:o}}",
                             "id", id,
                             "type", "function",
                             "function", "name", json_repaired_string(event->name, strlen(event->name)),
                                         "arguments", json_string(""));
    // clang-format on
    if (reply->request->job.stream)
        call = json_with_members(json_pack("{s:I}", "index", index), call);
    state->calls = json_with_item(state->calls, call);
}

/* A call's arguments come whole, straight after it. */
static void add_arguments(choice_state *state, const reply_event *event) {
    json_t *call = json_array_get(state->calls, json_array_size(state->calls) - 1);
    state->has_failed |= json_object_set_new(json_object_get(call, "function"), "arguments",
                                             json_repaired_string(event->text, event->size)) != 0;
}

static void add_content(choice_state *state, const reply_event *event) {
    buffer_append(&state->content, event->text, event->size);
    for (size_t i = 0; i < event->size; i++)
        state->characters += (event->text[i] & 0xC0) != 0x80;
}

static void add_token(choice_state *state, const reply_event *event) {
    if (event->logprobs && ARRAY_RESERVE(state->scored, state->scored_capacity, state->scored_count + 1))
        state->scored[state->scored_count++] =
            (scored_token){event->id, state->token_start, *event->logprobs};
    else
        state->has_failed |= event->logprobs != NULL;
    state->token_start = state->characters;
}

static const char *finish_reason(const choice_state *state, sluice_finish finish) {
    if (finish == SLUICE_FINISH_LENGTH || finish == SLUICE_FINISH_CONTEXT)
        return "length";
    return state->call_count ? "tool_calls" : "stop";
}

void answer_add(answer *reply, const reply_event *event, byte_buffer *out) {
    choice_state *state = &reply->choices[event->choice];
    bool stream = reply->request->job.stream;
    if (event->kind == EVENT_REASONING)
        buffer_append(&state->reasoning, event->text, event->size);
    else if (event->kind == EVENT_CONTENT)
        add_content(state, event);
    else if (event->kind == EVENT_CALL)
        add_call(reply, state, event);
    else if (event->kind == EVENT_ARGUMENTS)
        add_arguments(state, event);
    else if (event->kind == EVENT_TOKEN)
        add_token(state, event);
    if (stream && (event->kind == EVENT_TOKEN || event->kind == EVENT_END) && has_pending(reply, state))
        write_chunk(reply, event->choice, out);
    if (event->kind != EVENT_END)
        return;
    state->finish_reason = finish_reason(state, event->finish);
    if (stream)
        write_chunk(reply, event->choice, out);
}

static bool write_whole(answer *reply, const sluice_outcome *usage, size_t enough, byte_buffer *out) {
    /* Without log-probabilities, a document is small enough to be sent with its length. */
    enough = reply->request->job.sampling.logprobs ? enough : SIZE_MAX;
    for (uint32_t *index = &reply->choices_written; *index < reply->request->job.choices; ++*index) {
        bool is_new = reply->choices[*index].position == 0;
        if (is_new && *index == 0)
            open_document(reply, out);
        buffer_append_text(out, is_new && *index > 0 ? "," : "");
        if (!write_choice(reply, *index, enough, out))
            return false;
    }
    close_document(reply, usage, out);
    return true;
}

bool answer_finish(answer *reply, const sluice_outcome *usage, sluice_draft_stats drafts, size_t enough,
                   byte_buffer *out) {
    reply->drafts = drafts;
    if (!reply->request->job.stream)
        return write_whole(reply, usage, enough, out);
    if (reply->request->include_usage) {
        open_document(reply, out);
        close_document(reply, usage, out);
    }
    buffer_append_text(out, "data: [DONE]\n\n");
    return true;
}

/* Errors */

unsigned api_error_status(const api_error *error) {
    if (error->status)
        return error->status;
    sluice_status cause = error->cause.status;
    if (cause == SLUICE_E_ARGUMENT || cause == SLUICE_E_CONTEXT)
        return 400;
    return cause == SLUICE_E_CANCELLED || cause == SLUICE_E_MEMORY ? 503 : 500;
}

void api_error_write(const api_error *error, byte_buffer *out) {
    unsigned status = api_error_status(error);
    const char *type = status == 429 ? "rate_limit_error" : "invalid_request_error", *code = error->code;
    if (error->cause.status == SLUICE_E_CONTEXT)
        code = "context_length_exceeded";
    else if (error->cause.status == SLUICE_E_UNSUPPORTED && error->param[0])
        code = "unsupported_parameter";
    // clang-format off
    write_json(out, json_pack("{s:{s:o, s:s, s:o, s:s?}}", "error",
                              "message", text_or_null(error->cause.message),
                              "type", status >= 500 ? "server_error" : type,
                              "param", text_or_null(error->param),
                              "code", code));
    // clang-format on
}
