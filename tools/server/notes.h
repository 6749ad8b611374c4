/* Notes about requests, such as a key that was ignored. An agent sends the same request all day, so each note
 * is logged once. */
#ifndef TOOLS_SERVER_NOTES_H
#define TOOLS_SERVER_NOTES_H

#include "sluice/common.h"

enum { MAX_NOTES = 128 };

/* Starts as {0}. */
typedef struct {
    uint64_t hashes[MAX_NOTES];
    size_t count;
} note_log;

/* For the one thread that is parsing. */
sluice_monitor note_log_monitor(note_log *log);

#endif
