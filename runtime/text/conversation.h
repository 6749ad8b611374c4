/* From a chat in any form that OpenAI's API accepts to the prompt of one template. */
#ifndef RUNTIME_TEXT_CONVERSATION_H
#define RUNTIME_TEXT_CONVERSATION_H

#include "runtime/text/adapt/style.h"
#include "sluice/text.h"

/* Appends the prompt, which stays taken from `memory`. `special_tokens` are variables such as bos_token.
 * `*continued` counts the bytes at the prompt's end that are the text of a continued message. */
bool conversation_render(const sluice_chat *chat, const chat_style *style, const jinja_template *jinja,
                         json_t *special_tokens, marked_buffer *prompt, size_t *continued, allowance *memory,
                         sluice_error *error);

/* An array, or JSON null if the chat has no tools. */
json_t *conversation_tools(const sluice_chat *chat, allowance *memory, sluice_error *error);

#endif
