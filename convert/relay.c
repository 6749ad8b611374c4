#include "convert/relay.h"

#include <string.h>

static void pass_note(void *context, const char *line) {
    relay *self = context;
    size_t size = strlen(line) + 1;
    if (bytes_find(buffer_text(&self->heard), self->heard.size, line, size))
        return;
    if (self->remembers)
        buffer_append(&self->heard, line, size);
    if (!self->is_mute)
        note(self->user, "%s", line);
}

static bool pass_progress(void *context, const char *stage, uint64_t done, uint64_t total) {
    const relay *self = context;
    bool renames = self->writing && strcmp(stage, "writing") == 0;
    return report_progress(self->user, renames ? self->writing : stage, done, total, NULL);
}

sluice_monitor relay_monitor(relay *self) {
    return (sluice_monitor){pass_note, pass_progress, self};
}
