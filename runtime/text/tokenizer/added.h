/* Added tokens, such as <|im_end|>: they are cut out of the text before anything else looks at it. */
#ifndef RUNTIME_TEXT_TOKENIZER_ADDED_H
#define RUNTIME_TEXT_TOKENIZER_ADDED_H

#include "runtime/text/tokenizer/tokenizer.h"

enum { MAX_ADDED_TOKEN_BYTES = 256, MAX_ADDED_TOKENS = 1 << 16 };

typedef struct {
    marked_text spelling; /* the set keeps a copy */
    int32_t id;
    bool is_special;              /* steers the model, and is no part of any text */
    bool single_word;             /* matches only between word boundaries */
    bool strip_left, strip_right; /* swallows the white space on that side */
} added_token;

/* Starts as {0}. */
typedef struct {
    added_token *tokens;
    size_t count, capacity;
    bool first_bytes[256];
} added_set;

bool added_insert(added_set *set, added_token token, sluice_error *error);
/* Call between the last insertion and the first search. */
void added_sort(added_set *set);
void added_free(added_set *set);

typedef struct {
    size_t start, end;
    int32_t id;
} added_match;

/* The longest token that begins at `at`, whatever is around it, or NULL. */
const added_token *added_at(const added_set *set, marked_text text, size_t at);
/* The leftmost and then longest token from `from` on. If there is none: NO_TOKEN, at the text's end. */
added_match added_find(const added_set *set, marked_text text, size_t from);

#endif
