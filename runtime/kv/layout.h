/* Where each layer's part of a sequence's state lies. State comes in four kinds of block, and within a block
 * the layers follow one another, so the layers of a stage are one run of bytes. */
#ifndef RUNTIME_KV_LAYOUT_H
#define RUNTIME_KV_LAYOUT_H

#include "base/checked.h"
#include "container/description.h"
#include "runtime/kernels/kv_types.h"

enum { KV_PAGE = 256, MAX_ROLLBACK = 16 };

/* In a page, a layer has [heads, KV_PAGE / KEY_BLOCK] blocks of keys and [heads, KV_PAGE] rows of values.
 * In a rollback block it has a copy of its recurrent state, and then its inputs for the tokens since. */
typedef enum {
    KV_FULL_PAGE,   /* KV_PAGE positions of the layers that see every position */
    KV_WINDOW_PAGE, /* the same of the layers that see a window */
    KV_STATE,       /* the recurrent state */
    KV_ROLLBACK,
    KV_BLOCK_KINDS,
} kv_block_kind;

enum { KV_PAGE_KINDS = KV_WINDOW_PAGE + 1 };

/* What a layer remembers. */
typedef struct {
    uint64_t key_width, value_width; /* numbers for each position */
    uint32_t heads;                  /* among which those are divided; 0 stands for 1 */
    uint32_t window;                 /* 0 if it sees every position */
    uint64_t state_floats;           /* of recurrent state */
    uint64_t input_floats;           /* that one token feeds into that state */
} state_spec;

typedef struct {
    uint64_t offsets[KV_BLOCK_KINDS];
    uint64_t key_bytes; /* its values follow its keys */
    uint32_t heads;
    kv_block_kind page_kind;
} kv_layer;

typedef struct {
    kv_type type;
    uint32_t window; /* the widest of any layer, or 0 */
    uint32_t layer_count;
    kv_layer layers[MAX_LAYERS + 1]; /* one past the last has the sizes of the blocks */
} kv_layout;

/* Appends a layer. An empty layout has only its `type` set. */
void kv_layout_add(kv_layout *layout, state_spec spec);

static inline uint64_t kv_block_bytes(const kv_layout *layout, kv_block_kind kind) {
    return layout->layers[layout->layer_count].offsets[kind];
}

static inline uint64_t kv_layer_bytes(const kv_layout *layout, uint32_t layer, kv_block_kind kind) {
    return layout->layers[layer + 1].offsets[kind] - layout->layers[layer].offsets[kind];
}

static inline uint32_t kv_pages_for(uint64_t positions) {
    return (uint32_t)ceil_div(positions, KV_PAGE);
}

/* The first page of this kind that the token at `position` reads. */
uint32_t kv_first_page(const kv_layout *layout, kv_block_kind kind, uint32_t position);

/* Whether a window page is kept for good. One in 16 is, in runs of a whole window, so that a sequence can go
 * back to somewhere near any position. */
bool kv_is_landmark(const kv_layout *layout, uint32_t page);

typedef struct {
    uint64_t of[KV_BLOCK_KINDS];
} block_counts;

/* The most blocks that a pass of `rows` reads and writes, if it ends at or before `length`. */
block_counts kv_blocks_in_use(const kv_layout *layout, uint32_t length, uint32_t rows);

/* The most that a sequence needs to reach `length`, without checkpoints or rollback. */
block_counts kv_blocks_held(const kv_layout *layout, uint32_t length);

/* The memory that so many blocks take on the host. */
uint64_t kv_host_bytes(const kv_layout *layout, block_counts blocks);

#endif
