/* Generations that share passes, with drafts and masks, on the fixtures. The judge is a plain loop that feeds
 * one session one token at a time. */
#include "tests/support/test.h"

#include "runtime/store/store.h"

#include <math.h>
#include <stdio.h>

#include "container/container.h"
#include "runtime/text/sampler.h"
#include "sluice.h"

enum { TOKENS = 300, CONTEXT = 320, MAX_REPLY = 32, REPLIES = 8, NO_TOKEN = -1 };

static sluice_text *text;
static sluice_model *model;
static sluice_error error;

/* A pass fails if it is fed this token, as if its embedding could not be read. */
static int32_t unreadable = NO_TOKEN;

WRAPPER(bool, store_embedding_row, store *weights, uint32_t token, void *scratch, float *values,
        sluice_error *problem) {
    if ((int32_t)token == unreadable)
        return fail(problem, SLUICE_E_IO, "the embedding is unreadable");
    return __real_store_embedding_row(weights, token, scratch, values, problem);
}

static const char *path;
static uint32_t batch; /* 0 for the default */

static sluice_model *open_model(void) {
    sluice_options options = {.threads = 1,
                              .gpu = "off",
                              .context = CONTEXT,
                              .batch = batch,
                              .io = SLUICE_IO_BUFFERED,
                              .forget_heat = true};
    sluice_model *opened = sluice_model_open(path, &options, &error);
    assert_ok(opened, &error);
    return opened;
}

static int open_family(void **family) {
    char checkpoint[64];
    snprintf(checkpoint, sizeof checkpoint, "tests/fixtures/models/%s", (const char *)*family);
    path = scratch_path(*family);
    sluice_convert_options options = {.threads = 1, .force = true};
    assert_ok(sluice_convert(checkpoint, path, &options, NULL, NULL, &error), &error);
    assert_ok(text = sluice_text_open(path, &error), &error);
    model = open_model();
    return 0;
}

static int close_family(void **family) {
    (void)family;
    unreadable = NO_TOKEN;
    batch = 0;
    sluice_model_close(model);
    sluice_text_close(text);
    return 0;
}

static sluice_stats stats_now(void) {
    sluice_stats stats;
    sluice_model_stats(model, &stats);
    return stats;
}

/* ---- A request, and what it must give ---- */

typedef struct {
    int32_t prompt[CONTEXT];
    sluice_sampling sampling;
    sluice_logit_bias biases[TOKENS];
    sluice_request request;

    int32_t expected[MAX_REPLY];
    float expected_logprobs[MAX_REPLY];

    sluice_session *session;
    sluice_generation *generation;
    size_t seen, stop_after; /* tokens; the callback stops at `stop_after` unless that is 0 */
    size_t right_drafts;     /* the draft hook goes wrong after so many ... */
    int32_t wrong_draft;     /* ... with this token, or with the right one's neighbor */
    size_t drafted;          /* tokens that it has given */
    size_t masks;            /* calls of the mask hook */
} reply;

static reply replies[REPLIES];

static bool check_token(void *context, const sluice_token *token) {
    reply *one = context;
    assert_int_equal(token->id, one->expected[one->seen]);
    assert_memory_equal(&token->logprobs->chosen, &one->expected_logprobs[one->seen], sizeof(float));
    return ++one->seen != one->stop_after;
}

static void work_out_expected(reply *one) {
    const sluice_request *request = &one->request;
    sluice_session *session = sluice_session_new(model, &error);
    sampler *chooser = sampler_create(&one->sampling, TOKENS, &error);
    assert_ok(session && chooser, &error);
    assert_ok(sluice_session_feed(session, one->prompt, request->prompt_count, NULL, NULL, &error), &error);
    sampler_add_prompt(chooser, one->prompt, request->prompt_count);
    for (size_t i = 0; i < request->max_tokens; i++) {
        sluice_logprobs logprobs;
        assert_ok(
            sampler_next(chooser, sluice_session_logits(session), &one->expected[i], &logprobs, &error) &&
                sluice_session_feed(session, &one->expected[i], 1, NULL, NULL, &error),
            &error);
        one->expected_logprobs[i] = logprobs.chosen;
    }
    sampler_destroy(chooser);
    sluice_session_free(session);
}

/* No prompt or reply has token 0, so a test may make it unreadable. Reply 0 is greedy, and reply 1 crosses
 * from the cache's first page to its second. */
