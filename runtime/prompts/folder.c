#include "runtime/prompts/folder.h"

#include <math.h>
#include <stdlib.h>

#include "base/path.h"

bool prompt_folder_open(prompt_folder *folder, const char *parent, uint64_t limit, kv_cache *cache,
                        sluice_error *error) {
    *folder = (prompt_folder){.limit = limit, .cache = cache, .lock = os_mutex_new()};
    char *absolute = parent ? os_absolute_path(parent, error) : os_cache_folder(error);
    if (!absolute)
        return false;
    folder->path = path_join(absolute, "prompts");
    free(absolute);
    return (folder->path && folder->lock) || fail_memory(error);
}

void prompt_folder_close(prompt_folder *folder) {
    os_mutex_free(folder->lock);
    free(folder->path);
}

os_file *folder_open_file(const prompt_folder *folder, const char *name, os_open_mode mode,
                          sluice_error *error) {
    char *path = path_join(folder->path, name);
    os_file *file = path ? os_open(path, mode, error) : no_memory(error);
    free(path);
    return file;
}

bool folder_remove(const prompt_folder *folder, const char *name, sluice_error *error) {
    char *path = path_join(folder->path, name);
    bool ok = path ? os_remove(path, error) : fail_memory(error);
    free(path);
    return ok;
}

/* ---- The drive ----
 *
 * It counts as a modest SSD until measured, and again once the measurements have faded: otherwise one bad
 * moment would stop the very writes that could show it to be over. */

#define ASSUMED_RATE (512.0 * MIB)
#define ASSUMED_BYTES (64.0 * MIB) /* the weight of that assumption */
#define HALF_LIFE_SECONDS 60
/* What a file costs apart from its size. */
#define BYTES_PER_FILE MIB

static drive_record faded(drive_record record) {
    double now = os_seconds(), left = exp2((record.as_of - now) / HALF_LIFE_SECONDS);
    return (drive_record){record.bytes * left, record.seconds * left, now};
}

void drive_note(prompt_folder *folder, drive_direction direction, uint64_t bytes, double seconds) {
    os_mutex_lock(folder->lock);
    drive_record *record = &folder->records[direction];
    *record = faded(*record);
    record->bytes += (double)(bytes + BYTES_PER_FILE);
    record->seconds += seconds;
    os_mutex_unlock(folder->lock);
}

double drive_seconds(prompt_folder *folder, drive_direction direction, uint64_t bytes, uint64_t files) {
    os_mutex_lock(folder->lock);
    drive_record seen = faded(folder->records[direction]);
    os_mutex_unlock(folder->lock);
    double rate = (ASSUMED_BYTES + seen.bytes) / (ASSUMED_BYTES / ASSUMED_RATE + seen.seconds);
    return (double)(bytes + files * BYTES_PER_FILE) / rate;
}

double drive_round_trip(prompt_folder *folder, uint64_t bytes, uint64_t files) {
    return drive_seconds(folder, DRIVE_WRITE, bytes, files) + drive_seconds(folder, DRIVE_READ, bytes, files);
}
