/* Reading the body of /v1/chat/completions and /v1/completions. */
#ifndef TOOLS_SERVER_REQUEST_H
#define TOOLS_SERVER_REQUEST_H

#include "tools/server/choice.h"
#include "tools/server/server.h"

enum { MAX_STOP_LENGTH = 1024, MAX_LOGIT_BIASES = 1024 };

typedef enum { ENDPOINT_CHAT = 1, ENDPOINT_TEXT = 2 } endpoint;

typedef struct {
    job_request job;
    endpoint kind;
    bool include_usage;
    byte_buffer messages, tools, variables; /* a sluice_chat's; empty if not given */
    uint64_t text_bytes;                    /* of those, or of a prompt that is a string */
    uint64_t tools_bytes;                   /* as a tree, which each choice keeps */
} completion_request;

/* Checks and tokenizes. Uses only the flags, text and info of `owner`. What the request holds stays taken
 * from `memory`. Free it in any case. */
bool request_parse(const server *owner, endpoint kind, const char *body, size_t size, allowance *memory,
                   completion_request *request, api_error *error);
void request_free(completion_request *request);

/* For a request that could not be parsed for want of memory. True, with an error that says so, if it had too
 * much text for the context anyway. */
bool request_blame_length(const server *owner, const completion_request *request, api_error *error);

/* Valid until request_drop_chat, which frees its text while the request waits its turn. */
sluice_chat request_chat(const completion_request *request);
void request_drop_chat(completion_request *request, allowance *memory);

#endif
