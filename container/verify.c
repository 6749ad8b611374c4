/* Verifying a container, and mending it from a copy. */
#include <stdlib.h>
#include <string.h>

#include "container/container.h"
#include "container/integrity_scan.h"

/* Checksums show only that the bytes are as written. Opening the file shows that they are valid. */
static bool check_opens(const char *path, sluice_error *error) {
    container *file = container_open(path, error);
    bool opens = file != NULL;
    container_close(file);
    return opens;
}

bool sluice_verify(const char *path, const sluice_monitor *monitor, sluice_verdict *verdict,
                   sluice_error *error) {
    *verdict = (sluice_verdict){0};
    scanned_file file = {0};
    integrity_scan scan = {0};
    bool ok =
        scanned_file_open(path, OS_READ, &file, error) && catalog_read(file.handle, &scan.contents, error) &&
        integrity_scan_list(&scan, error) && integrity_scan_check(&scan, &file, monitor, error) &&
        integrity_scan_report(&scan, verdict, error) && (verdict->damage_count || check_opens(path, error));
    integrity_scan_free(&scan);
    scanned_file_close(&file);
    return ok;
}

void sluice_verdict_free(sluice_verdict *verdict) {
    free(verdict->damage);
    *verdict = (sluice_verdict){0};
}

typedef struct {
    scanned_file file, copy;
    integrity_scan scan;
} repair;

/* Fails with SLUICE_E_DAMAGED if `other` cannot show that it has the catalog's content. The tables hold the
 * checksums of all weights, so they identify a file that lost its superblock. */
static bool check_same_content(const catalog *contents, os_file *other, sluice_error *error) {
    superblock block;
    if (os_read(other, 0, &block, sizeof block, NULL)) {
        if (block.checksum == contents->block.checksum)
            return true;
        if (block.checksum == superblock_checksum(&block))
            return fail(error, SLUICE_E_DAMAGED, "%s has another identity", os_file_path(other));
    }
    for (piece_kind kind = PIECE_TENSOR; kind <= PIECE_SPARE; kind++) {
        const directory_entry *entry = find_entry(&contents->block, TABLE_FORMATS[kind].entry_kind);
        void *table = entry ? entry_read(other, entry, error) : NULL;
        if (entry && !table)
            return false;
        free(table);
    }
    return true;
}

/* Takes the catalog from the file if it can, and else from the copy. */
static bool find_catalog(repair *work, sluice_error *error) {
    os_file *file = work->file.handle, *copy = work->copy.handle, *other = copy;
    os_info file_info, copy_info;
    if (!os_file_info(file, &file_info, error) || !os_file_info(copy, &copy_info, error))
        return false;
    if (os_same_file(&file_info, &copy_info))
        return fail(error, SLUICE_E_ARGUMENT, "%s and %s are the same file; a repair needs another copy",
                    os_file_path(file), os_file_path(copy));
    if (!catalog_read(file, &work->scan.contents, error)) {
        catalog_free(&work->scan.contents);
        if (!catalog_read(copy, &work->scan.contents, error))
            return fail_in(error, "%s has no intact catalog, and its copy cannot serve", os_file_path(file));
        other = file;
    }
    if (check_same_content(&work->scan.contents, other, error))
        return true;
    if (error && error->status == SLUICE_E_DAMAGED)
        error_set(error, SLUICE_E_FORMAT,
                  "%s and %s are not copies of one container, or too damaged to tell; nothing was changed",
                  os_file_path(file), os_file_path(copy));
    return false;
}

static bool overwrite(const repair *work, const region *range, sweep_worker *worker) {
    for (uint64_t done = 0; done < range->size; done += SWEEP_CHUNK) {
        size_t size = min_u64(SWEEP_CHUNK, range->size - done);
        if (range->kind == REGION_PADDING)
            memset(worker->buffer, 0, size);
        else if (!os_read(work->copy.handle, range->offset + done, worker->buffer, size, &worker->error))
            return false;
        if (!os_write(work->file.handle, range->offset + done, worker->buffer, size, &worker->error))
            return false;
    }
    return true;
}

static bool mend_job(void *context, size_t index, sweep_worker *worker) {
    const repair *work = context;
    region *range = &work->scan.regions[index];
    if (range->health == HEALTH_INTACT)
        return true;
    region_health in_copy = HEALTH_INTACT;
    if (range->kind != REGION_PADDING && !region_check(range, &work->copy, worker, &in_copy))
        return false;
    range->repaired = in_copy == HEALTH_INTACT;
    return !range->repaired || overwrite(work, range, worker);
}

static bool recheck_job(void *context, size_t index, sweep_worker *worker) {
    const repair *work = context;
    region *range = &work->scan.regions[index];
    region_health health = HEALTH_WRONG;
    if (range->repaired && !region_check(range, &work->file, worker, &health))
        return false;
    range->repaired = health == HEALTH_INTACT;
    return true;
}

static bool mend(repair *work, const sluice_monitor *monitor, sluice_error *error) {
    sweep_plan plan = {.job = mend_job,
                       .context = work,
                       .job_count = work->scan.count,
                       .monitor = monitor,
                       .stage = "repairing"};
    for (size_t i = 0; i < work->scan.count; i++)
        if (work->scan.regions[i].health != HEALTH_INTACT)
            plan.total_bytes += work->scan.regions[i].size;
    if (!sweep_run(&plan, error) || !os_sync(work->file.handle, error))
        return false;
    plan.job = recheck_job;
    plan.stage = "checking the repair";
    return sweep_run(&plan, error);
}

static bool restore_size(repair *work, bool *resized, sluice_error *error) {
    uint64_t size = work->scan.contents.block.file_size;
    *resized = os_file_size(work->file.handle) != size;
    return !*resized || os_truncate(work->file.handle, size, error);
}

bool sluice_repair(const char *path, const char *copy, const sluice_monitor *monitor, sluice_verdict *verdict,
                   sluice_error *error) {
    *verdict = (sluice_verdict){0};
    repair work = {0};
    bool ok = scanned_file_open(path, OS_UPDATE, &work.file, error) &&
              scanned_file_open(copy, OS_READ, &work.copy, error) && find_catalog(&work, error) &&
              os_lock_file(work.file.handle, false, error) && integrity_scan_list(&work.scan, error) &&
              restore_size(&work, &verdict->resized, error) &&
              integrity_scan_check(&work.scan, &work.file, monitor, error) && mend(&work, monitor, error) &&
              integrity_scan_report(&work.scan, verdict, error);
    integrity_scan_free(&work.scan);
    scanned_file_close(&work.copy);
    scanned_file_close(&work.file);
    return ok;
}
