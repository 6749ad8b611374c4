/* The prompt cache's folder, and what its drive has been seen to cost. Any thread may use it. */
#ifndef RUNTIME_PROMPTS_FOLDER_H
#define RUNTIME_PROMPTS_FOLDER_H

#include "runtime/prompts/entry.h"

typedef enum { DRIVE_READ, DRIVE_WRITE, DRIVE_DIRECTIONS } drive_direction;

/* Sums that fade with time. */
typedef struct {
    double bytes, seconds, as_of;
} drive_record;

typedef struct {
    char *path;
    uint64_t limit; /* on its bytes; UINT64_MAX leaves that to the drive's free space */
    kv_cache *cache;
    os_mutex *lock; /* for the records */
    drive_record records[DRIVE_DIRECTIONS];
} prompt_folder;

/* It lies inside `parent`, or with NULL in the user's cache folder. This does not touch the disk. Close it
 * even after a failure. */
bool prompt_folder_open(prompt_folder *folder, const char *parent, uint64_t limit, kv_cache *cache,
                        sluice_error *error);
void prompt_folder_close(prompt_folder *folder);

os_file *folder_open_file(const prompt_folder *folder, const char *name, os_open_mode mode,
                          sluice_error *error);
bool folder_remove(const prompt_folder *folder, const char *name, sluice_error *error);

/* After one file. */
void drive_note(prompt_folder *folder, drive_direction direction, uint64_t bytes, double seconds);
double drive_seconds(prompt_folder *folder, drive_direction direction, uint64_t bytes, uint64_t files);
/* For writing them, and reading them once. */
double drive_round_trip(prompt_folder *folder, uint64_t bytes, uint64_t files);

#endif
