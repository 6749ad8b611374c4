/* The order of loads is: what the request misses, then prefetches, then warming. */
#include "runtime/store/state.h"

/* Limits the background reads in flight: enough to keep a drive busy while the store's thread waits for a
 * core, but few enough that a request does not queue long behind prefetches. */
#define BACKGROUND_BYTES (32 * MIB)
enum { BACKGROUND_SLABS = 4, WARMING_SLABS = 2 };

/* A drive finishes the reads that it has together, more or less. So decoding gives it only enough to stay
 * busy, and computes the first slabs of a layer while it reads the later ones. */
static const double CALLER_SECONDS = 3e-3;
#define CALLER_BYTES (8 * MIB)
enum { CALLER_SLABS = 2 };

/* How many slabs may be in transit (loaded but not yet used) while the cache is full. Each load evicts the
 * coldest other slab, so with this limit a prompt that needs every expert cycles through an eighth of the
 * slots and leaves the hotter ones cached. */
static uint32_t max_in_transit(const store *self) {
    uint32_t slots = policy_capacity(self->cache) - self->pinned;
    uint64_t choices = (uint64_t)self->shape.top_k * (is_decoding(self) ? self->request.pass.rows : 1);
    return (uint32_t)max_u64(max_u64(2, slots / 8), min_u64(choices, slots / 4));
}

void schedule_evicted(store *self, uint32_t key) {
    self->transport->evict(self, key);
    self->slabs[key].ram = SLAB_ABSENT;
}

static bool admit(store *self, uint32_t key, load *next) {
    uint32_t evicted, slot = policy_admit(self->cache, key, &evicted);
    if (slot == NO_SLOT)
        return false;
    if (evicted != NO_KEY)
        schedule_evicted(self, evicted);
    self->slabs[key].ram = SLAB_LOADING;
    *next = (load){key, slot, self->slab_bytes};
    return true;
}

static bool admit_in_transit(store *self, uint32_t key, load *next) {
    if ((!policy_has_room(self->cache) && self->in_transit >= max_in_transit(self)) ||
        !admit(self, key, next))
        return false;
    policy_hold(self->cache, key);
    self->slabs[key].in_transit = true;
    self->in_transit++;
    return true;
}

void schedule_end_transit(store *self, uint32_t key) {
    self->in_transit -= self->slabs[key].in_transit;
    self->slabs[key].in_transit = false;
}

static bool next_missing(store *self, load *next) {
    key_list *missing = &self->request.missing;
    if (!admit_in_transit(self, missing->keys[missing->next], next))
        return false;
    missing->next++;
    self->request.loading++;
    /* If the slab has failed in every copy, try them again, so that this request gets its own error. */
    slab_entry *slab = &self->slabs[next->key];
    if (copies_choose(&self->copies, slab->bad, 0) == NO_COPY)
        slab->bad = 0;
    return true;
}

static bool next_prefetch(store *self, load *next) {
    uint64_t bytes;
    uint32_t key = prefetch_next(self, &bytes);
    if (key == NO_KEY || !admit_in_transit(self, key, next))
        return false;
    self->prefetch.candidates.next++; /* one that fails is not tried again */
    next->bytes = bytes;
    self->prefetch.allowance = saturating_sub(self->prefetch.allowance, bytes);
    self->slabs[key].staged = true;
    key_list_add(&self->prefetch.staged, key);
    self->stats.prefetches++;
    return true;
}

/* Warming never evicts, and ends for good once the cache is full. */
static bool next_warming(store *self, load *next) {
    if (!policy_has_room(self->cache))
        self->warmed = self->warm_limit;
    while (self->warmed < self->warm_limit) {
        uint32_t key = self->ranking[self->warmed++];
        if (self->slabs[key].ram == SLAB_ABSENT && !self->slabs[key].bad &&
            (self->duplicates_vram || !slab_in_vram(self, key)))
            return admit(self, key, next);
    }
    return false;
}

bool schedule_has_enough(const store *self, uint64_t lane_bytes) {
    uint64_t timed = (uint64_t)(CALLER_SECONDS * copies_speed(&self->copies));
    return lane_bytes >= max_u64(max_u64(CALLER_BYTES, CALLER_SLABS * self->slab_bytes), timed);
}

bool schedule_next(store *self, lane which, uint64_t lane_bytes, load *next) {
    const layer_request *request = &self->request;
    if (which == LANE_BACKGROUND &&
        lane_bytes >= max_u64(BACKGROUND_BYTES, BACKGROUND_SLABS * self->slab_bytes))
        return false;
    bool serves_request =
        !self->transport->is_async || which == (is_decoding(self) ? LANE_CALLER : LANE_BACKGROUND);
    if (!key_list_done(&request->missing))
        return serves_request && (which == LANE_BACKGROUND || !schedule_has_enough(self, lane_bytes)) &&
               next_missing(self, next);
    if (policy_used(self->cache) > policy_capacity(self->cache))
        return false;
    if (serves_request && next_prefetch(self, next))
        return true;
    return which == LANE_BACKGROUND && !request->loading && lane_bytes < WARMING_SLABS * self->slab_bytes &&
           next_warming(self, next);
}

bool slab_check(const store *self, uint32_t key, unsigned copy, uint64_t hash, sluice_error *error) {
    const piece *part = slab_piece(self, key);
    char name[PIECE_NAME_SIZE];
    if (container_check_hash(self->file, part, hash, error))
        return true;
    return copy > 0 &&
           fail(error, SLUICE_E_DAMAGED, "%s: the %s fails its checksum; copy the container again",
                os_file_path(self->copies.each[copy].handle), piece_name(part, name));
}

bool schedule_retry(store *self, uint32_t key, unsigned copy, const sluice_error *problem) {
    slab_entry *slab = &self->slabs[key];
    slab->checked &= ~(1U << copy);
    slab->bad |= 1U << copy;
    if (copies_choose(&self->copies, slab->bad, 0) != NO_COPY) {
        note_bad_copy(self, copy, problem);
        return true;
    }
    if (!slab->wanted || !slab->is_inherited)
        return false;
    /* The fault may have passed before the request began, so it gets a try of its own. */
    slab->is_inherited = false;
    slab->bad = 0;
    return true;
}

/* Wakes the other lane: the caller may be waiting for this slab or its slot, and the background thread for
 * the request to finish. */
static void end_load(store *self, lane which, uint32_t key) {
    if (self->slabs[key].wanted && --self->request.loading == 0 && key_list_done(&self->request.missing))
        prefetch_disk_idle(self);
    if (which == LANE_BACKGROUND)
        self->transport->wake(self, LANE_CALLER);
    else if (!self->request.loading && (self->warmed < self->warm_limit || !is_decoding(self)))
        self->transport->wake(self, LANE_BACKGROUND);
}

void schedule_finish(store *self, lane which, uint32_t key, const void *data) {
    slab_entry *slab = &self->slabs[key];
    slab->data = data;
    slab->ram = SLAB_READY;
    slab->landed = 0;
    policy_release(self->cache, key);
    if (slab->wanted)
        key_list_add(&self->request.arrived, key);
    end_load(self, which, key);
}

void schedule_abandon(store *self, lane which, uint32_t key, const sluice_error *problem) {
    slab_entry *slab = &self->slabs[key];
    if (slab->wanted && !self->request.failed) {
        self->request.failed = true;
        self->request.failure = *problem;
    }
    end_load(self, which, key);
    slab->ram = SLAB_ABSENT;
    slab->landed = 0;
    slab->wanted = slab->staged = false;
    schedule_end_transit(self, key);
    policy_drop(self->cache, key);
}
