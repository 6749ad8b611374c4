/* Turns the bytes of one token after another into text that can be sent: whole characters, and nothing
 * that is, or may yet become, a stop string. */
#ifndef RUNTIME_TEXT_STREAM_H
#define RUNTIME_TEXT_STREAM_H

#include "runtime/text/marked.h"
#include "sluice/text.h"

/* Refuses too many, too long or broken ones, and any for a model without a tokenizer. */
bool check_stop_strings(const sluice_text *text, const char *const *stops, size_t count, sluice_error *error);

/* Starts with only the stop strings set. */
typedef struct {
    const char *const *stops; /* valid UTF-8; an empty one is ignored */
    size_t stop_count;
    byte_buffer text;       /* valid UTF-8 */
    size_t released;        /* of `text`; the rest is held back */
    bool stopped;           /* at a stop string, before which `text` was cut */
    byte_buffer unfinished; /* the start of a character */
} text_stream;

/* With `is_last`, nothing is held back. False when out of memory. */
bool stream_add(text_stream *stream, marked_text bytes, bool is_last);
void stream_free(text_stream *stream);

typedef struct {
    size_t start; /* the text's size if no marker is in sight */
    size_t index; /* of the marker, or SIZE_MAX if the text only ends in the beginning of one */
} marker_match;

/* Finds the marker that ends first in the text, which is the one that a byte-by-byte reader would see first.
 * A marker may be NULL. */
marker_match find_marker(marked_text text, const char *const *markers, size_t count);

#endif
