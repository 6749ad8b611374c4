/* Sending a reply's reasoning and content: without the white space around markers, and only as far as the
 * first stop string in the content. */
#ifndef RUNTIME_TEXT_REPLY_PROSE_H
#define RUNTIME_TEXT_REPLY_PROSE_H

#include "runtime/text/reply/calls.h"

/* Starts from the members up to `hidden`. Positions are in `text`. */
typedef struct {
    const reply_listener *listener;
    byte_buffer *text;
    const char *const *stops;
    size_t stop_count;
    size_t hidden; /* so much of the text is the prompt's, and is never sent */

    sluice_reply_part_kind kind;
    size_t sent;       /* all before it was sent or dropped */
    size_t solid;      /* the end of the last character added that is not white space */
    bool after_marker; /* there has been none since the last marker, so blank lines are dropped */
    const char *stop;  /* that was found at `sent`, after which nothing more is sent */
} prose;

/* Starts again after a marker, which ends at `at`. What waited is dropped. */
void prose_restart(prose *self, sluice_reply_part_kind kind, size_t at);
/* Adds text, of which white space at the end waits for what follows. */
void prose_add(prose *self, size_t start, size_t end);
/* Lets that white space go too, up to `end`. */
void prose_keep_space(prose *self, size_t end);
/* Sends what waits only because a stop string begins with it. */
void prose_flush(prose *self);

#endif
