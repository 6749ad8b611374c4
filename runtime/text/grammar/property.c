/* The characters of a Unicode property. PCRE2 has the tables but does not list them, so it is shown every
 * character. */
#include <stdio.h>

#include "base/hash.h"
#include "base/utf8.h"
#include "runtime/text/grammar/compiler.h"
#include "runtime/text/tokenizer/pattern.h"

/* The characters of one block have encodings of one size, and all or none of them are surrogates. */
enum { BLOCK = 128, MAX_NAME = 64, STEPS = 1000 * 1000 };

static bool push_block(term_pool *pool, const pcre2_code *code, pcre2_match_data *match, uint32_t first) {
    char text[BLOCK * 4];
    size_t size = 0;
    for (uint32_t c = first; c < first + BLOCK; c++)
        size += utf8_write(c, text + size);
    const size_t *found = pcre2_get_ovector_pointer(match), width = size / BLOCK;
    for (size_t at = 0; at < size; at = found[1]) {
        int result = pcre2_match(code, (PCRE2_SPTR)text, size, at, PCRE2_NO_UTF_CHECK, match, NULL);
        if (result < 0)
            return result == PCRE2_ERROR_NOMATCH;
        term_push_range(pool, first + (uint32_t)(found[0] / width), first + (uint32_t)(found[1] / width) - 1);
    }
    return true;
}

static term list_characters(grammar_builder *builder, const char *source) {
    int reason;
    size_t offset, mark = term_mark(&builder->patterns);
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source, strlen(source), PCRE2_UTF, &reason, &offset, NULL);
    if (!code && reason != PCRE2_ERROR_HEAP_FAILED)
        return NOTHING;
    pcre2_match_data *match = code ? pcre2_match_data_create(1, NULL) : NULL;
    bool ok = match;
    for (uint32_t first = 0; ok && first <= MAX_SYMBOL; first += BLOCK)
        ok = first >> 11 == 0xD800 >> 11 || push_block(&builder->patterns, code, match, first);
    if (!ok)
        quota_fail(&builder->quota, OUT_OF_MEMORY);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return term_set(&builder->patterns, mark);
}

term unicode_property(grammar_builder *builder, marked_text name) {
    uint64_t key = hash_bytes(name.bytes, name.size);
    term set = NOTHING;
    if (name.size > MAX_NAME || number_map_get(&builder->properties, key, &set) ||
        !quota_spend(&builder->quota, STEPS))
        return set;
    char source[MAX_NAME + sizeof "\\p{}++"];
    snprintf(source, sizeof source, "\\p{%.*s}++", (int)name.size, name.bytes);
    set = list_characters(builder, source);
    number_map_put(&builder->quota, &builder->properties, key, set);
    return set;
}
