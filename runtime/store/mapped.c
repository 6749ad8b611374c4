/* Slabs used where they lie in the page cache. To load one is to fault it in and check it, which either
 * thread does when it has nothing else to do.
 *
 * A fault also maps whatever surrounds it, up to a huge page, and the budget would count that. So only a
 * model that fits is one mapping, and its absent slabs are fenced off once the KV cache takes their room.
 * Otherwise each cached slab is a mapping of its own. */
#include "base/hash.h"
#include "runtime/store/state.h"

#include <stdlib.h>

/* Half of the mappings that Linux allows a process by default. */
enum { MAX_MAPPINGS = 32768 };

typedef struct {
    os_mapping whole; /* of all slabs if they fit, else zeros */
    uint64_t whole_offset;
    bool is_fenced;
    os_mapping *singles; /* by key */
    os_condition *wakeups[LANES];
} mappings;

static uint64_t slots_in(const store *self, uint64_t bytes) {
    const mappings *maps = self->transport_state;
    return min_u64(bytes / self->slab_bytes, maps->whole.data ? self->slab_count : MAX_MAPPINGS);
}

static bool open_mappings(store *self, sluice_error *error) {
    mappings *maps = self->transport_state = calloc(1, sizeof *maps);
    if (!maps)
        return fail_memory(error);
    maps->singles = calloc(routing_keys(self->shape), sizeof *maps->singles);
    maps->wakeups[LANE_CALLER] = os_condition_new();
    maps->wakeups[LANE_BACKGROUND] = os_condition_new();
    if (!maps->singles || !maps->wakeups[LANE_CALLER] || !maps->wakeups[LANE_BACKGROUND])
        return fail_memory(error);
    uint64_t size = self->slab_count * self->slab_bytes;
    if (size > self->options.budget)
        return true;
    uint32_t first = 0;
    while (!slab_piece(self, first))
        first += self->shape.experts;
    maps->whole_offset = slab_piece(self, first)->offset;
    if (!os_map(self->copies.each[0].handle, maps->whole_offset, size, &maps->whole, error))
        return false;
    os_advise(maps->whole.data, size, OS_HUGE);
    return true;
}

static void close_mappings(store *self) {
    mappings *maps = self->transport_state;
    for (uint32_t key = 0; maps->singles && key < routing_keys(self->shape); key++)
        os_unmap(&maps->singles[key]);
    os_unmap(&maps->whole);
    os_condition_free(maps->wakeups[LANE_CALLER]);
    os_condition_free(maps->wakeups[LANE_BACKGROUND]);
    free(maps->singles);
    free(maps);
}

static const uint8_t *place_in_whole(const store *self, uint32_t key) {
    const mappings *maps = self->transport_state;
    return maps->whole.data + (slab_piece(self, key)->offset - maps->whole_offset);
}

static void fence_off(const store *self, uint32_t key) {
    os_advise(place_in_whole(self, key), self->slab_bytes, OS_RANDOM);
    os_advise(place_in_whole(self, key), self->slab_bytes, OS_DONT_NEED);
}

static void unmap_slab(store *self, uint32_t key) {
    mappings *maps = self->transport_state;
    if (maps->whole.data)
        fence_off(self, key);
    os_unmap(&maps->singles[key]);
}

static bool shrink(store *self, uint32_t slots) {
    mappings *maps = self->transport_state;
    if (!maps->whole.data || maps->is_fenced || slots >= self->slab_count)
        return true;
    maps->is_fenced = true;
    for (uint32_t key = 0; key < routing_keys(self->shape); key++)
        if (slab_piece(self, key) && self->slabs[key].ram == SLAB_ABSENT)
            fence_off(self, key);
    return true;
}

/* Needs no lock. Touching a mapping past the end of its file is fatal, so it checks the size first. */
static const uint8_t *map_slab(store *self, uint32_t key, unsigned copy, sluice_error *error) {
    mappings *maps = self->transport_state;
    os_file *file = self->copies.each[copy].handle;
    uint64_t offset = slab_piece(self, key)->offset;
    os_info info;
    if (!os_file_info(file, &info, error))
        return NULL;
    if (!range_fits(offset, self->slab_bytes, info.size)) {
        error_set(error, SLUICE_E_DAMAGED, "%s was cut short while in use; restore it and start again",
                  os_file_path(file));
        return NULL;
    }
    bool single = copy > 0 || !maps->whole.data;
    if (single && !os_map(file, offset, self->slab_bytes, &maps->singles[key], error))
        return NULL;
    const uint8_t *data = single ? maps->singles[key].data : place_in_whole(self, key);
    os_advise(data, self->slab_bytes, single ? OS_RANDOM : OS_NORMAL);
    if (single)
        os_advise(data, self->slab_bytes, OS_WILL_NEED);
    os_advise(data, self->slab_bytes, OS_POPULATE);
    return data;
}

/* The bytes that these faults read are about to be checked, so they are no reason for doubt. */
static const uint8_t *map_and_explain(store *self, lane which, uint32_t key, unsigned copy,
                                      sluice_error *error) {
    if (which == LANE_BACKGROUND)
        os_mutex_lock(self->faults.loading);
    uint64_t before = os_major_faults_of_thread();
    const uint8_t *data = map_slab(self, key, copy, error);
    self->faults.explained += os_major_faults_of_thread() - before;
    if (which == LANE_BACKGROUND)
        os_mutex_unlock(self->faults.loading);
    return data;
}

/* After a failure the page cache forgets the slab, so that another try asks the drive. */
static const uint8_t *fetch(store *self, lane which, uint32_t key, unsigned copy, sluice_error *error) {
    copies_start_read(&self->copies, copy, self->slab_bytes);
    uint32_t doubts = self->doubts;
    os_mutex_unlock(self->lock);
    const uint8_t *data = map_and_explain(self, which, key, copy, error);
    bool intact = data && slab_check(self, key, copy, hash_bytes(data, self->slab_bytes), error);
    os_mutex_lock(self->lock);
    copies_end_read(&self->copies, copy, self->slab_bytes, false);
    if (intact) {
        self->slabs[key].checked = (copy_mask)(1U << copy);
        self->slabs[key].hashed_after = doubts;
        return data;
    }
    unmap_slab(self, key);
    os_drop_cache(self->copies.each[copy].handle, slab_piece(self, key)->offset, self->slab_bytes);
    return NULL;
}

/* Uses the first copy in which the slab has not failed: spreading reads would fill the page cache twice. */
static void load_slab(store *self, lane which, uint32_t key) {
    for (;;) {
        unsigned copy = (unsigned)__builtin_ctz(~self->slabs[key].bad);
        sluice_error problem;
        const uint8_t *data = fetch(self, which, key, copy, &problem);
        if (data) {
            schedule_finish(self, which, key, data);
            return;
        }
        if (!schedule_retry(self, key, copy, &problem)) {
            schedule_abandon(self, which, key, &problem);
            return;
        }
    }
}

static void work(store *self, lane which, uint64_t timeout_ns) {
    mappings *maps = self->transport_state;
    load next;
    if (!timeout_ns)
        return;
    if (schedule_next(self, which, 0, &next))
        load_slab(self, which, next.key);
    else
        os_condition_wait(maps->wakeups[which], self->lock, timeout_ns);
}

static void wake(store *self, lane which) {
    os_condition_signal(((mappings *)self->transport_state)->wakeups[which]);
}

const transport mapped_transport = {
    .maps_file = true,
    .open = open_mappings,
    .close = close_mappings,
    .work = work,
    .wake = wake,
    .slots_in = slots_in,
    .evict = unmap_slab,
    .shrink = shrink,
};
