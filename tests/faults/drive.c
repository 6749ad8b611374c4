#include "tests/support/test.h"

#include "tests/faults/drive.h"

#include "base/system.h"
#include "tests/faults/workbench.h"

enum { SECTOR = 512, MAX_FILES = 32, PATH_SIZE = 512 };

typedef enum { LINK, UNLINK, RENAME, SYNC_FOLDER, WRITE, RESIZE, SYNC } event_kind;

typedef struct {
    event_kind kind;
    int file;           /* numbered in order of creation */
    int name, old_name; /* indexes into `paths` */
    uint64_t offset;    /* or the new size */
    byte_buffer bytes;
} event;

/* The file that each name leads to, or 0. */
typedef struct {
    int files[MAX_FILES];
} folder;

static struct {
    bool recording;
    event *events;
    size_t count, capacity;
    char paths[MAX_FILES][PATH_SIZE];
    int name_count, file_count;
    folder now;
} drive;

/* ---- Recording ---- */

static int name_of(const char *path) {
    for (int name = 0; name < drive.name_count; name++)
        if (strcmp(drive.paths[name], path) == 0)
            return name;
    assert_true(drive.name_count < MAX_FILES && string_starts_with(path, bench_folder()));
    snprintf(drive.paths[drive.name_count], PATH_SIZE, "%s", path);
    return drive.name_count++;
}

static int file_at(const char *path) {
    return drive.now.files[name_of(path)];
}

static void change_names(folder *names, const event *change) {
    if (change->kind == RENAME)
        names->files[change->old_name] = 0;
    if (change->kind < SYNC_FOLDER)
        names->files[change->name] = change->file;
}

static void record(event happened) {
    assert_true(ARRAY_RESERVE(drive.events, drive.capacity, drive.count + 1));
    drive.events[drive.count++] = happened;
    change_names(&drive.now, &happened);
}

static void record_creation(const char *path) {
    assert_true(++drive.file_count < MAX_FILES);
    record((event){.kind = LINK, .file = drive.file_count, .name = name_of(path)});
}

static void record_write(const char *path, uint64_t offset, const void *data, size_t size) {
    event write = {.kind = WRITE, .file = file_at(path), .offset = offset};
    buffer_append(&write.bytes, data, size);
    record(write);
}

WRAPPER(int, system_open, const char *path, os_open_mode mode, system_handle *handle) {
    if (drive.recording && (mode == OS_CREATE || mode == OS_CREATE_OR_KEEP) && !file_at(path))
        record_creation(path);
    else if (drive.recording && mode == OS_CREATE)
        record((event){.kind = RESIZE, .file = file_at(path)});
    /* Nothing needs to reach the real drive. */
    return __real_system_open(path, mode == OS_READ_DIRECT ? OS_READ : mode, handle);
}

WRAPPER(int, system_write, os_file *file, uint64_t offset, const void *data, size_t size, size_t *count) {
    int code = __real_system_write(file, offset, data, size, count);
    if (drive.recording)
        record_write(file->path, offset, data, *count);
    return code;
}

WRAPPER(bool, os_truncate, os_file *file, uint64_t size, sluice_error *error) {
    if (drive.recording)
        record((event){.kind = RESIZE, .file = file_at(file->path), .offset = size});
    return has_size(file, size) || __real_os_truncate(file, size, error);
}

/* The file then grows through os_truncate. */
WRAPPER(int, system_claim_space, os_file *file, uint64_t size) {
    (void)file, (void)size;
    return 0;
}

WRAPPER(bool, os_sync, os_file *file, sluice_error *error) {
    (void)error;
    if (drive.recording)
        record((event){.kind = SYNC, .file = file_at(file->path)});
    return true;
}

/* Only a folder is synced this way. */
WRAPPER(int, fsync, int descriptor) {
    (void)descriptor;
    if (drive.recording)
        record((event){.kind = SYNC_FOLDER});
    return 0;
}

WRAPPER(int, rename, const char *from, const char *to) {
    if (drive.recording)
        record(
            (event){.kind = RENAME, .file = file_at(from), .name = name_of(to), .old_name = name_of(from)});
    return __real_rename(from, to);
}

