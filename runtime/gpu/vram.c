/* Moves experts' bytes into and within VRAM. The store decides which expert has which slot.
 *
 * The first card reads `shared.slabs` whenever it routes. So the host changes that table only while no
 * routing is queued, and the two always agree on what is where.
 *
 * An upload holds its slot in VRAM and its source in RAM until vram_settle finds it done, which may be
 * several passes later. Whatever needs either of them first waits for it. */
#include "runtime/gpu/state.h"

uint8_t *vram_address(const gpu_tier *gpu, vram_place place) {
    const card *home = &gpu->cards[place.device];
    return place.slot == NO_SLOT ? NULL : home->arena + home->fixed_bytes + place.slot * gpu->slab_bytes;
}

/* Brings the first card's address of an expert in line with the store's table. Accepts NO_KEY. */
static void publish(gpu_tier *gpu, uint32_t key) {
    if (key == NO_KEY)
        return;
    vram_place place = store_vram_find(gpu->host->experts, key);
    gpu->shared.slabs[key] = place.device == 0 ? vram_address(gpu, place) : NULL;
    gpu->slabs_changed = true;
}

static uint32_t slots_in(const gpu_tier *gpu, uint64_t bytes) {
    return gpu->slab_bytes ? (uint32_t)min_u64(bytes / gpu->slab_bytes, MAX_SLABS) : 0;
}

static gpu_device *device_of(const gpu_tier *gpu, const upload *one) {
    return gpu->cards[one->place.device].device;
}

static void start_upload(gpu_tier *gpu, upload *one) {
    gpu->api->copy(device_of(gpu, one), QUEUE_TRANSFER, vram_address(gpu, one->place), one->slab,
                   container_slab_layout(gpu->file)->bytes);
    one->done = gpu->api->mark(device_of(gpu, one), QUEUE_TRANSFER);
    one->started = true;
}

/* ---- At the start ---- */

uint32_t vram_first_slots(const gpu_tier *gpu, uint32_t card_index) {
    const card *one = &gpu->cards[card_index];
    uint64_t first_token = card_index ? 0 : copies_bytes(gpu, kv_blocks_in_use(&gpu->program->layout, 1, 1));
    return slots_in(gpu, saturating_sub(one->arena_bytes, one->fixed_bytes + first_token));
}

static bool upload_placed(void *context, const expert_arrival *arrivals, size_t count, sluice_error *error) {
    gpu_tier *gpu = context;
    upload uploads[MAX_ARRIVALS];
    for (size_t i = 0; i < count; i++) {
        uint32_t key = arrivals[i].key;
        uploads[i] =
            (upload){arrivals[i].slab, .key = key, .place = store_vram_find(gpu->host->experts, key)};
        start_upload(gpu, &uploads[i]);
        publish(gpu, key);
    }
    for (size_t i = 0; i < count; i++)
        if (!gpu->api->wait(device_of(gpu, &uploads[i]), uploads[i].done, error))
            return false;
    return true;
}

/* The layer's experts that have a slot. `demands` has room for MAX_EXPERTS. */
static size_t list_placed(const gpu_tier *gpu, uint32_t layer, expert_demand *demands) {
    size_t count = 0;
    for (uint32_t expert = 0; routed_operation(gpu, layer) && expert < gpu->desc->experts.count; expert++)
        if (store_vram_find(gpu->host->experts, key_of(gpu, layer, expert)).slot != NO_SLOT)
            demands[count++] = (expert_demand){expert, 1};
    return count;
}

bool vram_fill(gpu_tier *gpu, sluice_error *error) {
    store *experts = gpu->host->experts;
    expert_consumer consumer = {.consume = upload_placed, .context = gpu, .group_size = MAX_ARRIVALS};
    expert_demand demands[MAX_EXPERTS];
    uint64_t total = 0, done = 0;
    for (uint32_t layer = 0; layer < gpu->share.layers; layer++)
        total += list_placed(gpu, layer, demands) * gpu->slab_bytes;
    for (uint32_t layer = 0; layer < gpu->share.layers; layer++) {
        if (!routed_operation(gpu, layer))
            continue;
        size_t count = list_placed(gpu, layer, demands);
        done += count * gpu->slab_bytes;
        store_prepare_uploads(experts);
        store_fetch(experts, layer, demands, count);
        if (!store_deliver(experts, &consumer, error) ||
            !report_progress(gpu->options.monitor, "uploading experts", done, total, error))
            return false;
    }
    return true;
}

