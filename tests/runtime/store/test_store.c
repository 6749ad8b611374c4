/* The store on files that behave. */
#include "base/os.h"
#include "base/random.h"
#include "tests/support/random_container.h"
#include "tests/support/store_rig.h"
#include "tests/support/tamper.h"
#include "tests/support/test.h"

static const sluice_io MODES[] = {SLUICE_IO_AUTO, SLUICE_IO_BUFFERED, SLUICE_IO_MMAP};
static const char *model;

/* Decoding, guessing, prefill, dropped requests and a moving budget, in any order. */
static void act_at_random(store_rig *rig, uint32_t slots, random_state *generator) {
    uint32_t layer = 1, first = 0;
    for (int step = 0; step < 250; step++) {
        if (random_below(generator, 12) == 0) {
            uint64_t budget = (2 + random_below(generator, slots - 1)) * rig->slab_bytes;
            store_set_budget(rig->experts, budget);
            assert_true(rig_stats(rig).cached_bytes <= budget);
        }
        const pass_shape passes[] = {DECODE(1), DECODE(1), DECODE(1),  DECODE(1),
                                     DECODE(1), DECODE(8), PREFILL(1), PREFILL(100)};
        pass_shape pass = passes[random_below(generator, COUNT_OF(passes))];
        uint32_t count = pass.rows == 1 ? RIG_TOP_K : 1 + (uint32_t)random_below(generator, RIG_EXPERTS);
        uint32_t next_layer = layer % (RIG_LAYERS - 1) + 1,
                 next = (uint32_t)random_below(generator, RIG_EXPERTS);
        rig->is_eager = pass.rows == 1 && step % 3;
        rig_request(rig, layer, first, count, pass);
        rig_guess(rig, next_layer, next + (random_below(generator, 5) ? 0 : 2), RIG_TOP_K);
        if (random_below(generator, 10))
            assert_ok(rig_collect(rig, layer, first, count), &rig->error);
        layer = next_layer;
        first = next;
    }
}

static void any_sequence_of_calls_gives_the_right_slabs(void **state) {
    (void)state;
    const uint32_t budgets[] = {2, 3, 9, 40, RIG_SLABS};
    random_state generator = {1};
    for (size_t mode = 0; mode < COUNT_OF(MODES); mode++)
        for (size_t i = 0; i < COUNT_OF(budgets); i++) {
            store_rig rig;
            rig_open(&rig, model, budgets[i], (store_options){.io = MODES[mode], .pin_bytes = i % 2 * MIB});
            act_at_random(&rig, budgets[i], &generator);
            rig_close(&rig);
        }
}

static void a_pool_of_huge_pages_grows_and_shrinks_under_its_readers(void **state) {
    (void)state;
    random_state generator = {2};
    store_rig rig;
    rig_open(&rig, rig_aligned_container("padded.slab", 1, MIB), 70, (store_options){0});
    act_at_random(&rig, 70, &generator);
    rig_close(&rig);
}

static void auto_maps_what_fits_and_streams_the_rest(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, RIG_SLABS, (store_options){0});
    assert_int_equal(rig_stats(&rig).io, SLUICE_IO_MMAP);
    rig_await_cached(&rig, RIG_SLABS);
    assert_int_equal(rig_tier(&rig, 0, 0), SLUICE_TIER_NONE);
    rig_close(&rig);

    rig_open(&rig, model, RIG_SLABS - 1, (store_options){0});
    assert_int_not_equal(rig_stats(&rig).io, SLUICE_IO_MMAP);
    assert_ok(rig_decode(&rig, 1, 0, RIG_TOP_K), &rig.error);
    assert_int_equal(rig_stats(&rig).cached_bytes, RIG_TOP_K * rig.slab_bytes);
    rig_close(&rig);
}

static void a_prefetch_and_a_demand_share_one_read_and_one_slot(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 40, (store_options){0});
    rig_request(&rig, 1, 0, 1, DECODE(1));
    rig_guess(&rig, 2, 7, 1);
    assert_ok(rig_collect(&rig, 1, 0, 1) && rig_decode(&rig, 2, 7, 1), &rig.error);
    sluice_store_stats stats = rig_stats(&rig);
    assert_int_equal(stats.prefetches, 1);
    assert_int_equal(stats.prefetches_used, 1);
    assert_int_equal(stats.misses, 2);
    assert_int_equal(stats.bytes_read, 2 * rig.slab_bytes);
    assert_int_equal(stats.cached_bytes, 2 * rig.slab_bytes);
    rig_close(&rig);
}

