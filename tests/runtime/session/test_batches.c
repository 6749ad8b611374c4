/* Sequences that share a pass each get the bits that they get alone. */
#include "tests/support/test.h"

#include <math.h>
#include <stdio.h>

#include "sluice/convert.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

#define FIXTURES "tests/fixtures/models"
enum { SEQUENCES = 8, DECODE_PASSES = 3, LONGEST = 530, STREAMED_SLOTS = 3 };

/* Some end just before a page does, so that decoding crosses into the next. */
static const uint32_t LENGTHS[SEQUENCES] = {40, 1, 255, 7, LONGEST - 2 * DECODE_PASSES, 2, 254, 101};

static const char *hybrid_path;

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 5, 20, 3);
    add_every_block(&desc);
    desc.context = 2048;
    hybrid_path = write_small_model("hybrid.slab", &desc);
    return 0;
}

/* Returns how many passes it took: progress comes after each layer of each. */
static uint32_t feed_together(const sluice_feed *feeds, size_t count, sluice_phase phase) {
    sluice_error error;
    uint32_t calls = 0;
    sluice_monitor monitor = {.progress = count_call, .context = &calls};
    assert_ok(sluice_sessions_feed(feeds, count, phase, &monitor, &error), &error);
    return calls / feeds->session->model->program->layer_count;
}

static sluice_store_stats stats_of(const sluice_model *model) {
    sluice_stats stats;
    sluice_model_stats(model, &stats);
    return stats.store;
}

/* A process-wide --ram cannot be made this tight for so small a model. */
static sluice_model *open_streamed(const char *path, uint32_t slots) {
    sluice_model *model =
        open_test_model(path, (sluice_options){.threads = 2, .batch = 2048, .io = SLUICE_IO_BUFFERED});
    model->budget.experts = slots * container_totals_of(model->file).slab;
    return model;
}

/* ---- Every family ---- */

/* The logits of every token, [SEQUENCES, LONGEST, vocabulary]. */
static float *logits_alone(const char *path) {
    sluice_error error;
    sluice_model *model = open_test_model(path, (sluice_options){.threads = 1});
    size_t stride = (size_t)LONGEST * model->info.vocabulary;
    float *logits = malloc(SEQUENCES * stride * sizeof *logits);
    assert_non_null(logits);
    for (uint32_t i = 0; i < SEQUENCES; i++)
        assert_ok(sluice_session_feed(new_session(model), story_ids(i), LENGTHS[i] + 2 * DECODE_PASSES,
                                      logits + i * stride, NULL, &error),
                  &error);
    sluice_model_close(model);
    return logits;
}

/* Pass 0 is the prompts. Half of the sequences want every row's logits, and the others only the last. */
static void compare_pass(sluice_session **sessions, uint32_t pass, const float *alone, float *rows) {
    size_t vocabulary = sessions[0]->model->info.vocabulary, stride = LONGEST * vocabulary;
    sluice_feed feeds[SEQUENCES];
    for (uint32_t i = 0; i < SEQUENCES; i++)
        feeds[i] = (sluice_feed){sessions[i], story_ids(i) + sessions[i]->kv.length,
                                 pass ? 1 + (i * pass % 3 == 1) : LENGTHS[i],
                                 .logits = (i + pass) % 2 ? rows + i * stride : NULL};
    assert_int_equal(feed_together(feeds, SEQUENCES, pass ? SLUICE_PHASE_DECODE : SLUICE_PHASE_PREFILL), 1);
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        const float *end = alone + i * stride + sessions[i]->kv.length * vocabulary;
        size_t floats = feeds[i].count * vocabulary;
        assert_memory_equal(sluice_session_logits(sessions[i]), end - vocabulary, vocabulary * sizeof(float));
        assert_true(!feeds[i].logits || memcmp(feeds[i].logits, end - floats, floats * sizeof(float)) == 0);
    }
}

static void compare_together(sluice_model *model, const float *alone) {
    sluice_session *sessions[SEQUENCES];
    for (size_t i = 0; i < SEQUENCES; i++)
        sessions[i] = new_session(model);
    float *rows = malloc((size_t)SEQUENCES * LONGEST * model->info.vocabulary * sizeof *rows);
    assert_non_null(rows);
    for (uint32_t pass = 0; pass <= DECODE_PASSES; pass++)
        compare_pass(sessions, pass, alone, rows);
    free(rows);
}

