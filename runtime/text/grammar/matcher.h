/* Follows one reply through a grammar, and says which tokens may come next. */
#ifndef RUNTIME_TEXT_GRAMMAR_MATCHER_H
#define RUNTIME_TEXT_GRAMMAR_MATCHER_H

#include "runtime/text/grammar/grammar.h"

typedef struct matcher matcher;

/* It never takes more than sluice_grammar_generation_bytes. */
matcher *matcher_create(const sluice_grammar *grammar, sluice_error *error);
void matcher_destroy(matcher *self);

/* Bit id % 32 of word id / 32, for each id of the tokenizer. Valid until the next call on the matcher. Fails
 * if no token is allowed, or the reply nests past what the matcher may hold. */
const uint32_t *matcher_mask(matcher *self, sluice_error *error);
/* Fails, changing nothing, if the token is not allowed. */
bool matcher_take(matcher *self, int32_t token, sluice_error *error);
/* Whether the grammar is matched and allows no more text. */
bool matcher_is_over(const matcher *self);

/* How many of these could be taken one after another. */
size_t matcher_count_allowed(matcher *self, const int32_t *tokens, size_t count);

/* Writes up to `capacity` tokens for the text that the grammar forces after `reply`, which it has taken, and
 * returns how many. They are a guess: the model may spell or space that text otherwise. */
size_t matcher_guess(matcher *self, const int32_t *reply, size_t count, int32_t *tokens, size_t capacity);

#endif
