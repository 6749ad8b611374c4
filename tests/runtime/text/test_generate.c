/* Generation on a model of random weights, whose words are put in its mouth by logit biases. */
#include "tests/support/test.h"

#include "base/utf8.h"
#include "runtime/text/text.h"
#include "tests/support/random_container.h"

/* Tokens 0 to 7 are "a", "b", "c", "d" and the four bytes of U+1F642. The model has many more rows. */
static const char tokenizer_json[] =
    "{\"added_tokens\": [{\"id\": 8, \"content\": \"<end>\"}, {\"id\": 9, \"content\": \"<eos>\"}],"
    "\"pre_tokenizer\": {\"type\": \"ByteLevel\"}, \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"c\": 2, "
    "\"d\": 3,"
    "\"\\u00f0\": 4, \"Ł\": 5, \"Ļ\": 6, \"Ĥ\": 7, \"ab\": 10}, \"merges\": [[\"a\", \"b\"]]}}";
enum { PROMPT_TOKEN = 10, TOKENS = 11, CONTEXT = 64 };

static sluice_text *text;
static sluice_model *model;
static sluice_session *session;
static sluice_error error;
static const int32_t prompt[CONTEXT] = {PROMPT_TOKEN, PROMPT_TOKEN};

static section_text section(const char *contents) {
    return (section_text){contents, strlen(contents)};
}

static int set_up(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 1, 0, 0);
    desc.context = CONTEXT;
    container_spec spec = small_spec(&desc);
    spec.sections[SECTION_TOKENIZER] = section(tokenizer_json);
    spec.sections[SECTION_TOKENIZER_CONFIG] = section("{\"eos_token\": \"<eos>\"}");
    spec.sections[SECTION_GENERATION] =
        section("{\"eos_token_id\": [8], \"temperature\": 0.5, \"top_k\": 3}");
    spec.sections[SECTION_CHAT_TEMPLATE] = section("{% include 'other' %}");
    const char *path = scratch_path("model.slab");
    write_random_container(path, &spec, 1);
    assert_ok(text = sluice_text_open(path, &error), &error);
    sluice_options options = {.threads = 1, .gpu = "off", .context = CONTEXT, .forget_heat = true};
    assert_ok(model = sluice_model_open(path, &options, &error), &error);
    assert_ok(session = sluice_session_new(model, &error), &error);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    sluice_model_close(model);
    sluice_text_close(text);
    return 0;
}

static bool collect(void *context, const sluice_token *token) {
    assert_true(utf8_is_valid(token->text, token->size));
    buffer_append(context, token->text, token->size);
    return token->id != 3;
}

/* Makes the model say these ids, one digit each and none twice. The callback stops at "d". */
static void check(const char *script, const char *stop, const char *expected, size_t count,
                  sluice_finish finish) {
    sluice_logit_bias biases[TOKENS];
    size_t length = strlen(script);
    for (size_t i = 0; i < length; i++)
        biases[i] = (sluice_logit_bias){script[i] - '0', 1000.0f - 100.0f * (float)i};
    sluice_sampling sampling = {.repetition_penalty = 100, .biases = biases, .bias_count = length};
    byte_buffer streamed = {0};
    sluice_request request = {
        prompt, 2, length, &sampling, &stop, stop != NULL, .on_token = collect, .context = &streamed};
    sluice_outcome outcome;
    assert_ok(sluice_generate(text, session, &request, &outcome, &error), &error);
    assert_string_equal(outcome.text, expected);
    assert_string_equal(buffer_text(&streamed), expected);
    assert_int_equal(outcome.count, count);
    assert_int_equal(outcome.finish, finish);
    size_t held;
    sluice_session_ids(session, &held);
    assert_int_equal(held, 2 + count - 1);
    sluice_outcome_free(&outcome);
    buffer_free(&streamed);
}

static void text_is_always_whole_characters(void **state) {
    (void)state;
    check("045671", NULL, "a🙂b", 6, SLUICE_FINISH_LENGTH);
    check("0456", NULL, "a\uFFFD", 4, SLUICE_FINISH_LENGTH);
    check("5041", NULL, "\uFFFDa\uFFFDb", 4, SLUICE_FINISH_LENGTH);
}