WRAPPER(int, posix_rename_new, const char *from, const char *to) {
    int result = __real_posix_rename_new(from, to);
    if (drive.recording && result == 0)
        record(
            (event){.kind = RENAME, .file = file_at(from), .name = name_of(to), .old_name = name_of(from)});
    return result;
}

WRAPPER(int, remove, const char *path) {
    if (drive.recording)
        record((event){.kind = UNLINK, .name = name_of(path)});
    return __real_remove(path);
}

static void forget_from(size_t moment) {
    while (drive.count > moment)
        buffer_free(&drive.events[--drive.count].bytes);
}

static void record_as_stored(void *context, const char *path) {
    (void)context;
    record_creation(path);
    record((event){.kind = WRITE, .file = file_at(path), .bytes = contents_of(path)});
    record((event){.kind = SYNC, .file = file_at(path)});
}

void drive_settle(void) {
    forget_from(0);
    drive.name_count = drive.file_count = 0;
    drive.now = (folder){0};
    bench_visit(record_as_stored, NULL);
    record((event){.kind = SYNC_FOLDER});
}

/* ---- Crashing ---- */

static bool was_synced(size_t index) {
    const event *change = &drive.events[index];
    for (const event *later = change + 1; later < drive.events + drive.count; later++)
        if (change->kind < SYNC_FOLDER ? later->kind == SYNC_FOLDER
                                       : later->kind == SYNC && later->file == change->file)
            return true;
    return false;
}

static void grow(byte_buffer *contents, uint64_t size) {
    size_t more = saturating_sub(size, contents->size);
    char *room = buffer_extend(contents, more);
    assert_non_null(room);
    memset(room, 0, more);
}

static void replay_write(byte_buffer *contents, const event *write, double survival, random_state *chance) {
    uint64_t end = write->offset + write->bytes.size;
    for (uint64_t at = write->offset, size; at < end; at += size) {
        size = min_u64(SECTOR - at % SECTOR, end - at);
        if (random_unit(chance) >= survival)
            continue;
        grow(contents, at + size);
        memcpy(contents->data + at, write->bytes.data + (at - write->offset), size);
    }
}

/* Each change that was not synced survives with this probability. */
static void rebuild_folder(double survival, random_state *chance) {
    byte_buffer contents[MAX_FILES] = {0};
    drive.now = (folder){0};
    for (size_t i = 0; i < drive.count; i++) {
        const event *change = &drive.events[i];
        bool synced = was_synced(i);
        if (!synced && random_unit(chance) >= survival)
            continue;
        change_names(&drive.now, change);
        if (change->kind == WRITE)
            replay_write(&contents[change->file], change, synced || random_below(chance, 2) ? 1 : survival,
                         chance);
        if (change->kind == RESIZE) {
            buffer_truncate(&contents[change->file], change->offset);
            grow(&contents[change->file], change->offset);
        }
    }
    bench_clear();
    for (int name = 0; name < drive.name_count; name++)
        if (drive.now.files[name])
            put_contents(drive.paths[name], &contents[drive.now.files[name]]);
    for (int file = 0; file < MAX_FILES; file++)
        buffer_free(&contents[file]);
}

/* Most events are plain writes, but what goes wrong does so next to the others. */
static size_t choose_moment(size_t start, random_state *chance) {
    bool anywhere = random_below(chance, 3) == 0;
    for (;;) {
        size_t index = start + random_below(chance, drive.count - start);
        if (anywhere || drive.events[index].kind != WRITE)
            return index + random_below(chance, 2);
    }
}

bool drive_crash_during(void (*work)(void), crash_kind kind, random_state *chance) {
    size_t start = drive.count;
    drive.recording = true;
    work();
    drive.recording = false;
    size_t moment = choose_moment(start, chance);
    bool finished = moment == drive.count;
    if (!finished && drive.events[moment].kind == WRITE) {
        byte_buffer *torn = &drive.events[moment++].bytes;
        buffer_truncate(torn, random_below(chance, torn->size));
    }
    forget_from(moment);
    static const double SURVIVAL[] = {0, 0.5, 0.5, 0.9};
    rebuild_folder(kind == CRASH_KILL ? 1 : SURVIVAL[random_below(chance, COUNT_OF(SURVIVAL))], chance);
    if (kind == CRASH_POWER_CUT)
        drive_settle();
    return finished;
}
