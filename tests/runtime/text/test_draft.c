/* A model's own drafts, against the same model without any, on a clock that the test moves. */
#include "tests/support/test.h"

#include "base/random.h"
#include "runtime/text/generation.h"
#include "sluice.h"
#include "tests/support/random_container.h"
#include "tests/support/session_rig.h"

enum { CONTEXT = 3 * KV_PAGE, REPLY = 120, REPLIES = 5 };

static const char *path;
static sluice_text *text;
static sluice_error error;

/* ---- The clock ---- */

static _Atomic double now;
static double row_cost, layer_cost; /* in passes of one row */
static uint32_t layer_runs;

WRAPPER(double, os_seconds, void) {
    return now;
}

WRAPPER(bool, forward, const pipeline *layers, store *weights, const batch *tokens, void *memory,
        sluice_error *problem) {
    bool is_layer = layers->program->input_width;
    layer_runs += is_layer;
    now = now + (is_layer ? layer_cost : 1) * (1 + row_cost * (tokens->rows - 1));
    return __real_forward(layers, weights, tokens, memory, problem);
}

/* ---- Models and replies ---- */

static int write_model(void **mixer) {
    static model_desc desc;
    bool has_all = strstr(*mixer, "every");
    small_description(&desc, has_all ? 4 : 2, 8, 2);
    desc.context = CONTEXT;
    if (has_all)
        add_every_block(&desc);
    if (strcmp(*mixer, "window") == 0)
        desc.layers[0].window = 20;
    desc.prediction_layers = strstr(*mixer, "predicting") != NULL;
    if (desc.prediction_layers)
        desc.layers[desc.layer_count++] = desc.layers[1];
    path = write_small_model(*mixer, &desc);
    assert_ok(text = sluice_text_open(path, &error), &error);
    row_cost = 0.2;
    layer_cost = 0.1;
    return 0;
}

static int close_text(void **mixer) {
    (void)mixer;
    sluice_text_close(text);
    return 0;
}

static sluice_model *open_with(sluice_draft draft, sluice_options options) {
    options.threads = 1;
    return open_drafting_test_model(path, options, draft);
}

static sluice_model *open_model(sluice_draft draft) {
    return open_with(draft, (sluice_options){0});
}

typedef struct {
    uint32_t number;
    float bias; /* towards one token: at 7 about nine in ten are that, and at 0 the reply is noise */
    sluice_session *session;
    sluice_generation *generation;
    size_t count;
    int32_t ids[REPLY];
    float logprobs[REPLY];
    sluice_draft_stats drafts;
} reply;

static bool keep_token(void *context, const sluice_token *token) {
    reply *one = context;
    one->ids[one->count] = token->id;
    one->logprobs[one->count++] = token->logprobs->chosen;
    return true;
}

/* Number 1 is greedy. Each crosses from the cache's first page to its second. */
static sluice_generation *begin(reply *one, sluice_session *session) {
    sluice_sampling sampling = {.temperature = one->number == 1 ? 0 : 1,
                                .frequency_penalty = one->number == 1 ? 0.05F : 0,
                                .biases = &(sluice_logit_bias){(int32_t)one->number, one->bias},
                                .bias_count = 1,
                                .seed = one->number,
                                .logprobs = true};
    sluice_request request = {story_ids(one->number), 200 + one->number, REPLY, &sampling,
                              .on_token = keep_token, .context = one};
    one->session = session;
    assert_ok(one->generation = sluice_generation_begin(text, session, &request, &error), &error);
    return one->generation;
}

static void end(reply *one) {
    one->drafts = sluice_generation_draft_stats(one->generation);
    assert_ok(sluice_generation_end(one->generation, NULL, &error), &error);
    assert_int_equal(one->count, REPLY);
    assert_int_equal(1 + one->drafts.passes + one->drafts.accepted, REPLY);
    assert_int_equal(session_length(one->session), 200 + one->number + REPLY - 1);
    sluice_session_free(one->session);
}

/* Returns the time of the steps. */
static double run_together(sluice_model *model, reply *replies, size_t count) {
    sluice_generation *generations[REPLIES];
    for (size_t i = 0; i < count; i++)
        generations[i] = begin(&replies[i], new_session(model));
    double start = now;
    for (size_t i = 0; i < count; i++)
        while (!sluice_generation_is_done(generations[i]))
            assert_ok(sluice_generations_step(generations, count, &error), &error);
    for (size_t i = 0; i < count; i++)
        end(&replies[i]);
    return now - start;
}

