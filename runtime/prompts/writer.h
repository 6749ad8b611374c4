/* The thread that stores snapshots while the model carries on. The calls are for the model's thread, which
 * alone may count references to blocks, and so frees the snapshots too. */
#ifndef RUNTIME_PROMPTS_WRITER_H
#define RUNTIME_PROMPTS_WRITER_H

#include "runtime/prompts/snapshot.h"

typedef struct snapshot_writer snapshot_writer;

snapshot_writer *writer_start(prompt_folder *folder, sluice_error *error);
/* Stores those that wait first. Accepts NULL. */
void writer_stop(snapshot_writer *self);

/* Takes it over. */
void writer_submit(snapshot_writer *self, snapshot *taken);

typedef struct {
    uint64_t pending;     /* snapshots */
    uint64_t held_bytes;  /* of memory for those, apart from their blocks */
    uint64_t written;     /* bytes, since it started */
    sluice_error failure; /* the first, or SLUICE_OK */
} writer_state;

/* Frees the snapshots that are stored. The state is valid until the next call. */
const writer_state *writer_collect(snapshot_writer *self);
/* Until the oldest that is pending has been stored, or for about so long, which may be OS_FOREVER. */
void writer_wait(snapshot_writer *self, uint64_t timeout_ns);

#endif
