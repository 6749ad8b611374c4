/* The text that a grammar forces, as tokens to draft. */
#ifndef RUNTIME_TEXT_GRAMMAR_FORCED_H
#define RUNTIME_TEXT_GRAMMAR_FORCED_H

#include "runtime/text/grammar/term.h"
#include "runtime/text/tokenizer/tokenizer.h"

#define FORCED_TOKENS_BYTES (128 * KIB) /* the most that a call takes */

/* For a reply that has led to `state`. Writes up to `capacity` tokens, and returns how many. */
size_t forced_tokens(term_pool *terms, term state, const tokenizer *model_tokenizer, const int32_t *reply,
                     size_t count, int32_t *tokens, size_t capacity);

#endif