static reply run_alone(sluice_model *model, uint32_t number, float bias) {
    reply one = {.number = number, .bias = bias};
    run_together(model, &one, 1);
    return one;
}

static void assert_as_without_drafts(const reply *one) {
    sluice_model *plain = open_model(SLUICE_DRAFT_OFF);
    reply expected = run_alone(plain, one->number, one->bias);
    assert_int_equal(expected.drafts.drafted, 0);
    assert_memory_equal(one->ids, expected.ids, sizeof one->ids);
    assert_memory_equal(one->logprobs, expected.logprobs, sizeof one->logprobs);
    sluice_model_close(plain);
}

/* ---- The same replies ---- */

static void replies_that_share_passes_keep_their_bits(void **mixer) {
    (void)mixer;
    sluice_model *model = open_model(SLUICE_DRAFT_LOOKUP);
    reply replies[] = {
        {.number = 0, .bias = 10}, {.number = 1, .bias = 6}, {.number = 2}, {.number = 3, .bias = 8}};
    run_together(model, replies, COUNT_OF(replies));
    sluice_draft_stats sums = {0}, counted = sluice_model_draft_stats(model);
    for (const reply *one = replies; one < replies + COUNT_OF(replies); one++) {
        assert_as_without_drafts(one);
        assert_true(one->number > 1 || one->drafts.accepted >= 20);
        sums.passes += one->drafts.passes;
        sums.drafted += one->drafts.drafted;
        sums.accepted += one->drafts.accepted;
    }
    assert_memory_equal(&sums, &counted, sizeof sums);
    assert_true(sums.drafted >= sums.accepted + 10);
    /* No token was computed twice. */
    assert_int_equal(model->tokens, 200 + 201 + 202 + 203 + sums.passes + sums.drafted);
    sluice_model_close(model);
}

static void drafts_stay_within_the_batch(void **mixer) {
    (void)mixer;
    for (uint32_t rows = 1; rows <= 3; rows += 2) {
        sluice_model *model = open_with(SLUICE_DRAFT_LOOKUP, (sluice_options){.batch = rows});
        sluice_draft_stats drafts = run_alone(model, 0, 20).drafts;
        assert_in_range(drafts.drafted, rows > 1, drafts.passes * (rows - 1));
        sluice_model_close(model);
    }
}

static size_t guess_nothing(void *context, const int32_t *ids, size_t count, int32_t *draft,
                            size_t capacity) {
    (void)context, (void)ids, (void)count, (void)draft, (void)capacity;
    return 0;
}

static void a_hook_takes_the_place_of_the_models_drafts(void **mixer) {
    (void)mixer;
    sluice_model *model = open_model(SLUICE_DRAFT_LOOKUP);
    reply one = {.bias = 20};
    sluice_generation *generation = begin(&one, new_session(model));
    assert_ok(sluice_generation_set_draft(generation, guess_nothing, NULL, 4, &error), &error);
    while (one.count < REPLY / 2)
        sluice_generations_step(&generation, 1, NULL);
    assert_int_equal(sluice_generation_draft_stats(generation).drafted, 0);
    assert_ok(sluice_generation_set_draft(generation, NULL, NULL, 0, &error), &error);
    while (one.count < REPLY)
        sluice_generations_step(&generation, 1, NULL);
    end(&one);
    assert_true(one.drafts.accepted > REPLY / 3);
    sluice_model_close(model);
}

static bool stop_at_fifty(void *context, const sluice_token *token) {
    (void)token;
    return ++*(int *)context < 50;
}

static void a_reply_that_ends_among_its_drafts_leaves_its_logits(void **mixer) {
    (void)mixer;
    sluice_model *model = open_model(SLUICE_DRAFT_LOOKUP);
    sluice_session *session = new_session(model);
    sluice_sampling sampling = {.biases = &(sluice_logit_bias){0, 20}, .bias_count = 1};
    sluice_request request = {story_ids(0), 10, .sampling = &sampling, .on_token = stop_at_fifty,
                              .context = &(int){0}};
    sluice_outcome outcome;
    assert_ok(sluice_generate(text, session, &request, &outcome, &error), &error);
    sluice_outcome_free(&outcome);
    sluice_draft_stats drafts = sluice_model_draft_stats(model);
    assert_true(drafts.drafted > drafts.accepted);
    assert_like_fresh(session, model, 0);
    sluice_model_close(model);
}

static void an_unknown_mode_is_refused(void **mixer) {
    (void)mixer;
    assert_fails(sluice_model_open_with_drafts(path, NULL, 4, &error), &error, SLUICE_E_ARGUMENT,
                 "numbered 4");
}

