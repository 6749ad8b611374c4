/* What gives way when sessions, scratch and experts do not all fit. */
#include "tests/support/test.h"

#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

static const char *path;
static sluice_error error;

/* A page of the f32 cache is one huge page, and a slab half of one, so the budget feels each. */
static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 1, 16, 2);
    desc.context = 2 * KV_PAGE;
    desc.layers[0].attention = (attention_desc){.heads = 4, .kv_heads = 4, .head_dim = 256, .scale = 0.06f};
    container_spec spec = small_spec(&desc);
    spec.alignment = HUGE_PAGE / 2;
    path = scratch_path("model.slab");
    write_random_container(path, &spec, 1);
    return 0;
}

static sluice_model *open_model(uint32_t threads) {
    return open_test_model(path, (sluice_options){.kv = SLUICE_KV_F32, .threads = threads});
}

/* Cuts the budget to what the sessions hold and what decoding needs, and `spare` bytes more. */
static void leave_room(sluice_model *model, uint64_t spare) {
    model->budget.room = kv_cache_bytes(&model->cache, (block_counts){0}) +
                         store_minimum_budget(model->file) +
                         pass_bytes(&model->pipeline, (batch_size){1, model->info.context}) + spare;
    for (const sluice_session *session = model->sessions; session; session = session->next)
        model->budget.room += session_overhead(model->program->desc, model->info.context);
}

static sluice_session *pooled_story(sluice_model *model, uint32_t story, uint32_t count) {
    sluice_session *session = sluice_model_session_for(model, story_ids(story), count, &error);
    assert_ok(session && sluice_session_prefill(session, story_ids(story), count, NULL, NULL, &error),
              &error);
    return session;
}

static bool holds_story(const sluice_model *model, uint32_t story, uint32_t count) {
    for (const sluice_session *session = model->sessions; session; session = session->next)
        if (session_common_prefix(session, story_ids(story), count + 1) == count)
            return true;
    return false;
}

/* ---- Pooled sessions ---- */

static void the_session_that_was_idle_longest_goes_first(void **state) {
    (void)state;
    sluice_model *model = open_model(1);
    sluice_session *own = new_session(model);
    for (uint32_t story = 0; story < 3; story++)
        pooled_story(model, story, 20);
    pooled_story(model, 0, 21);
    leave_room(model, 0);
    feed_story(own, 3, 1);
    assert_true(holds_story(model, 0, 21) && !holds_story(model, 1, 20) && holds_story(model, 2, 20));
    sluice_model_close(model);
}

static void an_idle_session_goes_before_a_pass_gets_shorter(void **state) {
    (void)state;
    sluice_model *model = open_model(1);
    sluice_session *own = new_session(model);
    pooled_story(model, 0, 20);
    feed_story(own, 1, KV_PAGE - 4);
    leave_room(model, 0);
    uint32_t passes = 0; /* progress comes after each layer, and there is one */
    sluice_monitor monitor = {.progress = count_call, .context = &passes};
    assert_ok(sluice_session_feed(own, story_ids(1), 8, NULL, &monitor, &error), &error);
    assert_int_equal(passes, 1);
    assert_false(holds_story(model, 0, 20));
    sluice_model_close(model);
}

static void a_pooled_session_is_not_freed_while_it_is_fed(void **state) {
    (void)state;
    sluice_model *model = open_model(1);
    sluice_session *pooled = pooled_story(model, 0, KV_PAGE);
    leave_room(model, 0);
    assert_fails(sluice_session_feed(pooled, story_ids(1), 1, NULL, NULL, &error), &error, SLUICE_E_MEMORY,
                 "do not fit");
    assert_true(holds_story(model, 0, KV_PAGE));
    sluice_model_close(model);
}

/* With many threads, the scratch of one token is far larger than a session. */
static void the_pool_does_not_free_the_session_that_it_forks(void **state) {
    (void)state;
    sluice_model *model = open_model(64);
    pooled_story(model, 0, 40);
    leave_room(model, 0);
    sluice_session *session = sluice_model_session_for(model, story_ids(0), 11, &error);
    assert_ok(session, &error);
    assert_true(holds_story(model, 0, 40));
    sluice_model_close(model);
}

static sluice_session *borrowed_story(sluice_model *model, uint32_t story, uint32_t count) {
    sluice_session *session = sluice_model_borrow_session(model, story_ids(story), count, &error);
    assert_ok(session && sluice_session_prefill(session, story_ids(story), count, NULL, NULL, &error),
              &error);
    return session;
}

static void a_borrowed_session_is_forked_but_neither_handed_out_nor_freed(void **state) {
    (void)state;
    sluice_model *model = open_model(1);
    sluice_session *first = borrowed_story(model, 0, 20);
    assert_int_equal(sluice_model_reusable(model, story_ids(0), 30), 20);
    sluice_session *second = borrowed_story(model, 0, 30);
    assert_true(first != second && model->tokens == 30);
    leave_room(model, 0);
    assert_fails(sluice_session_feed(second, story_ids(1), KV_PAGE, NULL, NULL, &error), &error,
                 SLUICE_E_MEMORY, "do not fit");
    assert_ptr_equal(second->next, first);
    sluice_session_give_back(first);
    feed_story(second, 1, KV_PAGE);
    assert_null(second->next);
    sluice_model_close(model);
}

