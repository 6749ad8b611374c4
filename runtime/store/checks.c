/* The checksums of streamed slabs. Bytes are hashed as they arrive, also while a slab's rest is being read.
 */
#include "runtime/store/transfers.h"

static bool has_unhashed_bytes(const transfer *job) {
    return job->slot && job->hashed < job->done;
}

static void hash_arrived_bytes(const void *jobs, size_t index, uint32_t thread) {
    (void)thread;
    transfer *job = ((transfer *const *)jobs)[index];
    hash_stream_add(job->hash, job->slot + job->hashed, job->done - job->hashed);
    job->hashed = job->done;
}

/* No one copy can be blamed for a slab that came from several. */
static void read_again_from_one_copy(store *self, transfer *job) {
    char name[PIECE_NAME_SIZE];
    note_once(self, NOTE_MIXED_READ,
              "the %s is damaged in the container or a mirror; run `sluice verify` on each",
              piece_name(slab_piece(self, job->key), name));
    self->slabs[job->key].is_read_whole = true;
    transfer_restart(self, job);
}

static void verify_if_whole(store *self, lane which, transfer *job) {
    if (job->hashed < self->slab_bytes)
        return;
    sluice_error problem;
    unsigned source = (unsigned)__builtin_ctz(job->sources);
    if (slab_check(self, job->key, source, hash_stream_digest(job->hash), &problem)) {
        schedule_finish(self, which, job->key, job->slot);
        job->slot = NULL;
    } else if (job->sources == 1U << source) {
        job->copy = source;
        transfer_fail_over(self, which, job, &problem);
    } else {
        read_again_from_one_copy(self, job);
    }
}

bool check_one(store *self, lane which) {
    lane_state *own = lane_of(self, which);
    for (transfer *job = own->transfers; job < own->transfers + MAX_TRANSFERS; job++) {
        if (!has_unhashed_bytes(job))
            continue;
        os_mutex_unlock(self->lock);
        hash_arrived_bytes(&job, 0, 0);
        os_mutex_lock(self->lock);
        verify_if_whole(self, which, job);
        return true;
    }
    return false;
}

/* A guess for the next layer is left until then: it would delay this one, and may be wrong. */
bool checks_start(store *self) {
    lane_state *own = lane_of(self, LANE_CALLER);
    const store_helpers *helpers = &self->options.helpers;
    own->hashing_count = 0;
    for (transfer *job = own->transfers; job < own->transfers + MAX_TRANSFERS; job++)
        if (has_unhashed_bytes(job) && !self->slabs[job->key].staged)
            own->hashing[own->hashing_count++] = job;
    if (own->hashing_count && helpers->start)
        helpers->start(helpers->threads, own->hashing_count, hash_arrived_bytes, own->hashing);
    return own->hashing_count > 0;
}

void checks_finish(store *self) {
    lane_state *own = lane_of(self, LANE_CALLER);
    const store_helpers *helpers = &self->options.helpers;
    os_mutex_unlock(self->lock);
    if (helpers->finish)
        helpers->finish(helpers->threads);
    for (size_t i = 0; !helpers->finish && i < own->hashing_count; i++)
        hash_arrived_bytes(own->hashing, i, 0);
    os_mutex_lock(self->lock);
    for (size_t i = 0; i < own->hashing_count; i++)
        verify_if_whole(self, LANE_CALLER, own->hashing[i]);
}
