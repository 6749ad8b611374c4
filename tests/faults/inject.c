#include "tests/support/test.h"

#include "tests/faults/inject.h"

#include <errno.h>
#include <jansson.h>

#include "base/hash.h"
#include "base/system.h"
#include "tests/faults/workbench.h"

enum { PATIENCE_SECONDS = 60 };

static _Atomic call_kind armed_kind = CALL_KINDS;
static atomic_long armed_nth, calls, held, seconds_since_arming;
static atomic_bool armed_lasting;

static bool strikes(call_kind kind) {
    if (kind != armed_kind)
        return false;
    long nth = armed_nth, call = ++calls;
    return nth && (call == nth || (armed_lasting && call > nth));
}

void inject_arm(fault planned) {
    calls = seconds_since_arming = 0;
    armed_nth = planned.nth;
    armed_lasting = planned.lasting;
    armed_kind = planned.kind;
}

long inject_disarm(void) {
    armed_kind = CALL_KINDS;
    return calls;
}

long inject_held(void) {
    return held;
}

static void *hold(void *resource) {
    held += resource != NULL;
    return resource;
}

/* ---- Memory ---- */

WRAPPER(void *, malloc, size_t size) {
    return strikes(CALL_ALLOCATE) ? NULL : hold(__real_malloc(size));
}

WRAPPER(void *, calloc, size_t count, size_t size) {
    return strikes(CALL_ALLOCATE) ? NULL : hold(__real_calloc(count, size));
}

WRAPPER(void *, realloc, void *old, size_t size) {
    if (strikes(CALL_ALLOCATE))
        return NULL;
    return old ? __real_realloc(old, size) : hold(__real_realloc(NULL, size));
}

WRAPPER(void, free, void *data) {
    held -= data != NULL;
    __real_free(data);
}

/* The C library allocates the result, and the caller frees it. */
WRAPPER(char *, realpath, const char *path, char *resolved) {
    return hold(__real_realpath(path, resolved));
}

static _Thread_local bool in_json_parser;

static void *json_allocate(size_t size) {
    return !in_json_parser && strikes(CALL_JSON) ? NULL : hold(__real_malloc(size));
}

/* A parse fails as a whole: Jansson overruns its token buffer if that cannot grow at a closing quote. */
WRAPPER(json_t *, json_load_callback, json_load_callback_t read, void *context, size_t flags,
        json_error_t *error) {
    if (strikes(CALL_JSON)) {
        errno = ENOMEM;
        return NULL;
    }
    in_json_parser = true;
    json_t *value = __real_json_load_callback(read, context, flags, error);
    in_json_parser = false;
    return value;
}

WRAPPER(hash_stream *, hash_stream_new, void) {
    return strikes(CALL_ALLOCATE) ? NULL : hold(__real_hash_stream_new());
}

WRAPPER(void, hash_stream_free, hash_stream *stream) {
    held -= stream != NULL;
    __real_hash_stream_free(stream);
}

WRAPPER(void *, os_pages_reserve, size_t size, bool huge) {
    return strikes(CALL_ALLOCATE) ? NULL : hold(__real_os_pages_reserve(size, huge));
}

WRAPPER(bool, os_pages_commit, void *data, size_t size) {
    return !strikes(CALL_ALLOCATE) && __real_os_pages_commit(data, size);
}

WRAPPER(void, os_pages_free, void *data, size_t size) {
    held -= data != NULL;
    __real_os_pages_free(data, size);
}

/* ---- Opening ---- */

WRAPPER(int, system_open, const char *path, os_open_mode mode, system_handle *handle) {
    /* A direct read would wait for the drive. */
    int code = strikes(CALL_OPEN) ? EMFILE
                                  : __real_system_open(path, mode == OS_READ_DIRECT ? OS_READ : mode, handle);
    held += !code;
    return code;
}

WRAPPER(void, system_close, os_file *file) {
    held--;
    __real_system_close(file);
}

WRAPPER(bool, os_file_info, os_file *file, os_info *info, sluice_error *error) {
    return strikes(CALL_OPEN) ? fail_system(error, EIO, "cannot examine %s", file->path)
                              : __real_os_file_info(file, info, error);
}

WRAPPER(int, system_lock, os_file *file, bool wait, bool *taken) {
    return strikes(CALL_OPEN) ? EIO : __real_system_lock(file, wait, taken);
}