/* However the rows' guesses overlap, each expert is read once, and is there for the request. */
static void a_decode_pass_of_several_rows_prefetches_for_each(void **state) {
    (void)state;
    enum { COMPUTE_NS = 20000000 };
    const uint32_t choices[3][RIG_TOP_K] = {{0, 1, 2, 3}, {3, 4, 5, 0}, {6, 7, 8, 9}};
    store_rig rig;
    rig_open(&rig, model, 16, (store_options){0});
    uint64_t most = 0;
    /* The store learns how long the drive rests, and then fills that time. */
    for (uint32_t step = 0; step < 200 && most < 10; step++) {
        uint32_t layer = 1 + step % 4;
        uint64_t before = rig_stats(&rig).prefetches_used;
        store_set_budget(rig.experts, 0);
        store_set_budget(rig.experts, 16 * rig.slab_bytes);
        rig_request(&rig, layer, 20, 3, DECODE(3));
        assert_ok(rig_collect(&rig, layer, 20, 3), &rig.error);
        assert_true(store_wants_guesses(rig.experts));
        store_guess(rig.experts, layer % 4 + 1, choices[0], 3, RIG_TOP_K);
        os_sleep(COMPUTE_NS);
        rig_request(&rig, layer % 4 + 1, 0, 10, DECODE(3));
        assert_ok(rig_collect(&rig, layer % 4 + 1, 0, 10), &rig.error);
        os_sleep(COMPUTE_NS);
        most = max_u64(most, rig_stats(&rig).prefetches_used - before);
    }
    assert_int_equal(most, 10);
    assert_int_equal(rig_stats(&rig).prefetches, rig_stats(&rig).prefetches_used);
    rig_close(&rig);
}

/* Each read that starts takes the slot of an old expert. */
static void a_full_cache_starts_the_reads_of_every_decoded_row(void **state) {
    (void)state;
    enum { ROWS = 4, MISSES = ROWS * RIG_TOP_K };
    store_rig rig;
    rig_open(&rig, model, 2 * RIG_EXPERTS, (store_options){0});
    for (uint32_t key = RIG_EXPERTS; key < 3 * RIG_EXPERTS; key += RIG_TOP_K)
        assert_ok(rig_decode(&rig, key / RIG_EXPERTS, key % RIG_EXPERTS, RIG_TOP_K), &rig.error);
    rig_request(&rig, 3, 0, MISSES, DECODE(ROWS));
    uint32_t evicted = 0;
    for (uint32_t key = RIG_EXPERTS; key < 3 * RIG_EXPERTS; key++)
        evicted += rig_tier(&rig, key / RIG_EXPERTS, key % RIG_EXPERTS) == SLUICE_TIER_DISK;
    assert_int_equal(evicted, MISSES);
    rig_close(&rig);
}

static void a_prefill_pass_of_one_row_is_not_decode(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 40, (store_options){0});
    rig_request(&rig, 1, 0, RIG_TOP_K, PREFILL(1));
    assert_false(store_wants_guesses(rig.experts));
    rig_await_cached(&rig, RIG_TOP_K); /* only in prefill does the store's thread read for a request */
    rig_close(&rig);
}

/* How many of so many layers asked for guesses. */
static unsigned decode_guessing(store_rig *rig, unsigned layers, bool right) {
    unsigned asked = 0;
    for (uint32_t step = 0; step < layers; step++) {
        uint32_t layer = 1 + step % 4, first = step * 5 % RIG_EXPERTS;
        rig_request(rig, layer, first, 2, DECODE(1));
        if (store_wants_guesses(rig->experts)) {
            rig_guess(rig, layer % 4 + 1, first + (right ? 5 : 15), 2);
            asked++;
        }
        assert_ok(rig_collect(rig, layer, first, 2), &rig->error);
    }
    return asked;
}

static void guessing_stops_while_it_does_not_pay(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 8, (store_options){0});
    decode_guessing(&rig, 128, false);
    assert_in_range(rig_stats(&rig).prefetches, 1, 20);
    assert_in_range(decode_guessing(&rig, 128, false), 1, 16);
    decode_guessing(&rig, 640, true);
    assert_int_equal(decode_guessing(&rig, 64, true), 64);
    assert_true(rig_stats(&rig).prefetches_used >= 64);
    rig_close(&rig);
}

