/* For every N, the Nth call fails while a model is loaded, answers, or saves and loads its session. */
#include "tests/support/test.h"

#include "base/hash.h"
#include "base/os.h"
#include "runtime/text/grammar/matcher.h"
#include "runtime/text/text.h"
#include "tests/faults/inject.h"
#include "tests/faults/sweep.h"
#include "tests/faults/workbench.h"

/* The fixture's template has no place for tools or calls, so much of this is rewritten. */
static const sluice_chat CHAT = {
    "[{\"role\": \"user\", \"content\": [\"Caf\\u00e9,\", \" or tea?\"]},"
    " {\"role\": \"assistant\", \"tool_calls\": [{\"name\": \"brew\", \"arguments\": \"{\\\"cups\\\": "
    "2}\"}]},"
    " {\"role\": \"tool\", \"content\": \"Done\"}, {\"role\": \"assistant\", \"content\": \"Here\"}]",
    "[{\"name\": \"brew\"}]", "{\"continue_final_message\": true, \"reasoning_effort\": \"none\"}"};

static bool all;
static const char *path;
static sluice_options options = {.gpu = "off", .threads = 1, .context = 256};

/* A digest of the work's result. The first, undisturbed run sets what the others must give. */
static uint64_t result, expected;

static void judge_result(bool succeeded) {
    expected = expected ? expected : result;
    assert_true(!succeeded || result == expected);
}

static void use_model(const char *checkpoint, sluice_io io) {
    byte_buffer contents = converted(checkpoint, &(sluice_convert_options){.alignment = 4 * KIB});
    put_contents(path = scratch_path("model.slab"), &contents);
    buffer_free(&contents);
    options.io = io;
    expected = 0;
}

static uint64_t digest_of(const sluice_session *session) {
    size_t count, vocabulary = sluice_model_describe(sluice_session_model(session))->vocabulary;
    const int32_t *ids = sluice_session_ids(session, &count);
    const float *logits = sluice_session_logits(session);
    return logits ? hash_seeded(logits, vocabulary * sizeof *logits, hash_bytes(ids, count * sizeof *ids))
                  : 0;
}

/* ---- The tokenizer and the template ---- */

static bool encode_a_chat(sluice_error *error) {
    int32_t *ids = NULL;
    char *string = NULL;
    size_t count, size;
    sluice_text *text = sluice_text_open(path, error);
    bool ok = text && sluice_chat_encode(text, &CHAT, &ids, &count, error) &&
              sluice_decode(text, ids, count, &string, &size, error);
    if (ok) {
        const sluice_text_info *info = sluice_text_describe(text);
        result = hash_seeded(ids, count * sizeof *ids, hash_bytes(string, size));
        result = hash_seeded(info->stop_ids, info->stop_id_count * sizeof *ids, result + info->vocabulary);
    }
    sluice_text_free(string);
    sluice_text_free(ids);
    sluice_text_close(text);
    return ok;
}

static void loading_text(void **state) {
    (void)state;
    use_model(CHECKPOINT("qwen3_moe"), SLUICE_IO_AUTO);
    sweep_faults(&(scenario){bench_clear, encode_a_chat, judge_result}, all);
}

/* ---- Grammars ---- */

static bool follow_a_grammar(sluice_error *error) {
    static const char SCHEMA[] =
        "{\"properties\": {\"a\": {\"pattern\": \"^x+$\"}, \"b\": {\"enum\": [[1], {\"c\": 2.5}]},"
        " \"c\": {\"oneOf\": [{\"type\": \"null\"}, {\"$ref\": \"#\"}]}}, \"type\": \"object\"}";
    static const char REPLY[] = "{\"a\":\"x\",\"b\":{\"c\":2.5},\"c\":{}}";
    sluice_text *opened = sluice_text_open(path, error);
    sluice_grammar *grammar =
        opened ? sluice_grammar_from_schema(opened, SCHEMA, strlen(SCHEMA), 0, NULL, error) : NULL;
    matcher *reply = grammar ? matcher_create(grammar, error) : NULL;
    bool ok = reply;
    result = 0;
    for (const char *at = REPLY; ok && *at; at++) {
        const uint32_t *mask = matcher_mask(reply, error);
        result = mask ? hash_seeded(mask, grammar->trie->words * sizeof *mask, result) : 0;
        ok = mask && matcher_take(reply, tokenizer_find(opened->tokenizer, (char[]){*at, '\0'}), error);
    }
    matcher_destroy(reply);
    sluice_grammar_free(grammar);
    sluice_text_close(opened);
    return ok;
}

