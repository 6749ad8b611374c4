/* Asynchronous reads straight into one pool of slots. Each lane has a queue of its own. */
#include "base/hash.h"
#include "base/size.h"
#include "runtime/store/slot_pool.h"
#include "runtime/store/state.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TRANSFERS = 64 };
#define PREFAULT_BYTES (256 * MIB)

typedef enum {
    TRANSFER_FREE,
    TRANSFER_READING,
    TRANSFER_WAITING,  /* paused: a partly read guess waits for the next request */
    TRANSFER_COMPLETE, /* read, and not yet checked */
} transfer_state;

/* One slab on its way into a slot. */
typedef struct {
    transfer_state state;
    uint32_t key;
    unsigned copy;
    os_file *file;
    uint8_t *slot;
    uint64_t hashed, done, goal; /* bytes */
    hash_stream *hash;           /* outlasts the slab */
} transfer;

typedef struct {
    os_queue *queue;
    transfer transfers[MAX_TRANSFERS];
    uint64_t bytes; /* being read */
} lane_state;

typedef struct {
    slot_pool pool;
    lane_state lanes[LANES];
    bool lock_refused;
} stream;

static uint64_t slots_in(const store *self, uint64_t bytes) {
    return pool_slots_in(&((const stream *)self->transport_state)->pool, bytes);
}

static bool open_stream(store *self, sluice_error *error) {
    stream *reads = self->transport_state = calloc(1, sizeof *reads);
    uint64_t most = min_u64(self->options.budget / self->slab_bytes, self->slab_count);
    if (!reads || !pool_reserve(&reads->pool, (uint32_t)most, self->slab_bytes))
        return fail_memory(error);
    for (int which = 0; which < LANES; which++) {
        reads->lanes[which].queue = os_queue_open(OS_QUEUE_BEST, MAX_TRANSFERS, error);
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

static void restart_transfer(store *self, transfer *job) {
    job->copy = copies_choose(&self->copies, self->slabs[job->key].bad, self->slab_bytes);
    job->hashed = job->done = 0;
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

/* Submits the transfer's next read, if it has one to make. Reads go one by one, so that the drive works on
 * the first while the system zeroes and pins the pages of the next. */
static void submit_read(store *self, lane which, transfer *job) {
    lane_state *own = &((stream *)self->transport_state)->lanes[which];
    if (job->state != TRANSFER_WAITING)
        return;
    if (self->slabs[job->key].wanted)
        job->goal = self->slab_bytes;
    uint64_t size = job->goal - job->done;
    if (!size) {
        if (!self->slabs[job->key].staged)
            abandon_transfer(self, which, job, NULL);
        return;
    }
    job->file = copy_file(&self->copies.each[job->copy]);
    job->state = TRANSFER_READING;
    os_request read = {job->file, slab_piece(self, job->key)->offset + job->done, size, job->slot + job->done,
                       (uint64_t)(job - own->transfers)};
    copies_start_read(&self->copies, job->copy, size);
    own->bytes += size;
    os_mutex_unlock(self->lock);
    os_queue_submit(own->queue, &read, 1);
    os_mutex_lock(self->lock);
}

static void submit(store *self, lane which) {
    lane_state *own = &((stream *)self->transport_state)->lanes[which];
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
static void read_failed(store *self, lane which, transfer *job, const os_completion *completion) {
    file_copy *source = &self->copies.each[job->copy];
    sluice_error problem;
    os_read_error(job->file, completion, &problem);
    if (completion->status != SLUICE_E_UNSUPPORTED || job->file != source->direct) {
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

static void complete_read(store *self, lane which, const os_completion *completion) {
    lane_state *own = &((stream *)self->transport_state)->lanes[which];
    transfer *job = &own->transfers[completion->tag];
    uint64_t size = job->goal - job->done;
    bool read = completion->status == SLUICE_OK;
    /* A read that nobody waited for may have finished long ago, so timing it would make the drive look
     * slow. */
    bool watched = which == LANE_BACKGROUND || (size == self->slab_bytes && self->slabs[job->key].wanted);
    copies_end_read(&self->copies, job->copy, size, read && watched);
    own->bytes -= size;
    if (!read) {
        read_failed(self, which, job, completion);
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

static void verify_transfer(store *self, lane which, transfer *job) {
    sluice_error problem;
    if (!slab_check(self, job->key, job->copy, hash_stream_digest(job->hash), &problem)) {
        fail_over(self, which, job, &problem);
        return;
    }
    schedule_finish(self, which, job->key, job->slot);
    job->state = TRANSFER_FREE;
}

/* Hashes what has arrived, also of a slab whose rest is still being read, with a transfer for each of the
 * lane's threads. False if there was nothing. */
static bool check_some(store *self, lane which) {
    lane_state *own = &((stream *)self->transport_state)->lanes[which];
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
    lane_state *own = &((stream *)self->transport_state)->lanes[which];
    os_completion completions[MAX_TRANSFERS];
    bool had_failed = self->request.failed;
    submit(self, which);
    if (self->request.failed != had_failed || (timeout_ns && !own->bytes && prefault_slot(self)))
        return;
    os_mutex_unlock(self->lock);
    size_t count = os_queue_reap(own->queue, completions, MAX_TRANSFERS, timeout_ns);
    os_mutex_lock(self->lock);
    for (size_t i = 0; i < count; i++)
        complete_read(self, which, &completions[i]);
    if (!count)
        return;
    notice_idle_disk(self, own);
    /* The drive gets its next reads before each checksum, not after the last. */
    do
        submit(self, which);
    while (check_some(self, which));
}

static void wake(store *self, lane which) {
    os_queue_wake(((stream *)self->transport_state)->lanes[which].queue);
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
    .move = move_slab,
    .shrink = shrink,
    .lock_pages = lock_pages,
};
