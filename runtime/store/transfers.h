/* Slabs on their way from the drives into slots: reading, checking, and trying another copy. */
#ifndef RUNTIME_STORE_TRANSFERS_H
#define RUNTIME_STORE_TRANSFERS_H

#include "base/hash.h"
#include "runtime/store/slot_pool.h"
#include "runtime/store/state.h"

enum { MAX_TRANSFERS = 64, MAX_READS = 128 };

/* One slab on its way into a slot. */
typedef struct {
    uint8_t *slot; /* NULL while the transfer is free */
    uint32_t key;
    /* Each is at most the next: the bytes that are hashed, that have arrived with no gap, that reads have
     * been started for, and that are to be read. A guess may have a goal of less than a slab. */
    uint64_t hashed, done, asked, goal;
    hash_stream *hash; /* outlasts the slab */

    unsigned copy;     /* where undivided reads go, or the one that has failed */
    copy_mask sources; /* that any of its bytes came from */
    unsigned reads;    /* pending */
    bool is_awaited;
    os_completion failure; /* waits for the other reads, which still write to the slot */
    os_file *failed_file;
} transfer;

/* A piece of a slab that one copy is reading. */
typedef struct {
    transfer *job; /* NULL while it is free */
    os_file *file;
    unsigned copy;
    uint64_t at, size;
} slab_read;

typedef struct {
    os_queue *queue;
    transfer transfers[MAX_TRANSFERS];
    slab_read reads[MAX_READS];
    uint64_t bytes; /* being read */
    transfer *hashing[MAX_TRANSFERS];
    size_t hashing_count;
} lane_state;

typedef struct {
    slot_pool pool;
    lane_state lanes[LANES];
    bool lock_refused;
} stream;

static inline lane_state *lane_of(const store *self, lane which) {
    return &((stream *)self->transport_state)->lanes[which];
}

/* All of these are for the lane's own thread. */

/* transfers.c */

/* Starts the reads that the lane's transfers have left, and those of the loads that schedule_next gives.
 * Drops the lock meanwhile. */
void transfers_submit(store *self, lane which);
/* Takes the reads that have ended, and then does the same. */
void transfers_complete(store *self, lane which, const os_completion *completions, size_t count);
/* Forgets what has arrived, to read it again from the best copy. */
void transfer_restart(store *self, transfer *job);
/* The same after a fault of `job->copy`, or gives up if no other is left. */
void transfer_fail_over(store *self, lane which, transfer *job, const sluice_error *problem);

/* checks.c */

/* As `start_checks` and `finish_checks` of a transport. */
bool checks_start(store *self);
void checks_finish(store *self);
/* Hashes what has arrived of one slab, on this thread and without the lock. False if there was nothing. */
bool check_one(store *self, lane which);

#endif
