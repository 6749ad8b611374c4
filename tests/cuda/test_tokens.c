/* Generation on a GPU samples from lists of the best logits, and nobody can tell. The judge is the same card
 * under a mask that allows everything, since a mask takes whole rows. */
#include "tests/support/test.h"

#include <math.h>

#include "runtime/gpu/state.h"
#include "runtime/text/generation.h"
#include "tests/support/gpu_rig.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { VOCAB = 8000, CONTEXT = 64, PROMPT = 3, REPLY = 5, MAX_REPLIES = 8 };

static const char *path;
static sluice_text *text;
static sluice_model *cpu, *model;
static sluice_error error;

/* ---- The model, and a watch on its back end ---- */

static const gpu_backend *real;
static gpu_backend watched;
static uint64_t rows_downloaded;
static uint64_t rows_at_risk; /* those that a session still had on the card when a step ran */
static void (*spoil_list)(candidate_list *list);

static void count_rows(gpu_device *device, gpu_queue queue, void *to, const void *from, uint64_t bytes) {
    if ((uintptr_t)to - (uintptr_t)model->gpu->shared.logits < MAX_GRAPH_ROWS * VOCAB * sizeof(float))
        rows_downloaded += bytes / (VOCAB * sizeof(float));
    real->copy(device, queue, to, from, bytes);
}

static void run_and_spoil(gpu_device *device, const gpu_step *step) {
    bool spoils = spoil_list && step->kind == STEP_CANDIDATES;
    candidate_list old = model->gpu->shared.lists[0];
    for (const sluice_session *session = model->sessions; session; session = session->next)
        rows_at_risk += session->deferred.rows;
    real->run(device, step);
    if (!spoils)
        return;
    assert_ok(real->wait(device, real->mark(device, QUEUE_COMPUTE), &error), &error);
    spoil_list(step->candidates.lists);
    if (!step->candidates.lists->count)
        *step->candidates.lists = old; /* as if the step had not run */
}

static void open_gpu(const char *devices) {
    model = open_test_model(path, (sluice_options){.gpu = devices, .kv = SLUICE_KV_F32, .threads = 1});
    real = model->gpu->api;
    watched = *real;
    watched.copy = count_rows;
    watched.run = run_and_spoil;
    model->gpu->api = &watched;
}

static void reopen(const char *devices) {
    sluice_model_close(model);
    open_gpu(devices);
}

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 4, 2, 1);
    add_every_block(&desc);
    desc.vocab = VOCAB;
    desc.context = CONTEXT;
    path = write_f32_model("wide.slab", &desc);
    assert_ok(text = sluice_text_open(path, &error), &error);
    cpu = open_test_model(path, (sluice_options){.kv = SLUICE_KV_F32, .threads = 1});
    open_gpu("0");
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    sluice_model_close(model);
    sluice_model_close(cpu);
    sluice_text_close(text);
    return 0;
}

/* ---- Replies ---- */

typedef struct {
    sluice_sampling sampling;
    const sluice_text *text; /* NULL for the model's */
    const int32_t *drafts;   /* the reply to guess two tokens of at a time, or NULL */
    void (*after_token)(size_t count);

    sluice_session *session;
    sluice_generation *generation;
    int32_t tokens[REPLY];
    sluice_logprobs logprobs[REPLY];
    size_t count;
} reply;

static bool keep_token(void *context, const sluice_token *token) {
    reply *one = context;
    if (token->logprobs)
        one->logprobs[one->count] = *token->logprobs;
    one->tokens[one->count++] = token->id;
    if (one->after_token)
        one->after_token(one->count);
    return true;
}

static bool allow_all(void *context, const int32_t *ids, size_t count, uint32_t *allowed, uint32_t vocabulary,
                      sluice_error *problem) {
    (void)context, (void)ids, (void)count, (void)allowed, (void)vocabulary, (void)problem;
    return true;
}

static size_t guess(void *context, const int32_t *ids, size_t count, int32_t *draft, size_t capacity) {
    (void)ids;
    memcpy(draft, ((reply *)context)->drafts + count - PROMPT, capacity * sizeof *draft);
    return capacity;
}

static void begin(reply *one, sluice_model *on, uint32_t story) {
    sluice_request request = {.prompt = story_ids(story),
                              .prompt_count = PROMPT,
                              .sampling = &one->sampling,
                              .max_tokens = REPLY,
                              .on_token = keep_token,
                              .context = one};
    one->count = 0;
    one->session = new_session(on);
    one->generation = sluice_generation_begin(one->text ? one->text : text, one->session, &request, &error);
    assert_ok(one->generation, &error);
    assert_ok(sluice_generation_set_draft(one->generation, one->drafts ? guess : NULL, one, 2, &error),
              &error);
}

