/* Follows the quotes and brackets of JSON that is still being written, to tell where it ends. Whether it is
 * valid is for Jansson to say then. */
#ifndef RUNTIME_TEXT_REPLY_JSON_EXTENT_H
#define RUNTIME_TEXT_REPLY_JSON_EXTENT_H

#include "runtime/text/marked.h"

/* Starts as {0}. */
typedef struct {
    size_t depth;
    bool in_string, after_backslash;
    bool is_closed; /* the outermost bracket or quote has been matched */
    bool is_broken; /* by a byte that cannot come there */
} json_extent;

/* Returns how many bytes it took: all of them, unless it is now closed or broken. */
size_t json_extent_read(json_extent *self, marked_text text);

static inline bool json_extent_in_string(const json_extent *self) {
    return self->in_string && !self->is_broken;
}

#endif
