#include "runtime/store/transfers.h"

static lane_state *lane_of(const store *self, lane which) {
    return &((stream *)self->transport_state)->lanes[which];
}

static void restart_transfer(store *self, transfer *job) {
    job->copy = copies_choose(&self->copies, self->slabs[job->key].bad, self->slab_bytes);
    job->hashed = job->done = job->sources = 0;
    hash_stream_reset(job->hash);
    job->state = TRANSFER_WAITING;
}

static void abandon_transfer(store *self, lane which, transfer *job, const sluice_error *problem) {
    schedule_abandon(self, which, job->key, problem);
    job->state = TRANSFER_FREE;
}

static void fail_over(store *self, lane which, transfer *job, const sluice_error *problem) {
    if (schedule_retry(self, job->key, job->copy, problem))
        restart_transfer(self, job);
    else
        abandon_transfer(self, which, job, problem);
}

static void begin_transfer(store *self, lane which, transfer *job, const load *next) {
    stream *reads = self->transport_state;
    *job = (transfer){.key = next->key,
                      .slot = pool_slot(&reads->pool, next->slot),
                      .goal = next->bytes,
                      .hash = job->hash};
    restart_transfer(self, job);
    if (which == LANE_CALLER && next->slot + 1 == policy_used(self->cache) && policy_has_room(self->cache))
        os_queue_wake(reads->lanes[LANE_BACKGROUND].queue);
    if (!pool_commit(&reads->pool, next->slot)) {
        sluice_error problem;
        error_set(&problem, SLUICE_E_MEMORY, "the system refused memory for the expert cache; lower --ram");
        abandon_transfer(self, which, job, &problem);
    }
}

/* A slab that decoding waits for comes from all drives at once. Prefill has enough slabs to go round. */
static size_t plan_reads(store *self, lane which, transfer *job, os_request *reads) {
    lane_state *own = lane_of(self, which);
    const slab_entry *slab = &self->slabs[job->key];
    uint64_t sizes[MAX_COPIES] = {0}, at = job->done;
    if (which == LANE_CALLER && slab->wanted && !slab->bad && !slab->is_read_whole && self->copies.count > 1)
        copies_divide(&self->copies, job->goal - at, sizes);
    else
        sizes[job->copy] = job->goal - at;
    size_t count = 0;
    for (unsigned copy = 0; copy < self->copies.count; at += sizes[copy++]) {
        if (!sizes[copy])
            continue;
        job->shares[copy] = (share){copy_file(&self->copies.each[copy]), sizes[copy]};
        job->reading |= 1U << copy;
        reads[count++] =
            (os_request){job->shares[copy].file, slab_piece(self, job->key)->offset + at, sizes[copy],
                         job->slot + at, (uint64_t)(job - own->transfers) * MAX_COPIES + copy};
        copies_start_read(&self->copies, copy, sizes[copy]);
        own->bytes += sizes[copy];
    }
    return count;
}

/* Submits the transfer's next read, if it has one to make. Reads go one by one, so that the drive works on
 * the first while the system zeroes and pins the pages of the next. */
static void submit_read(store *self, lane which, transfer *job) {
    lane_state *own = lane_of(self, which);
    if (job->state != TRANSFER_WAITING)
        return;
    if (self->slabs[job->key].wanted)
        job->goal = self->slab_bytes;
    if (job->goal == job->done) {
        if (!self->slabs[job->key].staged)
            abandon_transfer(self, which, job, NULL);
        return;
    }
    os_request reads[MAX_COPIES];
    size_t count = plan_reads(self, which, job, reads);
    job->state = TRANSFER_READING;
    job->failure.status = SLUICE_OK;
    job->is_awaited = which == LANE_BACKGROUND || self->slabs[job->key].wanted;
    os_mutex_unlock(self->lock);
    os_queue_submit(own->queue, reads, count);
    os_mutex_lock(self->lock);
}

void transfers_submit(store *self, lane which) {
    lane_state *own = lane_of(self, which);
    for (int i = 0; i < MAX_TRANSFERS; i++)
        submit_read(self, which, &own->transfers[i]);
    load next;
    for (int i = 0; i < MAX_TRANSFERS; i++) {
        if (own->transfers[i].state != TRANSFER_FREE)
            continue;
        if (!schedule_next(self, which, own->bytes, &next))
            break;
        begin_transfer(self, which, &own->transfers[i], &next);
        submit_read(self, which, &own->transfers[i]);
    }
}

