/* The names of the prompt cache's entries. An entry is one block of the KV cache as it is after `end` tokens:
 * the page in which they end, or the recurrent state.
 *
 *     p1990-<parent>-<sketch>-<key>.kv
 *
 * The letter is the kind of block. `key` is a hash of the tokens, and `parent` one of those before the page.
 * `sketch` has a digit for every few tokens of the page, so names show which pages begin most like a
 * prompt's.
 */
#ifndef RUNTIME_PROMPTS_NAMES_H
#define RUNTIME_PROMPTS_NAMES_H

#include "base/error.h"
#include "runtime/kv/layout.h"

typedef struct {
    uint64_t identity; /* of all else that decides the state's bits */
    const int32_t *ids;
    uint32_t length;
    uint64_t *parents; /* for each page */
} prompt_keys;

/* Borrows `ids`. Free it even after a failure. */
bool prompt_keys_make(prompt_keys *keys, uint64_t identity, const int32_t *ids, uint32_t length,
                      sluice_error *error);
void prompt_keys_free(prompt_keys *keys);

typedef struct {
    char text[96];
} entry_name;

typedef struct {
    entry_name name;
    kv_block_kind kind;
    uint32_t end; /* at least 1 */
} entry;

static inline uint32_t page_ending(uint32_t end) {
    return (end - 1) / KV_PAGE;
}

entry entry_of(const prompt_keys *keys, kv_block_kind kind, uint32_t end);
/* Whether the cache may count and remove a file of that name, which may be of another version. */
bool is_entry_name(const char *name);
bool is_entry_draft_name(const char *name);

typedef struct {
    entry found;
    bool is_prefix;    /* of the prompt, as far as hashes can tell */
    uint32_t likeness; /* grows with the tokens that its page has in common with the prompt's */
} entry_match;

/* False unless the name is that of an entry whose tokens before its page are the prompt's. */
bool entry_name_matches(const prompt_keys *keys, const char *name, entry_match *match);

#endif