WRAPPER(bool, os_map, os_file *file, uint64_t offset, uint64_t size, os_mapping *mapping,
        sluice_error *error) {
    *mapping = (os_mapping){0};
    if (strikes(CALL_OPEN))
        return fail_system(error, ENOMEM, "cannot map %s", file->path);
    bool mapped = __real_os_map(file, offset, size, mapping, error);
    held += mapping->data != NULL;
    return mapped;
}

WRAPPER(void, os_unmap, os_mapping *mapping) {
    held -= mapping && mapping->data;
    __real_os_unmap(mapping);
}

/* ---- Reading: a failure leaves rubbish in the buffer, where it can ---- */

static int fail_read(void *data, size_t *count, int code) {
    memset(data, 0xA5, *count);
    *count = 0;
    return code;
}

static atomic_bool faltering;

void inject_faltering(bool on) {
    faltering = on;
}

/* Spoils a read that the system has just made, and returns its new code. */
static int spoil_read(int code, void *data, size_t *count) {
    static _Thread_local unsigned turns;
    unsigned turn = faltering ? turns++ % 3 : 2;
    if (strikes(CALL_READ))
        return fail_read(data, count, EIO);
    if (turn == 0)
        return fail_read(data, count, EINTR);
    if (turn == 1 && *count > 1)
        ((uint8_t *)data)[ *count /= 2] ^= 0xFF;
    return code;
}

WRAPPER(int, system_read, os_file *file, uint64_t offset, void *data, size_t size, size_t *count) {
    return spoil_read(__real_system_read(file, offset, data, size, count), data, count);
}

WRAPPER(int, system_read_next, os_file *file, void *data, size_t size, size_t *count) {
    return strikes(CALL_READ) ? EIO : __real_system_read_next(file, data, size, count);
}

/* Only the system's own queue calls this from another file. */
WRAPPER(bool, read_advance, os_request *rest, int code, size_t count, os_completion *completion) {
    code = spoil_read(code, rest->data, &count);
    return __real_read_advance(rest, code, count, completion);
}

/* ---- Writing: a failure leaves half of the bytes written ---- */

WRAPPER(int, system_write, os_file *file, uint64_t offset, const void *data, size_t size, size_t *count) {
    bool struck = strikes(CALL_WRITE);
    int code = __real_system_write(file, offset, data, struck ? size / 2 : size, count);
    return struck ? ENOSPC : code;
}

WRAPPER(int, system_claim_space, os_file *file, uint64_t size) {
    (void)file, (void)size;
    return strikes(CALL_WRITE) ? ENOSPC : 0;
}

WRAPPER(bool, os_truncate, os_file *file, uint64_t size, sluice_error *error) {
    return strikes(CALL_WRITE) ? fail_system(error, EIO, "cannot set the size of %s", file->path)
                               : has_size(file, size) || __real_os_truncate(file, size, error);
}

WRAPPER(int, system_make_folder, const char *path) {
    return strikes(CALL_WRITE) ? ENOSPC : __real_system_make_folder(path);
}

WRAPPER(bool, os_sync, os_file *file, sluice_error *error) {
    return !strikes(CALL_SYNC) || fail_system(error, EIO, "cannot flush %s", file->path);
}

static int fail_with(int code) {
    errno = code;
    return -1;
}

/* Of a folder. */
WRAPPER(int, fsync, int descriptor) {
    (void)descriptor;
    return strikes(CALL_SYNC) ? fail_with(EIO) : 0;
}

WRAPPER(int, rename, const char *from, const char *to) {
    return strikes(CALL_RENAME) ? fail_with(EIO) : __real_rename(from, to);
}

WRAPPER(int, posix_rename_new, const char *from, const char *to) {
    return strikes(CALL_RENAME) ? fail_with(EIO) : __real_posix_rename_new(from, to);
}

/* ---- Hangs ---- */

/* Counts its own sleeps, so that a suspended process is not taken for a hung one. */
static void watch(void *context) {
    (void)context;
    while (++seconds_since_arming < PATIENCE_SECONDS)
        os_sleep(NS_PER_SECOND);
    fprintf(stderr, "hung after failing call %ld\n", (long)armed_nth);
    _Exit(1);
}

void inject_start(void) {
    json_set_alloc_funcs(json_allocate, __wrap_free);
    if (!os_thread_start(watch, NULL, NULL))
        abort();
}
