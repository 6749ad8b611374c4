/* A session as it was at one moment, on its way to the folder. It is a fork, so taking it copies no block,
 * and the session carries on at once. */
#ifndef RUNTIME_PROMPTS_SNAPSHOT_H
#define RUNTIME_PROMPTS_SNAPSHOT_H

#include "runtime/kv/kv_cache.h"
#include "runtime/prompts/folder.h"

/* How many times its cost a write must save, since it may never be read. Far more is asked of one that a
 * later write will make needless, and of a state that only an edit would come back to. */
enum { WRITE_MARGIN = 2, SPARE_WRITE_MARGIN = 16 };

typedef struct snapshot {
    struct snapshot *next;
    uint64_t identity;
    double token_seconds; /* what computing a token takes */
    kv_sequence kv;       /* has no blocks in one that only marks its entries as used */
    uint32_t length;
    int32_t ids[];
} snapshot;

/* These three are for the model's thread. Set the identity and the seconds afterwards. */

/* Of the first `length` tokens, which the sequence must be able to reach. */
snapshot *snapshot_take(const kv_sequence *sequence, const int32_t *ids, uint32_t length, bool with_blocks,
                        sluice_error *error);
void snapshot_free(snapshot *taken);
/* The memory that one takes, apart from its blocks. */
uint64_t snapshot_bytes(const kv_cache *cache, uint32_t length);

/* Writes what the folder lacks of it and is worth having, and marks the rest as used. Adds to `written`. */
bool snapshot_store(const snapshot *taken, prompt_folder *folder, double patience, uint64_t *written,
                    sluice_error *error);

#endif
