/* Guesses how a text goes on by finding where it has said the same before. Each token takes bounded time. */
#ifndef RUNTIME_TEXT_LOOKUP_H
#define RUNTIME_TEXT_LOOKUP_H

#include <stddef.h>
#include <stdint.h>

/* How far back it looks, in tokens. The index takes up to 10 bytes for each. */
enum { LOOKUP_WINDOW = 1 << 17 };

typedef struct lookup lookup;

/* For a text that starts with a prompt and may reach `max_length`. NULL when memory runs out. */
lookup *lookup_create(const int32_t *prompt, size_t count, size_t max_length);
void lookup_destroy(lookup *self);

/* `ids` is the whole text so far. Writes up to `capacity` guesses after its `count` tokens, and for each the
 * chance that it is right if those before it are. Returns how many.
 *
 * The chances follow how well it would have guessed each token of the reply, whether asked to or not. */
uint32_t lookup_guess(lookup *self, int32_t *ids, size_t count, float *chances, uint32_t capacity);

#endif
