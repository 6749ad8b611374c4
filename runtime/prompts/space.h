/* Keeping the folder within its size. An entry's time of modification says when it was last of use, and the
 * oldest go first. One writer at a time, of any process, holds the folder's lock. */
#ifndef RUNTIME_PROMPTS_SPACE_H
#define RUNTIME_PROMPTS_SPACE_H

#include "runtime/prompts/folder.h"

enum { MAX_VICTIMS = 64 };

typedef struct {
    entry_name name;
    uint64_t bytes;
    int64_t used_at;
} victim;

typedef struct {
    prompt_folder *folder;
    os_file *lock;
    uint64_t bytes, limit;
    bool drive_is_full; /* enough to lower a limit that was left open */
    int64_t last_used_at;
    victim victims[MAX_VICTIMS]; /* the oldest last */
    size_t victim_count;
} folder_space;

/* Makes the folder if need be, takes its lock, and measures it. A lock that stays taken for `patience`
 * seconds is SLUICE_E_LIMIT. Release it even after a failure. */
bool space_claim(folder_space *space, prompt_folder *folder, double patience, sluice_error *error);
void space_release(folder_space *space);

/* Removes entries that were last used before `used_at`, until a file of so many bytes would fit. */
bool space_make_room(folder_space *space, uint64_t bytes, int64_t used_at, bool *fits, sluice_error *error);

/* Readers see the whole entry or none. */
bool space_add(folder_space *space, const prompt_keys *keys, const entry *what, const kv_block *block,
               int64_t used_at, sluice_error *error);
void space_remove(folder_space *space, const entry *what);
void space_touch(const folder_space *space, const entry *what, int64_t used_at);

#endif
