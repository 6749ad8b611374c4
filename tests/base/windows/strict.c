#include "tests/base/windows/strict.h"

#include <stdlib.h>
#include <string.h>

#include "base/windows/win32.h"

#include <winternl.h>

/* Windows functions are called through pointers named __imp_NAME, so those are what the linker wraps. */
#define REPLACE(name, replacement) __typeof__(name) *const __wrap___imp_##name = (replacement)

extern __typeof__(ReadFile) *__real___imp_ReadFile;

static SRWLOCK lock = SRWLOCK_INIT; /* guards every variable of this file */

static BOOL refuse(DWORD code) {
    SetLastError(code);
    return FALSE;
}

/* ---- What a handle is ---- */

enum { REMEMBERED_HANDLES = 256 };

extern __typeof__(CloseHandle) *__real___imp_CloseHandle;

typedef struct {
    HANDLE file;
    uint64_t identity;
    bool is_unbuffered;
} handle_facts;

/* Asking Wine takes several times as long as a small read. */
static handle_facts remembered[REMEMBERED_HANDLES];

static handle_facts *place_of(HANDLE file) {
    return &remembered[(uintptr_t)file / 4 % REMEMBERED_HANDLES];
}

static handle_facts facts_of(HANDLE file) {
    AcquireSRWLockExclusive(&lock);
    if (place_of(file)->file != file) {
        BY_HANDLE_FILE_INFORMATION info = {0};
        IO_STATUS_BLOCK status;
        ULONG mode = 0;
        GetFileInformationByHandle(file, &info);
        NtQueryInformationFile(file, &status, &mode, sizeof mode, FileModeInformation);
        *place_of(file) = (handle_facts){file, (uint64_t)info.nFileIndexHigh << 32 | info.nFileIndexLow,
                                         mode & FILE_NO_INTERMEDIATE_BUFFERING};
    }
    handle_facts facts = *place_of(file);
    ReleaseSRWLockExclusive(&lock);
    return facts;
}

static BOOL WINAPI strict_close(HANDLE handle) {
    AcquireSRWLockExclusive(&lock);
    if (place_of(handle)->file == handle)
        place_of(handle)->file = NULL;
    ReleaseSRWLockExclusive(&lock);
    return __real___imp_CloseHandle(handle);
}

REPLACE(CloseHandle, strict_close);

/* ---- Files that have been mapped or cached ---- */

enum { MAX_CACHED_FILES = 256 };

extern __typeof__(CreateFileMappingW) *__real___imp_CreateFileMappingW;

static uint64_t cached_files[MAX_CACHED_FILES]; /* the latest */
static size_t cached_count;
static unsigned serial_reads;

static bool is_cached(uint64_t identity) {
    for (size_t i = 0; i < min_u64(cached_count, MAX_CACHED_FILES); i++)
        if (cached_files[i] == identity)
            return true;
    return false;
}

static void remember_as_cached(HANDLE file) {
    uint64_t identity = facts_of(file).identity;
    AcquireSRWLockExclusive(&lock);
    if (!is_cached(identity))
        cached_files[cached_count++ % MAX_CACHED_FILES] = identity;
    ReleaseSRWLockExclusive(&lock);
}

static void count_if_serial(HANDLE file) {
    uint64_t identity = facts_of(file).identity;
    AcquireSRWLockExclusive(&lock);
    if (is_cached(identity) && !serial_reads++)
        fputs("strict.c: Windows would serve these reads one at a time\n", stderr);
    ReleaseSRWLockExclusive(&lock);
}

unsigned strict_take_serial_reads(void) {
    AcquireSRWLockExclusive(&lock);
    unsigned count = serial_reads;
    cached_count = serial_reads = 0;
    ReleaseSRWLockExclusive(&lock);
    return count;
}

static HANDLE WINAPI strict_map(HANDLE file, SECURITY_ATTRIBUTES *security, DWORD protection, DWORD high,
                                DWORD low, const wchar_t *name) {
    remember_as_cached(file);
    return __real___imp_CreateFileMappingW(file, security, protection, high, low, name);
}

REPLACE(CreateFileMappingW, strict_map);

/* ---- Reads ---- */

enum { SECTOR = 4096, MAX_LATE_READS = 4096 };

typedef struct {
    HANDLE file;
    void *data;
    DWORD size;
    OVERLAPPED *operation;
} late_read;

static late_read late_reads[MAX_LATE_READS];
static size_t late_count;
static CONDITION_VARIABLE read_came = CONDITION_VARIABLE_INIT;
static HANDLE drive_thread;

static DWORD WINAPI run_drive(void *unused) {
    (void)unused;
    AcquireSRWLockExclusive(&lock);
    for (;;) {
        while (!late_count)
            SleepConditionVariableSRW(&read_came, &lock, INFINITE, 0);
        bool more_may_come = !late_reads[0].operation->hEvent; /* else its caller is waiting */
        ReleaseSRWLockExclusive(&lock);
        if (more_may_come)
            Sleep(1);
        AcquireSRWLockExclusive(&lock);
        while (late_count) {
            late_read read = late_reads[--late_count];
            /* The caller was told that it is pending, and would wait for ever. */
            if (!__real___imp_ReadFile(read.file, read.data, read.size, NULL, read.operation) &&
                GetLastError() != ERROR_IO_PENDING) {
                fprintf(stderr, "strict.c: a late read failed with error %d\n", last_code());
                abort();
            }
        }
    }
}

