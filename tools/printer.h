/* Prints the reply of `sluice run` as it is written, up to any stop string in its answer. */
#ifndef TOOLS_PRINTER_H
#define TOOLS_PRINTER_H

#include "base/buffer.h"
#include "sluice/text.h"

/* Starts from the members up to `is_quiet`, and must not move once it is open. */
typedef struct {
    sluice_reply_options options;
    bool only_answer; /* reasoning then goes to stderr, and its markup nowhere */
    bool is_quiet;    /* nothing is printed, and `text` is kept for the caller */

    sluice_reply *parser;
    bool prints_ids;
    byte_buffer text;
    size_t printed, token_count;
    bool is_reasoning;
    sluice_error failure; /* SLUICE_OK unless it has failed */
} printer;

/* `chat` is NULL for a raw prompt. */
bool printer_open(printer *self, const sluice_text *text, const sluice_chat *chat, sluice_error *error);
/* The on_token of a sluice_request, whose context is the printer. */
bool printer_add(void *context, const sluice_token *token);
/* Prints what was held back, and ends the line. `text` is then all that was printed, or would have been. */
bool printer_finish(printer *self, sluice_error *error);
void printer_close(printer *self);

#endif
