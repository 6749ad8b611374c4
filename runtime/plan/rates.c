#include "runtime/plan/rates.h"

#include "base/buffer.h"
#include "base/checked.h"
#include "base/os.h"
#include "base/prefetch.h"
#include "base/random.h"

#include <stdlib.h>
#include <string.h>

/* Large enough to miss every CPU cache, including cached page tables: 256 MiB read a third faster on Zen 3.
 */
#define MEMORY_BYTES GIB
static const double MEMORY_SECONDS = 0.2, DISK_SECONDS = 0.5;
enum { STREAMS = 4, MAX_READERS = 256 };

#define USUAL_BLOCK (2 * MIB)
#define MAX_BLOCK (8 * MIB)
#define BLOCK_GRAIN (64 * KIB)
#define LANDING_BYTES (128 * MIB) /* reads go to memory outside the CPU's caches, as with slots */
#define SCRATCH_BYTES (256 * MIB)

typedef struct {
    uint8_t *data;
    size_t size;
    _Atomic uint32_t *unready; /* readers that have yet to touch their share */
    double rate;
} memory_reader;

/* Reading one byte fetches its whole cache line. A core fetches several streams faster than one. */
static void read_lines(const volatile uint8_t *data, size_t size) {
    size_t stride = size / STREAMS;
    for (size_t at = 0; at < stride; at += CACHE_LINE)
        for (size_t stream = 0; stream < STREAMS; stream++)
            (void)data[stream * stride + at];
}

static void report_ready(_Atomic uint32_t *unready, uint32_t readers) {
    if (atomic_fetch_sub(unready, readers) == readers)
        os_word_wake(unready);
}

static void run_reader(void *context) {
    memory_reader *reader = context;
    memset(reader->data, 1, reader->size);
    report_ready(reader->unready, 1);
    for (uint32_t others; (others = atomic_load(reader->unready));)
        os_word_wait(reader->unready, others);

    double start = os_seconds(), seconds, bytes = 0;
    do {
        read_lines(reader->data, reader->size);
        bytes += (double)reader->size;
        seconds = os_seconds() - start;
    } while (seconds < MEMORY_SECONDS);
    reader->rate = bytes / seconds;
}

bool sluice_measure_memory(uint32_t threads, uint64_t most_bytes, double *bytes_per_second,
                           sluice_error *error) {
    uint32_t count = (uint32_t)min_u64(threads ? threads : os_usable_cores(), MAX_READERS), started = 0;
    uint64_t bytes = min_u64(min_u64(MEMORY_BYTES, most_bytes), os_memory_now().available / 2);
    size_t share = round_up(bytes / count + 1, BLOCK_GRAIN);
    uint8_t *data = os_pages_allocate(share * count, true);
    if (!data)
        return fail_memory(error);
    _Atomic uint32_t unready = count;
    memory_reader readers[MAX_READERS];
    os_thread *running[MAX_READERS];
    for (; started < count; started++) {
        readers[started] = (memory_reader){data + started * share, share, &unready, 0};
        running[started] = os_thread_start(run_reader, &readers[started], error);
        if (!running[started])
            break;
    }
    report_ready(&unready, count - started);
    *bytes_per_second = 0;
    for (uint32_t i = 0; i < started; i++) {
        os_thread_join(running[i]);
        *bytes_per_second += readers[i].rate;
    }
    os_pages_free(data, share * count);
    return started == count;
}

static bool time_reads(os_queue *queue, os_file *file, uint8_t *landing, read_pattern pattern, double *rate,
                       sluice_error *error) {
    random_state generator = {os_random_seed()};
    uint64_t block = pattern.block_bytes, reads = 0;
    double start = os_seconds();
    do {
        while (os_queue_pending(queue) < pattern.depth && (!reads || os_seconds() - start < DISK_SECONDS)) {
            uint64_t offset = random_below(&generator, os_file_size(file) / block) * block;
            uint8_t *place = landing + reads++ % (LANDING_BYTES / block) * block;
            os_queue_submit(queue, &(os_request){file, offset, block, place, 0}, 1);
        }
        os_completion done;
        if (os_queue_pending(queue) && os_queue_reap(queue, &done, 1, OS_FOREVER) && done.status != SLUICE_OK)
            return os_read_error(file, &done, error);
    } while (os_queue_pending(queue) || os_seconds() - start < DISK_SECONDS);
    *rate = (double)(reads * block) / (os_seconds() - start);
    return true;
}

static bool time_file(os_file *file, read_pattern pattern, double *rate, sluice_error *error) {
    uint64_t whole_file = os_file_size(file) / OS_DIRECT_ALIGNMENT * OS_DIRECT_ALIGNMENT;
    pattern.block_bytes = min_u64(round_up(min_u64(pattern.block_bytes, MAX_BLOCK), BLOCK_GRAIN), whole_file);
    if (!pattern.block_bytes)
        return fail(error, SLUICE_E_FORMAT, "%s is too small to measure its drive", os_file_path(file));
    uint8_t *landing = os_pages_allocate(LANDING_BYTES, true);
    if (!landing)
        return fail_memory(error);
    memset(landing, 0, LANDING_BYTES);
    os_queue *queue = os_queue_open(OS_QUEUE_BEST, pattern.depth, error);
    bool timed = queue && time_reads(queue, file, landing, pattern, rate, error);
    os_queue_close(queue);
    os_pages_free(landing, LANDING_BYTES);
    return timed;
}

static bool measure_file(const char *path, read_pattern pattern, double *rate, sluice_error *error) {
    os_file *file = os_open(path, OS_READ_DIRECT, error);
    bool measured = file && time_file(file, pattern, rate, error);
    os_close(file);
    return measured;
}

/* Random bytes, which no file system can compress or share. */
static bool write_scratch(const char *path, sluice_error *error) {
    uint64_t *words = malloc(USUAL_BLOCK);
    if (!words)
        return fail_memory(error);
    random_state generator = {os_random_seed()};
    os_file *file = os_open(path, OS_CREATE, error);
    bool written = file != NULL;
    for (uint64_t offset = 0; written && offset < SCRATCH_BYTES; offset += USUAL_BLOCK) {
        for (size_t i = 0; i < USUAL_BLOCK / sizeof *words; i++)
            words[i] = random_u64(&generator);
        written = os_write(file, offset, words, USUAL_BLOCK, error);
    }
    written = written && os_sync(file, error);
    os_close(file);
    free(words);
    return written;
}

bool measure_drive(const char *path, read_pattern pattern, double *bytes_per_second, sluice_error *error) {
    if (path)
        return measure_file(path, pattern, bytes_per_second, error);
    char *folder = os_cache_folder(error);
    if (!folder)
        return false;
    char *scratch = string_format("%s/disk-test-%lu", folder, (unsigned long)os_process_id());
    bool measured = (scratch || fail_memory(error)) && os_make_folders(folder, error) &&
                    write_scratch(scratch, error) && measure_file(scratch, pattern, bytes_per_second, error);
    sluice_error ignored;
    if (scratch)
        os_remove(scratch, &ignored);
    free(scratch);
    free(folder);
    return measured;
}

bool sluice_measure_disk(const char *path, uint64_t block_bytes, double *bytes_per_second,
                         sluice_error *error) {
    read_pattern deep = {block_bytes ? block_bytes : USUAL_BLOCK, DISK_DEPTH};
    return measure_drive(path, deep, bytes_per_second, error);
}
