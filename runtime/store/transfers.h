/* Slabs on their way from the drives into slots: reading, checking, and trying another copy. */
#ifndef RUNTIME_STORE_TRANSFERS_H
#define RUNTIME_STORE_TRANSFERS_H

#include "base/hash.h"
#include "runtime/store/slot_pool.h"
#include "runtime/store/state.h"

enum { MAX_TRANSFERS = 64 };

typedef enum {
    TRANSFER_FREE,
    TRANSFER_READING,
    TRANSFER_WAITING,  /* paused: a partly read guess waits for the next request */
    TRANSFER_COMPLETE, /* read, and not yet checked */
} transfer_state;

/* What one copy is reading of a slab. */
typedef struct {
    os_file *file;
    uint64_t size;
} share;

/* One slab on its way into a slot. */
typedef struct {
    transfer_state state;
    uint32_t key;
    uint8_t *slot;
    uint64_t hashed, done, goal; /* bytes */
    hash_stream *hash;           /* outlasts the slab */

    unsigned copy; /* where undivided reads go, or the one that has failed */
    copy_mask sources, reading;
    share shares[MAX_COPIES];
    bool is_awaited;
    os_completion failure; /* waits for the other shares, which still write to the slot */
} transfer;

typedef struct {
    os_queue *queue;
    transfer transfers[MAX_TRANSFERS];
    uint64_t bytes; /* being read */
} lane_state;

typedef struct {
    slot_pool pool;
    lane_state lanes[LANES];
    bool lock_refused;
} stream;

/* Both are for the lane's own thread, and drop the lock meanwhile. */

/* Starts the reads that the lane's transfers have left, and those of the loads that schedule_next gives. */
void transfers_submit(store *self, lane which);
/* Takes the reads that have ended, and finishes the slabs that are whole. */
void transfers_complete(store *self, lane which, const os_completion *completions, size_t count);

#endif