static reply *describe_reply(uint32_t number) {
    reply *one = &replies[number];
    *one = (reply){.biases = {{0, -INFINITY}}, .wrong_draft = NO_TOKEN};
    size_t prompt_count = number == 1 ? 245 : 1 + 9 * number;
    for (uint32_t i = 0; i < prompt_count; i++)
        one->prompt[i] = (int32_t)(1 + (i * i * 31 + i / 7 + 17 * number) % (TOKENS - 1));
    one->sampling = (sluice_sampling){.temperature = number ? 0.9F : 0,
                                      .top_k = number % 2 * 40,
                                      .repetition_penalty = 1.3F,
                                      .frequency_penalty = 0.2F,
                                      .biases = one->biases,
                                      .bias_count = 1,
                                      .seed = number,
                                      .logprobs = true};
    one->request = (sluice_request){one->prompt,
                                    prompt_count,
                                    MAX_REPLY - 2 * number,
                                    &one->sampling,
                                    .ignore_stop_ids = true,
                                    .on_token = check_token,
                                    .context = one};
    return one;
}

static reply *new_reply(uint32_t number) {
    reply *one = describe_reply(number);
    work_out_expected(one);
    return one;
}

static sluice_generation *begin_in(reply *one, sluice_session *session) {
    assert_ok(one->session = session, &error);
    one->seen = one->drafted = 0;
    assert_ok(one->generation = sluice_generation_begin(text, session, &one->request, &error), &error);
    return one->generation;
}

static sluice_generation *begin(reply *one) {
    return begin_in(one, sluice_session_new(model, &error));
}

static void step(sluice_generation **generations, size_t count) {
    assert_ok(sluice_generations_step(generations, count, &error), &error);
}

/* Returns how many steps it took. */
static size_t step_until_done(sluice_generation **generations, size_t count) {
    size_t steps = 0;
    for (size_t i = 0; i < count; i++)
        for (; !sluice_generation_is_done(generations[i]); steps++)
            step(generations, count);
    return steps;
}

static void end_early(reply *one, size_t count, sluice_finish finish) {
    sluice_outcome outcome;
    assert_ok(sluice_generation_end(one->generation, &outcome, &error), &error);
    assert_int_equal(outcome.finish, finish);
    assert_int_equal(outcome.count, count);
    assert_int_equal(one->seen, count);
    assert_memory_equal(outcome.ids, one->expected, count * sizeof *outcome.ids);
    size_t held, fed = saturating_sub(count, 1);
    const int32_t *ids = sluice_session_ids(one->session, &held);
    assert_int_equal(held, outcome.prompt_count + fed);
    assert_memory_equal(ids + outcome.prompt_count, one->expected, fed * sizeof *ids);
    sluice_outcome_free(&outcome);
    sluice_session_free(one->session);
}

static void end(reply *one) {
    end_early(one, one->request.max_tokens, SLUICE_FINISH_LENGTH);
}

static void end_in_failure(reply *one, sluice_status status, const char *words) {
    sluice_outcome outcome;
    assert_fails(sluice_generation_end(one->generation, &outcome, &error), &error, status, words);
    assert_true(!outcome.ids && !outcome.text);
}

static size_t draft_from_expected(void *context, const int32_t *ids, size_t count, int32_t *draft,
                                  size_t capacity) {
    reply *one = context;
    one->drafted += capacity;
    assert_int_equal(count, one->request.prompt_count + one->seen);
    assert_memory_equal(ids + one->request.prompt_count, one->expected, one->seen * sizeof *ids);
    assert_in_range(capacity, 1, one->request.max_tokens - one->seen - 1);
    memcpy(draft, one->expected + one->seen, capacity * sizeof *draft);
    if (one->right_drafts < capacity) {
        int32_t *wrong = &draft[one->right_drafts];
        *wrong = one->wrong_draft == NO_TOKEN ? *wrong % (TOKENS - 1) + 1 : one->wrong_draft;
    }
    return capacity;
}

static void set_drafts(reply *one, uint32_t max_drafts, size_t right_drafts) {
    one->right_drafts = right_drafts;
    assert_ok(sluice_generation_set_draft(one->generation, draft_from_expected, one, max_drafts, &error),
              &error);
}

/* ---- Many at once ---- */

