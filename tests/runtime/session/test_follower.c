/* The prediction layer keeps up with whatever is done to a session. The judge feeds that layer by hand. */
#include "tests/support/test.h"

#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { HIDDEN = 72, VOCAB = 101, CONTEXT = 512, DEPTH = 3, NEXT = 7 };

static const char *path;
static sluice_model *model, *judge;
static sluice_error error;

static sluice_model *open_with(sluice_draft draft, sluice_options options) {
    options.threads = 1;
    return open_drafting_test_model(path, options, draft);
}

/* Without recurrent layers a session can go back anywhere. */
static int open_models(void **is_recurrent) {
    static model_desc desc;
    small_description(&desc, 4, 8, 2);
    add_every_block(&desc);
    desc.layers[0].mixer = *is_recurrent ? MIXER_DELTA : MIXER_ATTENTION;
    desc.context = CONTEXT;
    add_prediction_layers(&desc);
    path = write_small_model(*is_recurrent ? "recurrent.slab" : "plain.slab", &desc);
    model = open_with(SLUICE_DRAFT_MTP, (sluice_options){.batch = 100});
    judge = open_predicting_model(path, (sluice_options){.threads = 1});
    return 0;
}

static int close_models(void **state) {
    (void)state;
    sluice_model_close(model);
    sluice_model_close(judge);
    return 0;
}

static void feed(sluice_feed one) {
    assert_ok(sluice_sessions_feed(&one, 1, SLUICE_PHASE_DECODE, NULL, &error), &error);
}

static void prefill(sluice_session *session, const int32_t *ids, size_t count) {
    assert_ok(sluice_session_prefill(session, ids, count, NULL, NULL, &error), &error);
}

/* The session's text, and made-up tokens after it. */
static void write_text(const sluice_session *session, int32_t *ids) {
    uint32_t length = session_length(session);
    memcpy(ids, session->ids, length * sizeof *ids);
    for (int32_t i = 0; i < DEPTH; i++)
        ids[length + (uint32_t)i] = NEXT + i;
}

/* For a layer that has seen the hidden states from `start` on. */
static void work_out_guesses(const sluice_session *session, uint32_t start, float logits[DEPTH][VOCAB]) {
    static float hidden[CONTEXT][HIDDEN];
    int32_t ids[CONTEXT + DEPTH];
    uint32_t length = session_length(session);
    write_text(session, ids);
    sluice_session *whole = new_session(judge), *layer = new_predictor(judge, 0);
    feed((sluice_feed){whole, ids, length, .hidden = hidden[0]});
    feed((sluice_feed){layer, ids + start + 1, length - start, .hidden = hidden[start], hidden[start]});
    for (uint32_t depth = 0; depth < DEPTH; depth++) {
        float *last = hidden[length - 1];
        if (depth)
            feed((sluice_feed){layer, ids + length + depth, 1, .hidden = last, last});
        memcpy(logits[depth], sluice_session_logits(layer), sizeof logits[depth]);
    }
    sluice_session_free(whole);
    sluice_session_free(layer);
}

/* Afterwards each session holds the token that its guesses followed. */
static void assert_guesses(sluice_session **sessions, size_t count, uint32_t start) {
    enum { MOST = 3 };
    int32_t ids[MOST][CONTEXT + DEPTH];
    float expected[MOST][DEPTH][VOCAB];
    prediction steps[MOST];
    for (size_t i = 0; i < count; i++) {
        work_out_guesses(sessions[i], start, expected[i]);
        write_text(sessions[i], ids[i]);
        steps[i] = (prediction){sessions[i], .ids = ids[i]};
        assert_true(prediction_begin(sessions[i]));
    }
    for (uint32_t depth = 0; depth < DEPTH; depth++) {
        assert_ok(predictions_step(steps, count, &error), &error);
        for (size_t i = 0; i < count; i++)
            assert_memory_equal(steps[i].logits, expected[i][depth], sizeof expected[i][depth]);
    }
    for (size_t i = 0; i < count; i++) {
        prediction_end(sessions[i]);
        feed((sluice_feed){sessions[i], &(int32_t){NEXT}, .count = 1});
    }
}

