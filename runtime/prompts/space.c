#include "runtime/prompts/space.h"

#include <stdlib.h>
#include <string.h>

#include "base/path.h"
#include "base/text_file.h"

/* A limit that is left open is this, or one part in so many of what the drive has for the folder. */
#define USUAL_LIMIT (16 * GIB)
enum { DRIVE_SHARE = 4 };

#define DRIVE_BLOCK (4 * KIB)
#define POLL_NS ((uint64_t)10 * 1000 * 1000)

/* ---- Measuring ---- */

/* False for anything but an entry's file. */
static bool examine(const folder_space *space, const char *name, victim *found) {
    os_info info;
    char *path = is_entry_name(name) ? path_join(space->folder->path, name) : NULL;
    bool is_file = path && os_path_info(path, &info) && info.kind == OS_REGULAR;
    free(path);
    if (!is_file)
        return false;
    *found = (victim){.bytes = round_up(info.size, DRIVE_BLOCK), .used_at = info.modified_ns};
    memcpy(found->name.text, name, strlen(name) + 1);
    return true;
}

/* Under the lock, a draft can only be that of a writer that was killed. */
static bool measure(void *context, const char *name, sluice_error *error) {
    folder_space *space = context;
    victim found;
    if (is_entry_draft_name(name))
        return folder_remove(space->folder, name, error);
    if (examine(space, name, &found)) {
        space->bytes += found.bytes;
        space->last_used_at = found.used_at > space->last_used_at ? found.used_at : space->last_used_at;
    }
    return true;
}

static bool settle_limit(folder_space *space, sluice_error *error) {
    space->limit = space->folder->limit;
    uint64_t free_bytes;
    if (space->limit != UINT64_MAX)
        return true;
    if (!os_free_space(space->folder->path, &free_bytes, error))
        return false;
    space->limit = min_u64(USUAL_LIMIT, free_bytes / DRIVE_SHARE + space->bytes / DRIVE_SHARE);
    space->drive_is_full = space->limit < USUAL_LIMIT;
    return true;
}

/* A holder may have been stopped, with Ctrl-Z say, so the wait has an end. */
static bool take_lock(folder_space *space, double patience, sluice_error *error) {
    space->lock = folder_open_file(space->folder, "lock", OS_CREATE_OR_KEEP, error);
    for (double deadline = os_seconds() + patience; space->lock; os_sleep(POLL_NS)) {
        if (os_lock_file(space->lock, false, error))
            return true;
        if (error->status != SLUICE_E_LIMIT || os_seconds() >= deadline)
            break;
    }
    return false;
}

bool space_claim(folder_space *space, prompt_folder *folder, double patience, sluice_error *error) {
    *space = (folder_space){.folder = folder};
    return os_make_private_folder(folder->path, error) && take_lock(space, patience, error) &&
           os_visit_folder(folder->path, measure, space, error) && settle_limit(space, error);
}

void space_release(folder_space *space) {
    os_close(space->lock);
}

/* ---- Evicting ---- */

static bool collect_victim(void *context, const char *name, sluice_error *error) {
    (void)error;
    folder_space *space = context;
    victim found, *victims = space->victims;
    if (!examine(space, name, &found))
        return true;
    if (space->victim_count == MAX_VICTIMS) {
        if (found.used_at >= victims->used_at)
            return true;
        memmove(victims, victims + 1, --space->victim_count * sizeof *victims);
    }
    size_t place = space->victim_count++;
    for (; place > 0 && victims[place - 1].used_at < found.used_at; place--)
        victims[place] = victims[place - 1];
    victims[place] = found;
    return true;
}

bool space_make_room(folder_space *space, uint64_t bytes, int64_t used_at, bool *fits, sluice_error *error) {
    bytes = round_up(bytes, DRIVE_BLOCK);
    while (!(*fits = range_fits(space->bytes, bytes, space->limit)) && bytes <= space->limit) {
        if (!space->victim_count && !os_visit_folder(space->folder->path, collect_victim, space, error))
            return false;
        if (!space->victim_count || space->victims[space->victim_count - 1].used_at >= used_at)
            break;
        const victim *oldest = &space->victims[--space->victim_count];
        if (!folder_remove(space->folder, oldest->name.text, error))
            return false;
        space->bytes = saturating_sub(space->bytes, oldest->bytes);
    }
    return true;
}

/* ---- Changing entries ---- */

static uint64_t bytes_on_drive(const folder_space *space, const entry *what) {
    return round_up(entry_file_bytes(space->folder->cache->layout, what->kind, what->end), DRIVE_BLOCK);
}

bool space_add(folder_space *space, const prompt_keys *keys, const entry *what, const kv_block *block,
               int64_t used_at, sluice_error *error) {
    double start = os_seconds();
    char *path = path_join(space->folder->path, what->name.text);
    file_draft draft;
    bool ok =
        (path || fail_memory(error)) && draft_open(&draft, path, error) &&
        draft_close(&draft, entry_save(draft.file, keys, what, space->folder->cache, block, error), error);
    free(path);
    if (!ok)
        return false;
    space_touch(space, what, used_at);
    space->bytes += bytes_on_drive(space, what);
    drive_note(space->folder, DRIVE_WRITE, bytes_on_drive(space, what), os_seconds() - start);
    return true;
}

void space_remove(folder_space *space, const entry *what) {
    victim found;
    if (!examine(space, what->name.text, &found) || !folder_remove(space->folder, what->name.text, NULL))
        return;
    space->bytes = saturating_sub(space->bytes, found.bytes);
    space->victim_count = 0; /* it may have been one */
}

/* An entry that cannot be touched only goes sooner. */
void space_touch(const folder_space *space, const entry *what, int64_t used_at) {
    char *path = path_join(space->folder->path, what->name.text);
    if (path)
        os_set_modified(path, used_at, NULL);
    free(path);
}