/* ---- What it costs ---- */

/* Against no drafts, over a few replies. */
static double speedup(sluice_draft draft, float bias) {
    sluice_model *model = open_model(draft);
    double time = 0;
    for (uint32_t number = 2; number < 6; number++) {
        sluice_draft_stats drafts = run_alone(model, number, bias).drafts;
        time += (double)drafts.passes + row_cost * (double)drafts.drafted;
    }
    sluice_model_close(model);
    return 4 * (REPLY - 1) / time;
}

static void auto_follows_the_clock_and_lookup_does_not(void **mixer) {
    (void)mixer;
    row_cost = 0.01;
    assert_true(speedup(SLUICE_DRAFT_AUTO, 7) > 1.1 * speedup(SLUICE_DRAFT_LOOKUP, 7));
    assert_true(speedup(SLUICE_DRAFT_AUTO, 20) > 8);
    row_cost = 1;
    assert_true(speedup(SLUICE_DRAFT_LOOKUP, 7) < 0.85);
    assert_true(speedup(SLUICE_DRAFT_AUTO, 7) > 0.97);
}

static void noise_gets_next_to_no_drafts(void **mixer) {
    (void)mixer;
    row_cost = 0.4;
    assert_true(speedup(SLUICE_DRAFT_AUTO, 0) > 0.99);
    assert_true(speedup(SLUICE_DRAFT_AUTO, 4.5F) > 0.98);
}

/* ---- The prediction layer ----
 *
 * A random one is never right. So its guesses are replaced with what is known to come, some of the time. */

static struct {
    reply known[REPLIES], *running;
    size_t count;
    double accuracy;
    random_state generator;
} oracle;

WRAPPER(float, sampler_guess, sampler *chooser, const float *logits, int32_t *token) {
    float confidence = __real_sampler_guess(chooser, logits, token);
    for (const reply *one = oracle.running; one < oracle.running + oracle.count; one++) {
        if (one->generation->sampler != chooser)
            continue;
        bool is_right = random_unit(&oracle.generator) < oracle.accuracy;
        *token =
            (oracle.known[one->number].ids[one->count + one->generation->predicted.count - 1] + !is_right) %
            101;
        return fmaxf((float)oracle.accuracy, 0.8F); /* so a poor layer does not know that it is */
    }
    return confidence;
}

static void learn_replies(float bias) {
    sluice_model *plain = open_model(SLUICE_DRAFT_OFF);
    for (uint32_t number = 0; number < REPLIES; number++)
        oracle.known[number] = run_alone(plain, number, bias);
    sluice_model_close(plain);
}

/* Returns the time that they took to decode. */
static double run_with_oracle(sluice_model *model, reply *replies, size_t count, double accuracy) {
    oracle.running = replies;
    oracle.count = count;
    oracle.accuracy = accuracy;
    double seconds = run_together(model, replies, count);
    oracle.count = 0;
    for (const reply *one = replies; one < replies + count; one++) {
        assert_memory_equal(one->ids, oracle.known[one->number].ids, sizeof one->ids);
        assert_memory_equal(one->logprobs, oracle.known[one->number].logprobs, sizeof one->logprobs);
    }
    return seconds;
}

static double speedup_with_oracle(sluice_model *model, double accuracy, uint32_t replies) {
    double seconds = 0;
    for (uint32_t i = 0; i < replies; i++)
        seconds +=
            run_with_oracle(model, &(reply){.number = 2 + i % 3, .bias = oracle.known->bias}, 1, accuracy);
    return replies * (REPLY - 1) / seconds;
}

static void predicted_replies_that_share_passes_keep_their_bits(void **mixer) {
    (void)mixer;
    learn_replies(0);
    sluice_model *model = open_model(SLUICE_DRAFT_MTP);
    reply replies[] = {{.number = 0}, {.number = 1}, {.number = 2}};
    layer_runs = 0;
    run_with_oracle(model, replies, COUNT_OF(replies), 0.9);
    for (const reply *one = replies; one < replies + COUNT_OF(replies); one++)
        assert_in_range(one->drafts.accepted, REPLY / 3, one->drafts.drafted - 1);
    assert_true(layer_runs < sluice_model_draft_stats(model).drafted / 2);
    sluice_model_close(model);
}