static void it_follows_prompts_and_drafts_that_are_cut(void **state) {
    (void)state;
    sluice_session *session = new_session(model);
    assert_false(prediction_begin(session));
    prefill(session, story_ids(0), 230);
    assert_guesses(&session, 1, 0);
    /* It need not guess in every step: here it has to catch up in between. */
    for (uint32_t step = 0; step < 12; step++) {
        uint32_t drafts = step % 2 ? SLUICE_MAX_ROLLBACK : 2, kept = session_length(session) + 1 + step % 3;
        feed((sluice_feed){session, story_ids(1) + step, 1 + drafts, .rollback = drafts});
        assert_ok(sluice_session_truncate(session, kept + (step % 4 == 1 ? 12 : 0), &error), &error);
        if (step < 3 || step == 11)
            assert_guesses(&session, 1, 0);
    }
    assert_like_fresh(session, judge, 0);
}

static void sessions_share_passes_and_forks_go_their_own_way(void **state) {
    (void)state;
    sluice_session *sessions[] = {new_session(model), NULL, new_session(model)};
    prefill(sessions[0], story_ids(0), 40);
    assert_ok(sessions[1] = sluice_session_fork(sessions[0], &error), &error);
    sluice_feed feeds[] = {{sessions[0], story_ids(1), .count = 3},
                           {sessions[1], story_ids(2), .count = 50},
                           {sessions[2], story_ids(3), .count = 70}};
    assert_ok(sluice_sessions_feed(feeds, 3, SLUICE_PHASE_PREFILL, NULL, &error), &error);
    assert_guesses(sessions, 3, 0);
    sluice_session_free(sessions[0]);
    assert_guesses(sessions + 1, 2, 0);
}

static sluice_session *pooled(const int32_t *ids, size_t count) {
    sluice_session *session = sluice_model_session_for(model, ids, count, &error);
    assert_ok(session, &error);
    uint64_t before = model->tokens;
    prefill(session, ids, count);
    assert_true(before == 0 || model->tokens - before < count / 2);
    return session;
}

static void it_follows_a_prefix_that_is_reused(void **state) {
    (void)state;
    int32_t ids[CONTEXT];
    memcpy(ids, story_ids(0), sizeof ids);
    sluice_session *first = pooled(ids, 200);
    ids[195] = NEXT; /* as when a template rewrites the end */
    assert_ptr_equal(pooled(ids, 280), first);
    assert_guesses(&first, 1, 0);
    sluice_session *second = pooled(ids, 210);
    assert_true(second != first);
    assert_guesses(&second, 1, 0);
    assert_guesses(&first, 1, 0);
}

static void it_starts_again_after_tokens_that_it_missed(void **state) {
    (void)state;
    const char *file = scratch_path("saved");
    sluice_session *session = new_session(model);
    prefill(session, story_ids(0), 60);
    assert_ok(sluice_session_save(session, file, NULL, &error), &error);
    prefill(session, story_ids(1), 80);
    assert_ok(sluice_session_load(session, file, NULL, &error), &error);
    assert_false(prediction_begin(session));
    feed_story(session, 0, 45);
    assert_guesses(&session, 1, 60);

    float hidden[HIDDEN];
    feed((sluice_feed){session, story_ids(0), 1, .hidden = hidden});
    assert_false(prediction_begin(session));
    feed_story(session, 0, 2);
    assert_guesses(&session, 1, 107);
    prefill(session, story_ids(2), 50);
    assert_guesses(&session, 1, 0);
}

/* The room is what the same context needs without prediction layers. */
static void it_gives_way_to_the_session_itself(void **state) {
    (void)state;
    sluice_session *session = new_session(model);
    prefill(session, story_ids(0), 60);
    assert_int_equal(model->drafting.followers, 1);
    model->budget.room = session_bytes(model->program, CONTEXT, CONTEXT) + model->budget.scratch +
                         store_minimum_budget(model->file);
    prefill(session, story_ids(0), CONTEXT);
    assert_int_equal(drafting_bytes(model), 0);
    assert_like_fresh(session, judge, 0);
}

