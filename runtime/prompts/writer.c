#include "runtime/prompts/writer.h"

#include <stdlib.h>

/* How long another process may keep the folder's lock, before a snapshot is given up. */
#define PATIENCE_SECONDS 10

struct snapshot_writer {
    prompt_folder *folder;
    os_thread *thread;
    writer_state state;

    os_mutex *lock; /* for the rest, and the snapshots' links */
    os_condition *changed;
    snapshot *oldest, *unstored; /* in one list */
    bool is_stopping;
    uint64_t written;
    sluice_error failure;
};

static snapshot *await_snapshot(snapshot_writer *self) {
    os_mutex_lock(self->lock);
    while (!self->unstored && !self->is_stopping)
        os_condition_wait(self->changed, self->lock, OS_FOREVER);
    snapshot *next = self->unstored;
    os_mutex_unlock(self->lock);
    return next;
}

/* A failure is no reason to give up: the drive may have room again for the next. */
static void store_snapshots(void *context) {
    snapshot_writer *self = context;
    double patience = PATIENCE_SECONDS;
    for (const snapshot *next; (next = await_snapshot(self));) {
        uint64_t written = 0;
        sluice_error problem;
        bool ok = snapshot_store(next, self->folder, patience, &written, &problem);
        patience = !ok && problem.status == SLUICE_E_LIMIT ? 0 : PATIENCE_SECONDS;

        os_mutex_lock(self->lock);
        self->written += written;
        if (!ok && !self->failure.status)
            self->failure = problem;
        self->unstored = next->next;
        os_condition_broadcast(self->changed);
        os_mutex_unlock(self->lock);
    }
}

snapshot_writer *writer_start(prompt_folder *folder, sluice_error *error) {
    snapshot_writer *self = malloc(sizeof *self);
    if (!self)
        return no_memory(error);
    *self = (snapshot_writer){.folder = folder, .lock = os_mutex_new(), .changed = os_condition_new()};
    if (((self->lock && self->changed) || fail_memory(error)) &&
        (self->thread = os_thread_start(store_snapshots, self, error)))
        return self;
    writer_stop(self);
    return NULL;
}

void writer_stop(snapshot_writer *self) {
    if (!self)
        return;
    if (self->thread) {
        os_mutex_lock(self->lock);
        self->is_stopping = true;
        os_condition_broadcast(self->changed);
        os_mutex_unlock(self->lock);
        os_thread_join(self->thread);
        writer_collect(self);
    }
    os_condition_free(self->changed);
    os_mutex_free(self->lock);
    free(self);
}

void writer_submit(snapshot_writer *self, snapshot *taken) {
    self->state.pending++;
    self->state.held_bytes += snapshot_bytes(self->folder->cache, taken->length);
    os_mutex_lock(self->lock);
    snapshot **link = &self->oldest;
    while (*link)
        link = &(*link)->next;
    *link = taken;
    self->unstored = self->unstored ? self->unstored : taken;
    os_condition_broadcast(self->changed);
    os_mutex_unlock(self->lock);
}

const writer_state *writer_collect(snapshot_writer *self) {
    writer_state *state = &self->state;
    if (!state->pending)
        return state;
    os_mutex_lock(self->lock);
    while (self->oldest != self->unstored) {
        snapshot *stored = self->oldest;
        self->oldest = stored->next;
        state->pending--;
        state->held_bytes -= snapshot_bytes(self->folder->cache, stored->length);
        snapshot_free(stored);
    }
    state->written = self->written;
    state->failure = self->failure;
    os_mutex_unlock(self->lock);
    return state;
}

void writer_wait(snapshot_writer *self, uint64_t timeout_ns) {
    os_mutex_lock(self->lock);
    while (self->unstored && self->unstored == self->oldest &&
           os_condition_wait(self->changed, self->lock, timeout_ns))
        continue;
    os_mutex_unlock(self->lock);
}