/* In shared passes. Returns the whole rows that they took. The sessions stay open. */
static uint64_t generate(reply *replies, size_t count, sluice_model *on, sluice_mask_hook mask) {
    sluice_generation *all[MAX_REPLIES];
    for (uint32_t i = 0; i < count; i++) {
        begin(&replies[i], on, i);
        all[i] = replies[i].generation;
        assert_ok(sluice_generation_set_mask(all[i], mask, NULL, &error), &error);
    }
    rows_downloaded = 0;
    for (int step = 0; step < REPLY; step++)
        assert_ok(sluice_generations_step(all, count, &error), &error);
    for (size_t i = 0; i < count; i++)
        assert_ok(sluice_generation_end(all[i], NULL, &error), &error);
    return rows_downloaded;
}

static void assert_same_reply(const reply *got, const reply *wanted) {
    assert_int_equal(got->count, REPLY);
    assert_memory_equal(got->tokens, wanted->tokens, sizeof got->tokens);
    for (size_t i = 0; i < REPLY; i++) {
        const sluice_logprobs *ours = &got->logprobs[i], *theirs = &wanted->logprobs[i];
        assert_true(fabsf(ours->chosen - theirs->chosen) < 1e-5F && ours->top_count == theirs->top_count);
        for (uint32_t rank = 0; rank < ours->top_count; rank++)
            assert_int_equal(ours->top[rank].token, theirs->top[rank].token);
    }
}

/* Returns the whole rows that the replies took without the mask. */
static uint64_t compare_with_whole_rows(reply *replies, size_t count) {
    reply judges[MAX_REPLIES];
    memcpy(judges, replies, count * sizeof *replies);
    assert_true(generate(judges, count, model, allow_all) >= count * (REPLY - 1));
    uint64_t rows = generate(replies, count, model, NULL);
    for (size_t i = 0; i < count; i++) {
        assert_same_reply(&replies[i], &judges[i]);
        assert_memory_equal(sluice_session_logits(replies[i].session), judges[i].session->logits,
                            VOCAB * sizeof(float));
        sluice_session_free(judges[i].session);
        sluice_session_free(replies[i].session);
    }
    return rows;
}

static const sluice_sampling USUAL = {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F, .seed = 1};

static reply on_the_cpu(uint32_t story) {
    reply one = {.sampling = USUAL};
    begin(&one, cpu, story);
    while (!sluice_generation_is_done(one.generation))
        assert_ok(sluice_generations_step(&one.generation, 1, &error), &error);
    assert_ok(sluice_generation_end(one.generation, NULL, &error), &error);
    return one;
}

/* ---- The tests ---- */

static void usual_settings_need_no_whole_row(void **state) {
    (void)state;
    const sluice_logit_bias ban = {7, -INFINITY};
    reply replies[] = {
        {.sampling = {0}},
        {.sampling = USUAL},
        {.sampling =
             {.temperature = 2, .top_k = 5, .repetition_penalty = 1.2F, .presence_penalty = 1, .seed = 2}},
        {.sampling = {.temperature = 0.5F, .min_p = 0.3F, .biases = &ban, .bias_count = 1, .seed = 3}},
        {.sampling =
             {.temperature = 1, .top_k = 3, .logprobs = true, .top_logprobs = SLUICE_MAX_TOP_LOGPROBS}},
    };
    assert_int_equal(compare_with_whole_rows(replies, COUNT_OF(replies)), 0);
}

/* The last has a tokenizer of two ids, to which the rest of a row is padding. */
static void other_settings_get_whole_rows_in_the_same_pass(void **state) {
    (void)state;
    static const char json[] = "{\"pre_tokenizer\": {\"type\": \"ByteLevel\"},"
                               "\"model\": {\"vocab\": {\"a\": 0, \"b\": 1}, \"merges\": []}}";
    container_spec spec = small_spec(cpu->program->desc);
    spec.sections[SECTION_TOKENIZER] = (section_text){json, sizeof json - 1};
    write_random_container(scratch_path("narrow.slab"), &spec, 1);
    sluice_text *narrow = sluice_text_open(scratch_path("narrow.slab"), &error);
    assert_ok(narrow, &error);

    const sluice_logit_bias lift = {4321, 50};
    reply replies[] = {{.sampling = {.temperature = 1, .top_p = 0.9F}},
                       {.sampling = USUAL},
                       {.sampling = {.biases = &lift, .bias_count = 1}},
                       {.sampling = {.logprobs = true}, .text = narrow}};
    assert_int_equal(compare_with_whole_rows(replies, COUNT_OF(replies)), 3 * (REPLY - 1));
    assert_int_equal(compare_with_whole_rows(replies + 3, 1), 0);
    sluice_text_close(narrow);
}

static sluice_session *bystander;