/* One more joins at each step, and every other one drafts. */
static void many_at_once_each_give_what_they_give_alone(void **family) {
    (void)family;
    sluice_generation *generations[REPLIES];
    for (uint32_t i = 0; i < REPLIES; i++) {
        generations[i] = begin(new_reply(i));
        if (i % 2)
            set_drafts(&replies[i], i, i / 2);
        step(generations, i + 1);
    }
    step_until_done(generations, REPLIES);
    for (uint32_t i = 0; i < REPLIES; i++)
        end(&replies[i]);
}

static uint64_t experts_requested(void) {
    sluice_store_stats stats = stats_now().store;
    return stats.hits + stats.misses;
}

/* Equal replies choose equal experts, which one pass asks for only once. */
static void forks_of_one_prompt_share_it_and_each_pass(void **family) {
    (void)family;
    reply *first = new_reply(1);
    begin(first);
    uint64_t before = experts_requested();
    step_until_done(&first->generation, 1);
    uint64_t alone = experts_requested() - before;
    end(first);

    sluice_generation *generations[3] = {begin(first)};
    uint64_t tokens = stats_now().tokens;
    for (size_t i = 1; i < 3; i++) {
        first[i] = *first;
        first[i].request.context = &first[i];
        generations[i] = begin_in(&first[i], sluice_session_fork(first->session, &error));
    }
    assert_int_equal(stats_now().tokens, tokens);
    before = experts_requested();
    step_until_done(generations, 3);
    assert_int_equal(experts_requested() - before, alone);
    for (size_t i = 0; i < 3; i++)
        end(&first[i]);
}

static void a_list_may_be_longer_than_a_pass(void **family) {
    (void)family;
    enum { MANY = 70, LENGTH = 3 };
    const reply *one = new_reply(2);
    sluice_request request = one->request;
    request.max_tokens = LENGTH;
    request.on_token = NULL;
    sluice_generation *generations[MANY];
    sluice_session *session = NULL;
    for (size_t i = 0; i < MANY; i++) {
        session = i ? sluice_session_fork(session, &error) : sluice_session_new(model, &error);
        assert_ok(session, &error);
        assert_ok(generations[i] = sluice_generation_begin(text, session, &request, &error), &error);
    }
    assert_int_equal(step_until_done(generations, MANY), LENGTH);
    for (size_t i = 0; i < MANY; i++) {
        sluice_outcome outcome;
        assert_ok(sluice_generation_end(generations[i], &outcome, &error), &error);
        assert_memory_equal(outcome.ids, one->expected, LENGTH * sizeof *outcome.ids);
        sluice_outcome_free(&outcome);
    }
}

/* Steps are decode passes, so the next turn may drop the reply and still continue the conversation. */
static void a_reply_is_not_taken_for_part_of_its_prompt(void **family) {
    (void)family;
    reply *one = new_reply(3);
    size_t count = one->request.prompt_count;
    begin_in(one, sluice_model_session_for(model, one->prompt, count, &error));
    step_until_done(&one->generation, 1);
    assert_ptr_equal(sluice_model_session_for(model, one->prompt, count + 1, &error), one->session);
    end(one);
}

/* ---- Drafts ---- */

static void drafts_save_passes_and_change_no_token(void **family) {
    (void)family;
    const uint32_t trials[][2] = {
        {1, 1}, {4, 0}, {4, 2}, {SLUICE_MAX_ROLLBACK, 5}, {SLUICE_MAX_ROLLBACK, 16}};
    for (uint32_t number = 0; number < 2; number++) {
        reply *one = new_reply(number);
        for (size_t i = 0; i < COUNT_OF(trials); i++) {
            uint32_t max_drafts = trials[i][0], right = trials[i][1];
            begin(one);
            set_drafts(one, max_drafts, right);
            uint64_t before = stats_now().tokens, passes = ceil_div(one->request.max_tokens - 1, right + 1);
            assert_int_equal(step_until_done(&one->generation, 1), 1 + passes);
            /* Going back must not compute any token again. */
            assert_int_equal(stats_now().tokens - before, passes + one->drafted);
            end(one);
        }
    }
}

static void drafts_may_be_split_over_passes(void **family) {
    sluice_model_close(model);
    batch = 3;
    model = open_model();
    drafts_save_passes_and_change_no_token(family);
}

