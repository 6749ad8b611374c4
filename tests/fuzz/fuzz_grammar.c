/* A JSON Schema, then bytes that choose the tokens of a reply. A mask must agree with taking each token, no
 * reply may meet a dead end, and one that ends must be JSON. */
#include "runtime/text/grammar/matcher.h"
#include "runtime/text/text.h"
#include "tests/fuzz/harness.h"

enum { SCHEMA, CHOICES };
enum { MAX_TOKENS = 64, CHECKED_PER_MASK = 8 };

/* Under the sanitizers, a hostile schema would take many seconds to reach the real limit. */
#define MEMORY_LIMIT (2 * MIB)

static sluice_text *text;

static int32_t choose(matcher *reply, const uint32_t *mask, size_t choice) {
    uint32_t vocabulary = text->info.vocabulary, count = 0;
    int32_t allowed[512];
    assert_true(vocabulary <= COUNT_OF(allowed));
    for (uint32_t id = 0; id < vocabulary; id++)
        if (mask[id / 32] >> id % 32 & 1)
            allowed[count++] = (int32_t)id;
    assert_true(count > 0);
    for (size_t i = 0; i < CHECKED_PER_MASK; i++) {
        int32_t id = (int32_t)((choice + i * vocabulary / CHECKED_PER_MASK) % vocabulary);
        assert_true(matcher_count_allowed(reply, &id, 1) <= (mask[id / 32] >> id % 32 & 1));
    }
    return allowed[choice % count];
}

static void check_document(const int32_t *ids, size_t count) {
    byte_buffer document = {0};
    tokenizer_decode(text->tokenizer, ids, count, &document);
    json_error_t fault;
    /* A schema may name a key that Jansson cannot hold. */
    json_t *value = json_loadb(document.data, document.size,
                               JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &fault);
    assert_true(value || json_error_code(&fault) == json_error_null_byte_in_key);
    json_decref(value);
    buffer_free(&document);
}

static void follow(matcher *reply, input_part choices) {
    int32_t ids[MAX_TOKENS] = {0}, guesses[4];
    sluice_error error = {0};
    for (size_t count = 0; count < MAX_TOKENS && count < choices.size; count++) {
        matcher_guess(reply, ids, count, guesses, COUNT_OF(guesses));
        const uint32_t *mask = matcher_mask(reply, &error);
        if (mask)
            ids[count] = choose(reply, mask, (uint8_t)choices.bytes[count]);
        if (!accepted(mask && matcher_take(reply, ids[count], &error), &error)) {
            assert_int_equal(error.status, SLUICE_E_LIMIT);
            return;
        }
        if (text_is_stop_id(text, ids[count])) {
            check_document(ids, count);
            return;
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    sluice_error error = {0};
    if (!text) {
        assert_ok(text = sluice_text_open(fixture_container("llama"), &error), &error);
        sluice_text_limit_memory(text, MEMORY_LIMIT);
    }
    input_parts parts = parts_split(data, size);
    input_part schema = parts.of[SCHEMA];
    unsigned flags = size % 2 ? SLUICE_SCHEMA_LENIENT : 0;
    sluice_grammar *grammar =
        sluice_grammar_from_schema(text, schema.bytes, schema.size, flags, NULL, &error);
    if (accepted(grammar, &error)) {
        matcher *reply = matcher_create(grammar, &error);
        assert_ok(reply, &error);
        follow(reply, parts.of[CHOICES]);
        matcher_destroy(reply);
    }
    sluice_grammar_free(grammar);
    parts_free(&parts);
    return 0;
}