static void feed_bystander(size_t count) {
    (void)count;
    feed_story(bystander, 7, 1);
}

static void drafts_are_checked_against_lists(void **state) {
    (void)state;
    reply right[] = {on_the_cpu(0), on_the_cpu(1)}, wrong = right[0];
    wrong.tokens[2] = (wrong.tokens[2] + 1) % VOCAB;
    reply one = {.sampling = USUAL, .drafts = wrong.tokens};
    assert_int_equal(compare_with_whole_rows(&one, 1), 0);
    assert_same_reply(&one, &right[0]);

    /* The first one's rollback, and then a pass in its callback, may overwrite the logits on the card. */
    const sluice_logit_bias lift = {right[1].tokens[3], 50};
    reply two[] = {
        one, {.sampling = {.biases = &lift, .bias_count = 1, .logprobs = true}, .drafts = right[1].tokens}};
    rows_at_risk = 0;
    compare_with_whole_rows(two, 2);
    assert_int_equal(rows_at_risk, 0);
    bystander = new_session(model);
    one = (reply){.sampling = USUAL, .drafts = right[0].tokens, .after_token = feed_bystander};
    compare_with_whole_rows(&one, 1);
    assert_same_reply(&one, &right[0]);
}

/* Its last pass had a right draft, so the row that it keeps is not the first of that pass. */
static sluice_session *with_logits_on_the_card(void) {
    reply known = on_the_cpu(0), one = {.sampling = USUAL, .drafts = known.tokens};
    begin(&one, model, 0);
    for (int step = 0; step < 2; step++)
        assert_ok(sluice_generations_step(&one.generation, 1, &error), &error);
    assert_ok(sluice_generation_end(one.generation, NULL, &error), &error);
    assert_true(one.count == 4 && one.session->deferred.rows == 1);
    return one.session;
}

static sluice_session *ask_for_logits(sluice_session *session) {
    return sluice_session_logits(session) ? session : NULL;
}

static sluice_session *fork_it(sluice_session *session) {
    return sluice_session_fork(session, &error);
}

static sluice_session *save_and_load(sluice_session *session) {
    sluice_session *loaded = new_session(model);
    bool ok = sluice_session_save(session, scratch_path("state"), NULL, &error) &&
              sluice_session_load(loaded, scratch_path("state"), NULL, &error);
    return ok ? loaded : NULL;
}

static sluice_session *prefill_again(sluice_session *session) {
    bool ok = sluice_session_prefill(session, session->ids, session->kv.length, NULL, NULL, &error);
    return ok ? session : NULL;
}

static sluice_session *feed_another(sluice_session *session) {
    sluice_session *other = new_session(model);
    return sluice_session_feed(other, story_ids(5), 1, NULL, NULL, &error) ? session : NULL;
}

/* Each returns a session that should now have the given one's logits, or NULL after a failure. */
static sluice_session *(*const USES[])(sluice_session *) = {ask_for_logits, fork_it, save_and_load,
                                                            prefill_again, feed_another};

static void whoever_asks_gets_the_whole_row(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(USES); i++) {
        sluice_session *session = with_logits_on_the_card();
        uint64_t computed = model->tokens;
        assert_ok(session = USES[i](session), &error);
        assert_int_equal(session->deferred.rows, 0);
        assert_int_equal(model->tokens - computed, USES[i] == feed_another);
        assert_like_fresh(session, cpu, 1e-4);
    }
}

static void plain_feeds_defer_only_if_asked(void **state) {
    (void)state;
    static float buffer[VOCAB];
    sluice_session *session = new_session(model);
    rows_downloaded = 0;
    feed_story(session, 0, 1);
    assert_int_equal(rows_downloaded, 1);
    sluice_session_defer_logits(session, true);
    assert_ok(sluice_session_feed(session, story_ids(0) + 1, 1, buffer, NULL, &error), &error);
    assert_memory_equal(buffer, session->logits, sizeof buffer);
    feed_story(session, 0, 1);
    feed_story(session, 0, 1);
    assert_int_equal(rows_downloaded, 2);
    assert_like_fresh(session, cpu, 1e-4);
}

static void as_if_skipped(candidate_list *list) {
    list->count = 0;
}

static void overflow(candidate_list *list) {
    list->count = MAX_CANDIDATES + 1;
}

static void name_no_token(candidate_list *list) {
    list->tokens[list->count - 1] = (token_logit){100, VOCAB};
}

static void name_a_negative_token(candidate_list *list) {
    list->tokens[0] = (token_logit){100, -1};
}

