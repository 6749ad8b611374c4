/* The store's side of VRAM, which is only bookkeeping and so needs no device. */
#include "runtime/store/vram_tier.h"
#include "tests/support/store_rig.h"
#include "tests/support/test.h"

static const char *model;

static uint32_t key_of(uint32_t layer, uint32_t expert) {
    return layer * RIG_EXPERTS + expert;
}

/* In every layer, expert 0 is the hottest and each later one is colder. */
static const char *heated_container(void) {
    const char *path = rig_container("model.slab", 1);
    float heat[RIG_LAYERS * RIG_EXPERTS] = {0};
    for (uint32_t key = RIG_EXPERTS; key < COUNT_OF(heat); key++)
        heat[key] = (float)(RIG_EXPERTS - key % RIG_EXPERTS);
    sluice_error error;
    container *file = container_open(path, &error);
    assert_ok(file && container_write_heat(file, heat, &error), &error);
    container_close(file);
    return path;
}

static void the_hottest_experts_are_shared_out_by_size(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 3, .device_count = 2, .slots = {2, 6}};
    store_rig rig;
    rig_open(&rig, model, 8, (store_options){.gpu = &gpu});
    uint32_t slots_taken[2] = {0};
    for (uint32_t key = key_of(1, 0); key < key_of(RIG_LAYERS, 0); key++) {
        uint32_t layer = key / RIG_EXPERTS, expert = key % RIG_EXPERTS;
        vram_place place = store_vram_find(rig.experts, key);
        bool is_placed = layer < gpu.layers && expert < 4;
        assert_int_equal(place.slot != NO_SLOT, is_placed);
        assert_int_equal(rig_tier(&rig, layer, expert) == SLUICE_TIER_VRAM, is_placed);
        slots_taken[place.device] |= place.slot < 8 ? 1U << place.slot : 0;
    }
    assert_int_equal(slots_taken[0], 0x03);
    assert_int_equal(slots_taken[1], 0x3f);
    rig_close(&rig);
}

typedef struct {
    store *experts;
    uint32_t admitted, evicted;
} uploader;

static bool admit_deserving(void *context, const expert_arrival *arrivals, size_t count,
                            sluice_error *error) {
    (void)error;
    uploader *work = context;
    for (size_t i = 0; i < count; i++)
        if (store_vram_deserves(work->experts, arrivals[i].key)) {
            store_vram_admit(work->experts, arrivals[i].key, &work->evicted);
            work->admitted++;
        }
    return true;
}

/* Requests experts of layer 1, and offers VRAM those that arrive. */
static uploader offer(store_rig *rig, const expert_demand *demands, size_t count) {
    uploader work = {.experts = rig->experts, .evicted = NO_KEY};
    store_request(rig->experts, 1, demands, count, DECODE(8));
    expert_consumer consumer = {.consume = admit_deserving, .context = &work, .group_size = 1};
    assert_ok(store_deliver(rig->experts, &consumer, &rig->error), &rig->error);
    return work;
}

static void an_upload_never_evicts_what_the_request_names(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 2, .device_count = 1, .slots = {2}};
    const expert_demand demands[] = {{20, 8}, {1, 1}, {0, 1}};
    store_rig rig;
    rig_open(&rig, model, 8, (store_options){.gpu = &gpu});
    for (int pass = 0; pass < 50; pass++)
        assert_int_equal(offer(&rig, demands, 3).admitted, 0);
    assert_int_equal(rig_stats(&rig).gpu_hits, 2 * 50);
    assert_int_equal(offer(&rig, demands, 2).evicted, key_of(1, 0));

    assert_int_equal(rig_tier(&rig, 1, 0), SLUICE_TIER_DISK);
    assert_int_equal(rig_tier(&rig, 1, 20), SLUICE_TIER_RAM);
    assert_int_equal(store_vram_find(rig.experts, key_of(1, 20)).slot, NO_SLOT);
    assert_false(store_vram_deserves(rig.experts, key_of(1, 20)));
    store_vram_uploaded(rig.experts, key_of(1, 20));
    assert_int_equal(rig_tier(&rig, 1, 20), SLUICE_TIER_VRAM);
    assert_int_equal(store_vram_find(rig.experts, key_of(1, 20)).slot, 0);
    rig_close(&rig);
}