static void leave_room_for_a_pass_of(uint32_t rows) {
    model->budget.room = 0;
    while (!sluice_model_fits(model, (sluice_growth[]){{NULL, 1}, {NULL, rows}}, 2, rows, 0))
        model->budget.room += 4 * KIB;
}

/* Progress is reported for each layer of each pass. */
static bool count_report(void *context, const char *task, uint64_t done, uint64_t total) {
    (void)task, (void)done, (void)total;
    ++*(uint32_t *)context;
    return true;
}

static void it_gives_way_before_a_pass_is_split(void **state) {
    (void)state;
    enum { ROWS = 60 };
    uint32_t reports[2] = {0};
    sluice_session *other = new_session(model), *session = new_session(model);
    prefill(other, story_ids(1), 1);
    for (size_t is_tight = 0; is_tight < 2; is_tight++) {
        sluice_session_clear(session);
        assert_non_null(other->follower);
        if (is_tight)
            leave_room_for_a_pass_of(ROWS);
        sluice_monitor monitor = {.progress = count_report, .context = &reports[is_tight]};
        sluice_feed part = {session, story_ids(0), .count = ROWS};
        assert_ok(sluice_sessions_feed(&part, 1, SLUICE_PHASE_PREFILL, &monitor, &error), &error);
    }
    assert_int_equal(reports[1], reports[0]);
    assert_like_fresh(session, judge, 0);
}

static void random_use_changes_no_logit_and_keeps_the_budget(void **state) {
    (void)state;
    model->budget.room = model->budget.full_session + model->budget.scratch + 3 * HUGE_PAGE;
    exercise_sessions(model, (exercise_plan){judge, .steps = 40, .seed = 1});
    assert_int_equal(model->drafting.followers, 0);
    assert_int_equal(model->predictors->cache.pools[KV_FULL_PAGE].used, 0);
}

/* ---- Opening with SLUICE_DRAFT_AUTO ---- */

static void keep_note(void *context, const char *text) {
    snprintf(context, 200, "%s", text);
}

static void auto_takes_the_layers_only_if_they_cost_no_context(void **state) {
    (void)state;
    sluice_model *plain = open_with(SLUICE_DRAFT_OFF, (sluice_options){.ram = GIB});
    const memory_budget *budget = &plain->budget;
    uint64_t least =
        GIB - budget->room + budget->full_session + budget->scratch + store_minimum_budget(plain->file);
    sluice_model_close(plain);
    for (uint64_t spare = 0; spare <= 32 * MIB; spare += 2 * MIB) {
        char said[200] = "";
        sluice_options options = {.ram = least + spare, .monitor = {.note = keep_note, .context = said}};
        sluice_model *opened = open_with(SLUICE_DRAFT_AUTO, options);
        bool has_layers = sluice_model_prediction_layers(opened);
        assert_int_equal(opened->info.context, CONTEXT);
        assert_true(has_layers ? spare > 0 && !said[0]
                               : spare < 32 * MIB && strstr(said, "without the prediction"));
        sluice_model_close(opened);
    }
}

int main(void) {
#define ON(is_recurrent, test)                                                                               \
    { #test, test, open_models, close_models, (is_recurrent) ? &model : NULL }
    const struct CMUnitTest tests[] = {
        ON(true, it_follows_prompts_and_drafts_that_are_cut),
        ON(true, sessions_share_passes_and_forks_go_their_own_way),
        ON(true, it_follows_a_prefix_that_is_reused),
        ON(false, it_follows_a_prefix_that_is_reused),
        ON(true, it_starts_again_after_tokens_that_it_missed),
        ON(true, it_gives_way_to_the_session_itself),
        ON(false, it_gives_way_before_a_pass_is_split),
        ON(true, random_use_changes_no_logit_and_keeps_the_budget),
        ON(true, auto_takes_the_layers_only_if_they_cost_no_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
