/* Builds the messages of a chat from a dialect's items or blocks, of which several may make one turn. */
#ifndef TOOLS_SERVER_API_TURNS_H
#define TOOLS_SERVER_API_TURNS_H

#include "tools/server/api/reader.h"

/* Starts with only `in` set. */
typedef struct {
    request_reader *in;
    const char *role; /* of the turn that is open, or NULL */
    byte_buffer content, reasoning;
    json_t *calls, *call_id;
} turn_builder;

/* Ends the open turn, unless it has this role. `role` must last. */
bool turn_continue(turn_builder *turns, const char *role);
/* Begins the turn of a tool's result. `call_id` may be NULL. */
bool turn_begin_result(turn_builder *turns, json_t *call_id);
bool turn_end(turn_builder *turns);

/* These add to the open turn. A paragraph has a blank line before it, unless it is the first. */
bool turn_add_text(turn_builder *turns, const json_t *text);
bool turn_add_paragraph(turn_builder *turns, const json_t *text);
/* And these to the assistant's. Arguments are an object, or its text. */
bool turn_add_reasoning(turn_builder *turns, const json_t *text);
bool turn_add_call(turn_builder *turns, json_t *id, json_t *name, json_t *arguments);

/* Fails if a message has no content, or has images beside it. */
bool turn_check_message(const turn_builder *turns, const json_t *message);
/* For a part that is not text. Fails, naming its type, unless it is media in a tool's result. */
bool turn_add_other(turn_builder *turns, const json_t *part);

/* If `ok`, completes the request's messages. Frees the builder in any case. */
bool turns_finish(turn_builder *turns, bool ok);

#endif
