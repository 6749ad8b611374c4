/* The memory of the expert cache: one row of slots, which takes pages as it grows and gives them back from
 * its end. */
#ifndef RUNTIME_STORE_SLOT_POOL_H
#define RUNTIME_STORE_SLOT_POOL_H

#include "base/os.h"
#include "runtime/store/store.h"

typedef struct {
    uint8_t *data;
    uint64_t slot_bytes, size;
    bool huge;
    uint32_t committed;   /* no slot from here on has memory */
    uint32_t prefaulting; /* threads inside pool_prefault */
    const page_locker *locker;
    uint32_t locked; /* slots that are page-locked, in whole runs */
} slot_pool;

bool pool_reserve(slot_pool *pool, uint32_t slots, uint64_t slot_bytes);
void pool_free(slot_pool *pool);

/* How many slots may be used without holding more than `bytes`. */
uint64_t pool_slots_in(const slot_pool *pool, uint64_t bytes);

static inline uint8_t *pool_slot(const slot_pool *pool, uint32_t slot) {
    return pool->data + slot * pool->slot_bytes;
}

/* Call it before using a slot. False if the system refuses. */
bool pool_commit(slot_pool *pool, uint32_t slot);

/* Faults in the first slot of [first, end) that has no memory yet, and drops `lock` meanwhile. False if there
 * is none. */
bool pool_prefault(slot_pool *pool, uint32_t first, uint32_t end, os_mutex *lock);

/* Page-locks the first `slots` slots, in whole runs, as far as the locker allows. False after a refusal, or
 * at its limit. */
bool pool_lock(slot_pool *pool, const page_locker *locker, uint32_t slots);

/* Frees the memory of all but the first `slots` slots. False while pool_prefault may be touching it. */
bool pool_shrink(slot_pool *pool, uint32_t slots);

#endif
