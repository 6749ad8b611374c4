/* VRAM as the store's top tier. The store decides which expert has which slot of which device, and records
 * it in its residency table. The caller owns the memory, and copies the bytes.
 *
 * Each expert has one home, the only device that may cache it. A request's experts keep their VRAM slots
 * until the next request. */
#ifndef RUNTIME_STORE_VRAM_TIER_H
#define RUNTIME_STORE_VRAM_TIER_H

#include "runtime/store/store.h"

typedef struct {
    uint32_t device; /* the expert's home, as an index into store_gpu.slots */
    uint32_t slot;   /* or NO_SLOT */
} vram_place;

/* NO_SLOT while the expert is absent or still being uploaded. store_open has already placed the hottest
 * experts, and the caller must upload those before the first request. */
vram_place store_vram_find(const store *experts, uint32_t key);

uint32_t store_vram_slots_used(const store *experts, uint32_t device);

/* Whether an expert that has just arrived is worth uploading. VRAM may decline one, because the CPU can
 * compute it where it lies. */
bool store_vram_deserves(store *experts, uint32_t key);
/* Reserves a slot for such an expert. `*evicted` is the expert that had the slot, or NO_KEY. */
vram_place store_vram_admit(store *experts, uint32_t key, uint32_t *evicted);
/* The upload has finished. The expert gives up its RAM slot, unless RAM has room for every expert. */
void store_vram_uploaded(store *experts, uint32_t key);

typedef struct {
    uint32_t evicted;  /* an expert that has lost its slot, or NO_KEY */
    uint32_t moved;    /* one whose bytes the caller must copy, or NO_KEY ... */
    uint32_t from, to; /* ... between these slots */
} vram_move;

/* Between passes: resizes a device's cache. Call it until it returns false, and carry out each move. */
bool store_vram_resize(store *experts, uint32_t device, uint32_t slots, vram_move *move);

/* ---- The source of uploads ---- */

/* Like store_request, but everything named is delivered, and the forecast and the heat do not change. */
void store_fetch(store *experts, uint32_t layer, const expert_demand *demands, size_t count);

/* Page-locks the RAM cache. Call it before a pass, since locking may wait for all that the GPUs are doing. */
void store_prepare_uploads(store *experts);

typedef enum {
    LOAN_REFUSED, /* the cache is too small to do without the slot */
    LOAN_PAGEABLE,
    LOAN_LOCKED,
} loan;

/* Keeps an arrival's slab valid after the consumer returns. A loan may outlast the pass: store_set_budget and
 * store_prepare_uploads recall it if the cache has to shrink. */
loan store_borrow(store *experts, uint32_t key);
void store_return(store *experts, uint32_t key);

#endif
