/* How many slots the store may keep, and which of them are locked. */
#include "base/size.h"
#include "runtime/store/state.h"

/* The cache shrinks to keep so much of the machine's memory available. */
#define MIN_AVAILABLE (64 * MIB)
/* Pinning waits with a timeout, because a load that fails before its read starts wakes nobody. */
static const uint64_t PIN_TIMEOUT_NS = 100e6;

uint64_t store_minimum_budget(const container *file) {
    container_totals totals = container_totals_of(file);
    return min_u64(STORE_MIN_SLOTS, totals.slab_count) * totals.slab;
}

/* How many slabs may be pinned. Unless all fit, some slots stay free for a layer's misses. */
static uint32_t pinnable(const store *self) {
    uint32_t slots = policy_capacity(self->cache);
    return slots == self->slab_count
               ? slots
               : (uint32_t)saturating_sub(slots, max_u64(STORE_MIN_SLOTS, self->shape.top_k));
}

void capacity_unpin(store *self, uint32_t keep) {
    while (self->pinned > keep) {
        uint32_t key = self->ranking[--self->pinned];
        self->slabs[key].pinned = false;
        os_unlock_memory(self->slabs[key].data, self->slab_bytes);
        policy_release(self->cache, key);
    }
}

/* A slab on loan cannot move, and a small cache needs every slot for its requests. Drops the lock meanwhile.
 */
static void recall_loans(store *self) {
    const store_gpu *gpu = self->options.gpu;
    os_mutex_unlock(self->lock);
    gpu->recall_loans(gpu->locker.context);
    os_mutex_lock(self->lock);
}

/* Shrinks the cache to its limit. False if a slab that is held or loading is in the way. */
static bool trim(store *self) {
    uint64_t slots = max_u64(STORE_MIN_SLOTS, min_u64(self->budget_slots, self->spare_slots));
    if (self->borrowed && slots < max_u64(policy_capacity(self->cache), policy_used(self->cache)))
        recall_loans(self);
    policy_set_capacity(self->cache, (uint32_t)min_u64(slots, self->slab_count));
    capacity_unpin(self, pinnable(self));
    for (slot_move move; policy_shrink(self->cache, &move);) {
        if (move.evicted != NO_KEY)
            schedule_evicted(self, move.evicted);
        if (move.to != move.from && self->transport->move)
            self->transport->move(self, &move);
    }
    uint32_t used = policy_used(self->cache), capacity = policy_capacity(self->cache);
    bool freed = self->transport->shrink(self, (uint32_t)max_u64(used, capacity));
    return freed && used <= capacity;
}

void store_set_budget(store *experts, uint64_t bytes) {
    if (!experts->slab_count)
        return;
    os_mutex_lock(experts->lock);
    uint64_t slots = experts->transport->slots_in(experts, min_u64(bytes, experts->options.budget));
    experts->budget_slots = (uint32_t)min_u64(slots, experts->slab_count);
    if (!trim(experts)) {
        request_cancel(experts);
        experts->transport->work(experts, LANE_CALLER, 0);
        while (!trim(experts))
            experts->transport->work(experts, LANE_CALLER, OS_FOREVER);
    }
    unlock_and_notify(experts);
}

void capacity_start(store *self) {
    self->spare_slots = self->slab_count;
    self->watched_ns = os_now_ns();
    store_set_budget(self, self->options.budget);
}

void capacity_watch_memory(store *self) {
    uint64_t now = os_now_ns();
    if (!self->options.budget_is_auto || now - self->watched_ns < WATCH_INTERVAL_NS)
        return;
    self->watched_ns = now;
    os_mutex_unlock(self->lock);
    uint64_t available = os_memory_now().available;
    os_mutex_lock(self->lock);
    uint64_t held = policy_used(self->cache) * self->slab_bytes;
    uint64_t spare = saturating_sub(held + available, MIN_AVAILABLE);
    self->spare_slots = (uint32_t)min_u64(spare / self->slab_bytes, self->slab_count);
    if (spare < held)
        note_once(self, NOTE_PRESSURE, "the machine is short of memory, so the expert cache gives some back");
    trim(self);
}

/* Warming brings the hottest slabs in, in order, so pins fill the first slots and shrinking never moves
 * them. Returns the problem that ended the pinning early, if any, in `refusal`. */
static bool pin_hottest(store *self, uint32_t count, sluice_error *refusal, sluice_error *error) {
    self->warm_limit = (uint32_t)max_u64(self->warm_limit, count);
    while (self->pinned < count) {
        uint32_t key = self->ranking[self->pinned];
        slab_entry *slab = &self->slabs[key];
        while (slab->ram == SLAB_LOADING || self->warmed <= self->pinned)
            self->transport->work(self, LANE_BACKGROUND, PIN_TIMEOUT_NS);
        if (slab->ram != SLAB_READY) {
            error_set(refusal, SLUICE_E_DAMAGED, "a slab cannot be read; run `sluice verify`");
            break;
        }
        if (!os_lock_memory(slab->data, self->slab_bytes, refusal))
            break;
        policy_hold(self->cache, key);
        slab->pinned = true;
        self->pinned++;
        if (!report_progress(self->options.monitor, "pinning experts", self->pinned * self->slab_bytes,
                             count * self->slab_bytes, error))
            return false;
    }
    return true;
}

bool capacity_pin(store *self, sluice_error *error) {
    uint64_t wanted = min_u64(self->options.pin_bytes / self->slab_bytes, self->host_slabs);
    uint32_t allowed = (uint32_t)min_u64(wanted, pinnable(self)), warm_limit = self->warm_limit;
    sluice_error refusal = {.message = "the budget allows no more; raise --ram"};
    if (!pin_hottest(self, allowed, &refusal, error))
        return false;
    self->warm_limit = warm_limit;
    bool all = self->pinned == wanted;
    note(self->options.monitor, "locked %s of the %s of experts wanted%s%s",
         size_format(self->pinned * self->slab_bytes).text, size_format(wanted * self->slab_bytes).text,
         all ? "" : ": ", all ? "" : refusal.message);
    return true;
}