static void following_a_grammar(void **state) {
    (void)state;
    use_model(CHECKPOINT("qwen3_moe"), SLUICE_IO_AUTO);
    sweep_faults(&(scenario){bench_clear, follow_a_grammar, judge_result}, all);
}

/* ---- Loading and generating ---- */

static sluice_text *text;
static sluice_draft draft = SLUICE_DRAFT_OFF;

static bool answer(sluice_model *model, sluice_error *error) {
    static const int32_t PROMPT[] = {5, 80, 17, 99, 3, 41, 59, 26, 53, 58, 97, 93};
    static const sluice_sampling SAMPLING = {
        .temperature = 0.8F, .top_p = 0.9F, .repetition_penalty = 1.1F, .seed = 7, .logprobs = true};
    sluice_request request = {.prompt = PROMPT,
                              .prompt_count = COUNT_OF(PROMPT),
                              .max_tokens = 4,
                              .sampling = &SAMPLING,
                              .stop_strings = (const char *[]){"never said"},
                              .stop_string_count = sluice_text_describe(text)->has_tokenizer,
                              .ignore_stop_ids = true};
    sluice_outcome outcome;
    sluice_session *session = sluice_model_session_for(model, PROMPT, COUNT_OF(PROMPT), error);
    if (!session || !sluice_generate(text, session, &request, &outcome, error))
        return false;
    result = hash_seeded(outcome.text, outcome.size, digest_of(session));
    sluice_outcome_free(&outcome);
    return true;
}

/* As in a server, a model whose answer failed must give the right one when the fault has passed. */
static bool load_and_answer(sluice_error *error) {
    sluice_model *model = sluice_model_open_with_drafts(path, &options, draft, error);
    bool ok = model && answer(model, error);
    if (model && !ok) {
        sluice_error again;
        inject_disarm();
        assert_ok(answer(model, &again), &again);
        assert_true(result == expected);
    }
    sluice_model_close(model);
    return ok;
}

static void sweep_answers(const char *checkpoint, sluice_io io) {
    sluice_error error;
    use_model(checkpoint, io);
    assert_ok(text = sluice_text_open(path, &error), &error);
    sweep_faults(&(scenario){bench_clear, load_and_answer, judge_result}, all);
    sluice_text_close(text);
}

static void generating_mapped(void **state) {
    (void)state;
    sweep_answers(CHECKPOINT("qwen3_moe"), SLUICE_IO_MMAP);
}

static void generating_streamed_with_a_recurrent_state(void **state) {
    (void)state;
    sweep_answers(CHECKPOINT("qwen3_5_moe_text"), SLUICE_IO_BUFFERED);
}

static void short_and_interrupted_reads_give_the_same_logits(void **state) {
    (void)state;
    sluice_error error;
    use_model(CHECKPOINT("qwen3_moe"), SLUICE_IO_BUFFERED);
    assert_ok(text = sluice_text_open(path, &error), &error);
    for (int falters = 0; falters <= 1; falters++) {
        inject_faltering(falters);
        bool answered = load_and_answer(&error);
        inject_faltering(false);
        assert_ok(answered, &error);
        judge_result(true);
    }
    sluice_text_close(text);
}

/* ---- Prediction layers ---- */

