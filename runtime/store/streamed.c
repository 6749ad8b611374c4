/* Asynchronous reads straight into one pool of slots. Each lane has a queue of its own. */
#include "base/size.h"
#include "runtime/store/transfers.h"

#include <stdlib.h>
#include <string.h>

#define PREFAULT_BYTES (256 * MIB)

static uint64_t slots_in(const store *self, uint64_t bytes) {
    return pool_slots_in(&((const stream *)self->transport_state)->pool, bytes);
}

static bool open_stream(store *self, sluice_error *error) {
    stream *reads = self->transport_state = calloc(1, sizeof *reads);
    uint64_t most = min_u64(self->options.budget / self->slab_bytes, self->slab_count);
    if (!reads || !pool_reserve(&reads->pool, (uint32_t)most, self->slab_bytes))
        return fail_memory(error);
    for (int which = 0; which < LANES; which++) {
        reads->lanes[which].queue = os_queue_open(OS_QUEUE_BEST, MAX_READS, error);
        if (!reads->lanes[which].queue)
            return false;
        for (int i = 0; i < MAX_TRANSFERS; i++)
            if (!(reads->lanes[which].transfers[i].hash = hash_stream_new()))
                return fail_memory(error);
    }
    const char *fallback = os_queue_fallback(reads->lanes[LANE_BACKGROUND].queue);
    if (fallback)
        note(self->options.monitor, "%s; reading with a pool of threads instead", fallback);
    return true;
}

static void close_stream(store *self) {
    stream *reads = self->transport_state;
    for (int which = 0; which < LANES; which++) {
        os_queue_close(reads->lanes[which].queue);
        for (int i = 0; i < MAX_TRANSFERS; i++)
            hash_stream_free(reads->lanes[which].transfers[i].hash);
    }
    pool_free(&reads->pool);
    free(reads);
}

/* An idle lane faults in the slots that a growing pool will need, so that reads do not wait for fresh pages.
 * It skips those that the next request may take at any moment. */
static bool prefault_slot(store *self) {
    stream *reads = self->transport_state;
    uint32_t used = policy_used(self->cache);
    uint64_t end = min_u64(used + PREFAULT_BYTES / self->slab_bytes, policy_capacity(self->cache));
    if (!pool_prefault(&reads->pool, used + self->shape.top_k, (uint32_t)end, self->lock))
        return false;
    if (reads->pool.committed > policy_capacity(self->cache))
        os_queue_wake(reads->lanes[LANE_CALLER].queue);
    return true;
}

static void work(store *self, lane which, uint64_t timeout_ns) {
    lane_state *own = lane_of(self, which);
    os_completion completions[MAX_READS];
    bool had_failed = self->request.failed;
    transfers_submit(self, which);
    if (self->request.failed != had_failed ||
        (timeout_ns && (check_one(self, which) || (!own->bytes && prefault_slot(self)))))
        return;
    os_mutex_unlock(self->lock);
    size_t count = os_queue_reap(own->queue, completions, MAX_READS, timeout_ns);
    os_mutex_lock(self->lock);
    if (count)
        transfers_complete(self, which, completions, count);
    /* The drive gets its next reads before each checksum, not after the last. */
    while (which == LANE_BACKGROUND && check_one(self, which))
        transfers_submit(self, which);
}

static void wake(store *self, lane which) {
    os_queue_wake(lane_of(self, which)->queue);
}

/* Nothing is freed: the next slab overwrites the slot. */
static void evict(store *self, uint32_t key) {
    self->slabs[key].data = NULL;
}

static void move_slab(store *self, const slot_move *move) {
    slot_pool *pool = &((stream *)self->transport_state)->pool;
    uint32_t key = policy_key_in(self->cache, move->to);
    self->slabs[key].data = memcpy(pool_slot(pool, move->to), pool_slot(pool, move->from), self->slab_bytes);
}

static bool shrink(store *self, uint32_t slots) {
    return pool_shrink(&((stream *)self->transport_state)->pool, slots);
}

/* After one refusal it stops asking: each attempt is slow. */
static uint32_t lock_pages(store *self) {
    stream *reads = self->transport_state;
    if (!reads->lock_refused &&
        !pool_lock(&reads->pool, &self->options.gpu->locker, policy_used(self->cache))) {
        reads->lock_refused = true;
        note_once(self, NOTE_PAGE_LOCK,
                  "the GPU's driver locks only %s of the expert cache; the rest uploads slowly",
                  size_format(reads->pool.locked * self->slab_bytes).text);
    }
    return reads->pool.locked;
}

const transport streamed_transport = {
    .is_async = true,
    .open = open_stream,
    .close = close_stream,
    .work = work,
    .wake = wake,
    .slots_in = slots_in,
    .evict = evict,
    .start_checks = checks_start,
    .finish_checks = checks_finish,
    .move = move_slab,
    .shrink = shrink,
    .lock_pages = lock_pages,
};