/* Some file systems accept a direct open and refuse only the reads. */
static void read_failed(store *self, lane which, transfer *job) {
    const os_completion *completion = &job->failure;
    os_file *file = job->shares[job->copy].file;
    file_copy *source = &self->copies.each[job->copy];
    sluice_error problem;
    os_read_error(file, completion, &problem);
    if (completion->status != SLUICE_E_UNSUPPORTED || file != source->direct) {
        fail_over(self, which, job, &problem);
        return;
    }
    if (self->options.io == SLUICE_IO_DIRECT) {
        sluice_error refusal;
        error_set(&refusal, problem.status, "%s; use --io buffered", problem.message);
        fail_over(self, which, job, &refusal);
        return;
    }
    if (!copy_fall_back(source, &problem)) {
        fail_over(self, which, job, &problem);
        return;
    }
    note_once(self, NOTE_BUFFERED + job->copy, "%s; reading through the page cache instead", problem.message);
    job->state = TRANSFER_WAITING;
}

static void complete_read(store *self, lane which, const os_completion *completion, bool is_timed) {
    lane_state *own = lane_of(self, which);
    transfer *job = &own->transfers[completion->tag / MAX_COPIES];
    unsigned copy = completion->tag % MAX_COPIES;
    bool read = completion->status == SLUICE_OK;
    copies_end_read(&self->copies, copy, job->shares[copy].size, read && is_timed);
    own->bytes -= job->shares[copy].size;
    job->reading &= ~(1U << copy);
    job->sources |= 1U << copy;
    if (!read) {
        job->failure = *completion;
        job->copy = copy;
    }
    if (job->reading)
        return;
    if (job->failure.status != SLUICE_OK) {
        read_failed(self, which, job);
        return;
    }
    job->done = job->goal;
    job->state = job->done == self->slab_bytes ? TRANSFER_COMPLETE : TRANSFER_WAITING;
}

/* Guesses can use the drive while the request's last slabs are checked. */
static void notice_idle_disk(store *self, const lane_state *own) {
    uint32_t complete = 0;
    for (const transfer *job = own->transfers; job < own->transfers + MAX_TRANSFERS; job++)
        complete += job->state == TRANSFER_COMPLETE && self->slabs[job->key].wanted;
    if (complete && complete == self->request.loading && key_list_done(&self->request.missing))
        prefetch_disk_idle(self);
}

static void hash_arrived_bytes(const void *jobs, size_t index, uint32_t thread) {
    (void)thread;
    transfer *job = ((transfer *const *)jobs)[index];
    hash_stream_add(job->hash, job->slot + job->hashed, job->done - job->hashed);
    job->hashed = job->done;
}

/* No one copy can be blamed for a slab that came from several. */
static void read_again_whole(store *self, transfer *job) {
    char name[PIECE_NAME_SIZE];
    note_once(self, NOTE_MIXED_READ,
              "the %s is damaged in the container or a mirror; run `sluice verify` on each",
              piece_name(slab_piece(self, job->key), name));
    self->slabs[job->key].is_read_whole = true;
    restart_transfer(self, job);
}

static void verify_transfer(store *self, lane which, transfer *job) {
    sluice_error problem;
    unsigned source = (unsigned)__builtin_ctz(job->sources);
    if (slab_check(self, job->key, source, hash_stream_digest(job->hash), &problem)) {
        schedule_finish(self, which, job->key, job->slot);
        job->state = TRANSFER_FREE;
    } else if (job->sources == 1U << source) {
        job->copy = source;
        fail_over(self, which, job, &problem);
    } else {
        read_again_whole(self, job);
    }
}

/* Hashes what has arrived, also of a slab whose rest is still being read, with a transfer for each of the
 * lane's threads. False if there was nothing. */
static bool check_some(store *self, lane which) {
    lane_state *own = lane_of(self, which);
    const store_helpers *helpers = &self->options.helpers;
    size_t count = 0, threads = which == LANE_CALLER && helpers->count ? helpers->count : 1;
    transfer *jobs[MAX_TRANSFERS];
    for (transfer *job = own->transfers; job < own->transfers + MAX_TRANSFERS && count < threads; job++)
        if (job->state != TRANSFER_FREE && job->hashed < job->done)
            jobs[count++] = job;
    if (!count)
        return false;
    os_mutex_unlock(self->lock);
    if (count > 1)
        helpers->for_each(helpers->threads, count, hash_arrived_bytes, jobs);
    else
        hash_arrived_bytes(jobs, 0, 0);
    os_mutex_lock(self->lock);
    for (size_t i = 0; i < count; i++)
        if (jobs[i]->state == TRANSFER_COMPLETE)
            verify_transfer(self, which, jobs[i]);
    return true;
}

void transfers_complete(store *self, lane which, const os_completion *completions, size_t count) {
    /* A guess may have ended long before it is polled, which would make the drive look slow. But leaving out
     * one that ends with an awaited read would credit that with no time at all. */
    bool is_timed = false;
    for (size_t i = 0; i < count; i++)
        is_timed |= lane_of(self, which)->transfers[completions[i].tag / MAX_COPIES].is_awaited;
    for (size_t i = 0; i < count; i++)
        complete_read(self, which, &completions[i], is_timed);
    notice_idle_disk(self, lane_of(self, which));
    /* The drive gets its next reads before each checksum, not after the last. */
    do
        transfers_submit(self, which);
    while (check_some(self, which));
}
