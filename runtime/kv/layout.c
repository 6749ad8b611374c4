#include "runtime/kv/layout.h"

#include "base/elastic.h"
#include "base/prefetch.h"

enum { LANDMARK_SPACING = 16 };

static uint64_t page_bytes(kv_type type, uint64_t width, uint32_t heads) {
    return kv_bytes(type, width / heads) * heads * KV_PAGE;
}

void kv_layout_add(kv_layout *layout, state_spec spec) {
    kv_layer *layer = &layout->layers[layout->layer_count++], *next = layer + 1;
    layer->page_kind = spec.window ? KV_WINDOW_PAGE : KV_FULL_PAGE;
    layer->heads = spec.heads ? spec.heads : 1;
    layer->key_bytes = page_bytes(layout->type, spec.key_width, layer->heads);
    layout->window = (uint32_t)max_u64(layout->window, spec.window);

    uint64_t state_bytes = round_up(spec.state_floats * sizeof(float), CACHE_LINE);
    *next = *layer;
    next->offsets[layer->page_kind] +=
        layer->key_bytes + page_bytes(layout->type, spec.value_width, layer->heads);
    next->offsets[KV_STATE] += state_bytes;
    next->offsets[KV_ROLLBACK] += state_bytes + spec.input_floats * MAX_ROLLBACK * sizeof(float);
}

uint32_t kv_first_page(const kv_layout *layout, kv_block_kind kind, uint32_t position) {
    return kind == KV_FULL_PAGE ? 0 : (uint32_t)(saturating_sub(position + 1, layout->window) / KV_PAGE);
}

bool kv_is_landmark(const kv_layout *layout, uint32_t page) {
    /* A recurrent state goes back only to checkpoints, which keep their own windows. */
    return !kv_block_bytes(layout, KV_STATE) &&
           page / kv_pages_for(layout->window) % LANDMARK_SPACING == LANDMARK_SPACING - 1;
}

block_counts kv_blocks_in_use(const kv_layout *layout, uint32_t length, uint32_t rows) {
    block_counts blocks = {{[KV_FULL_PAGE] = kv_pages_for(length), [KV_STATE] = 1}};
    /* The run of positions may start anywhere in a page. */
    uint64_t window_pages = kv_pages_for((uint64_t)layout->window + rows) + 1;
    blocks.of[KV_WINDOW_PAGE] = min_u64(window_pages, kv_pages_for(length));
    return blocks;
}

block_counts kv_blocks_held(const kv_layout *layout, uint32_t length) {
    block_counts blocks = kv_blocks_in_use(layout, length, MAX_ROLLBACK + 1);
    uint64_t *window_pages = &blocks.of[KV_WINDOW_PAGE];
    for (uint32_t page = 0; layout->window && page < kv_pages_for(length); page++)
        *window_pages += kv_is_landmark(layout, page);
    *window_pages = min_u64(*window_pages, kv_pages_for(length));
    return blocks;
}

uint64_t kv_host_bytes(const kv_layout *layout, block_counts blocks) {
    uint64_t bytes = 0;
    for (kv_block_kind kind = 0; kind < KV_BLOCK_KINDS; kind++)
        bytes += round_up(blocks.of[kind] * kv_block_bytes(layout, kind), HUGE_PAGE);
    return bytes;
}