static bool load_and_predict(sluice_error *error) {
    enum { TOKENS = 4, HIDDEN = 24 };
    static const int32_t PROMPT[TOKENS + 1] = {5, 80, 17, 99, 3};
    float hidden[TOKENS * HIDDEN];
    sluice_model *model =
        sluice_model_open_with_prediction("tests/golden/format2/predicting.slab", &options, error);
    assert_true(!model || sluice_model_hidden_size(model) == HIDDEN);
    sluice_feed given = {.ids = PROMPT, TOKENS, .hidden = hidden};
    sluice_feed guessed = {.ids = PROMPT + 1, TOKENS, .input_hidden = hidden};
    bool ok = model && (given.session = sluice_session_new(model, error)) &&
              (guessed.session = sluice_session_new_predictor(model, 0, error)) &&
              sluice_sessions_feed(&given, 1, SLUICE_PHASE_PREFILL, NULL, error) &&
              sluice_sessions_feed(&guessed, 1, SLUICE_PHASE_PREFILL, NULL, error);
    if (ok)
        result = digest_of(guessed.session);
    sluice_model_close(model);
    return ok;
}

/* Whatever goes wrong with drafts, the reply and the session's logits are those without any. */
static void drafting(void **state) {
    (void)state;
    sluice_error error;
    path = "tests/golden/format2/predicting.slab";
    options.io = SLUICE_IO_BUFFERED;
    assert_ok((text = sluice_text_open(path, &error)) && load_and_answer(&error), &error);
    expected = result;
    for (draft = SLUICE_DRAFT_AUTO; draft <= SLUICE_DRAFT_MTP; draft += SLUICE_DRAFT_MTP)
        sweep_faults(&(scenario){bench_clear, load_and_answer, judge_result}, all);
    draft = SLUICE_DRAFT_OFF;
    sluice_text_close(text);
}

static void predicting(void **state) {
    (void)state;
    options.io = SLUICE_IO_BUFFERED;
    expected = 0;
    sweep_faults(&(scenario){bench_clear, load_and_predict, judge_result}, all);
}

/* ---- Saved sessions ---- */

static const int32_t IDS[] = {8, 6, 7, 5, 3, 0, 9, 200, 100, 50, 25, 12};
static const char *saved;
static sluice_model *open_model;
static sluice_session *short_session, *long_session;

static bool load(const char *wanted, sluice_error *error) {
    char *attachment = NULL;
    sluice_session *session = sluice_session_new(open_model, error);
    bool ok = session && sluice_session_load(session, saved, &attachment, error);
    if (ok) {
        assert_true(!wanted || strcmp(attachment, wanted) == 0);
        assert_true(digest_of(session) ==
                    digest_of(strcmp(attachment, "long") ? short_session : long_session));
    }
    sluice_text_free(attachment);
    sluice_session_free(session);
    return ok;
}

static void save_the_short_one(void) {
    sluice_error error;
    bench_clear();
    assert_ok(sluice_session_save(short_session, saved, "short", &error), &error);
}

static bool save_the_long_one_and_load_it(sluice_error *error) {
    return sluice_session_save(long_session, saved, "long", error) && load("long", error);
}

static void judge_saved(bool succeeded) {
    sluice_error error;
    assert_ok(load(succeeded ? "long" : NULL, &error), &error);
    assert_int_equal(bench_file_count(), 1);
}

static sluice_session *session_of(size_t count) {
    sluice_error error;
    sluice_session *session = sluice_session_new(open_model, &error);
    assert_ok(session && sluice_session_prefill(session, IDS, count, NULL, NULL, &error), &error);
    return session;
}

static void saving_and_loading_a_session(void **state) {
    (void)state;
    sluice_error error;
    use_model(CHECKPOINT("qwen3_5_text"), SLUICE_IO_AUTO);
    assert_ok(open_model = sluice_model_open(path, &options, &error), &error);
    saved = bench_path("saved");
    short_session = session_of(3), long_session = session_of(COUNT_OF(IDS));
    sweep_faults(&(scenario){save_the_short_one, save_the_long_one_and_load_it, judge_saved}, all);
    sluice_model_close(open_model);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        sweep_test(loading_text),
        sweep_test(following_a_grammar),
        sweep_test(generating_mapped),
        sweep_test(generating_streamed_with_a_recurrent_state),
        cmocka_unit_test(short_and_interrupted_reads_give_the_same_logits),
        sweep_test(predicting),
        sweep_test(drafting),
        sweep_test(saving_and_loading_a_session),
    };
    inject_start();
    all = wants_all(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