static void a_reply_that_stops_among_its_drafts_drops_the_rest(void **family) {
    (void)family;
    reply *one = new_reply(3);
    for (one->stop_after = 2; one->stop_after <= 7; one->stop_after++) {
        begin(one);
        set_drafts(one, 4, 4);
        step_until_done(&one->generation, 1);
        end_early(one, one->stop_after, SLUICE_FINISH_CALLBACK);
    }
}

static size_t draft_ones(void *context, const int32_t *ids, size_t count, int32_t *draft, size_t capacity) {
    (void)ids, (void)count;
    for (size_t i = 0; i < capacity; i++)
        draft[i] = 1;
    return capacity + (context != NULL);
}

static void drafts_stop_at_the_end_of_the_context(void **family) {
    (void)family;
    reply *one = describe_reply(0);
    one->biases[0] = (sluice_logit_bias){1, 1000};
    one->request =
        (sluice_request){one->prompt, CONTEXT - 7, .sampling = &one->sampling, .ignore_stop_ids = true};
    assert_ok(sluice_generation_set_draft(begin(one), draft_ones, NULL, SLUICE_MAX_ROLLBACK, &error), &error);
    assert_int_equal(step_until_done(&one->generation, 1), 2);
    for (; one->seen < 7; one->seen++)
        one->expected[one->seen] = 1;
    end_early(one, 7, SLUICE_FINISH_CONTEXT);
}

static size_t draft_and_count(void *context, const int32_t *ids, size_t count, int32_t *draft,
                              size_t capacity) {
    *(size_t *)context += capacity;
    return draft_ones(NULL, ids, count, draft, capacity);
}

/* Drafts carry the window off the cache's first page, and rejecting them brings it back. The prompt is too
 * short to leave a checkpoint that would keep that page. */
static void a_window_goes_back_over_a_page_without_computing(void **family) {
    (void)family;
    reply *one = describe_reply(0);
    one->request.max_tokens = 0;
    one->request.on_token = NULL;
    size_t drafted = 0;
    assert_ok(sluice_generation_set_draft(begin(one), draft_and_count, &drafted, SLUICE_MAX_ROLLBACK, &error),
              &error);
    uint64_t before = stats_now().tokens, passes = step_until_done(&one->generation, 1) - 1;
    assert_int_equal(stats_now().tokens - before, passes + drafted);

    sluice_outcome with, without;
    assert_ok(sluice_generation_end(one->generation, &with, &error), &error);
    assert_ok(sluice_generate(text, one->session, &one->request, &without, &error), &error);
    assert_true(with.count == CONTEXT - 1 && without.count == with.count);
    assert_memory_equal(with.ids, without.ids, with.count * sizeof *with.ids);
    sluice_outcome_free(&with);
    sluice_outcome_free(&without);
}

/* ---- Masks ---- */

static void allow_only(uint32_t *allowed, uint32_t remainder, uint32_t modulus) {
    for (uint32_t id = 0; id < TOKENS; id++)
        if (id % modulus != remainder)
            allowed[id / 32] &= ~(1U << id % 32);
}

/* Token n of the reply leaves the remainder n % 11. That allows fewer tokens than top-k keeps. */
static bool mask_by_position(void *context, const int32_t *ids, size_t count, uint32_t *allowed,
                             uint32_t vocabulary, sluice_error *problem) {
    (void)problem;
    reply *one = context;
    assert_int_equal(vocabulary, TOKENS);
    assert_int_equal(count, one->masks++);
    assert_memory_equal(ids, one->expected, count * sizeof *ids);
    allow_only(allowed, count % 11, 11);
    return true;
}

static bool record_token(void *context, const sluice_token *token) {
    reply *one = context;
    assert_int_equal(token->id % 11, one->seen % 11);
    one->expected_logprobs[one->seen] = token->logprobs->chosen;
    one->expected[one->seen++] = token->id;
    return true;
}

static void a_mask_holds_for_each_token_with_drafts_too(void **family) {
    (void)family;
    for (uint32_t number = 0; number < 3; number++) {
        reply *one = describe_reply(number);
        for (int drafting = 0; drafting <= 1; drafting++) {
            one->request.on_token = drafting ? check_token : record_token;
            one->masks = 0;
            assert_ok(sluice_generation_set_mask(begin(one), mask_by_position, one, &error), &error);
            if (drafting)
                set_drafts(one, 5, 3);
            step_until_done(&one->generation, 1);
            assert_int_equal(one->masks, one->request.max_tokens);
            end(one);
        }
    }
}

