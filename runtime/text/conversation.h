/* OpenAI's API lets a conversation be written in several ways, of which each template expects one. */
#ifndef RUNTIME_TEXT_CONVERSATION_H
#define RUNTIME_TEXT_CONVERSATION_H

#include "base/json.h"
#include "sluice/text.h"

typedef struct {
    bool knows_developer;   /* the "developer" role; if false, it becomes "system" */
    bool wants_thinking;    /* reasoning goes under "thinking", not "reasoning_content" */
    bool string_arguments;  /* a call's arguments are JSON text, not an object */
    bool null_beside_calls; /* a message of nothing but calls has null content, not "" */
} conversation_style;

/* The template's variables: the special tokens, then the chat's own, with the messages in this style. */
json_t *conversation_variables(const sluice_chat *chat, conversation_style style, json_t *special_tokens,
                               allowance *memory, sluice_error *error);
/* An array, or JSON null if the chat has no tools. */
json_t *conversation_tools(const sluice_chat *chat, allowance *memory, sluice_error *error);

/* The jinja_trust for chats. It trusts top-level variables, and the messages of the system, the developer and
 * the assistant. */
bool conversation_trusts(const json_t *object, const char *key, size_t depth);

#endif
