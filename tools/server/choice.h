/* What a client asks of the model, in no API's terms, and turning each reply's tokens into events. */
#ifndef TOOLS_SERVER_CHOICE_H
#define TOOLS_SERVER_CHOICE_H

#include "sluice/grammar.h"
#include "tools/prompt.h"
#include "tools/server/events.h"

enum { MAX_CHOICES = 128, MAX_STOP_STRINGS = 16 };

typedef struct {
    uint64_t fingerprint; /* a hash of the body, which a retry shares */
    token_list *prompts;
    uint32_t prompt_count;
    uint32_t choices;    /* replies to write, as many for each prompt; a prompt's seeds count up */
    uint32_t max_tokens; /* of each; 0 for the room left */
    bool stream;         /* if false, the events are kept until the last has come */
    bool repeats_text;   /* a stream keeps its text, and ends by sending it again */
    bool scores_prompt;  /* each choice begins with its prompt's tokens, which cannot be reused then */
    bool reads_only;     /* each choice ends with its prompt */
    bool has_format, single_tool_call, ignore_stop_ids;
    sluice_grammar *grammar; /* that every reply keeps to, or NULL */
    sluice_sampling sampling;
    sluice_logit_bias *biases;
    char *stop_strings[MAX_STOP_STRINGS];
    size_t stop_string_count;
} job_request;

void job_request_free(job_request *request);

/* One of a request's replies. It must not move while it is open. */
typedef struct {
    const job_request *request;
    uint32_t index;
    byte_buffer *events;
    const token_list *prompt;
    uint32_t place; /* among the choices of that prompt */
    sluice_reply *parser;
    size_t started_calls, call_count; /* the second have proved well-formed */
    uint64_t held_bytes;              /* the most that the reply so far takes on its way to the client */
} choice;

/* Starts from the first three members. `chat` is NULL for a plain continuation. */
bool choice_open(choice *reply, const sluice_text *text, const sluice_chat *chat, sluice_error *error);
void choice_close(choice *reply);

/* `logprobs` is NULL for the first. */
bool choice_add_prompt_token(choice *reply, int32_t id, const sluice_logprobs *logprobs, sluice_error *error);
bool choice_add(choice *reply, const sluice_token *token, sluice_error *error);
/* Whether it has met a stop string, or made the one tool call that the request allows. */
bool choice_is_complete(const choice *reply);
bool choice_finish(choice *reply, sluice_finish finish, sluice_error *error);

/* What `held_bytes` is likely to stay under, for a reply of so many tokens. */
uint64_t choice_usual_bytes(const choice *reply, size_t tokens);

#endif
