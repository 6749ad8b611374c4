#include "runtime/store/slot_pool.h"

/* Smaller pools do not use huge pages, because a mostly unused last page would waste too much of them. */
#define MIN_HUGE_POOL (64 * MIB)
#define LOCKED_RUN_BYTES (64 * MIB)
enum { MIN_LOCKED_RUNS = 64 };

/* How many slots are page-locked at a time. A run is unlocked whole, and no slab may straddle two. */
static uint32_t locked_run(const slot_pool *pool) {
    return (uint32_t)max_u64(min_u64(LOCKED_RUN_BYTES, pool->size / MIN_LOCKED_RUNS) / pool->slot_bytes, 1);
}

/* Unlocks slots before their memory is freed: a GPU would otherwise keep reading the old pages. */
static void unlock_beyond(slot_pool *pool, uint32_t slots) {
    while (pool->locked > slots) {
        pool->locked -= locked_run(pool);
        pool->locker->unlock(pool->locker->context, pool_slot(pool, pool->locked));
    }
}

/* The share of the locked slots that a driver with a limit gets back after a refusal. */
enum { RETURNED_SHARE = 8 };

bool pool_lock(slot_pool *pool, const page_locker *locker, uint32_t slots) {
    pool->locker = locker;
    for (uint32_t run = locked_run(pool); pool->locked + run <= slots; pool->locked += run) {
        if (locker->limit && (pool->locked + run) * pool->slot_bytes > locker->limit)
            return false;
        if (locker->lock(locker->context, pool_slot(pool, pool->locked), run * pool->slot_bytes))
            continue;
        if (locker->limit)
            unlock_beyond(pool, pool->locked - (uint32_t)ceil_div(pool->locked, RETURNED_SHARE));
        return false;
    }
    return true;
}

bool pool_reserve(slot_pool *pool, uint32_t slots, uint64_t slot_bytes) {
    uint64_t size = slots * slot_bytes;
    *pool = (slot_pool){.slot_bytes = slot_bytes, .size = size, .huge = size >= MIN_HUGE_POOL};
    pool->data = os_pages_reserve(size, pool->huge);
    return pool->data != NULL;
}

void pool_free(slot_pool *pool) {
    unlock_beyond(pool, 0);
    os_pages_free(pool->data, pool->size);
}

uint64_t pool_slots_in(const slot_pool *pool, uint64_t bytes) {
    if (pool->huge && bytes < pool->size)
        bytes -= bytes % HUGE_PAGE;
    return min_u64(bytes, pool->size) / pool->slot_bytes;
}

bool pool_commit(slot_pool *pool, uint32_t slot) {
    pool->committed = (uint32_t)max_u64(pool->committed, slot + 1);
    return os_pages_commit(pool_slot(pool, slot), pool->slot_bytes);
}

bool pool_prefault(slot_pool *pool, uint32_t first, uint32_t end, os_mutex *lock) {
    uint32_t slot = (uint32_t)max_u64(first, pool->committed);
    if (!pool->huge || slot >= end)
        return false;
    pool->committed = slot + 1;
    pool->prefaulting++;
    os_mutex_unlock(lock);
    os_advise(pool_slot(pool, slot), pool->slot_bytes, OS_ALLOCATE);
    os_mutex_lock(lock);
    pool->prefaulting--;
    return true;
}

bool pool_shrink(slot_pool *pool, uint32_t slots) {
    if (pool->committed <= slots)
        return true;
    if (pool->prefaulting)
        return false;
    unlock_beyond(pool, slots);
    os_pages_discard(pool_slot(pool, slots), pool->size - slots * pool->slot_bytes);
    pool->committed = slots;
    return true;
}
