#include "runtime/store/vram_tier.h"

#include "runtime/store/state.h"

#include <stdlib.h>
#include <string.h>

/* Uploads may borrow at most one RAM slot in this many, which leaves the rest for requests. */
enum { SLOTS_PER_LOAN = 4 };

static policy *home_cache(const store *self, uint32_t key) {
    return self->vram[self->slabs[key].device];
}

/* ---- Opening ---- */

static bool make_caches(store *self, const float *heat) {
    const store_gpu *gpu = self->options.gpu;
    while (self->device_count < gpu->device_count) {
        policy *cache = policy_new(self->shape, gpu->slots[self->device_count]);
        if (!cache)
            return false;
        policy_seed(cache, heat);
        self->vram[self->device_count++] = cache;
    }
    return true;
}

/* The device with the fewest experts for its size, once it has one more. */
static uint32_t least_loaded(const store *self, const uint64_t *assigned) {
    uint32_t best = 0;
    for (uint32_t device = 1; device < self->device_count; device++)
        if ((assigned[device] + 1) * policy_capacity(self->vram[best]) <
            (assigned[best] + 1) * policy_capacity(self->vram[device]))
            best = device;
    return best;
}

/* Gives each expert of the GPUs' layers a home, hottest first, and a slot while there are any. */
static void assign_homes(store *self) {
    uint64_t assigned[MAX_DEVICES] = {0};
    for (uint32_t rank = 0; rank < self->slab_count; rank++) {
        uint32_t key = self->ranking[rank], evicted;
        if (key / self->shape.experts >= self->options.gpu->layers)
            continue;
        uint32_t home = least_loaded(self, assigned);
        assigned[home]++;
        self->slabs[key].device = (uint8_t)home;
        if (!policy_has_room(self->vram[home]))
            continue;
        policy_admit(self->vram[home], key, &evicted);
        policy_release(self->vram[home], key);
        self->slabs[key].vram = SLAB_READY;
    }
}

/* Moves the experts in VRAM to the end of the ranking, so that warming and pinning give RAM to the others
 * first. */
static bool rank_vram_last(store *self) {
    uint32_t *last = malloc(self->slab_count * sizeof *last), last_count = 0, others = 0;
    if (!last)
        return false;
    for (uint32_t rank = 0; rank < self->slab_count; rank++) {
        uint32_t key = self->ranking[rank];
        if (slab_in_vram(self, key))
            last[last_count++] = key;
        else
            self->ranking[others++] = key;
    }
    memcpy(self->ranking + others, last, last_count * sizeof *last);
    free(last);
    bool ram_holds_all = self->options.budget >= self->slab_count * self->slab_bytes;
    self->duplicates_vram = store_duplicates_vram(self->options.gpu->shares_ram, others == 0, ram_holds_all);
    self->host_slabs = self->duplicates_vram ? self->slab_count : others;
    return true;
}

bool vram_tier_open(store *self, const float *heat, sluice_error *error) {
    if (!make_caches(self, heat))
        return fail_memory(error);
    assign_homes(self);
    return rank_vram_last(self) || fail_memory(error);
}

void vram_tier_close(store *self) {
    for (uint32_t device = 0; device < self->device_count; device++)
        policy_free(self->vram[device]);
}

/* ---- Following requests ---- */

void vram_tier_hold(store *self, uint32_t key) {
    self->slabs[key].vram_held = true;
    policy_hold(home_cache(self, key), key);
}

void vram_tier_release_request(store *self) {
    const key_list *all = &self->request.all;
    for (const uint32_t *key = all->keys; key < all->keys + all->count; key++) {
        if (self->slabs[*key].vram_held)
            policy_release(home_cache(self, *key), *key);
        self->slabs[*key].vram_held = false;
    }
}

void vram_tier_drop_duplicate(store *self, uint32_t key) {
    if (!slab_in_vram(self, key) || self->duplicates_vram || self->slabs[key].ram != SLAB_READY ||
        policy_is_held(self->cache, key))
        return;
    schedule_evicted(self, key);
    policy_drop(self->cache, key);
}

/* ---- Slots ---- */

/* Only the caller's thread changes the VRAM columns of the table, so it reads them without the lock. */
vram_place store_vram_find(const store *experts, uint32_t key) {
    uint32_t slot = slab_in_vram(experts, key) ? policy_find(home_cache(experts, key), key) : NO_SLOT;
    return (vram_place){experts->slabs[key].device, slot};
}

uint32_t store_vram_slots_used(const store *experts, uint32_t device) {
    return policy_used(experts->vram[device]);
}

bool store_vram_deserves(store *experts, uint32_t key) {
    return experts->slabs[key].vram == SLAB_ABSENT && policy_deserves(home_cache(experts, key), key);
}

vram_place store_vram_admit(store *experts, uint32_t key, uint32_t *evicted) {
    os_mutex_lock(experts->lock);
    uint32_t slot = policy_admit(home_cache(experts, key), key, evicted);
    if (*evicted != NO_KEY)
        experts->slabs[*evicted].vram = SLAB_ABSENT;
    experts->slabs[key].vram = SLAB_LOADING;
    vram_tier_hold(experts, key);
    os_mutex_unlock(experts->lock);
    return (vram_place){experts->slabs[key].device, slot};
}

void store_vram_uploaded(store *experts, uint32_t key) {
    os_mutex_lock(experts->lock);
    experts->slabs[key].vram = SLAB_READY;
    experts->slabs[key].used_after = experts->file_checks;
    policy_release(home_cache(experts, key), key);
    vram_tier_drop_duplicate(experts, key);
    os_mutex_unlock(experts->lock);
}

bool store_vram_resize(store *experts, uint32_t device, uint32_t slots, vram_move *move) {
    policy *cache = experts->vram[device];
    os_mutex_lock(experts->lock);
    vram_tier_release_request(experts);
    policy_set_capacity(cache, slots);
    slot_move step;
    bool shrunk = policy_shrink(cache, &step);
    if (shrunk) {
        uint32_t moved = step.to == step.from ? NO_KEY : policy_key_in(cache, step.to);
        *move = (vram_move){step.evicted, moved, step.from, step.to};
        if (step.evicted != NO_KEY)
            experts->slabs[step.evicted].vram = SLAB_ABSENT;
    }
    os_mutex_unlock(experts->lock);
    return shrunk;
}

/* ---- The source of uploads ---- */

void store_prepare_uploads(store *experts) {
    if (!experts->transport->lock_pages)
        return;
    os_mutex_lock(experts->lock);
    capacity_watch_memory(experts);
    experts->locked_slots = experts->transport->lock_pages(experts);
    unlock_and_notify(experts);
}

loan store_borrow(store *experts, uint32_t key) {
    os_mutex_lock(experts->lock);
    bool spare = experts->borrowed < (policy_capacity(experts->cache) - experts->pinned) / SLOTS_PER_LOAN;
    if (spare) {
        experts->borrowed++;
        policy_hold(experts->cache, key);
    }
    bool locked = policy_find(experts->cache, key) < experts->locked_slots;
    os_mutex_unlock(experts->lock);
    return !spare ? LOAN_REFUSED : locked ? LOAN_LOCKED : LOAN_PAGEABLE;
}

void store_return(store *experts, uint32_t key) {
    os_mutex_lock(experts->lock);
    experts->borrowed--;
    policy_release(experts->cache, key);
    vram_tier_drop_duplicate(experts, key);
    os_mutex_unlock(experts->lock);
}
