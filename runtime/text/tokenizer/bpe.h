/* Byte-pair encoding: a word starts as single characters, and the best-ranked pair is merged until none
 * is left. */
#ifndef RUNTIME_TEXT_TOKENIZER_BPE_H
#define RUNTIME_TEXT_TOKENIZER_BPE_H

#include "runtime/text/tokenizer/vocabulary.h"

typedef struct {
    vocabulary tokens;
    bool byte_level;    /* words start as bytes, not characters */
    bool byte_fallback; /* a character that is no token becomes the tokens <0x00> to <0xFF> */
    bool ignore_merges; /* a word that is a token is taken whole */
    bool fuse_unknown;  /* a run of unknown characters is one token */
    bool ranked_by_id;  /* tiktoken's way: two tokens merge if they spell a third, whose id is the rank */
    int32_t unknown;    /* or NO_TOKEN, to drop what is unknown */
    int32_t byte_ids[256];

    uint64_t *merges; /* open addressing; an entry is the left id, the right id, and the rank plus one */
    size_t slot_count;
    uint64_t seed;
    int32_t *merged; /* by rank */
    size_t merge_count;
} bpe_model;

/* Call once the options are set and the tokens added. Makes room for so many merges. */
bool bpe_prepare(bpe_model *self, size_t merge_count, sluice_error *error);
/* Merges come best first. */
void bpe_add_merge(bpe_model *self, int32_t left, int32_t right, int32_t merged);
void bpe_free(bpe_model *self);

/* Memory that is kept from word to word. Starts as {0}. */
typedef struct {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    uint64_t *heap; /* mergeable pairs, each as rank << 32 | the left symbol's index */
    size_t heap_count, heap_capacity;
} bpe_scratch;

uint64_t bpe_scratch_bytes(size_t word_size);
void bpe_scratch_free(bpe_scratch *scratch);

/* Appends a word's ids, in time n log n. Out of memory, it marks the list as failed. */
void bpe_encode(const bpe_model *self, marked_text word, bpe_scratch *scratch, id_list *ids);

#endif
