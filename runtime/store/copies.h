/* The container and its mirrors: which of them to read a slab from, and how. Only the file handles
 * are thread-safe. */
#ifndef RUNTIME_STORE_COPIES_H
#define RUNTIME_STORE_COPIES_H

#include "base/os.h"
#include "runtime/store/store.h"

enum { MAX_COPIES = 8, NO_COPY = MAX_COPIES };

/* Slabs are cut at multiples of the grain. A read smaller than the least costs a drive more in overhead than
 * it saves in waiting. */
#define READ_GRAIN (64 * KIB)
#define LEAST_READ (256 * KIB)

/* Bit i stands for copy i; the container itself is copy 0. */
typedef uint8_t copy_mask;

typedef struct {
    os_file *handle;   /* for mappings and small reads, and for slabs unless one of the next two is open */
    os_file *direct;   /* NULL unless reads go past the page cache */
    os_file *fallback; /* takes the place of `direct` once a read of that has been refused */
    os_info checked;   /* its size and time when its mapped parts were last known to be right */
    uint64_t queued;   /* bytes being read */
    uint64_t since_ns; /* when it last finished a read, or started one while idle */
    double bytes, seconds; /* decaying sums, whose ratio is its speed */
} file_copy;

typedef struct {
    file_copy each[MAX_COPIES];
    unsigned count;
    uint64_t queued, bytes_read, busy_ns, busy_since_ns;
} copy_set;

typedef enum {
    COPIES_CACHED,
    COPIES_STREAMED_DIRECT, /* nothing may slow the reads of slabs */
    COPIES_LOADED_DIRECT,   /* slabs are read only at the start, so the embedding's rows may be cached */
} copy_use;

/* Refuses a mirror with other content. A refusal of direct reads is an error if options->io asked for them,
 * and otherwise a note. */
bool copies_open(copy_set *copies, const container *file, const store_options *options, copy_use use,
                 sluice_error *error);
void copies_close(copy_set *copies);

/* Of the copies outside `excluded`, the one that would deliver `size` more bytes first, or NO_COPY. */
unsigned copies_choose(const copy_set *copies, copy_mask excluded, uint64_t size);
/* Divides a read among all copies, so that they would end together. A share is 0 or worth a read of its own,
 * and all but the last are multiples of READ_GRAIN. */
void copies_divide(const copy_set *copies, uint64_t size, uint64_t shares[MAX_COPIES]);
/* The handle that reads go through at present. */
os_file *copy_file(const file_copy *copy);
/* From now on its slabs are read through the page cache. */
bool copy_fall_back(file_copy *copy, sluice_error *error);

void copies_start_read(copy_set *copies, unsigned copy, uint64_t size);
/* `timed` says whether the read counts towards the drive's speed. Pass false if it failed, or if it may have
 * finished long before it was polled. */
void copies_end_read(copy_set *copies, unsigned copy, uint64_t size, bool timed);

/* Bytes a second, of all copies together. */
double copies_speed(const copy_set *copies);
double copies_busy_seconds(const copy_set *copies);

#endif
