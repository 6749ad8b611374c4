#include "runtime/store/copies.h"

#include <string.h>

/* The initial estimate of each drive's speed: one read of 2 MB at 2 GB/s. */
static const double FIRST_BYTES = 2e6, FIRST_SECONDS = 1e-3;
/* The weight that earlier reads keep, after each new one, in the estimate of a drive's speed. */
static const double SPEED_DECAY = 0.97;

enum { MOST_GRAINS = 32 };

static bool check_mirror(const container *file, const char *path, os_info *checked, sluice_error *error) {
    container *mirror = container_open(path, error);
    if (!mirror)
        return false;
    bool same = container_identity(mirror) == container_identity(file) &&
                container_size(mirror) == container_size(file);
    *checked = container_file_info(mirror);
    container_close(mirror);
    return same || fail(error, SLUICE_E_FORMAT, "%s is not a copy of %s; copy that file again to mirror it",
                        path, container_path(file));
}

static bool open_direct(file_copy *copy, const char *path, const store_options *options,
                        sluice_error *error) {
    sluice_error refusal;
    copy->direct = os_open(path, OS_READ_DIRECT, &refusal);
    if (copy->direct)
        return true;
    if (refusal.status != SLUICE_E_UNSUPPORTED)
        return fail(error, refusal.status, "%s", refusal.message);
    if (options->io == SLUICE_IO_DIRECT)
        return fail(error, refusal.status, "%s; use --io buffered", refusal.message);
    note(options->monitor, "%s; reading through the page cache instead", refusal.message);
    return true;
}

/* Checking a large trunk takes long enough for another file to be renamed over it. */
static bool check_same_file(const file_copy *copy, const os_file *handle, sluice_error *error) {
    return !handle || os_same_file(&copy->checked, os_info_at_open(handle)) ||
           fail(error, SLUICE_E_DAMAGED, "%s was replaced while it was being opened; try again",
                os_file_path(handle));
}

/* The direct handle comes first: see OS_READ_BESIDE_DIRECT. */
static bool open_handles(file_copy *copy, const char *path, const store_options *options, copy_use use,
                         sluice_error *error) {
    if (use != COPIES_CACHED && !open_direct(copy, path, options, error))
        return false;
    bool streams = copy->direct && use == COPIES_STREAMED_DIRECT;
    copy->handle = os_open(path, streams ? OS_READ_BESIDE_DIRECT : OS_READ, error);
    return copy->handle && check_same_file(copy, copy->handle, error) &&
           check_same_file(copy, copy->direct, error);
}

bool copies_open(copy_set *copies, const container *file, const store_options *options, copy_use use,
                 sluice_error *error) {
    if (options->mirror_count >= MAX_COPIES)
        return fail(error, SLUICE_E_ARGUMENT, "%zu mirrors are too many; the limit is %d",
                    options->mirror_count, MAX_COPIES - 1);
    for (size_t i = 0; i <= options->mirror_count; i++) {
        const char *path = i == 0 ? container_path(file) : options->mirrors[i - 1];
        os_info checked = container_file_info(file);
        if (i > 0 && !check_mirror(file, path, &checked, error))
            return false;
        file_copy *copy = &copies->each[copies->count++];
        *copy = (file_copy){.checked = checked, .bytes = FIRST_BYTES, .seconds = FIRST_SECONDS};
        if (!open_handles(copy, path, options, use, error))
            return false;
    }
    return true;
}

void copies_close(copy_set *copies) {
    for (unsigned i = 0; i < copies->count; i++) {
        os_close(copies->each[i].handle);
        os_close(copies->each[i].fallback);
        os_close(copies->each[i].direct);
    }
}

unsigned copies_choose(const copy_set *copies, copy_mask excluded, uint64_t size) {
    unsigned best = NO_COPY;
    double soonest = 0;
    for (unsigned i = 0; i < copies->count; i++) {
        const file_copy *copy = &copies->each[i];
        double seconds = (double)(copy->queued + size) * copy->seconds / copy->bytes;
        if (!(excluded >> i & 1) && (best == NO_COPY || seconds < soonest)) {
            best = i;
            soonest = seconds;
        }
    }
    return best;
}

void copies_divide(const copy_set *copies, uint64_t size, uint64_t shares[MAX_COPIES]) {
    copy_set planned = *copies;
    uint64_t grain = max_u64(LEAST_READ, round_up(size / MOST_GRAINS, READ_GRAIN));
    unsigned last = 0;
    memset(shares, 0, MAX_COPIES * sizeof *shares);
    for (uint64_t i = 0; i < max_u64(size / grain, 1); i++) {
        unsigned copy = copies_choose(&planned, 0, grain);
        planned.each[copy].queued += grain;
        shares[copy] += size < grain ? 0 : grain;
        last = (unsigned)max_u64(last, copy);
    }
    shares[last] += size % grain;
}

os_file *copy_file(const file_copy *copy) {
    return copy->fallback ? copy->fallback : copy->direct ? copy->direct : copy->handle;
}

bool copy_fall_back(file_copy *copy, sluice_error *error) {
    if (!copy->fallback)
        copy->fallback = os_open(os_file_path(copy->handle), OS_READ, error);
    return copy->fallback;
}

void copies_start_read(copy_set *copies, unsigned copy, uint64_t size) {
    uint64_t now = os_now_ns();
    if (!copies->queued)
        copies->busy_since_ns = now;
    if (!copies->each[copy].queued)
        copies->each[copy].since_ns = now;
    copies->queued += size;
    copies->each[copy].queued += size;
}

void copies_end_read(copy_set *copies, unsigned copy, uint64_t size, bool timed) {
    uint64_t now = os_now_ns();
    file_copy *source = &copies->each[copy];
    if (timed) {
        source->bytes = source->bytes * SPEED_DECAY + (double)size;
        source->seconds = source->seconds * SPEED_DECAY + (double)(now - source->since_ns + 1) * 1e-9;
    }
    source->since_ns = now;
    source->queued -= size;
    copies->queued -= size;
    copies->bytes_read += size;
    if (!copies->queued)
        copies->busy_ns += now - copies->busy_since_ns;
}

double copies_speed(const copy_set *copies) {
    double speed = 0;
    for (unsigned i = 0; i < copies->count; i++)
        speed += copies->each[i].bytes / copies->each[i].seconds;
    return speed;
}

double copies_busy_seconds(const copy_set *copies) {
    return (double)(copies->busy_ns + (copies->queued ? os_now_ns() - copies->busy_since_ns : 0)) * 1e-9;
}