static void check_container(const char *path) {
    float *alone = logits_alone(path);
    sluice_model *resident = open_test_model(path, (sluice_options){.threads = 2, .batch = 2048});
    sluice_model *streamed = open_streamed(path, STREAMED_SLOTS);
    compare_together(resident, alone);
    compare_together(streamed, alone);
    assert_true(!resident->info.experts || stats_of(streamed).bytes_read > stats_of(resident).bytes_read);
    sluice_model_close(streamed);
    sluice_model_close(resident);
    free(alone);
}

static void eight_sequences_get_their_own_bits_in_every_family(void **state) {
    (void)state;
    sluice_error error;
    os_listing families;
    assert_ok(os_list_folder(FIXTURES, &families, &error), &error);
    assert_true(families.count >= 17);
    for (size_t i = 0; i < families.count; i++) {
        char source[256];
        snprintf(source, sizeof source, FIXTURES "/%s", families.names[i]);
        const char *path = scratch_path(families.names[i]);
        print_message("%s\n", families.names[i]);
        assert_ok(
            sluice_convert(source, path, &(sluice_convert_options){.alignment = 4 * KIB}, NULL, NULL, &error),
            &error);
        check_container(path);
    }
    os_listing_free(&families);
    check_container(hybrid_path);
}

static void eight_sequences_get_their_own_bits_with_several_streams(void **state) {
    (void)state;
    static model_desc desc;
    for (int gated = 0; gated < 2; gated++) {
        small_description(&desc, 4, 20, 3);
        add_every_block(&desc);
        add_streams(&desc, gated);
        desc.context = 2048;
        check_container(write_small_model(gated ? "gated.slab" : "sinkhorn.slab", &desc));
    }
}

/* ---- Scheduling ---- */

static void fill_feeds(sluice_model *model, sluice_feed *feeds, uint32_t count, uint32_t tokens) {
    for (uint32_t i = 0; i < count; i++)
        feeds[i] = (sluice_feed){new_session(model), story_ids(i % STORIES) + i, .count = tokens};
}

static void what_exceeds_a_pass_is_cut_evenly(void **state) {
    (void)state;
    enum { MANY = MAX_SEQUENCES + 6 };
    const struct {
        uint32_t batch, feeds, tokens, passes;
    } cases[] = {{100, 7, 31, 3}, {1, 3, 2, 6}, {1000, MANY, 2, 2}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        sluice_model *model = open_test_model(hybrid_path, (sluice_options){.batch = cases[i].batch});
        sluice_feed feeds[MANY];
        fill_feeds(model, feeds, cases[i].feeds, cases[i].tokens);
        assert_int_equal(feed_together(feeds, cases[i].feeds, SLUICE_PHASE_PREFILL), cases[i].passes);
        for (size_t j = 0; j < cases[i].feeds; j++)
            assert_like_fresh(feeds[j].session, model, 0);
        sluice_model_close(model);
    }
}

static uint64_t prefetches_in(sluice_phase phase) {
    sluice_model *model = open_streamed(hybrid_path, 40);
    sluice_feed feeds[3];
    fill_feeds(model, feeds, COUNT_OF(feeds), 1);
    for (int step = 0; step < 20; step++) {
        feed_together(feeds, COUNT_OF(feeds), phase);
        for (size_t i = 0; i < COUNT_OF(feeds); i++)
            feeds[i].ids++;
    }
    uint64_t prefetches = stats_of(model).prefetches;
    sluice_model_close(model);
    return prefetches;
}

static void the_phase_decides_on_prefetching_and_the_rows_do_not(void **state) {
    (void)state;
    assert_true(prefetches_in(SLUICE_PHASE_DECODE) > 0);
    assert_int_equal(prefetches_in(SLUICE_PHASE_PREFILL), 0);
}

static uint32_t guessed_rows, rests;

WRAPPER(void, store_guess, store *experts, uint32_t layer, const uint32_t *choices, uint32_t rows,
        uint32_t per_row) {
    guessed_rows = rows;
    __real_store_guess(experts, layer, choices, rows, per_row);
}

WRAPPER(void, thread_pool_rest, thread_pool *pool) {
    rests++;
    __real_thread_pool_rest(pool);
}

