/* Prefetching helps only while the disk is idle: between a layer's last read and the next layer's request.
 * Decode reads the guessed experts only for that long, even if that is part of a slab, so a wrong guess
 * delays nothing. Prefill needs nearly every expert, so it reads ahead without guesses. */
#include "runtime/store/state.h"

#include <math.h>

static const float FIRST_PRECISION = 0.7F, TRUSTED_PRECISION = 0.6F, LEARNING_STEP = 1.0F / 32;
/* Below this many good guesses a layer, the router pass costs more than they save. */
static const float WORTHWHILE_YIELD = 0.03F;
/* While guessing is off, it is still tried once in this many requests, to see whether it pays again. A prime,
 * so that the probes visit every layer. */
enum { PROBE_INTERVAL = 17 };
/* A longer gap between requests is a pause between passes, and says nothing about compute time. */
static const double MAX_IDLE_NS = 50e6;

/* Prefill reads ahead once a layer has wanted SWEEP_COVERAGE of its experts. It then reads those of the next
 * layer that at least one row will choose with a chance of SWEEP_CHANCE. */
static const float SWEEP_COVERAGE = 0.6F, SWEEP_CHANCE = 0.75F;

void prefetch_start(store *self) {
    for (int rank = 0; rank < MAX_TOP_K; rank++)
        self->prefetch.precision[rank] = FIRST_PRECISION;
    self->prefetch.yield = 1;
}

void prefetch_unstage(store *self) {
    prefetcher *prefetch = &self->prefetch;
    for (uint32_t i = 0; i < prefetch->staged.count; i++) {
        uint32_t key = prefetch->staged.keys[i];
        if (!self->slabs[key].staged)
            continue;
        self->slabs[key].staged = false;
        policy_release(self->cache, key);
        if (!self->slabs[key].wanted)
            schedule_end_transit(self, key);
    }
    key_list_clear(&prefetch->staged);
    key_list_clear(&prefetch->candidates);
}

static void score_guesses(store *self) {
    prefetcher *prefetch = &self->prefetch;
    for (uint32_t i = 0; i < prefetch->guessed.count; i++) {
        float *precision = &prefetch->precision[prefetch->ranks[i]];
        bool came_true = self->slabs[prefetch->guessed.keys[i]].wanted;
        if (came_true && *precision >= TRUSTED_PRECISION)
            prefetch->yield += LEARNING_STEP;
        *precision += LEARNING_STEP * ((float)came_true - *precision);
    }
    key_list_clear(&prefetch->guessed);
}

static void measure_idle_time(prefetcher *prefetch) {
    if (!prefetch->idle_since_ns)
        return;
    double idle = (double)(os_now_ns() - prefetch->idle_since_ns);
    double *usual = &prefetch->idle_ns[prefetch->had_misses];
    /* The estimate falls fast and rises slowly, because only too long a read delays the next request. */
    if (idle < MAX_IDLE_NS)
        *usual += (idle - *usual) / (idle < *usual ? 4 : 16);
}

void prefetch_disk_idle(store *self) {
    prefetcher *prefetch = &self->prefetch;
    if (!is_decoding(self) || prefetch->idle_since_ns)
        return;
    prefetch->idle_since_ns = os_now_ns();
    double bytes = prefetch->idle_ns[prefetch->had_misses] * 1e-9 * copies_speed(&self->copies);
    prefetch->allowance = round_up((uint64_t)bytes + 1, READ_GRAIN);
}

/* Likeliest first. An insertion sort is enough: it runs once a layer, in passes of many tokens. */
static void choose_sweep(store *self, uint32_t layer) {
    const float *chances = policy_chances(self->cache);
    key_list *candidates = &self->prefetch.candidates;
    float least = 1 - powf(1 - SWEEP_CHANCE, 1.0F / (float)self->request.pass.rows);
    for (uint32_t key = layer * self->shape.experts; key < (layer + 1) * self->shape.experts; key++) {
        if (!slab_is_on_disk(self, key) || chances[key] < least)
            continue;
        uint32_t place = candidates->count++;
        for (; place > 0 && chances[candidates->keys[place - 1]] < chances[key]; place--)
            candidates->keys[place] = candidates->keys[place - 1];
        candidates->keys[place] = key;
    }
}

void prefetch_review(store *self) {
    prefetcher *prefetch = &self->prefetch;
    const layer_request *request = &self->request;
    score_guesses(self);
    measure_idle_time(prefetch);
    prefetch->requests++;
    prefetch->idle_since_ns = prefetch->allowance = 0;
    prefetch->had_misses = false;
    if (request->arrived.count == request->expected)
        prefetch_disk_idle(self);

    if (is_decoding(self) || !self->transport->is_async ||
        (float)request->all.count < SWEEP_COVERAGE * (float)self->shape.experts)
        return;
    uint32_t next = request->layer + 1;
    while (next < self->shape.layers && !container_slab(self->file, next, 0))
        next++;
    /* The last layer's experts run only for the tokens whose logits are wanted. */
    if (next + 1 < self->shape.layers)
        choose_sweep(self, next);
}

uint32_t prefetch_next(store *self, uint64_t *bytes) {
    key_list *candidates = &self->prefetch.candidates;
    *bytes = !is_decoding(self) ? self->slab_bytes : min_u64(self->slab_bytes, self->prefetch.allowance);
    for (; *bytes && !key_list_done(candidates); candidates->next++) {
        uint32_t key = candidates->keys[candidates->next];
        if (slab_is_on_disk(self, key) && !self->slabs[key].bad)
            return key;
    }
    return NO_KEY;
}

bool store_wants_guesses(const store *experts) {
    /* No lock is needed: only the caller's thread writes these fields. */
    const prefetcher *prefetch = &experts->prefetch;
    return experts->transport->is_async && is_decoding(experts) &&
           (prefetch->yield >= WORTHWHILE_YIELD || prefetch->requests % PROBE_INTERVAL == 0);
}

static bool was_guessed(const prefetcher *prefetch, uint32_t key) {
    for (uint32_t i = 0; i < prefetch->guessed.count; i++)
        if (prefetch->guessed.keys[i] == key)
            return true;
    return false;
}

static void add_guess(store *self, uint32_t key, uint32_t rank) {
    prefetcher *prefetch = &self->prefetch;
    if (!slab_is_on_disk(self, key) || was_guessed(prefetch, key))
        return;
    prefetch->ranks[prefetch->guessed.count] = (uint8_t)rank;
    key_list_add(&prefetch->guessed, key);
    if (prefetch->precision[rank] >= TRUSTED_PRECISION)
        key_list_add(&prefetch->candidates, key);
}

void store_guess(store *experts, uint32_t layer, const uint32_t *choices, uint32_t rows, uint32_t per_row) {
    if (!experts->transport->is_async || !is_decoding(experts))
        return;
    prefetcher *prefetch = &experts->prefetch;
    os_mutex_lock(experts->lock);
    prefetch_unstage(experts);
    key_list_clear(&prefetch->guessed);
    prefetch->yield *= 1 - LEARNING_STEP;
    /* Every row's first choice comes before any row's second. */
    for (uint32_t rank = 0; rank < per_row; rank++)
        for (size_t row = 0; row < rows; row++)
            add_guess(experts, layer * experts->shape.experts + choices[row * per_row + rank], rank);
    if (prefetch->allowance)
        experts->transport->work(experts, LANE_CALLER, 0);
    os_mutex_unlock(experts->lock);
}