static void prefill_reads_each_slab_once_and_runs_ahead(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 100, (store_options){0});
    rig_request(&rig, 1, 0, RIG_EXPERTS, PREFILL(512));
    assert_ok(rig_collect(&rig, 1, 0, RIG_EXPERTS), &rig.error);
    rig_await_cached(&rig, 2 * RIG_EXPERTS);
    assert_ok(rig_prefill(&rig), &rig.error);
    assert_int_equal(rig_stats(&rig).bytes_read, RIG_SLABS * rig.slab_bytes);
    rig_close(&rig);
}

static void prefill_leaves_what_decoding_needs(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 24, (store_options){0});
    for (uint32_t step = 0; step < 400; step++)
        assert_ok(rig_decode(&rig, 1 + step % 4, 10, RIG_TOP_K), &rig.error);
    for (int pass = 0; pass < 3; pass++)
        assert_ok(rig_prefill(&rig), &rig.error);
    uint64_t misses = rig_stats(&rig).misses;
    for (uint32_t layer = 1; layer < RIG_LAYERS; layer++)
        assert_ok(rig_decode(&rig, layer, 10, RIG_TOP_K), &rig.error);
    assert_int_equal(rig_stats(&rig).misses, misses);
    rig_close(&rig);
}

static void the_manifest_warms_the_cache(void **state) {
    (void)state;
    const char *path = rig_container("placed.slab", 1);
    float heat[RIG_LAYERS][RIG_EXPERTS] = {[1][5] = 9, [2][6] = 1, [3][7] = 8, [4][8] = 7};
    sluice_error error;
    container *file = container_open(path, &error);
    assert_ok(file && container_write_heat(file, heat[0], &error), &error);
    container_close(file);
    store_rig rig;
    rig_open(&rig, path, 3, (store_options){0});
    rig_await_cached(&rig, 3);
    assert_int_equal(rig_tier(&rig, 2, 6), SLUICE_TIER_DISK);
    assert_ok(rig_decode(&rig, 4, 8, 1), &rig.error);
    assert_int_equal(rig_stats(&rig).hits, 1);
    rig_close(&rig);
}

static void a_dense_model_needs_no_slots(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 2, 0, 0);
    container_spec spec = small_spec(&desc);
    write_random_container(scratch_path("dense.slab"), &spec, 1);
    store_rig rig;
    rig_open(&rig, scratch_path("dense.slab"), 0,
             (store_options){.pin_bytes = SLUICE_PIN_ALL, .learn = true});
    assert_int_equal(store_minimum_budget(rig.file), 0);
    store_set_budget(rig.experts, 0);
    assert_int_equal(rig_stats(&rig).cached_bytes, 0);
    assert_ok(store_check_file(rig.experts, &rig.error), &rig.error);
    rig_close(&rig);
}

static void slabs_across_2_and_4_gib_are_read_right(void **state) {
    (void)state;
    const char *path = rig_container("large.slab", 1);
    for (uint64_t boundary = 2 * GIB; boundary <= 4 * GIB; boundary *= 2) {
        move_slabs(path, boundary - MIB);
        for (size_t trial = 0; trial < 2 * COUNT_OF(MODES); trial++) {
            store_rig rig;
            rig_open(&rig, path, trial % 2 ? RIG_SLABS : 4, (store_options){.io = MODES[trial / 2]});
            assert_ok(rig_decode(&rig, 4, 0, RIG_TOP_K) && rig_prefill(&rig), &rig.error);
            rig_close(&rig);
        }
    }
}

int main(void) {
    model = rig_container("model.slab", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_sequence_of_calls_gives_the_right_slabs),
        cmocka_unit_test(a_pool_of_huge_pages_grows_and_shrinks_under_its_readers),
        cmocka_unit_test(auto_maps_what_fits_and_streams_the_rest),
        cmocka_unit_test(a_prefetch_and_a_demand_share_one_read_and_one_slot),
        cmocka_unit_test(a_decode_pass_of_several_rows_prefetches_for_each),
        cmocka_unit_test(a_full_cache_starts_the_reads_of_every_decoded_row),
        cmocka_unit_test(a_prefill_pass_of_one_row_is_not_decode),
        cmocka_unit_test(guessing_stops_while_it_does_not_pay),
        cmocka_unit_test(prefill_reads_each_slab_once_and_runs_ahead),
        cmocka_unit_test(prefill_leaves_what_decoding_needs),
        cmocka_unit_test(the_manifest_warms_the_cache),
        cmocka_unit_test(a_dense_model_needs_no_slots),
        cmocka_unit_test(slabs_across_2_and_4_gib_are_read_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