static bool mask_to_odd(void *context, const int32_t *ids, size_t count, uint32_t *allowed,
                        uint32_t vocabulary, sluice_error *problem) {
    (void)context, (void)ids, (void)count, (void)vocabulary, (void)problem;
    allow_only(allowed, 1, 2);
    return true;
}

static void generate_alone(reply *one) {
    sluice_session *session = sluice_session_new(model, &error);
    sluice_outcome outcome;
    assert_ok(session && sluice_generate(text, session, &one->request, &outcome, &error), &error);
    assert_int_equal(one->seen, one->request.max_tokens);
    sluice_outcome_free(&outcome);
    sluice_session_free(session);
}

/* sluice_generate takes no mask, so biases of minus infinity stand in for it. Each pairing of a mask and
 * drafts, or of neither, comes twice. */
static void a_group_with_masks_and_drafts_gives_what_sluice_generate_gives(void **family) {
    (void)family;
    sluice_generation *generations[REPLIES];
    for (uint32_t i = 0; i < REPLIES; i++) {
        reply *one = describe_reply(i);
        bool masked = i % 4 < 2;
        for (int32_t id = 2; masked && id < TOKENS; id += 2)
            one->biases[one->sampling.bias_count++] = (sluice_logit_bias){id, -INFINITY};
        work_out_expected(one);
        generate_alone(one);

        one->sampling.bias_count = masked ? 0 : 1;
        generations[i] = begin(one);
        assert_ok(sluice_generation_set_mask(generations[i], masked ? mask_to_odd : NULL, NULL, &error),
                  &error);
        if (i % 2)
            set_drafts(one, 2 * i + 2, i);
    }
    step_until_done(generations, REPLIES);
    for (uint32_t i = 0; i < REPLIES; i++)
        end(&replies[i]);
}

/* ---- Stopping and failing ---- */

typedef enum { FORBID_ALL, REFUSE, REFUSE_SILENTLY, FORCE_TOKEN_0 } mischief;

static bool mask_badly(void *context, const int32_t *ids, size_t count, uint32_t *allowed,
                       uint32_t vocabulary, sluice_error *problem) {
    (void)ids, (void)count;
    mischief kind = *(const mischief *)context;
    if (kind == REFUSE)
        return fail(problem, SLUICE_E_FORMAT, "the grammar is stuck");
    allow_only(allowed, kind == FORCE_TOKEN_0 ? 0 : vocabulary, vocabulary);
    return kind != REFUSE_SILENTLY;
}

static void set_bad_mask(reply *one, mischief kind) {
    static mischief kinds[] = {FORBID_ALL, REFUSE, REFUSE_SILENTLY, FORCE_TOKEN_0};
    assert_ok(sluice_generation_set_mask(one->generation, mask_badly, &kinds[kind], &error), &error);
}

static void one_that_stops_or_fails_leaves_the_others_alone(void **family) {
    (void)family;
    sluice_generation *generations[REPLIES];
    for (uint32_t i = 0; i < REPLIES; i++)
        generations[i] = begin(new_reply(i));
    replies[0].stop_after = 5;
    for (int i = 0; i < 3; i++)
        step(generations, REPLIES);
    set_bad_mask(&replies[2], FORBID_ALL);
    set_bad_mask(&replies[3], REFUSE);
    set_bad_mask(&replies[4], REFUSE_SILENTLY);
    sluice_session_clear(replies[5].session);
    end_early(&replies[7], 3, SLUICE_FINISH_CANCELLED);
    step_until_done(generations, REPLIES - 1);

    end_early(&replies[0], 5, SLUICE_FINISH_CALLBACK);
    end(&replies[1]);
    end_in_failure(&replies[2], SLUICE_E_ARGUMENT, "token mask");
    end_in_failure(&replies[3], SLUICE_E_FORMAT, "the grammar is stuck");
    end_in_failure(&replies[4], SLUICE_E_CANCELLED, "hook");
    end_in_failure(&replies[5], SLUICE_E_ARGUMENT, "session was changed");
    end(&replies[6]);
}

static void a_session_with_as_many_other_tokens_has_changed_too(void **family) {
    (void)family;
    reply *one = new_reply(3);
    begin(one);
    one->prompt[0] = 0;
    assert_ok(
        sluice_session_prefill(one->session, one->prompt, one->request.prompt_count, NULL, NULL, &error),
        &error);
    step(&one->generation, 1);
    end_in_failure(one, SLUICE_E_ARGUMENT, "session was changed");
}

