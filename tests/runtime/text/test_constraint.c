/* Generations under a grammar, on a fixture with a recurrent state. */
#include "tests/support/test.h"

#include <math.h>

#include "base/json.h"
#include "runtime/text/text.h"
#include "sluice.h"

enum { TOKENS = 300, MAX_REPLY = 200, REPLIES = 5 };

static const char SCHEMA[] =
    "{\"type\": \"object\", \"properties\": {\"the water\": {\"enum\": [\"runs in the mill\", \"is still\"]},"
    " \"gates\": {\"type\": \"integer\", \"minimum\": 3, \"maximum\": 40}},"
    " \"required\": [\"the water\", \"gates\"], \"additionalProperties\": false}";
static const int32_t PROMPT[] = {5, 80, 17, 99, 3, 41};

static const sluice_sampling SETTINGS[REPLIES] = {
    {.logprobs = true},
    {.temperature = 2, .seed = 1, .logprobs = true},
    {.temperature = 1, .top_k = 20, .seed = 2, .logprobs = true, .top_logprobs = 3},
    {.temperature = 1, .top_p = 0.8F, .presence_penalty = 1, .seed = 3, .logprobs = true},
    {.temperature = 3, .min_p = 0.1F, .repetition_penalty = 1.3F, .seed = 4, .logprobs = true},
};

static const char *path;
static sluice_text *text;
static sluice_grammar *grammar;
static sluice_error error;

typedef struct {
    sluice_logit_bias biases[TOKENS];
    sluice_session *session;
    sluice_generation *generation;
    double logprob;
    sluice_draft_stats drafts;
    sluice_outcome outcome;
} reply;

static int open_text(void **state) {
    (void)state;
    path = scratch_path("model.slab");
    sluice_convert_options options = {.threads = 1, .force = true};
    assert_ok(sluice_convert("tests/fixtures/models/qwen3_5_moe_text", path, &options, NULL, NULL, &error),
              &error);
    assert_ok(text = sluice_text_open(path, &error), &error);
    assert_ok(grammar = sluice_grammar_from_schema(text, SCHEMA, strlen(SCHEMA), 0, NULL, &error), &error);
    return 0;
}

static int close_text(void **state) {
    (void)state;
    sluice_grammar_free(grammar);
    sluice_text_close(text);
    return 0;
}

static sluice_model *open_model(sluice_draft draft) {
    sluice_options options = {.threads = 1, .gpu = "off", .context = 256, .forget_heat = true};
    sluice_model *model = sluice_model_open_with_drafts(path, &options, draft, &error);
    assert_ok(model, &error);
    return model;
}

static bool add_logprob(void *context, const sluice_token *token) {
    ((reply *)context)->logprob += token->logprobs->chosen;
    return true;
}

/* Random weights would seldom write a key plainly, so escapes and line breaks are made unlikely. */
static void begin(reply *one, sluice_session *session, sluice_sampling sampling) {
    *one = (reply){.session = session};
    assert_ok(session, &error);
    for (int32_t id = 0; id < TOKENS; id++) {
        size_t size;
        const char *bytes = sluice_token_bytes(text, id, &size);
        one->biases[id] = (sluice_logit_bias){id, strchr("\\\r\n", *bytes) ? -20 : 4.0F * (float)size};
    }
    sampling.biases = one->biases;
    sampling.bias_count = TOKENS;
    sluice_request request = {PROMPT,        COUNT_OF(PROMPT),        MAX_REPLY,
                              &sampling,     .ignore_stop_ids = true, .on_token = add_logprob,
                              .context = one};
    assert_ok(one->generation = sluice_generation_begin(text, session, &request, &error), &error);
    assert_ok(sluice_generation_set_grammar(one->generation, grammar, &error), &error);
}

static void finish_together(reply *replies, size_t count) {
    sluice_generation *list[REPLIES];
    for (size_t i = 0; i < count; i++)
        list[i] = replies[i].generation;
    for (int step = 0; step < MAX_REPLY; step++)
        assert_ok(sluice_generations_step(list, count, &error), &error);
    for (reply *one = replies; one < replies + count; one++) {
        one->drafts = sluice_generation_draft_stats(one->generation);
        assert_ok(sluice_generation_end(one->generation, &one->outcome, &error), &error);
        sluice_session_free(one->session);
    }
}

static void assert_valid(const reply *one) {
    assert_int_equal(one->outcome.finish, SLUICE_FINISH_STOP_ID);
    json_t *document = json_from(one->outcome.text);
    const char *water;
    int gates;
    assert_int_equal(json_unpack(document, "{sssi!}", "the water", &water, "gates", &gates), 0);
    assert_true((!strcmp(water, "runs in the mill") || !strcmp(water, "is still")) && gates >= 3 &&
                gates <= 40);
    json_decref(document);
}

/* Frees the outcome of `one`. */
static void assert_as_alone(reply *one, sluice_sampling sampling) {
    sluice_model *model = open_model(SLUICE_DRAFT_OFF);
    reply alone;
    begin(&alone, sluice_session_new(model, &error), sampling);
    finish_together(&alone, 1);
    assert_valid(&alone);
    assert_int_equal(alone.drafts.drafted, 0);
    assert_int_equal(one->outcome.count, alone.outcome.count);
    assert_memory_equal(one->outcome.ids, alone.outcome.ids, alone.outcome.count * sizeof(int32_t));
    assert_true(one->logprob == alone.logprob && isfinite(alone.logprob));
    sluice_outcome_free(&alone.outcome);
    sluice_outcome_free(&one->outcome);
    sluice_model_close(model);
}