/* ---- While running ---- */

uint64_t vram_used_bytes(const gpu_tier *gpu) {
    return gpu->slab_bytes ? store_vram_slots_used(gpu->host->experts, 0) * gpu->slab_bytes : 0;
}

bool vram_fit(gpu_tier *gpu, uint64_t bytes, sluice_error *error) {
    if (!gpu->slab_bytes)
        return true;
    if (vram_used_bytes(gpu) > bytes && !vram_settle(gpu, true, error))
        return false;
    for (vram_move move; store_vram_resize(gpu->host->experts, 0, slots_in(gpu, bytes), &move);) {
        if (move.moved != NO_KEY)
            queue_copy(gpu, vram_address(gpu, (vram_place){0, move.to}),
                       vram_address(gpu, (vram_place){0, move.from}), gpu->slab_bytes);
        publish(gpu, move.evicted);
        publish(gpu, move.moved);
    }
    return true;
}

static bool deserves_upload(gpu_tier *gpu, uint32_t key) {
    return gpu->upload_count < MAX_UPLOADS && store_vram_deserves(gpu->host->experts, key);
}

static upload *admit(gpu_tier *gpu, const expert_arrival *arrival) {
    uint32_t evicted;
    upload *one = &gpu->uploads[gpu->upload_count++];
    *one = (upload){.slab = arrival->slab, .key = arrival->key};
    one->place = store_vram_admit(gpu->host->experts, arrival->key, &evicted);
    publish(gpu, evicted);
    return one;
}

vram_place vram_offer(gpu_tier *gpu, const expert_arrival *arrival) {
    if (!deserves_upload(gpu, arrival->key))
        return (vram_place){.slot = NO_SLOT};
    upload *one = admit(gpu, arrival);
    start_upload(gpu, one);
    return one->place;
}

/* A copy from pageable memory would block the host while the card has nothing to do, so it is left for the
 * end of the pass. */
void vram_offer_behind(gpu_tier *gpu, const expert_arrival *arrival) {
    uint32_t key = arrival->key;
    loan terms = deserves_upload(gpu, key) ? store_borrow(gpu->host->experts, key) : LOAN_REFUSED;
    if (terms == LOAN_REFUSED)
        return;
    upload *one = admit(gpu, arrival);
    one->borrowed = true;
    if (terms == LOAN_LOCKED)
        start_upload(gpu, one);
}

/* A failed upload is published too: its device is lost, and every later pass refused. */
bool vram_settle(gpu_tier *gpu, bool wait, sluice_error *error) {
    bool ok = true;
    uint32_t pending = 0;
    for (upload *one = gpu->uploads; wait && one < gpu->uploads + gpu->upload_count; one++)
        if (!one->started)
            start_upload(gpu, one);
    for (uint32_t i = 0; i < gpu->upload_count; i++) {
        upload one = gpu->uploads[i];
        if (!wait && !(one.started && gpu->api->reached(device_of(gpu, &one), one.done))) {
            gpu->uploads[pending++] = one;
            continue;
        }
        ok = gpu->api->wait(device_of(gpu, &one), one.done, error) && ok;
        store_vram_uploaded(gpu->host->experts, one.key);
        publish(gpu, one.key);
        if (one.borrowed)
            store_return(gpu->host->experts, one.key);
    }
    gpu->upload_count = pending;
    return ok;
}

bool vram_end_pass(gpu_tier *gpu, sluice_error *error) {
    bool all_started = true;
    for (const upload *one = gpu->uploads; one < gpu->uploads + gpu->upload_count; one++)
        all_started &= one->started;
    return vram_settle(gpu, !all_started, error);
}

/* A failure stays with its device, and vram_settle will meet it. */
void vram_await_uploads(const gpu_tier *gpu) {
    for (const upload *one = gpu->uploads; one < gpu->uploads + gpu->upload_count; one++)
        gpu->api->wait(device_of(gpu, one), one->done, NULL);
}