static void a_crowd_of_idle_sessions_is_kept_only_while_it_takes_little(void **state) {
    (void)state;
    for (uint32_t spare = 0; spare <= 100; spare += 100) {
        sluice_model *model = open_model(1);
        sluice_session *sessions[7];
        uint32_t kept = 0;
        for (uint32_t story = 0; story < COUNT_OF(sessions); story++)
            sessions[story] = borrowed_story(model, story, 20);
        leave_room(model, spare * MIB);
        for (uint32_t story = 0; story < COUNT_OF(sessions); story++)
            sluice_session_give_back(sessions[story]);
        for (uint32_t story = 0; story < COUNT_OF(sessions); story++)
            kept += holds_story(model, story, 20);
        assert_int_equal(kept, spare ? COUNT_OF(sessions) : 4);
        sluice_model_close(model);
    }
}

/* ---- The sum ---- */

static void sessions_that_are_said_to_fit_do_and_a_shared_page_counts_once(void **state) {
    (void)state;
    sluice_model *model = open_model(1);
    sluice_session *first = borrowed_story(model, 0, KV_PAGE), *second = borrowed_story(model, 0, KV_PAGE);
    pooled_story(model, 1, 20);
    leave_room(model, HUGE_PAGE);
    sluice_growth plans[] = {{first, KV_PAGE + 1}, {second, KV_PAGE + 1}};
    assert_true(sluice_model_fits(model, plans, 2, 1, 0));
    assert_false(sluice_model_fits(model, plans, 2, 1, MIB));
    assert_false(sluice_model_fits(model, plans, 2, KV_PAGE, 0));
    assert_false(sluice_model_fits(model, (sluice_growth[]){plans[0], {NULL, KV_PAGE + 1}}, 2, 1, 0));
    feed_story(first, 2, 1);
    feed_story(second, 3, 1);
    sluice_model_close(model);
}

static void empty_sessions_count_too(void **state) {
    (void)state;
    enum { SPARE = 64 * 1024 };
    sluice_model *model = open_model(1);
    leave_room(model, SPARE);
    uint64_t ids_and_logits = model->info.context * sizeof(int32_t) + model->info.vocabulary * sizeof(float);
    uint32_t count = 0;
    while (count <= SPARE / ids_and_logits && sluice_session_new(model, &error))
        count++;
    assert_in_range(count, SPARE / ids_and_logits / 2, SPARE / ids_and_logits);
    assert_int_equal(error.status, SLUICE_E_MEMORY);
    sluice_model_close(model);
}

static void what_the_caller_reserves_comes_out_of_the_room(void **state) {
    (void)state;
    sluice_model *whole = open_test_model(path, (sluice_options){.ram = 100 * MIB, .threads = 1});
    sluice_model *rest =
        open_test_model(path, (sluice_options){.ram = 100 * MIB, .threads = 1, .reserved = 30 * MIB});
    assert_int_equal(rest->budget.room, whole->budget.room - 30 * MIB);
    sluice_model_close(rest);
    sluice_model_close(whole);
}

static void reserving_more_frees_idle_sessions_and_reserving_less_makes_room(void **state) {
    (void)state;
    sluice_model *model =
        open_test_model(path, (sluice_options){.kv = SLUICE_KV_F32, .threads = 1, .reserved = 8 * MIB});
    sluice_session *own = new_session(model);
    pooled_story(model, 0, 20);
    feed_story(own, 1, KV_PAGE);
    leave_room(model, 0);
    assert_ok(sluice_model_reserve(model, 8 * MIB + HUGE_PAGE, &error), &error);
    assert_false(holds_story(model, 0, 20));
    assert_fails(sluice_model_reserve(model, 12 * MIB, &error), &error, SLUICE_E_MEMORY, "raise --ram");
    assert_fails(sluice_session_feed(own, story_ids(1), 1, NULL, NULL, &error), &error, SLUICE_E_MEMORY,
                 "do not fit");
    assert_ok(sluice_model_reserve(model, 0, &error), &error);
    feed_story(own, 1, 1);
    sluice_model_close(model);
}

static uint64_t scratch_after_a_prompt_and_a_token(uint64_t spare) {
    sluice_model *model = open_model(1);
    sluice_session *session = new_session(model);
    leave_room(model, spare);
    feed_story(session, 0, KV_PAGE - 1);
    assert_true(model->scratch.held > HUGE_PAGE);
    feed_story(session, 0, 1);
    uint64_t held = model->scratch.held;
    sluice_model_close(model);
    return held;
}

static void the_scratch_of_a_prompt_is_kept_only_if_every_expert_fits_too(void **state) {
    (void)state;
    assert_int_equal(scratch_after_a_prompt_and_a_token(16 * MIB), HUGE_PAGE);
    assert_true(scratch_after_a_prompt_and_a_token(32 * MIB) > HUGE_PAGE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_session_that_was_idle_longest_goes_first),
        cmocka_unit_test(an_idle_session_goes_before_a_pass_gets_shorter),
        cmocka_unit_test(a_pooled_session_is_not_freed_while_it_is_fed),
        cmocka_unit_test(the_pool_does_not_free_the_session_that_it_forks),
        cmocka_unit_test(a_borrowed_session_is_forked_but_neither_handed_out_nor_freed),
        cmocka_unit_test(a_crowd_of_idle_sessions_is_kept_only_while_it_takes_little),
        cmocka_unit_test(sessions_that_are_said_to_fit_do_and_a_shared_page_counts_once),
        cmocka_unit_test(empty_sessions_count_too),
        cmocka_unit_test(what_the_caller_reserves_comes_out_of_the_room),
        cmocka_unit_test(reserving_more_frees_idle_sessions_and_reserving_less_makes_room),
        cmocka_unit_test(the_scratch_of_a_prompt_is_kept_only_if_every_expert_fits_too),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
