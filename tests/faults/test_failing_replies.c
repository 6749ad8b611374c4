/* For every N, the Nth allocation fails while a reply is constrained and taken apart. */
#include "tests/support/test.h"

#include "base/hash.h"
#include "runtime/text/text.h"
#include "sluice/grammar.h"
#include "tests/faults/inject.h"
#include "tests/faults/sweep.h"
#include "tests/faults/workbench.h"

static const sluice_chat CHAT = {"[{\"role\": \"user\", \"content\": \"?\"}]",
                                 "[{\"name\": \"f\", \"strict\": true, \"parameters\": {\"properties\": "
                                 "{\"s\": {\"$ref\": \"#/$defs/S\"}},"
                                 " \"$defs\": {\"S\": {\"enum\": [\"1.10\"]}}}}]",
                                 NULL};

static bool all;
static sluice_text *text;
static const char *reply;
static uint64_t result, expected;

static void on_part(void *context, const sluice_reply_part *part) {
    (void)context;
    result = hash_seeded(part->text, part->size, result + part->kind);
}

static void forget_result(void) {
    result = 0;
}

static bool constrain_and_read(sluice_error *error) {
    sluice_grammar *grammar;
    sluice_reply_options options = {.calls = SLUICE_CALLS_STREAMED};
    sluice_reply *parser = NULL;
    bool ok = sluice_reply_grammar(text, &CHAT, &(sluice_reply_rules){0}, NULL, &grammar, error) &&
              (parser = sluice_reply_new_with(text, &CHAT, &options, on_part, NULL, error)) &&
              sluice_reply_feed(parser, reply, strlen(reply), error) && sluice_reply_finish(parser, error);
    sluice_reply_free(parser);
    sluice_grammar_free(grammar);
    return ok;
}

static void judge_result(bool succeeded) {
    assert_true(!succeeded || result == expected);
}

static void sweep(const char *template, const char *written) {
    sluice_error error;
    text_sources sources = {.tokenizer = marked_trusted(
                                "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0}, \"merges\": []}}"),
                            .chat_template = marked_trusted(template)};
    assert_ok(text = text_load("test", &sources, &error), &error);
    reply = written;
    forget_result();
    assert_ok(constrain_and_read(&error), &error);
    expected = result;
    sweep_faults(&(scenario){forget_result, constrain_and_read, judge_result}, all);
    sluice_text_close(text);
}

static void calls_in_tags(void **state) {
    (void)state;
    sweep("{{ tools }}<function=",
          "<think>Hm.</think>So.<function=f><parameter=s>1.10<parameter=n>[1]</function>");
}

static void calls_in_json(void **state) {
    (void)state;
    sweep("{{ tools }}<|tool_call|>",
          "<tool_call>[{\"arguments\": {\"s\": 1}}, {\"name\": \"f\", \"arguments\": \"{}\"}]");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {sweep_test(calls_in_tags), sweep_test(calls_in_json)};
    inject_start();
    all = wants_all(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