static void an_uploaded_expert_gives_up_its_ram_slot(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 2, .device_count = 1, .slots = {2}};
    store_rig rig;
    rig_open(&rig, model, 8, (store_options){.gpu = &gpu});
    rig_await_cached(&rig, 8 + gpu.slots[0]);
    uint32_t admitted = 0;
    for (int pass = 0; pass < 50; pass++)
        admitted += offer(&rig, &(expert_demand){20, 8}, 1).admitted;
    assert_int_equal(admitted, 1);
    store_vram_uploaded(rig.experts, key_of(1, 20));
    assert_ok(rig_decode(&rig, 2, 30, 1), &rig.error);
    rig_await_cached(&rig, 8 + gpu.slots[0]); /* different experts, so the miss evicted none */
    rig_close(&rig);
}

static void shrinking_moves_a_hot_expert_over_a_cold_one(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 2, .device_count = 1, .slots = {2}};
    store_rig rig;
    rig_open(&rig, model, 8, (store_options){.gpu = &gpu});
    for (int pass = 0; pass < 50; pass++)
        offer(&rig, &(expert_demand){1, 8}, 1);
    vram_move move;
    assert_true(store_vram_resize(rig.experts, 0, 1, &move));
    assert_memory_equal(&move, (&(vram_move){key_of(1, 0), key_of(1, 1), .from = 1, .to = 0}), sizeof move);
    assert_false(store_vram_resize(rig.experts, 0, 1, &move));
    assert_int_equal(store_vram_find(rig.experts, key_of(1, 0)).slot, NO_SLOT);
    assert_int_equal(store_vram_find(rig.experts, key_of(1, 1)).slot, 0);
    rig_close(&rig);
}

static bool borrow_each(void *context, const expert_arrival *arrivals, size_t count, sluice_error *error) {
    (void)error;
    for (size_t i = 0; i < count; i++)
        assert_int_not_equal(store_borrow(((store_rig *)context)->experts, arrivals[i].key), LOAN_REFUSED);
    return true;
}

static unsigned recalls;

static void return_both(void *context) {
    recalls++;
    for (uint32_t expert = 20; expert < 22; expert++)
        store_return(((store_rig *)context)->experts, key_of(1, expert));
}

/* No slab has to leave, but the two on loan would leave a request no slot. */
static void a_smaller_budget_recalls_the_loans(void **state) {
    (void)state;
    store_rig rig;
    const store_gpu gpu = {2, 1, .slots = {2}, .locker.context = &rig, .recall_loans = return_both};
    rig_open(&rig, rig_container("cold.slab", 1), 8, (store_options){.gpu = &gpu});
    rig_request(&rig, 1, 20, 2, DECODE(1));
    expert_consumer consumer = {.consume = borrow_each, .context = &rig, .group_size = 1};
    assert_ok(store_deliver(rig.experts, &consumer, &rig.error), &rig.error);
    store_set_budget(rig.experts, 8 * rig.slab_bytes);
    assert_int_equal(recalls, 0);
    store_set_budget(rig.experts, 2 * rig.slab_bytes);
    assert_int_equal(recalls, 1);
    assert_ok(rig_decode(&rig, 2, 5, RIG_TOP_K), &rig.error);
    rig_close(&rig);
}

int main(void) {
    model = heated_container();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hottest_experts_are_shared_out_by_size),
        cmocka_unit_test(an_upload_never_evicts_what_the_request_names),
        cmocka_unit_test(an_uploaded_expert_gives_up_its_ram_slot),
        cmocka_unit_test(shrinking_moves_a_hot_expert_over_a_cold_one),
        cmocka_unit_test(a_smaller_budget_recalls_the_loans),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