static void forks_with_forced_drafts_get_the_tokens_that_each_would_alone(void **state) {
    (void)state;
    sluice_model *model = open_model(SLUICE_DRAFT_LOOKUP);
    sluice_session *parent = sluice_session_new(model, &error);
    assert_ok(parent && sluice_session_feed(parent, PROMPT, COUNT_OF(PROMPT), NULL, NULL, &error), &error);
    reply replies[REPLIES];
    for (size_t i = 0; i < REPLIES; i++)
        begin(&replies[i], sluice_session_fork(parent, &error), SETTINGS[i]);
    finish_together(replies, REPLIES);
    sluice_draft_stats all = sluice_model_draft_stats(model);
    assert_true(all.accepted > all.passes / 2);
    sluice_session_free(parent);
    sluice_model_close(model);
    for (size_t i = 0; i < REPLIES; i++)
        assert_as_alone(&replies[i], SETTINGS[i]);
}

static size_t draft_a_stray_letter(void *context, const int32_t *ids, size_t count, int32_t *draft,
                                   size_t capacity) {
    (void)context, (void)ids, (void)count, (void)capacity;
    draft[0] = tokenizer_find(text->tokenizer, "Z");
    return 1;
}

static void a_draft_that_the_grammar_forbids_is_not_fed(void **state) {
    (void)state;
    sluice_model *model = open_model(SLUICE_DRAFT_OFF);
    reply one;
    begin(&one, sluice_session_new(model, &error), SETTINGS[1]);
    assert_ok(sluice_generation_set_draft(one.generation, draft_a_stray_letter, NULL, 1, &error), &error);
    finish_together(&one, 1);
    sluice_model_close(model);
    assert_int_equal(one.drafts.drafted, 0);
    assert_as_alone(&one, SETTINGS[1]);
}

static bool forbid_digits_but_7(void *context, const int32_t *ids, size_t count, uint32_t *allowed,
                                uint32_t vocabulary, sluice_error *problem) {
    (void)context, (void)ids, (void)count, (void)vocabulary, (void)problem;
    for (const char *digit = "012345689"; *digit; digit++) {
        int32_t id = tokenizer_find(text->tokenizer, (char[]){*digit, '\0'});
        allowed[id / 32] &= ~(1U << id % 32);
    }
    return true;
}

static void a_mask_hook_forbids_more(void **state) {
    (void)state;
    sluice_model *model = open_model(SLUICE_DRAFT_OFF);
    reply one;
    begin(&one, sluice_session_new(model, &error), SETTINGS[0]);
    assert_ok(sluice_generation_set_mask(one.generation, forbid_digits_but_7, NULL, &error), &error);
    finish_together(&one, 1);
    assert_valid(&one);
    assert_non_null(strchr(one.outcome.text, '7'));
    sluice_outcome_free(&one.outcome);
    sluice_model_close(model);
}

static void without_stop_ids_the_reply_ends_with_its_grammar(void **state) {
    (void)state;
    sluice_model *model = open_model(SLUICE_DRAFT_OFF);
    size_t stop_count = text->stop_ids.count;
    text->stop_ids.count = 0;
    reply one;
    begin(&one, sluice_session_new(model, &error), SETTINGS[0]);
    finish_together(&one, 1);
    text->stop_ids.count = stop_count;
    assert_valid(&one);
    assert_int_equal(one.outcome.ids[one.outcome.count - 1], tokenizer_find(text->tokenizer, "}"));
    sluice_outcome_free(&one.outcome);
    sluice_model_close(model);
}

static void a_grammar_of_another_text_is_refused(void **state) {
    (void)state;
    sluice_model *model = open_model(SLUICE_DRAFT_OFF);
    sluice_text *other = sluice_text_open(path, &error);
    sluice_grammar *foreign = other ? sluice_grammar_from_schema(other, "{}", 2, 0, NULL, &error) : NULL;
    assert_ok(foreign, &error);
    reply one;
    begin(&one, sluice_session_new(model, &error), SETTINGS[0]);
    assert_fails(sluice_generation_set_grammar(one.generation, foreign, &error), &error, SLUICE_E_ARGUMENT,
                 "another sluice_text");
    finish_together(&one, 1);
    assert_valid(&one);
    sluice_outcome_free(&one.outcome);
    sluice_grammar_free(foreign);
    sluice_text_close(other);
    sluice_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(forks_with_forced_drafts_get_the_tokens_that_each_would_alone),
        cmocka_unit_test(a_draft_that_the_grammar_forbids_is_not_fed),
        cmocka_unit_test(a_mask_hook_forbids_more),
        cmocka_unit_test(without_stop_ids_the_reply_ends_with_its_grammar),
        cmocka_unit_test(a_grammar_of_another_text_is_refused),
    };
    return cmocka_run_group_tests(tests, open_text, close_text);
}
