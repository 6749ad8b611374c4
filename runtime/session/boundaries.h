/* Where messages begin in a prompt. The next prompt tends to part from it at such a place, so recurrent and
 * windowed models take their checkpoints there. */
#ifndef RUNTIME_SESSION_BOUNDARIES_H
#define RUNTIME_SESSION_BOUNDARIES_H

#include "sluice/runtime.h"

enum { MAX_HEADER_TOKENS = 32 };

/* The tokens with which a chat template opens a message. One of no tokens is found nowhere. */
typedef struct {
    int32_t ids[MAX_HEADER_TOKENS];
    uint32_t count;
} message_header;

/* Some templates open a tool's result as a user's message, and then add to that. */
typedef struct {
    message_header user, assistant, tool;
} message_headers;

void boundaries_set_headers(sluice_model *model, const message_headers *headers);

#endif
