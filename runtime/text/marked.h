/* Text that remembers which of its bytes came from an untrusted source, such as a user's message. The
 * template carries the marks along, and the tokenizer makes no control token of marked bytes. */
#ifndef RUNTIME_TEXT_MARKED_H
#define RUNTIME_TEXT_MARKED_H

#include <string.h>

#include "base/buffer.h"

/* Borrowed, and not followed by a NUL. */
typedef struct {
    const char *bytes;
    const char *marks; /* 1 for each untrusted byte and 0 for the others, or NULL if none is */
    size_t size;
} marked_text;

static inline marked_text marked_trusted(const char *string) {
    return (marked_text){string, NULL, strlen(string)};
}

static inline marked_text marked_slice(marked_text text, size_t from, size_t to) {
    return (marked_text){text.bytes + from, text.marks ? text.marks + from : NULL, to - from};
}

static inline bool marked_any(marked_text text) {
    return text.marks && memchr(text.marks, 1, text.size);
}

/* The memory that a copy takes. */
static inline size_t marked_bytes(marked_text text) {
    return text.marks ? 2 * text.size : text.size;
}

/* These three look at the bytes alone. */

static inline bool marked_starts_with(marked_text text, marked_text prefix) {
    return text.size >= prefix.size && memcmp(text.bytes, prefix.bytes, prefix.size) == 0;
}

static inline bool marked_equal(marked_text a, marked_text b) {
    return a.size == b.size && marked_starts_with(a, b);
}

static inline bool marked_is(marked_text text, const char *string) {
    return marked_equal(text, marked_trusted(string));
}

/* Orders by code point, as strcmp does. */
int marked_compare(marked_text a, marked_text b);
/* Where `needle` next occurs, or SIZE_MAX. */
size_t marked_find(marked_text text, size_t from, marked_text needle);

/* Starts as {0}, and fails as a byte_buffer does. */
typedef struct {
    byte_buffer bytes;
    byte_buffer marks; /* empty until a marked byte is appended */
} marked_buffer;

void marked_append(marked_buffer *buffer, marked_text text);
void marked_append_as(marked_buffer *buffer, const char *bytes, size_t size, bool untrusted);
void marked_append_trusted(marked_buffer *buffer, const char *string);
bool marked_failed(const marked_buffer *buffer);
/* Valid until the buffer changes. Empty if it failed. */
marked_text marked_view(const marked_buffer *buffer);
void marked_truncate(marked_buffer *buffer, size_t size);
void marked_free(marked_buffer *buffer);

#endif
