/* What the folder holds of one prompt, and reading that into a sequence. */
#ifndef RUNTIME_PROMPTS_HOLDINGS_H
#define RUNTIME_PROMPTS_HOLDINGS_H

#include "runtime/kv/kv_cache.h"
#include "runtime/prompts/folder.h"

typedef struct {
    entry best;
    uint32_t usable;           /* the prompt's tokens that it has; 0 without an entry */
    uint32_t likeness, probes; /* the greatest seen, and the files of that likeness that were opened */
} held_page;

typedef struct {
    prompt_folder *folder;
    prompt_keys keys;
    held_page *pages[KV_PAGE_KINDS];
    uint32_t *states; /* the lengths that have one, in order; 0 for one that could not be read */
    size_t state_count, state_capacity;
    const sluice_monitor *monitor; /* for restoring; NULL at first */
    sluice_error damage;           /* of an entry that was dropped, or SLUICE_OK */
} holdings;

/* Lists the folder, which must exist. Borrows `ids`. Free it even after a failure. */
bool holdings_find(holdings *held, prompt_folder *folder, uint64_t identity, const int32_t *ids,
                   uint32_t length, sluice_error *error);
void holdings_free(holdings *held);

/* ---- restore.c ---- */

/* The longest prefix, short of the whole prompt, to which they can bring a sequence that holds `from` of its
 * tokens. At least `from`. */
uint32_t holdings_reach(const holdings *held, uint32_t from);
/* The blocks that bring a sequence from one length to another: about those to write, and those to read. */
block_counts blocks_between(const kv_layout *layout, uint32_t from, uint32_t to);

/* Brings the sequence to a length that they reach, with a checkpoint there, for which a place must be free.
 * After a failure it is as it was. If an entry was to blame, they no longer reach that length. */
bool holdings_restore(holdings *held, kv_sequence *sequence, uint32_t length, sluice_error *error);
/* Removes the entries that reach further than `length`, so that they are written anew. */
void holdings_drop_past(const holdings *held, uint32_t length);

#endif
