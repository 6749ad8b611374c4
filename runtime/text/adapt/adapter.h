/* The steps that fit a conversation to a template's style. Each changes only what the template would refuse
 * or lose, so any other prompt is exactly that of transformers. */
#ifndef RUNTIME_TEXT_ADAPT_ADAPTER_H
#define RUNTIME_TEXT_ADAPT_ADAPTER_H

#include "runtime/text/adapt/style.h"

typedef struct {
    const chat_style *style;
    allowance *memory; /* what the steps add stays taken from it */
    sluice_error *error;
} adapter;

/* ---- The steps, in their order. Those that rearrange messages append them to `out`. ---- */

/* Checks a message and gives it the usual form, with text as its content. */
bool adapt_message(adapter *self, json_t *message);
/* Fills in what the template needs, or moves the tools into a system message and empties the list. */
bool adapt_tools(adapter *self, json_t *tools, json_t *messages);
/* Pairs calls with their results, and gives both their ids and their form. */
bool adapt_calls(adapter *self, const json_t *messages, json_t *out);
/* Puts system and developer messages where the template shows them. */
bool adapt_instructions(adapter *self, const json_t *messages, json_t *out);
/* Gives the template the order of turns that it insists on. */
bool adapt_turns(adapter *self, const json_t *messages, bool has_tools, json_t *out);
/* Turns "reasoning_effort" into the variables that the template reads. */
bool adapt_effort(adapter *self, json_t *variables);

/* ---- What they share ---- */

static inline bool has_quirk(const adapter *self, unsigned quirks) {
    return self->style->quirks & quirks;
}

bool string_is(const json_t *value, const char *expected);
bool has_role(const json_t *message, const char *role);
bool is_instruction(const json_t *message);
/* Of those that lead the conversation. */
size_t count_instructions(const json_t *messages);
bool is_plain_word(const json_t *string);
/* The object with the name, in a tool or a call: its "function", or itself. */
json_t *function_of(json_t *item);

/* These take over `value`. NULL stands for a failure whose error is set. */
bool adapter_put(adapter *self, json_t *object, const char *key, json_t *value);
bool adapter_append(adapter *self, json_t *array, json_t *value);

/* These give NULL on failure. The first checks and counts a small value that Jansson has just made. */
json_t *adapter_made(adapter *self, json_t *value);
json_t *adapter_word(adapter *self, const char *word);
/* Frees the buffer. */
json_t *adapter_string(adapter *self, byte_buffer *text);
/* A string as it is, and any other value as JSON text. */
json_t *adapter_text_of(adapter *self, json_t *value);
/* Takes over `content`. */
json_t *adapter_message(adapter *self, const char *role, json_t *content);

void append_string(byte_buffer *out, const json_t *string);
/* Text as it is and other values as JSON, marked so that no control token comes of either. */
bool append_untrusted(adapter *self, byte_buffer *out, json_t *value);
/* Writes an array of calls in the style's spelling. */
bool append_calls(adapter *self, byte_buffer *out, const json_t *calls);

#endif