static void a_decode_pass_guesses_for_every_row(void **state) {
    (void)state;
    sluice_model *model = open_streamed(hybrid_path, STREAMED_SLOTS);
    sluice_feed feeds[3];
    fill_feeds(model, feeds, COUNT_OF(feeds), 2);
    guessed_rows = 0;
    feed_together(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE);
    assert_int_equal(guessed_rows, 6);
    sluice_model_close(model);
}

static void threads_rest_while_a_pass_waits_for_the_drive(void **state) {
    (void)state;
    sluice_model *model = open_streamed(hybrid_path, STREAMED_SLOTS);
    sluice_session *session = new_session(model);
    rests = 0;
    while (model->cpu.wait_seconds == 0)
        feed_story(session, 0, 10);
    assert_true(rests > 0);
    sluice_model_close(model);
}

static void the_last_layer_wants_experts_only_for_rows_with_logits(void **state) {
    (void)state;
    enum { TOP_K = 3 };
    static model_desc desc;
    small_description(&desc, 1, 20, TOP_K);
    sluice_model *model = open_test_model(write_small_model("one_layer.slab", &desc), (sluice_options){0});
    feed_story(new_session(model), 0, 100);
    assert_int_equal(stats_of(model).hits + stats_of(model).misses, TOP_K);
    sluice_model_close(model);
}

static void a_shared_pass_reads_an_expert_once(void **state) {
    (void)state;
    sluice_model *model = open_streamed(hybrid_path, STREAMED_SLOTS);
    sluice_feed feeds[SEQUENCES];
    fill_feeds(model, feeds, SEQUENCES, 30);
    feed_together(feeds, SEQUENCES, SLUICE_PHASE_PREFILL);
    assert_in_range(stats_of(model).misses, 1, container_totals_of(model->file).slab_count);
    sluice_model_close(model);
}

/* ---- Failures ---- */

static bool stop_at_once(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)context, (void)task, (void)done, (void)total;
    return false;
}

static void a_cancelled_pass_leaves_every_session_usable(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_test_model(hybrid_path, (sluice_options){0});
    sluice_feed feeds[3];
    fill_feeds(model, feeds, COUNT_OF(feeds), 50);
    feed_together(feeds, COUNT_OF(feeds), SLUICE_PHASE_PREFILL);
    sluice_monitor monitor = {.progress = stop_at_once};
    assert_false(sluice_sessions_feed(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE, &monitor, &error));
    assert_int_equal(error.status, SLUICE_E_CANCELLED);
    for (size_t i = 0; i < COUNT_OF(feeds); i++) {
        assert_int_equal(feeds[i].session->kv.length, 50 - REWRITTEN_TOKENS);
        assert_null(sluice_session_logits(feeds[i].session));
        feed_story(feeds[i].session, 0, 1);
        assert_like_fresh(feeds[i].session, model, 0);
    }
    sluice_model_close(model);
}

static void one_sequence_that_overflows_does_not_spoil_the_others(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_test_model(hybrid_path, (sluice_options){0});
    sluice_feed feeds[3];
    fill_feeds(model, feeds, COUNT_OF(feeds), 2);
    feed_together(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE);
    memset(feeds[1].session->kv.state->host, 0xff, kv_block_bytes(model->cache.layout, KV_STATE));
    assert_fails(sluice_sessions_feed(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE, NULL, &error), &error,
                 SLUICE_E_DAMAGED, "NaN");
    assert_null(sluice_session_logits(feeds[1].session));
    for (size_t i = 0; i < COUNT_OF(feeds); i += 2) {
        assert_int_equal(feeds[i].session->kv.length, 4);
        assert_like_fresh(feeds[i].session, model, 0);
    }
    sluice_model_close(model);
}

static int32_t overflowing_token = -1;

WRAPPER(bool, store_embedding_row, store *weights, uint32_t token, void *band, float *values,
        sluice_error *error) {
    bool ok = __real_store_embedding_row(weights, token, band, values, error);
    if ((int32_t)token == overflowing_token)
        values[0] = INFINITY;
    return ok;
}

