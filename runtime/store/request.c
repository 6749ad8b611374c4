/* A layer's request: which experts it wants, and what holds them in memory meanwhile. */
#include "runtime/store/state.h"
#include "runtime/store/vram_tier.h"

void request_release(store *self, uint32_t key) {
    slab_entry *slab = &self->slabs[key];
    if (slab->wanted && slab->ram != SLAB_ABSENT)
        policy_release(self->cache, key);
    slab->wanted = false;
    schedule_end_transit(self, key);
    vram_tier_drop_duplicate(self, key);
}

static void drop_request(store *self) {
    layer_request *request = &self->request;
    for (uint32_t i = 0; i < request->all.count; i++)
        if (self->slabs[request->all.keys[i]].wanted)
            request_release(self, request->all.keys[i]);
    vram_tier_release_request(self);
    key_list_clear(&request->all);
    key_list_clear(&request->missing);
    key_list_clear(&request->arrived);
    request->expected = request->loading = 0;
    request->failed = false;
}

void request_cancel(store *self) {
    drop_request(self);
    prefetch_unstage(self);
}

static void want(store *self, uint32_t key) {
    layer_request *request = &self->request;
    slab_entry *slab = &self->slabs[key];
    slab->wanted = true;
    slab->consumed = 0;
    slab->is_inherited = slab->ram == SLAB_LOADING;
    slab->used_after = self->file_checks;
    slab->demand = request->all.count;
    key_list_add(&request->all, key);
    request->expected++;

    if (slab->ram == SLAB_ABSENT)
        key_list_add(&request->missing, key);
    else
        policy_hold(self->cache, key);
    if (slab->ram == SLAB_READY)
        key_list_add(&request->arrived, key);
    request->loading += slab->ram == SLAB_LOADING;

    bool hit = slab->ram == SLAB_READY && !slab->staged;
    self->stats.hits += hit;
    self->stats.misses += !hit;
    self->stats.prefetches_used += slab->staged;
}

void request_resume(store *self) {
    bool has_new_loads = !key_list_done(&self->request.missing) || !key_list_done(&self->prefetch.candidates);
    if (has_new_loads && (!is_decoding(self) || !self->transport->is_async))
        self->transport->wake(self, LANE_BACKGROUND);
    if (self->request.loading || (has_new_loads && is_decoding(self)))
        self->transport->work(self, LANE_CALLER, 0);
}

static void start_request(store *self, uint32_t layer, pass_shape pass) {
    drop_request(self);
    self->request.layer = layer;
    self->request.pass = pass;
}

static void hit_in_vram(store *self, uint32_t key) {
    key_list_add(&self->request.all, key);
    vram_tier_hold(self, key);
    self->stats.hits++;
    self->stats.gpu_hits++;
}

static void learn_choices(store *self, const expert_demand *demands, size_t count) {
    const layer_request *request = &self->request;
    policy_observe(self->cache, request->layer, demands, count, request->pass);
    for (uint32_t device = 0; device < self->device_count; device++)
        policy_observe(self->vram[device], request->layer, demands, count, request->pass);
    for (size_t i = 0; i < count; i++)
        self->choices[request->layer * self->shape.experts + demands[i].expert] += (float)demands[i].tokens;
    self->has_choices = true;
}

size_t store_request(store *experts, uint32_t layer, const expert_demand *demands, size_t count,
                     pass_shape shape) {
    return store_request_in_place_of(experts, layer, demands, count, demands, count, shape);
}

size_t store_request_in_place_of(store *experts, uint32_t layer, const expert_demand *demands, size_t count,
                                 const expert_demand *own, size_t own_count, pass_shape shape) {
    os_mutex_lock(experts->lock);
    start_request(experts, layer, shape);
    learn_choices(experts, own, own_count);
    for (size_t i = 0; i < count; i++) {
        uint32_t key = layer * experts->shape.experts + demands[i].expert;
        if (slab_in_vram(experts, key))
            hit_in_vram(experts, key);
        else
            want(experts, key);
    }
    prefetch_unstage(experts);
    prefetch_review(experts);
    request_resume(experts);
    experts->prefetch.had_misses = !experts->prefetch.idle_since_ns;
    size_t expected = experts->request.expected;
    unlock_and_notify(experts);
    return expected;
}

void store_fetch(store *experts, uint32_t layer, const expert_demand *demands, size_t count) {
    os_mutex_lock(experts->lock);
    start_request(experts, layer, (pass_shape){PHASE_PREFILL, 1});
    for (size_t i = 0; i < count; i++)
        want(experts, layer * experts->shape.experts + demands[i].expert);
    request_resume(experts);
    unlock_and_notify(experts);
}
