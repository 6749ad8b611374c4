/* The memory behind every sequence of a model: blocks that are shared by counting references. The blocks of
 * a kind are kept packed in one run of huge pages, so they take exactly what kv_host_bytes says. */
#ifndef RUNTIME_KV_BLOCKS_H
#define RUNTIME_KV_BLOCKS_H

#include "base/elastic.h"
#include "runtime/kv/layout.h"

typedef struct {
    uint8_t *host; /* may move when the cache is trimmed or gains a block */
    kv_block_kind kind;
    uint32_t references, slot;

    /* These belong to the device, whose copy covers its own layers only. */
    uint8_t *device; /* NULL without a copy */
    bool device_is_ahead;
    uint64_t last_pass;
} kv_block;

/* A device that keeps copies of blocks. */
typedef struct {
    bool (*write_back)(void *context, kv_block *block, sluice_error *error);
    void (*forget)(void *context, kv_block *block);
    void *context;
} kv_device;

typedef struct {
    elastic_block memory;
    kv_block **slots; /* NULL where a block was released since the last trim */
    size_t slot_count, slot_capacity, used;
} block_pool;

/* To make one, set `layout` and `context`, and leave the rest zero. */
typedef struct {
    const kv_layout *layout;
    uint32_t context;
    block_pool pools[KV_BLOCK_KINDS];
    kv_device device; /* all zeros without one */
    os_mutex *lock;   /* NULL unless another thread reads blocks */
} kv_cache;

/* Close its sequences first. */
void kv_cache_close(kv_cache *cache);

/* No block moves between these two, so another thread may read one that it has a reference to. */
void kv_cache_lock(const kv_cache *cache);
void kv_cache_unlock(const kv_cache *cache);

/* The memory that it will hold, once trimmed, with `more` blocks. */
uint64_t kv_cache_bytes(const kv_cache *cache, block_counts more);
/* Between passes: packs the blocks, and gives the memory of released ones back to the system. */
void kv_cache_trim(kv_cache *cache);

/* Filled with zeros. */
kv_block *kv_block_new(kv_cache *cache, kv_block_kind kind, sluice_error *error);

/* These three accept NULL. */
kv_block *kv_block_share(kv_block *block);
void kv_block_release(kv_cache *cache, kv_block **block);
/* Brings the host's copy up to date. */
bool kv_block_write_back(kv_cache *cache, kv_block *block, sluice_error *error);

#endif