static void an_overflow_in_the_last_of_many_rows_is_noticed(void **state) {
    (void)state;
    enum { ROWS = 100, VOCAB = 101 };
    static float logits[ROWS * VOCAB];
    sluice_error error;
    sluice_model *model = open_test_model(hybrid_path, (sluice_options){0});
    int32_t ids[ROWS] = {[ROWS - 1] = 1};
    overflowing_token = 1;
    bool ok = sluice_session_feed(new_session(model), ids, ROWS, logits, NULL, &error);
    overflowing_token = -1;
    assert_fails(ok, &error, SLUICE_E_DAMAGED, "NaN");
    sluice_model_close(model);
}

static void bad_feeds_are_refused_before_any_is_read(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_test_model(hybrid_path, (sluice_options){.context = 64});
    sluice_model *other = open_test_model(hybrid_path, (sluice_options){0});
    sluice_session *first = new_session(model), *second = new_session(model);
    const int32_t *ids = story_ids(0);
    const struct {
        sluice_feed feed;
        sluice_status status;
        const char *words;
    } cases[] = {
        {{first, ids, .count = 1}, SLUICE_E_ARGUMENT, "feeds 0 and 1 are for one session"},
        {{new_session(other), ids, .count = 1}, SLUICE_E_ARGUMENT, "different models"},
        {{second, ids, .count = 0}, SLUICE_E_ARGUMENT, "no tokens"},
        {{second, ids, .count = 65}, SLUICE_E_CONTEXT, "65 tokens do not fit"},
        {{second, (int32_t[]){-1}, .count = 1}, SLUICE_E_ARGUMENT, "token id -1"},
        {{second, ids, 20, .rollback = SLUICE_MAX_ROLLBACK + 1}, SLUICE_E_LIMIT, "limit of 16"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        sluice_feed feeds[] = {{first, ids, .count = 1}, cases[i].feed};
        assert_fails(sluice_sessions_feed(feeds, 2, SLUICE_PHASE_DECODE, NULL, &error), &error,
                     cases[i].status, cases[i].words);
    }
    assert_fails(sluice_session_truncate(first, 1, &error), &error, SLUICE_E_ARGUMENT, "holds 0 tokens");
    assert_true(sluice_sessions_feed(NULL, 0, SLUICE_PHASE_DECODE, NULL, &error));
    sluice_model_close(other);
    sluice_model_close(model);
}

static void a_feed_that_is_not_filled_in_is_refused(void **state) {
    (void)state;
    sluice_error error;
    sluice_model *model = open_test_model(hybrid_path, (sluice_options){0});
    sluice_feed feeds[2] = {{new_session(model), story_ids(0), .count = 1}};
    assert_fails(sluice_sessions_feed(feeds, 1, (sluice_phase)2, NULL, &error), &error, SLUICE_E_ARGUMENT,
                 "phase 2");
    assert_fails(sluice_sessions_feed(feeds, 2, SLUICE_PHASE_DECODE, NULL, &error), &error, SLUICE_E_ARGUMENT,
                 "feed 1 has no session");
    feeds[1] = (sluice_feed){new_session(model), .count = 1};
    assert_fails(sluice_sessions_feed(feeds, 2, SLUICE_PHASE_DECODE, NULL, &error), &error, SLUICE_E_ARGUMENT,
                 "no tokens");
    assert_int_equal(feeds[0].session->kv.length, 0);
    sluice_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eight_sequences_get_their_own_bits_in_every_family),
        cmocka_unit_test(eight_sequences_get_their_own_bits_with_several_streams),
        cmocka_unit_test(what_exceeds_a_pass_is_cut_evenly),
        cmocka_unit_test(the_phase_decides_on_prefetching_and_the_rows_do_not),
        cmocka_unit_test(a_decode_pass_guesses_for_every_row),
        cmocka_unit_test(threads_rest_while_a_pass_waits_for_the_drive),
        cmocka_unit_test(the_last_layer_wants_experts_only_for_rows_with_logits),
        cmocka_unit_test(a_shared_pass_reads_an_expert_once),
        cmocka_unit_test(a_cancelled_pass_leaves_every_session_usable),
        cmocka_unit_test(one_sequence_that_overflows_does_not_spoil_the_others),
        cmocka_unit_test(an_overflow_in_the_last_of_many_rows_is_noticed),
        cmocka_unit_test(bad_feeds_are_refused_before_any_is_read),
        cmocka_unit_test(a_feed_that_is_not_filled_in_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