static void a_failed_pass_fails_only_the_generation_at_fault(void **family) {
    (void)family;
    reply *culprit = describe_reply(2);
    culprit->sampling.bias_count = 0;
    culprit->request.on_token = NULL;
    sluice_generation *generations[] = {begin(new_reply(1)), begin(culprit), begin(new_reply(3))};
    set_drafts(&replies[3], 3, 1);
    for (int i = 0; i < 4; i++)
        step(generations, 3);
    set_bad_mask(culprit, FORCE_TOKEN_0);
    unreadable = 0;
    step_until_done(generations, 3);
    end(&replies[1]);
    end_in_failure(culprit, SLUICE_E_IO, "unreadable");
    end(&replies[3]);
}

static void a_draft_that_fails_its_pass_does_not_fail_the_reply(void **family) {
    (void)family;
    reply *one = new_reply(4);
    begin(one);
    set_drafts(one, 2, 1);
    unreadable = one->wrong_draft = 0;
    step_until_done(&one->generation, 1);
    end(one);
}

static bool mask_three_tokens(void *context, const int32_t *ids, size_t count, uint32_t *allowed,
                              uint32_t vocabulary, sluice_error *problem) {
    (void)context, (void)ids, (void)allowed, (void)vocabulary, (void)problem;
    return count < 3;
}

static void a_reply_that_fails_among_its_drafts_drops_the_rest(void **family) {
    (void)family;
    reply *one = new_reply(3);
    assert_ok(sluice_generation_set_mask(begin(one), mask_three_tokens, NULL, &error), &error);
    set_drafts(one, 8, 8);
    step_until_done(&one->generation, 1);
    end_in_failure(one, SLUICE_E_CANCELLED, "hook");
    size_t held;
    sluice_session_ids(one->session, &held);
    assert_int_equal(held, one->request.prompt_count + 3);
}

static void a_failure_needs_no_place_for_its_reason(void **family) {
    (void)family;
    reply *one = new_reply(3);
    unreadable = one->expected[0];
    sluice_session *session = sluice_session_new(model, &error);
    assert_ok(session, &error);
    sluice_outcome outcome;
    assert_false(sluice_generate(text, session, &one->request, &outcome, NULL));
    assert_int_equal(one->seen, 1);
}

static void bad_drafts_and_bad_lists_are_refused(void **family) {
    (void)family;
    reply *one = new_reply(2), *other = new_reply(3);
    sluice_generation *twice[] = {begin(one), one->generation};
    assert_fails(sluice_generations_step(twice, 2, &error), &error, SLUICE_E_ARGUMENT, "share a session");
    sluice_model *second_model = open_model();
    sluice_generation *mixed[] = {one->generation, begin_in(other, sluice_session_new(second_model, &error))};
    assert_fails(sluice_generations_step(mixed, 2, &error), &error, SLUICE_E_ARGUMENT, "another model");
    end_early(other, 0, SLUICE_FINISH_CANCELLED);
    sluice_model_close(second_model);
    step(NULL, 0);
    assert_int_equal(one->seen, 0);

    for (uint32_t drafts = 0; drafts <= SLUICE_MAX_ROLLBACK + 1; drafts += SLUICE_MAX_ROLLBACK + 1)
        assert_fails(sluice_generation_set_draft(one->generation, draft_ones, NULL, drafts, &error), &error,
                     SLUICE_E_ARGUMENT, "from 1 to 16");
    set_drafts(one, 2, 1);
    one->wrong_draft = TOKENS;
    assert_ok(sluice_generation_set_draft(begin(other), draft_ones, "one too many", 2, &error), &error);
    step_until_done((sluice_generation *[]){one->generation, other->generation}, 2);
    end_in_failure(one, SLUICE_E_ARGUMENT, "gave token 300");
    end_in_failure(other, SLUICE_E_ARGUMENT, "room for 2");
}

