#include "tools/server/choice.h"

#include <stdlib.h>

/* Text is kept as it was written and in a JSON tree, and escaping can make it six times as long. */
enum { BYTES_PER_TEXT_BYTE = 10, BYTES_PER_CALL = 2048, USUAL_TOKEN_TEXT = 6 };

void job_request_free(job_request *request) {
    token_list_free(&request->prompt);
    free(request->biases);
    for (size_t i = 0; i < request->stop_string_count; i++)
        free(request->stop_strings[i]);
}

static uint64_t logprob_bytes(const job_request *request) {
    return request->sampling.logprobs && !request->stream ? sizeof(sluice_logprobs) + 2 * sizeof(size_t) : 0;
}

uint64_t choice_usual_bytes(const job_request *request, size_t tokens) {
    return tokens * (logprob_bytes(request) + (uint64_t)USUAL_TOKEN_TEXT * BYTES_PER_TEXT_BYTE);
}

static void write_event(const choice *reply, reply_event event) {
    event.choice = reply->index;
    event_write(reply->events, &event);
}

static void on_part(void *context, const sluice_reply_part *part) {
    static const event_kind kinds[] = {[SLUICE_PART_REASONING] = EVENT_REASONING,
                                       [SLUICE_PART_CONTENT] = EVENT_CONTENT,
                                       [SLUICE_PART_TOOL_CALL] = EVENT_CALL};
    choice *reply = context;
    if (choice_is_complete(reply))
        return;
    write_event(reply,
                (reply_event){kinds[part->kind], .text = part->text, .name = part->name, .size = part->size});
    if (part->kind == SLUICE_PART_TOOL_CALL) {
        reply->call_count++;
        reply->held_bytes += BYTES_PER_CALL;
    }
}

bool choice_open(choice *reply, const sluice_text *text, const sluice_chat *chat, sluice_error *error) {
    return !chat || (reply->parser = sluice_reply_new(text, chat, on_part, reply, error));
}

void choice_close(choice *reply) {
    sluice_reply_free(reply->parser);
}

bool choice_add(choice *reply, const sluice_token *token, sluice_error *error) {
    reply->held_bytes += logprob_bytes(reply->request) + token->size * BYTES_PER_TEXT_BYTE;
    if (!reply->parser)
        write_event(reply, (reply_event){EVENT_CONTENT, .text = token->text, .size = token->size});
    else if (!sluice_reply_feed(reply->parser, token->text, token->size, error))
        return false;
    write_event(reply, (reply_event){EVENT_TOKEN, .id = token->id,
                                     .logprobs = token->is_stop_id ? NULL : token->logprobs});
    return !reply->events->failed || fail_memory(error);
}

bool choice_is_complete(const choice *reply) {
    return reply->request->single_tool_call && reply->call_count;
}

bool choice_finish(choice *reply, sluice_finish finish, sluice_error *error) {
    if (reply->parser && !sluice_reply_finish(reply->parser, error))
        return false;
    write_event(reply, (reply_event){EVENT_END, .finish = finish});
    return !reply->events->failed || fail_memory(error);
}