static void every_way_to_stop(void **state) {
    (void)state;
    check("081", NULL, "a", 2, SLUICE_FINISH_STOP_ID);
    check("0491", NULL, "a\uFFFD", 3, SLUICE_FINISH_STOP_ID);
    check("0145672", "b🙂", "a", 6, SLUICE_FINISH_STOP_STRING);
    check("012", "abd", "abc", 3, SLUICE_FINISH_LENGTH);
    check("018", "bc", "ab", 3, SLUICE_FINISH_STOP_ID);
    check("031", NULL, "ad", 2, SLUICE_FINISH_CALLBACK);
}

static void fills_the_context_without_a_padding_id(void **state) {
    (void)state;
    sluice_sampling sampling = {.temperature = 2};
    sluice_request request = {prompt, 2, 32000, &sampling, .ignore_stop_ids = true};
    sluice_outcome outcome;
    assert_ok(sluice_generate(text, session, &request, &outcome, &error), &error);
    assert_int_equal(outcome.finish, SLUICE_FINISH_CONTEXT);
    assert_int_equal(outcome.count, CONTEXT - 2);
    for (size_t i = 0; i < outcome.count; i++)
        assert_in_range(outcome.ids[i], 0, TOKENS - 1);
    sluice_outcome_free(&outcome);

    request.prompt_count = CONTEXT;
    assert_fails(sluice_generate(text, session, &request, &outcome, &error), &error, SLUICE_E_CONTEXT,
                 "64 tokens");
    request.prompt_count = 0;
    assert_fails(sluice_generate(text, session, &request, &outcome, &error), &error, SLUICE_E_ARGUMENT,
                 "empty");
}

static void ids_alone_need_no_tokenizer(void **state) {
    (void)state;
    sluice_text *bare = text_load("bare.slab", &(text_sources){0}, &error);
    assert_ok(bare, &error);
    sluice_outcome outcome;
    assert_ok(sluice_generate(bare, session, &(sluice_request){prompt, 2, .max_tokens = 5}, &outcome, &error),
              &error);
    assert_int_equal(outcome.count, 5);
    assert_string_equal(outcome.text, "");
    sluice_outcome_free(&outcome);
    int32_t *ids;
    size_t count;
    assert_fails(sluice_encode(bare, "a", 1, 0, &ids, &count, &error), &error, SLUICE_E_UNSUPPORTED,
                 "bare.slab has no tokenizer");
    sluice_text_close(bare);
}

static void the_container_gives_defaults_and_its_template_can_be_replaced(void **state) {
    (void)state;
    const sluice_text_info *info = sluice_text_describe(text);
    assert_true(info->sampling.temperature == 0.5f && info->sampling.top_k == 3 &&
                info->vocabulary == TOKENS);
    sluice_chat chat = {.messages = "[{\"role\": \"user\", \"content\": \"ab<end>\"}]"};
    int32_t *ids;
    size_t count;
    assert_fails(sluice_chat_encode(text, &chat, &ids, &count, &error), &error, SLUICE_E_UNSUPPORTED,
                 "include");
    const char *source = "\xEF\xBB\xBF{{ messages[0].content ~ eos_token }}\r\n";
    assert_ok(sluice_text_set_template(text, source, strlen(source), &error), &error);
    assert_ok(sluice_chat_encode(text, &chat, &ids, &count, &error), &error);
    assert_int_equal(count, 3);
    assert_memory_equal(ids, ((int32_t[]){10, 3, 9}),
                        3 * sizeof *ids); /* Of "<end>", only "d" has a token. */
    sluice_text_free(ids);
}

static void a_tokenizer_cut_short_anywhere_is_refused(void **state) {
    (void)state;
    for (size_t size = 1; size < strlen(tokenizer_json); size++) {
        char *start = malloc(size);
        assert_non_null(start);
        memcpy(start, tokenizer_json, size);
        assert_fails(tokenizer_load(start, size, NULL, NULL, &error), &error, SLUICE_E_FORMAT,
                     "tokenizer.json");
        free(start);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_always_whole_characters),
        cmocka_unit_test(every_way_to_stop),
        cmocka_unit_test(fills_the_context_without_a_padding_id),
        cmocka_unit_test(ids_alone_need_no_tokenizer),
        cmocka_unit_test(the_container_gives_defaults_and_its_template_can_be_replaced),
        cmocka_unit_test(a_tokenizer_cut_short_anywhere_is_refused),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