/* With these costs, the best fixed depths give 1.55 times at an accuracy of 0.8, and 2.5 times at 0.98. */
static void auto_drafts_as_deep_as_the_layer_is_good(void **mixer) {
    (void)mixer;
    learn_replies(0);
    static const double accuracies[] = {0.8, 0.98}, least[] = {1.42, 2.2};
    for (size_t i = 0; i < COUNT_OF(accuracies); i++) {
        sluice_model *model = open_model(SLUICE_DRAFT_AUTO);
        speedup_with_oracle(model, accuracies[i], 2); /* to learn from */
        double gained = speedup_with_oracle(model, accuracies[i], 3);
        assert_true(gained > least[i]);
        sluice_model_close(model);
    }
}

static void auto_rests_a_layer_that_does_not_pay(void **mixer) {
    (void)mixer;
    learn_replies(0);
    static const struct {
        double accuracy, row_cost, layer_cost;
    } cases[] = {{0.1, 0.3, 0.1}, {0.8, 0.95, 0.1}, {0.8, 0.2, 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        row_cost = cases[i].row_cost;
        layer_cost = cases[i].layer_cost;
        sluice_model *model = open_model(SLUICE_DRAFT_AUTO);
        double gained = speedup_with_oracle(model, cases[i].accuracy, 3);
        layer_runs = 0;
        gained = (3 * gained + speedup_with_oracle(model, cases[i].accuracy, 1)) / 4;
        assert_true(gained > 0.97);
        assert_int_equal(layer_runs, 0);
        assert_int_equal(model->drafting.states.held + model->drafting.followers, 0);
        sluice_model_close(model);
    }
}

static void a_layer_gets_another_trial_after_its_rest(void **mixer) {
    (void)mixer;
    learn_replies(0);
    sluice_model *model = open_model(SLUICE_DRAFT_AUTO);
    speedup_with_oracle(model, 0, 4);
    assert_null(drafting_predictor(model));
    speedup_with_oracle(model, 0.9, 2);
    assert_true(speedup_with_oracle(model, 0.9, 1) > 1.4);
    sluice_model_close(model);
}

static void auto_takes_long_drafts_from_the_text_and_not_from_the_layer(void **mixer) {
    (void)mixer;
    learn_replies(20);
    sluice_model *model = open_model(SLUICE_DRAFT_AUTO);
    layer_runs = 0;
    assert_true(speedup_with_oracle(model, 0.8, 1) > 2.8);
    assert_in_range(layer_runs, 1, 20);
    sluice_model_close(model);
}

/* ---- Memory ---- */

static void drafts_give_way_when_memory_is_short(void **mixer) {
    (void)mixer;
    sluice_model *model = open_model(SLUICE_DRAFT_LOOKUP);
    run_alone(model, 0, 7);
    uint64_t unused = model->budget.room - store_minimum_budget(model->file) - model->drafting.logits.held;
    assert_true(memory_fits(model, (memory_demand){0}, unused) &&
                !memory_fits(model, (memory_demand){0}, unused + 1));
    assert_true(model->drafting.logits.held > 0);
    model->budget.room =
        model->budget.full_session + model->budget.scratch + store_minimum_budget(model->file);
    reply one = run_alone(model, 0, 7);
    assert_int_equal(one.drafts.drafted, 0);
    assert_int_equal(drafting_bytes(model), 0);
    assert_as_without_drafts(&one);
    sluice_model_close(model);
}

int main(void) {
#define ON(mixer, test)                                                                                      \
    {                                                                                                        \
#test " on " mixer, test, write_model, close_text, (char[]) {                                        \
            mixer                                                                                            \
        }                                                                                                    \
    }
    const struct CMUnitTest tests[] = {
        ON("attention", replies_that_share_passes_keep_their_bits),
        ON("window", replies_that_share_passes_keep_their_bits),
        ON("every", replies_that_share_passes_keep_their_bits),
        ON("attention", drafts_stay_within_the_batch),
        ON("attention", a_hook_takes_the_place_of_the_models_drafts),
        ON("every", a_reply_that_ends_among_its_drafts_leaves_its_logits),
        ON("attention", an_unknown_mode_is_refused),
        ON("attention", auto_follows_the_clock_and_lookup_does_not),
        ON("attention", noise_gets_next_to_no_drafts),
        ON("every, predicting", predicted_replies_that_share_passes_keep_their_bits),
        ON("predicting", auto_drafts_as_deep_as_the_layer_is_good),
        ON("predicting", auto_rests_a_layer_that_does_not_pay),
        ON("predicting", a_layer_gets_another_trial_after_its_rest),
        ON("predicting", auto_takes_long_drafts_from_the_text_and_not_from_the_layer),
        ON("every", drafts_give_way_when_memory_is_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
