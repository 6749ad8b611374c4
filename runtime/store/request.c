/* A layer's request, from the first read to the last delivery. */
#include "runtime/store/state.h"
#include "runtime/store/vram_tier.h"

static void release_slab(store *self, uint32_t key) {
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
            release_slab(self, request->all.keys[i]);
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

/* Starts the loads that a new request or a released slot has made possible. */
static void resume_loading(store *self) {
    if (key_list_done(&self->request.missing) && key_list_done(&self->prefetch.candidates))
        return;
    if (!is_decoding(self) || !self->transport->is_async)
        self->transport->wake(self, LANE_BACKGROUND);
    else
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
    resume_loading(experts);
    size_t expected = experts->request.expected;
    unlock_and_notify(experts);
    return expected;
}

void store_fetch(store *experts, uint32_t layer, const expert_demand *demands, size_t count) {
    os_mutex_lock(experts->lock);
    start_request(experts, layer, (pass_shape){PHASE_PREFILL, 1});
    for (size_t i = 0; i < count; i++)
        want(experts, layer * experts->shape.experts + demands[i].expert);
    resume_loading(experts);
    unlock_and_notify(experts);
}

/* Takes up to `capacity` slabs that are ready. With `wait`, sleeps until there is one. */
static bool take(store *experts, bool wait, expert_arrival *arrivals, size_t capacity, size_t *count,
                 sluice_error *error) {
    layer_request *request = &experts->request;
    os_mutex_lock(experts->lock);
    if (request->loading)
        experts->transport->work(experts, LANE_CALLER, 0);
    while (wait && !request->failed && key_list_done(&request->arrived) &&
           request->arrived.count < request->expected)
        experts->transport->work(experts, LANE_CALLER, OS_FOREVER);

    bool failed = request->failed;
    if (failed)
        *error = request->failure;
    for (*count = 0; !failed && *count < capacity && !key_list_done(&request->arrived); ++*count) {
        uint32_t key = request->arrived.keys[request->arrived.next++];
        arrivals[*count] = (expert_arrival){experts->slabs[key].demand, key, experts->slabs[key].data};
    }
    unlock_and_notify(experts);
    return !failed;
}

static bool take_or_wait(store *experts, const expert_consumer *consumer, expert_arrival *arrivals,
                         size_t *count, sluice_error *error) {
    if (!take(experts, false, arrivals, consumer->group_size, count, error))
        return false;
    if (*count)
        return true;
    if (consumer->before_wait)
        consumer->before_wait(consumer->context);
    double start = os_seconds();
    bool ok = take(experts, true, arrivals, consumer->group_size, count, error);
    if (consumer->wait_seconds)
        *consumer->wait_seconds += os_seconds() - start;
    return ok;
}

static void release(store *experts, const expert_arrival *arrivals, size_t count) {
    os_mutex_lock(experts->lock);
    for (size_t i = 0; i < count; i++)
        release_slab(experts, arrivals[i].key);
    resume_loading(experts);
    os_mutex_unlock(experts->lock);
}

bool store_deliver(store *experts, const expert_consumer *consumer, sluice_error *error) {
    /* No lock is needed: only the caller's thread writes these two counts. */
    while (experts->request.arrived.next < experts->request.expected) {
        expert_arrival arrivals[MAX_ARRIVALS];
        size_t count;
        if (!take_or_wait(experts, consumer, arrivals, &count, error) ||
            !consumer->consume(consumer->context, arrivals, count, error))
            return false;
        release(experts, arrivals, count);
    }
    return true;
}
