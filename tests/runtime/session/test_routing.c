/* Which passes prefer cached experts, what their routers are told, and what the store learns from them. */
#include "tests/support/test.h"

#include <math.h>

#include "runtime/cpu/router.h"
#include "runtime/store/state.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { LAYERS = 4, EXPERTS = 24, TOP_K = 3, SLABS = LAYERS * EXPERTS, TOKENS = 40, MOST_SESSIONS = 3 };

static const char *path;

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, LAYERS, EXPERTS, TOP_K);
    path = write_small_model("routed.slab", &desc);
    return 0;
}

/* After that the store's own thread loads nothing more in decoding. */
static void await_warming(const sluice_model *model) {
    uint8_t tiers[SLABS];
    for (sluice_model_tiers(model, tiers); memchr(tiers, SLUICE_TIER_DISK, SLABS);
         sluice_model_tiers(model, tiers))
        os_sleep(1000000);
}

/* A process-wide --ram cannot be made this tight for so small a model. */
static sluice_model *open_routed(uint32_t slots, uint32_t batch_rows, float strength) {
    sluice_error error;
    sluice_model *model =
        open_test_model(path, (sluice_options){.threads = 1, .batch = batch_rows, .io = SLUICE_IO_BUFFERED});
    await_warming(model);
    model->budget.experts = slots * container_totals_of(model->file).slab;
    assert_ok(sluice_model_set_routing(model, strength, &error), &error);
    return model;
}

/* ---- Watching a model ---- */

static const sluice_model *watched;

/* The rows routed since the store was last called. */
static struct {
    float strength;
    bool in_memory[EXPERTS];
    uint32_t own[EXPERTS], taken[EXPERTS];
} latest;

static struct {
    float own[SLABS];
    uint32_t replaced, guesses;
} totals;

WRAPPER(void, route_preferring, const router_desc *router, const cpu_kernels *kernels, float *logits,
        uint32_t count, const float *bias, cache_preference cached, uint32_t *own, uint32_t *experts,
        float *weights) {
    __real_route_preferring(router, kernels, logits, count, bias, cached, own, experts, weights);
    if (!watched)
        return;
    latest.strength = cached.strength;
    if (cached.in_memory)
        memcpy(latest.in_memory, cached.in_memory, sizeof latest.in_memory);
    for (int k = 0; k < TOP_K; k++) {
        latest.own[own[k]]++;
        latest.taken[experts[k]]++;
    }
}

/* In decoding only this thread ends a read, so the cache is still as the router saw it. */
static void check_preference(uint32_t layer) {
    uint8_t tiers[SLABS];
    sluice_model_tiers(watched, tiers);
    assert_float_equal(latest.strength, SLUICE_ROUTING_CACHED * sqrt((double)layer / LAYERS), 1e-6);
    for (uint32_t slab = layer * EXPERTS; slab < (layer + 1) * EXPERTS; slab++) {
        bool awaits_check = watched->cpu.experts->slabs[slab].landed == SLAB_WHOLE;
        assert_int_equal(latest.in_memory[slab % EXPERTS], tiers[slab] == SLUICE_TIER_RAM || awaits_check);
    }
    memset(&latest, 0, sizeof latest);
}

WRAPPER(size_t, store_request_in_place_of, store *experts, uint32_t layer, const expert_demand *demands,
        size_t count, const expert_demand *own, size_t own_count, pass_shape shape) {
    for (size_t i = 0; watched && i < count; i++)
        assert_int_equal(demands[i].tokens, latest.taken[demands[i].expert]);
    for (uint32_t expert = 0; watched && expert < EXPERTS; expert++) {
        totals.own[layer * EXPERTS + expert] += (float)latest.own[expert];
        totals.replaced += latest.own[expert] > latest.taken[expert];
    }
    if (watched)
        check_preference(layer);
    return __real_store_request_in_place_of(experts, layer, demands, count, own, own_count, shape);
}