static BOOL WINAPI strict_read(HANDLE file, void *data, DWORD size, DWORD *count, OVERLAPPED *operation) {
    bool unbuffered = operation && facts_of(file).is_unbuffered;
    if (operation && !unbuffered)
        remember_as_cached(file);
    if (unbuffered && !operation->hEvent)
        count_if_serial(file);
    /* A cached read that is waited for at once may well end at once. */
    if (!operation || (operation->hEvent && !unbuffered))
        return __real___imp_ReadFile(file, data, size, count, operation);
    if (unbuffered && (operation->Offset | size | (uintptr_t)data) % SECTOR)
        return refuse(ERROR_INVALID_PARAMETER);
    LARGE_INTEGER end;
    if (GetFileSizeEx(file, &end) &&
        ((LONGLONG)operation->OffsetHigh << 32 | operation->Offset) >= end.QuadPart)
        return refuse(ERROR_HANDLE_EOF);

    memset(data, 0xDB, size);
    operation->Internal = STATUS_PENDING;
    AcquireSRWLockExclusive(&lock);
    if (!drive_thread)
        drive_thread = CreateThread(NULL, 0, run_drive, NULL, 0, NULL);
    bool room = late_count < MAX_LATE_READS;
    if (room)
        late_reads[late_count++] = (late_read){file, data, size, operation};
    ReleaseSRWLockExclusive(&lock);
    WakeConditionVariable(&read_came);
    return refuse(room ? ERROR_IO_PENDING : ERROR_INVALID_USER_BUFFER);
}

REPLACE(ReadFile, strict_read);

/* ---- Locked memory ---- */

enum { QUOTA_OVERHEAD = 32 << 10, MAX_LOCKED_RANGES = 1 << 16 };

uint64_t strict_working_set_ceiling = 4 * GIB;
static SIZE_T least_working_set = 200 * KIB, most_working_set = 1380 * KIB;
static page_range locked_ranges[MAX_LOCKED_RANGES]; /* none overlaps another */
static size_t locked_count;

uint64_t strict_locked_bytes(void) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < locked_count; i++)
        bytes += locked_ranges[i].size;
    return bytes;
}

static void add_range(char *start, const char *end) {
    if (locked_count == MAX_LOCKED_RANGES)
        abort();
    if (start < end)
        locked_ranges[locked_count++] = (page_range){start, (size_t)(end - start)};
}

static void remove_range(page_range removed) {
    for (size_t i = locked_count; i-- > 0;) {
        page_range old = locked_ranges[i];
        if (old.start >= removed.start + removed.size || removed.start >= old.start + old.size)
            continue;
        locked_ranges[i] = locked_ranges[--locked_count];
        add_range(old.start, removed.start);
        add_range(removed.start + removed.size, old.start + old.size);
    }
}

static BOOL WINAPI strict_lock(void *data, SIZE_T size) {
    page_range pages = pages_around(data, size);
    AcquireSRWLockExclusive(&lock);
    remove_range(pages);
    bool fits = strict_locked_bytes() + pages.size + QUOTA_OVERHEAD <= least_working_set;
    if (fits)
        add_range(pages.start, pages.start + pages.size);
    ReleaseSRWLockExclusive(&lock);
    return fits || refuse(ERROR_WORKING_SET_QUOTA);
}

static BOOL WINAPI strict_unlock(void *data, SIZE_T size) {
    AcquireSRWLockExclusive(&lock);
    remove_range(pages_around(data, size));
    ReleaseSRWLockExclusive(&lock);
    return TRUE;
}

static BOOL WINAPI strict_get_working_set(HANDLE process, SIZE_T *least, SIZE_T *most) {
    (void)process;
    AcquireSRWLockExclusive(&lock);
    *least = least_working_set;
    *most = most_working_set;
    ReleaseSRWLockExclusive(&lock);
    return TRUE;
}

static BOOL WINAPI strict_set_working_set(HANDLE process, SIZE_T least, SIZE_T most) {
    (void)process;
    if (least > most || least > strict_working_set_ceiling)
        return refuse(least > most ? ERROR_INVALID_PARAMETER : ERROR_NO_SYSTEM_RESOURCES);
    AcquireSRWLockExclusive(&lock);
    least_working_set = least;
    most_working_set = most;
    ReleaseSRWLockExclusive(&lock);
    return TRUE;
}

REPLACE(VirtualLock, strict_lock);
REPLACE(VirtualUnlock, strict_unlock);
REPLACE(GetProcessWorkingSetSize, strict_get_working_set);
REPLACE(SetProcessWorkingSetSize, strict_set_working_set);
