/* The regular expressions that split text into words. Publishers write them for Oniguruma or Rust's
 * engines; here they run on PCRE2. */
#ifndef RUNTIME_TEXT_TOKENIZER_PATTERN_H
#define RUNTIME_TEXT_TOKENIZER_PATTERN_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "runtime/text/marked.h"

/* To release with pcre2_code_free. */
pcre2_code *pattern_compile(const char *source, sluice_error *error);
pcre2_code *pattern_compile_literal(const char *text, sluice_error *error);

/* One thread's memory for matching. */
typedef struct {
    pcre2_match_data *data;
    pcre2_match_context *context;
    int64_t steps_left; /* for all matches together */
    size_t position;    /* at the last step */
} pattern_matcher;

/* For one text of `size` bytes, with so much `memory` for backtracking. It must not move while open. Close it
 * after a failure too. */
bool pattern_matcher_open(pattern_matcher *matcher, size_t size, uint64_t memory, sluice_error *error);
void pattern_matcher_close(pattern_matcher *matcher);

/* The first match from `from` on that is not empty. If there is none, both ends are the text's size. */
bool pattern_find(const pcre2_code *pattern, pattern_matcher *matcher, marked_text text, size_t from,
                  size_t *start, size_t *end, sluice_error *error);

#endif