/* As when a begin has failed, and its NULL goes on with the others. */
static void a_missing_generation_is_refused(void **family) {
    (void)family;
    reply *one = new_reply(2);
    sluice_generation *list[] = {begin(one), NULL};
    assert_fails(sluice_generations_step(list, 2, &error), &error, SLUICE_E_ARGUMENT, "generation 1 is NULL");
    sluice_outcome outcome = {.count = 1};
    assert_fails(sluice_generation_end(NULL, &outcome, &error), &error, SLUICE_E_ARGUMENT, "is NULL");
    assert_int_equal(outcome.count, 0);
    end_early(one, 0, SLUICE_FINISH_CANCELLED);
}

static bool check_resumed_token(void *context, const sluice_token *token) {
    reply *one = context;
    if (token->logprobs)
        return check_token(context, token);
    assert_int_equal(token->id, one->expected[one->seen++]);
    return true;
}

/* Greedy, with top-k and without. */
static void a_resumed_reply_goes_on_as_it_would_have(void **family) {
    (void)family;
    enum { GIVEN = 15 };
    for (uint32_t number = 0; number < 3; number++) {
        reply *one = new_reply(number);
        one->request.on_token = check_resumed_token;
        sluice_session *session = sluice_session_new(model, &error);
        assert_ok(session, &error);
        size_t whole = one->request.max_tokens;
        assert_fails(sluice_generation_resume(text, session, &one->request, one->expected, whole, &error),
                     &error, SLUICE_E_ARGUMENT, "has ended");
        assert_fails(sluice_generation_resume(text, session, &one->request, &(int32_t){TOKENS}, 1, &error),
                     &error, SLUICE_E_ARGUMENT, "cannot be part of a reply");
        sluice_generation *generation =
            sluice_generation_resume(text, session, &one->request, one->expected, GIVEN, &error);
        assert_ok(generation, &error);
        assert_int_equal(step_until_done(&generation, 1), whole - GIVEN);
        assert_ok(sluice_generation_end(generation, NULL, &error), &error);
        assert_int_equal(one->seen, whole);
    }
}

static void an_outcome_may_be_declined(void **family) {
    (void)family;
    reply *one = new_reply(2);
    sluice_generation *generation = begin(one);
    step(&generation, 1);
    assert_ok(sluice_generation_end(generation, NULL, &error), &error);
}

#define ON(family, test)                                                                                     \
    { #test " on " family, test, open_family, close_family, family }

/* Attention, a window, latent attention with an indexer, and a recurrent state. */
#define ON_EACH_MIXER(test)                                                                                  \
    ON("qwen3_moe", test), ON("gpt_oss", test), ON("glm_moe_dsa", test), ON("qwen3_5_moe_text", test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_MIXER(many_at_once_each_give_what_they_give_alone),
        ON_EACH_MIXER(drafts_save_passes_and_change_no_token),
        ON("gpt_oss", drafts_may_be_split_over_passes),
        ON("qwen3_5_moe_text", drafts_may_be_split_over_passes),
        ON("gpt_oss", a_window_goes_back_over_a_page_without_computing),
        ON_EACH_MIXER(a_failed_pass_fails_only_the_generation_at_fault),
        ON("qwen3_5_moe_text", forks_of_one_prompt_share_it_and_each_pass),
        ON("qwen3_moe", a_list_may_be_longer_than_a_pass),
        ON("qwen3_moe", a_reply_is_not_taken_for_part_of_its_prompt),
        ON("qwen3_5_moe_text", a_reply_that_stops_among_its_drafts_drops_the_rest),
        ON("qwen3_moe", drafts_stop_at_the_end_of_the_context),
        ON("qwen3_moe", a_mask_holds_for_each_token_with_drafts_too),
        ON_EACH_MIXER(a_group_with_masks_and_drafts_gives_what_sluice_generate_gives),
        ON("qwen3_5_moe_text", one_that_stops_or_fails_leaves_the_others_alone),
        ON("qwen3_moe", a_session_with_as_many_other_tokens_has_changed_too),
        ON("qwen3_5_moe_text", a_draft_that_fails_its_pass_does_not_fail_the_reply),
        ON("qwen3_5_moe_text", a_reply_that_fails_among_its_drafts_drops_the_rest),
        ON("qwen3_moe", a_failure_needs_no_place_for_its_reason),
        ON("qwen3_moe", bad_drafts_and_bad_lists_are_refused),
        ON("qwen3_moe", a_missing_generation_is_refused),
        ON("qwen3_5_moe_text", a_resumed_reply_goes_on_as_it_would_have),
        ON("qwen3_moe", an_outcome_may_be_declined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
