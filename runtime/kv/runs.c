#include "runtime/kv/runs.h"

#include <string.h>

typedef struct {
    kv_run_visitor *visit;
    void *context;
    sluice_error *error;
} visiting;

static bool visit_run(const visiting *work, kv_run run) {
    return !run.size || work->visit(work->context, run, work->error);
}

/* Each head has the page's positions in order, in groups of `group` whose numbers are interleaved. */
static bool visit_heads(const visiting *work, kv_run all, uint32_t heads, uint32_t positions,
                        uint32_t group) {
    uint64_t head_bytes = all.size / heads, position_bytes = head_bytes / KV_PAGE;
    uint32_t lanes = positions % group;
    uint64_t whole = (positions - lanes) * position_bytes;
    for (uint64_t at = all.offset; at < all.offset + all.size; at += head_bytes)
        if (!visit_run(work, (kv_run){at, whole, 0}) ||
            !visit_run(work, (kv_run){at + whole, lanes ? group * position_bytes : 0, lanes}))
            return false;
    return true;
}

bool kv_visit_runs(const kv_layout *layout, uint32_t layer, uint32_t positions, kv_run_visitor *visit,
                   void *context, sluice_error *error) {
    visiting work = {visit, context, error};
    const kv_layer *place = &layout->layers[layer];
    kv_run all = {place->offsets[place->page_kind], .size = kv_layer_bytes(layout, layer, place->page_kind)};
    if (positions == KV_PAGE)
        return visit_run(&work, all);
    kv_run keys = {all.offset, .size = place->key_bytes};
    kv_run values = {all.offset + keys.size, .size = all.size - keys.size};
    return visit_heads(&work, keys, place->heads, positions, KEY_BLOCK) &&
           visit_heads(&work, values, place->heads, positions, 1);
}

void kv_copy_run(const kv_layout *layout, const uint8_t *block, kv_run run, uint8_t *to) {
    memcpy(to, block + run.offset, run.size);
    uint64_t kept = run.lanes * kv_field_bytes(layout->type), row = KEY_BLOCK * kv_field_bytes(layout->type);
    for (uint64_t at = 0; run.lanes && at < run.size; at += row)
        memset(to + at + kept, 0, row - kept);
}
