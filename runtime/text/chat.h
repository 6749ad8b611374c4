/* A chat template, with what it expects of a conversation. */
#ifndef RUNTIME_TEXT_CHAT_H
#define RUNTIME_TEXT_CHAT_H

#include "runtime/text/conversation.h"
#include "runtime/text/jinja/jinja.h"
#include "sluice/text.h"

typedef struct {
    byte_buffer source;
    jinja_template *jinja;
    chat_style style;
} chat_template;

/* `special_tokens` are variables such as bos_token. What the template holds stays taken from `memory`. */
chat_template *chat_template_new(marked_text source, json_t *special_tokens, allowance *memory,
                                 sluice_error *error);
void chat_template_free(chat_template *self);

/* The template for tools if the chat has any and the model has one, and otherwise the usual one. */
const chat_template *chat_template_for(const sluice_text *text, const sluice_chat *chat, allowance memory,
                                       sluice_error *error);

/* As conversation_render, with the chat's template. */
bool chat_render(const sluice_text *text, const sluice_chat *chat, marked_buffer *prompt, size_t *continued,
                 allowance *memory, sluice_error *error);

#endif
