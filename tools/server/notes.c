#include "tools/server/notes.h"

#include <string.h>

#include "base/hash.h"
#include "tools/cli.h"

enum { MAX_NOTE_BYTES = 300 };

static void log_once(void *context, const char *line) {
    note_log *log = context;
    uint64_t hash = hash_bytes(line, strlen(line));
    for (size_t i = 0; i < log->count; i++)
        if (log->hashes[i] == hash)
            return;
    if (log->count == MAX_NOTES)
        return;
    log->hashes[log->count++] = hash;
    char one_line[MAX_NOTE_BYTES]; /* it quotes the client, who must not write a line of its own */
    snprintf(one_line, sizeof one_line, "%s", line);
    for (char *end; (end = strchr(one_line, '\n'));)
        *end = '?';
    cli_note("note: %s", log->count < MAX_NOTES ? one_line : "further notes on requests are not logged");
}

sluice_monitor note_log_monitor(note_log *log) {
    return (sluice_monitor){.note = log_once, .context = log};
}
