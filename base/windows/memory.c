/* Mappings, pages and how much memory there is. */
#include "base/windows/win32.h"

#include <psapi.h>

#include "base/size.h"

/* The alignment of reserved addresses, and of a view's offset in its file. */
#define GRANULARITY (64 * KIB)

size_t os_page_size(void) {
    return 4 * KIB;
}

/* ---- Mappings ---- */

bool os_map(os_file *file, uint64_t offset, uint64_t size, os_mapping *mapping, sluice_error *error) {
    *mapping = (os_mapping){0};
    if (size == 0)
        return true;
    size_t lead = offset % GRANULARITY;
    uint64_t from = offset - lead;
    HANDLE section = CreateFileMappingW(handle_of(file), NULL, PAGE_READONLY, 0, 0, NULL);
    uint8_t *start =
        section ? MapViewOfFile(section, FILE_MAP_READ, (DWORD)(from >> 32), (DWORD)from, lead + size) : NULL;
    int code = last_code();
    if (section)
        CloseHandle(section);
    if (!start)
        return fail_system(error, code, "cannot map %s of %s", size_format(size).text, file->path);
    *mapping = (os_mapping){start + lead, size, lead};
    return true;
}

void os_unmap(os_mapping *mapping) {
    if (!mapping || !mapping->data)
        return;
    UnmapViewOfFile(mapping->data - mapping->lead);
    *mapping = (os_mapping){0};
}

void os_advise(const void *data, size_t size, os_advice advice) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)data, size};
    if (size && (advice == OS_WILL_NEED || advice == OS_POPULATE))
        PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
    if (advice == OS_POPULATE)
        touch_pages(data, size);
    /* Unlocking pages that are not locked is the documented way to take them out of the working set. */
    if (advice == OS_DONT_NEED)
        os_unlock_memory(data, size);
}

/* ---- Pages ---- */

/* Large pages need a privilege and cannot be committed gradually, so `huge` only aligns. */
void *os_pages_reserve(size_t size, bool huge) {
    size_t alignment = huge ? 2 * MIB : GRANULARITY;
    if (size > PTRDIFF_MAX)
        return NULL;
    char *start = VirtualAlloc(NULL, size + alignment, MEM_RESERVE, PAGE_READWRITE);
    return start ? start + (round_up((uintptr_t)start, alignment) - (uintptr_t)start) : NULL;
}

bool os_pages_commit(void *data, size_t size) {
    return size == 0 || VirtualAlloc(data, size, MEM_COMMIT, PAGE_READWRITE);
}

void os_pages_discard(void *data, size_t size) {
    page_range pages = pages_inside(data, size);
    if (pages.size == 0)
        return;
    os_unlock_memory(pages.start, pages.size);
    VirtualFree(pages.start, pages.size, MEM_DECOMMIT);
}

void os_pages_free(void *data, size_t size) {
    (void)size;
    MEMORY_BASIC_INFORMATION region;
    if (data && VirtualQuery(data, &region, sizeof region))
        VirtualFree(region.AllocationBase, 0, MEM_RELEASE);
}

/* A process may lock a little less than its minimum working set, which starts at 200 KiB. */
static bool grow_working_set(size_t size) {
    SIZE_T least, most, growth = size + MIB;
    return GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
           SetProcessWorkingSetSize(GetCurrentProcess(), least + growth, most + growth);
}

bool os_lock_memory(const void *data, size_t size, sluice_error *error) {
    if (size == 0 || VirtualLock((void *)data, size))
        return true;
    if (last_code() == ERROR_WORKING_SET_QUOTA && grow_working_set(size) && VirtualLock((void *)data, size))
        return true;
    char words[256];
    os_error_words(last_code(), words, sizeof words);
    return fail(
        error, SLUICE_E_LIMIT,
        "Windows refuses to lock %s more: %s; close other programs, pin less, or give this account the "
        "right \"Increase a process working set\"",
        size_format(size).text, words);
}

void os_unlock_memory(const void *data, size_t size) {
    if (size)
        VirtualUnlock((void *)data, size);
}

/* ---- Amounts ---- */

static PROCESS_MEMORY_COUNTERS own_counters(void) {
    PROCESS_MEMORY_COUNTERS counters = {0};
    GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return counters;
}

static uint64_t job_limit(void) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION job = {0};
    QueryInformationJobObject(NULL, JobObjectExtendedLimitInformation, &job, sizeof job, NULL);
    DWORD limits = job.BasicLimitInformation.LimitFlags;
    return min_u64(limits & JOB_OBJECT_LIMIT_JOB_MEMORY ? job.JobMemoryLimit : UINT64_MAX,
                   limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY ? job.ProcessMemoryLimit : UINT64_MAX);
}

os_memory os_memory_now(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    GlobalMemoryStatusEx(&status);
    /* Windows never overcommits, so what can still be committed is a limit too. */
    uint64_t available = min_u64(status.ullAvailPhys, status.ullAvailPageFile), limit = job_limit();
    return (os_memory){min_u64(status.ullTotalPhys, limit),
                       min_u64(available, saturating_sub(limit, own_counters().PagefileUsage))};
}

/* The process heap is like that already. */
void os_heap_keep_small(void) {
}

void os_heap_trim(void) {
    HeapCompact(GetProcessHeap(), 0);
}

uint64_t os_resident_bytes(void) {
    return own_counters().WorkingSetSize;
}

uint64_t os_peak_resident_bytes(void) {
    return own_counters().PeakWorkingSetSize;
}

/* Windows counts hard faults only in a listing of every process, which is too slow to ask for. */
uint64_t os_major_faults(void) {
    return 0;
}

uint64_t os_major_faults_of_thread(void) {
    return 0;
}