static void a_list_that_cannot_be_right_is_not_used(void **state) {
    (void)state;
    void (*const spoilers[])(candidate_list *) = {as_if_skipped, overflow, name_no_token,
                                                  name_a_negative_token};
    reply wanted = on_the_cpu(0);
    with_logits_on_the_card(); /* which leaves an old list */
    for (size_t i = 0; i < COUNT_OF(spoilers); i++) {
        reply one = {.sampling = USUAL};
        spoil_list = spoilers[i];
        assert_int_equal(generate(&one, 1, model, NULL), REPLY - 1);
        spoil_list = NULL;
        assert_same_reply(&one, &wanted);
    }
}

/* One weight of the head, so that only one logit of each row is spoiled. */
static void a_logit_that_is_not_finite_fails_the_pass(void **state) {
    (void)state;
    const float weights[] = {NAN, 1e30F};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        reply one = {.sampling = USUAL};
        begin(&one, model, 0);
        void *head = (void *)weights_of(model->gpu->weights, NO_LAYER)[ROLE_HEAD].data;
        queue_copy(model->gpu, head, &weights[i], sizeof *weights);
        for (int step = 0; step < 2; step++)
            assert_ok(sluice_generations_step(&one.generation, 1, &error), &error);
        assert_fails(sluice_generation_end(one.generation, NULL, &error), &error, SLUICE_E_DEVICE,
                     "turned NaN or infinite by token 4");
        reopen("0");
    }
}

static void a_named_card_that_is_lost_with_a_row_is_an_error(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(USES); i++) {
        sluice_session *session = with_logits_on_the_card();
        lose_card(model, 0);
        error.status = SLUICE_OK;
        assert_null(USES[i](session));
        assert_int_equal(error.status, USES[i] == ask_for_logits ? SLUICE_OK : SLUICE_E_DEVICE);
        assert_null(sluice_session_logits(session));
        reopen("0");
    }
}

static void under_auto_the_cpu_computes_a_lost_row_again(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(USES); i++) {
        reopen("auto");
        sluice_session *session = with_logits_on_the_card();
        lose_card(model, 0);
        assert_ok(session = USES[i](session), &error);
        assert_null(model->gpu);
        assert_non_null(sluice_session_logits(session));
        assert_like_fresh(session, cpu, 0);
    }
    reopen("0");
}

/* After the first of a pass's three rows. The second's list then proves nothing. */
static void lose_device_among_drafts(size_t count) {
    if (count != 2)
        return;
    model->gpu->shared.lists[1].floor = INFINITY;
    lose_card(model, 0);
}

static void a_reply_goes_on_when_a_drafts_row_is_lost(void **state) {
    (void)state;
    reply wanted = on_the_cpu(0);
    reply one = {.sampling = USUAL, .drafts = wanted.tokens, .after_token = lose_device_among_drafts};
    reopen("auto");
    generate(&one, 1, model, NULL);
    assert_null(model->gpu);
    assert_same_reply(&one, &wanted);
    assert_like_fresh(one.session, cpu, 0);
    reopen("0");
}

/* One drafts well, one badly and one not at all, so the loss meets lists, rollbacks and plain rows. */
static void replies_in_one_pass_go_on_wherever_the_card_is_lost(void **state) {
    (void)state;
    reply wanted[] = {on_the_cpu(0), on_the_cpu(1), on_the_cpu(2)};
    for (uint32_t waits = 1; waits == 1 || !model->gpu; waits += 7) {
        reply replies[] = {{.sampling = USUAL, .drafts = wanted[0].tokens},
                           {.sampling = USUAL, .drafts = wanted[0].tokens},
                           {.sampling = USUAL}};
        reopen("auto");
        lose_card_at_wait(model, waits);
        generate(replies, COUNT_OF(replies), model, NULL);
        for (size_t i = 0; i < COUNT_OF(replies); i++) {
            assert_same_reply(&replies[i], &wanted[i]);
            assert_non_null(sluice_session_logits(replies[i].session));
            assert_like_fresh(replies[i].session, cpu, 1e-4);
        }
    }
    reopen("0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(usual_settings_need_no_whole_row),
        cmocka_unit_test(other_settings_get_whole_rows_in_the_same_pass),
        cmocka_unit_test(drafts_are_checked_against_lists),
        cmocka_unit_test(whoever_asks_gets_the_whole_row),
        cmocka_unit_test(plain_feeds_defer_only_if_asked),
        cmocka_unit_test(a_list_that_cannot_be_right_is_not_used),
        cmocka_unit_test(a_logit_that_is_not_finite_fails_the_pass),
        cmocka_unit_test(a_named_card_that_is_lost_with_a_row_is_an_error),
        cmocka_unit_test(under_auto_the_cpu_computes_a_lost_row_again),
        cmocka_unit_test(a_reply_goes_on_when_a_drafts_row_is_lost),
        cmocka_unit_test(replies_in_one_pass_go_on_wherever_the_card_is_lost),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