WRAPPER(void, store_guess, store *experts, uint32_t layer, const uint32_t *choices, uint32_t rows,
        uint32_t per_row) {
    for (uint32_t slot = 0; watched && slot < rows * per_row; slot++)
        assert_true(latest.taken[choices[slot]]);
    if (watched)
        check_preference(layer);
    totals.guesses++;
    __real_store_guess(experts, layer, choices, rows, per_row);
}

/* Returns the first of the sessions. */
static sluice_session *decode(sluice_model *model, uint32_t sessions, uint32_t rows_each) {
    sluice_error error;
    sluice_feed feeds[MOST_SESSIONS] = {0};
    float *logits = malloc((size_t)rows_each * model->info.vocabulary * sizeof *logits);
    for (uint32_t i = 0; i < sessions; i++)
        feeds[i] = (sluice_feed){new_session(model), story_ids(i), rows_each, .logits = i ? NULL : logits};
    for (uint32_t done = 0; done < TOKENS; done += rows_each) {
        assert_ok(sluice_sessions_feed(feeds, sessions, SLUICE_PHASE_DECODE, NULL, &error), &error);
        for (uint32_t i = 0; i < sessions; i++)
            feeds[i].ids += rows_each;
    }
    free(logits);
    return feeds->session;
}

/* ---- Tests ---- */

static void routers_and_guesses_see_the_cache_but_heat_does_not(void **state) {
    (void)state;
    const uint32_t shapes[][2] = {{1, 1}, {MOST_SESSIONS, 1}, {1, 4}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        sluice_model *model = open_routed(SLABS / 2, 0, SLUICE_ROUTING_CACHED);
        memset(&totals, 0, sizeof totals);
        watched = model;
        decode(model, shapes[i][0], shapes[i][1]);
        watched = NULL;
        assert_true(totals.replaced > 0 && totals.guesses > 0);
        assert_memory_equal(model->cpu.experts->choices, totals.own, sizeof totals.own);
        sluice_model_close(model);
    }
}

static void room_for_every_expert_leaves_the_bits_alone_even_while_cold(void **state) {
    (void)state;
    sluice_model *exact = open_routed(SLABS, 0, SLUICE_ROUTING_EXACT);
    sluice_model *model = open_routed(SLABS / 2, 0, SLUICE_MAX_ROUTING);
    decode(model, 1, 1);
    model->budget.experts = exact->budget.experts;
    assert_like_fresh(decode(model, 2, 1), exact, 0);
    sluice_model_close(model);
    sluice_model_close(exact);
}

static void prompts_are_exact_and_so_is_decoding_once_that_is_asked_for(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *exact = open_routed(SLABS, 0, SLUICE_ROUTING_EXACT);
    for (uint32_t batch_rows = 0; batch_rows <= 1; batch_rows++) {
        sluice_model *model = open_routed(SLABS / 2, batch_rows, SLUICE_MAX_ROUTING);
        decode(model, 1, 1);
        sluice_session *session = new_session(model);
        assert_ok(sluice_session_prefill(session, story_ids(1), TOKENS, NULL, NULL, &error), &error);
        assert_like_fresh(session, exact, 0);
        assert_ok(sluice_model_set_routing(model, SLUICE_ROUTING_EXACT, &error), &error);
        assert_like_fresh(decode(model, 1, 1), exact, 0);
        sluice_model_close(model);
    }
    sluice_model_close(exact);
}

static void a_strength_out_of_range_is_refused(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_routed(SLABS, 0, SLUICE_ROUTING_EXACT);
    const float wrong[] = {-0.1f, 10.5f, NAN, INFINITY};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_fails(sluice_model_set_routing(model, wrong[i], &error), &error, SLUICE_E_ARGUMENT, "0 to 10");
    sluice_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(routers_and_guesses_see_the_cache_but_heat_does_not),
        cmocka_unit_test(room_for_every_expert_leaves_the_bits_alone_even_while_cold),
        cmocka_unit_test(prompts_are_exact_and_so_is_decoding_once_that_is_asked_for),
        cmocka_unit_test(a_strength_out_of_range_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
