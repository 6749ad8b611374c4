/* What is mapped can change after it has passed its checksum: someone writes to the file, or the system drops
 * a page and reads it back from a failing drive. A sign of either is a doubt, and after a doubt all that is
 * mapped is checked again before a result that used it is trusted.
 */
#include "base/parallel_job.h"
#include "runtime/store/state.h"

typedef struct {
    store *self;
    bool includes_unused;
} recheck;

/* An evicted slab may be due too, because the pass may have used it before that. */
static bool is_due(const recheck *work, uint32_t key) {
    const store *self = work->self;
    const slab_entry *slab = &self->slabs[key];
    return slab->checked && slab->hashed_after != self->doubts &&
           (slab->used_after == self->file_checks || (work->includes_unused && slab->ram == SLAB_READY));
}

typedef enum { FOUND_INTACT, FOUND_DAMAGED, NOT_MAPPED } finding;

static finding recheck_slab(store *self, uint32_t key, sluice_error *error) {
    slab_entry *slab = &self->slabs[key];
    unsigned copy = (unsigned)__builtin_ctz(slab->checked);
    const piece *part = slab_piece(self, key);
    bool is_mapped = slab->ram == SLAB_READY;
    os_mapping again = {0};
    if (!is_mapped && !os_map(self->copies.each[copy].handle, part->offset, part->size, &again, error))
        return NOT_MAPPED;
    bool intact =
        slab_check(self, key, copy, hash_bytes(is_mapped ? slab->data : again.data, part->size), error);
    os_unmap(&again);
    if (intact)
        slab->hashed_after = self->doubts;
    return intact ? FOUND_INTACT : FOUND_DAMAGED;
}

/* Evicted slabs are left out, since mapping several at once could exceed the budget. */
static bool recheck_if_mapped(void *context, size_t key, sweep_worker *worker) {
    (void)worker;
    const recheck *work = context;
    if (is_due(work, (uint32_t)key) && work->self->slabs[key].ram == SLAB_READY)
        recheck_slab(work->self, (uint32_t)key, NULL);
    return true;
}

/* The next request for it then loads it anew, from a mirror if need be. A GPU's copy cannot be taken back. */
static void forget_slab(store *self, uint32_t key) {
    const slab_entry *slab = &self->slabs[key];
    self->vram_is_suspect |= slab->vram != SLAB_ABSENT && slab->used_after == self->file_checks;
    request_cancel(self);
    if (policy_is_held(self->cache, key))
        return;
    if (slab->ram == SLAB_READY) {
        schedule_evicted(self, key);
        policy_drop(self->cache, key);
    }
    self->slabs[key].checked = 0;
}

/* A sweep clears the intact slabs on all cores, and whatever it leaves is looked at in turn. One that cannot
 * be mapped fails this check only, and stays due. */
static bool recheck_slabs(recheck work, sluice_error *error) {
    store *self = work.self;
    sweep_plan plan = {recheck_if_mapped, &work, .job_count = routing_keys(self->shape)};
    bool intact = true;
    os_mutex_lock(self->lock);
    for (uint32_t key = 0; key < plan.job_count; key++)
        plan.total_bytes += is_due(&work, key) ? self->slab_bytes : 0;
    if (plan.total_bytes)
        sweep_run(&plan, NULL);
    for (uint32_t key = 0; plan.total_bytes && key < plan.job_count; key++) {
        finding found = is_due(&work, key) ? recheck_slab(self, key, error) : FOUND_INTACT;
        if (found == FOUND_DAMAGED)
            forget_slab(self, key);
        intact &= found == FOUND_INTACT;
    }
    os_mutex_unlock(self->lock);
    return intact;
}

static bool settle_doubts(recheck work, sluice_error *error) {
    store *self = work.self;
    if (self->trunk_hashed_after != self->doubts && self->options.trunk &&
        !trunk_recheck(self->options.trunk, error))
        return false;
    self->trunk_hashed_after = self->doubts;
    if (!self->doubts || !self->transport->maps_file || !self->slab_count || recheck_slabs(work, error))
        return true;
    /* Finding all the damage now spares later passes. */
    recheck_slabs((recheck){self, .includes_unused = true}, NULL);
    return false;
}

static void raise_doubt(store *self) {
    os_mutex_lock(self->lock);
    self->doubts++;
    os_mutex_unlock(self->lock);
}

/* `sluice place --write` and `touch` change the time too, so a new time calls for a check, not an error. */
static bool check_copy(store *self, unsigned copy, sluice_error *error) {
    file_copy *source = &self->copies.each[copy];
    const char *path = os_file_path(source->handle);
    os_info now;
    if (!os_file_info(source->handle, &now, error))
        return false;
    if (!os_info_changed(&source->checked, &now))
        return true;
    if (now.size != source->checked.size)
        return fail(error, SLUICE_E_DAMAGED, "%s changed its size while in use; restore it and start again",
                    path);
    raise_doubt(self);
    if (!settle_doubts((recheck){self, .includes_unused = true}, error))
        return error && error->status == SLUICE_E_DAMAGED &&
               fail_in(error, "%s was overwritten while in use", path);
    source->checked = now;
    return true;
}

static bool has_new_faults(fault_watch *faults) {
    if (os_major_faults() == faults->explained + faults->unexplained)
        return false;
    os_mutex_lock(faults->loading);
    uint64_t before = faults->unexplained;
    faults->unexplained = os_major_faults() - faults->explained;
    os_mutex_unlock(faults->loading);
    return faults->unexplained != before;
}

bool store_check_file(store *experts, sluice_error *error) {
    if (experts->vram_is_suspect)
        return fail(error, SLUICE_E_DAMAGED,
                    "%s: a damaged expert may have reached the GPU; run `sluice verify`, and start again",
                    container_path(experts->file));
    unsigned mapped_copies = experts->transport->maps_file ? experts->copies.count : 1;
    for (unsigned copy = 0; copy < mapped_copies; copy++)
        if (!check_copy(experts, copy, error))
            return false;
    if (experts->transport->maps_file && has_new_faults(&experts->faults))
        raise_doubt(experts);
    if (!settle_doubts((recheck){experts, .includes_unused = false}, error))
        return false;
    experts->file_checks++;
    return true;
}
