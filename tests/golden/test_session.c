/* The numbers in a saved session must go on meaning what they meant. */
#include "tests/support/test.h"

#include "sluice/text.h"

static void check_session(const char *model_path, const char *session_path, sluice_kv kv) {
    sluice_error error;
    sluice_options options = {.gpu = "off", .threads = 1, .kv = kv, .forget_heat = true};
    sluice_model *model = sluice_model_open(model_path, &options, &error);
    assert_ok(model, &error);
    sluice_session *loaded = sluice_session_new(model, &error), *fresh = sluice_session_new(model, &error);
    assert_ok(loaded && fresh && sluice_session_load(loaded, session_path, NULL, &error), &error);

    size_t count, reused;
    int32_t ids[1024] = {0};
    const int32_t *held = sluice_session_ids(loaded, &count);
    assert_in_range(count, 20, COUNT_OF(ids) - 1);
    memcpy(ids, held, count * sizeof *ids);
    /* The saved logits, then one token more on the saved state, then one less from its checkpoint. */
    const size_t lengths[] = {count, count + 1, count - 1};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        assert_ok(sluice_session_prefill(loaded, ids, lengths[i], &reused, NULL, &error) &&
                      sluice_session_prefill(fresh, ids, lengths[i], NULL, NULL, &error),
                  &error);
        assert_in_range(reused, i < 2 ? count : 1, count);
        /* Another processor may round a value of the cache the other way. */
        for (uint32_t id = 0; id < sluice_model_describe(model)->vocabulary; id++)
            assert_float_equal(sluice_session_logits(loaded)[id], sluice_session_logits(fresh)[id], 2e-3);
    }
    sluice_model_close(model);
}

static void a_loaded_state_gives_the_logits_of_a_fresh_one(void **state) {
    (void)state;
    check_session("tests/golden/format1/f32.slab", "tests/golden/format1/f32.session", SLUICE_KV_F16);
}

/* Saved by `chat` after a message of 600 tokens, when the windowed layers had released their first pages. */
static void so_does_one_without_its_released_pages(void **state) {
    (void)state;
    check_session("tests/golden/format1/bf16.slab", "tests/golden/format2/bf16.session", SLUICE_KV_F16);
}

/* Saved by `chat --kv q8`. */
static void so_does_one_in_q8(void **state) {
    (void)state;
    check_session("tests/golden/format1/f32.slab", "tests/golden/kv_q8/f32.session", SLUICE_KV_Q8);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loaded_state_gives_the_logits_of_a_fresh_one),
        cmocka_unit_test(so_does_one_without_its_released_pages),
        cmocka_unit_test(so_does_one_in_q8),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
