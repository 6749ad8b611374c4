/* The tokens: from a spelling to an id, and from an id to the bytes that it decodes to. */
#ifndef RUNTIME_TEXT_TOKENIZER_VOCABULARY_H
#define RUNTIME_TEXT_TOKENIZER_VOCABULARY_H

#include "runtime/text/tokenizer/tokenizer.h"

enum { TOKEN_ID_BITS = 21, MAX_TOKEN_IDS = 1 << TOKEN_ID_BITS, MAX_TOKEN_BYTES = 4096 };

/* Starts as {0}. */
typedef struct {
    byte_buffer records; /* each is an id, a size and that many bytes; the tables hold their offsets */
    uint32_t *by_id;
    size_t id_count, id_capacity;
    uint32_t *by_spelling; /* open addressing over a power of two */
    size_t slot_count;
    uint64_t seed;     /* random, so that no file can make its tokens collide */
    allowance *memory; /* while the tokenizer is loaded, for all of its tables */
} vocabulary;

/* Makes room for so many calls of vocabulary_add. */
bool vocabulary_prepare(vocabulary *self, size_t count, sluice_error *error);
void vocabulary_free(vocabulary *self);

/* Adds a token that is found by its spelling, and decodes to it. */
bool vocabulary_add(vocabulary *self, int64_t id, const char *spelling, size_t size, sluice_error *error);
/* Sets what an id decodes to, without adding those bytes to the lookup by spelling. */
bool vocabulary_set_bytes(vocabulary *self, int64_t id, const char *bytes, size_t size, sluice_error *error);

/* NO_TOKEN if there is none. */
int32_t vocabulary_find(const vocabulary *self, const char *spelling, size_t size);
/* Empty for an unknown id. Valid until the vocabulary changes. */
marked_text vocabulary_bytes(const vocabulary *self, int32_t id);

#endif
