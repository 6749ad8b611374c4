/* A way to bring slabs from a drive into memory. The rest of the store asks what a transport can do, never
 * which one it is. Every function but `open` and `close` is called with the store's lock held. */
#ifndef RUNTIME_STORE_TRANSPORT_H
#define RUNTIME_STORE_TRANSPORT_H

#include "runtime/store/policy.h"
#include "runtime/store/store.h"

/* Which thread drives a load. The caller's own thread loads for decode, where waking another thread would
 * cost as much as the read. The store's thread loads for prefill and warming, and so checksums while the
 * caller computes. */
typedef enum { LANE_CALLER, LANE_BACKGROUND, LANES } lane;

typedef struct {
    /* Reads go on while their thread does other work, so the store can prefetch, and each phase has its
     * lane. Otherwise a load blocks its thread, and both threads share a request's loads. */
    bool is_async;
    /* Slabs are used in place in the page cache. The system can then reclaim their memory by itself, and a
     * write to the file changes slabs that were already checked. */
    bool maps_file;

    bool (*open)(store *self, sluice_error *error);
    void (*close)(store *self);
    /* Starts the loads that schedule_next gives, and takes those that are done. If none is done, sleeps until
     * one is, until `wake`, or for the timeout. Drops the lock meanwhile. */
    void (*work)(store *self, lane which, uint64_t timeout_ns);
    void (*wake)(store *self, lane which);
    /* How many slabs fit in `bytes`. */
    uint64_t (*slots_in)(const store *self, uint64_t bytes);
    void (*evict)(store *self, uint32_t key);

    /* Frees the memory of all but the first `slots` slots. False if that must be tried again after a wake. */
    bool (*shrink)(store *self, uint32_t slots);

    /* The rest are NULL if slots have no memory of their own. */

    /* The caller's lane leaves what it has read unchecked while it only polls. This has the helpers start on
     * that, and is false if there is nothing. Otherwise `finish_checks` must be the lane's next call. */
    bool (*start_checks)(store *self);
    /* Waits for them, and finishes the slabs that are whole. Drops the lock meanwhile. */
    void (*finish_checks)(store *self);

    /* Copies a slab to the slot that policy_shrink has given it. */
    void (*move)(store *self, const slot_move *move);
    /* Page-locks the slots in use for the GPU, and returns how many are locked. */
    uint32_t (*lock_pages)(store *self);
} transport;

extern const transport streamed_transport, mapped_transport;

#endif
