/* The parts of a grammar that are not JSON, and the patterns behind them. */
#include "runtime/text/grammar/compiler.h"
#include "runtime/text/grammar/plain.h"
#include "runtime/text/text.h"
#include "runtime/text/unicode.h"

enum { MAX_INDENT = 64 };

/* ---- Patterns ---- */

term pattern_of_text(grammar_builder *builder, marked_text text) {
    term whole = EMPTY;
    for (size_t at = text.size; at > 0 && whole != NOTHING;)
        whole = term_concat(&builder->patterns, term_symbol(&builder->patterns, unicode_previous(text, &at)),
                            whole);
    return whole;
}

bool pattern_matches(grammar_builder *builder, term pattern, marked_text text) {
    for (size_t at = 0; at < text.size && pattern != ANYTHING && pattern != NOTHING;)
        pattern = term_after(&builder->patterns, pattern, unicode_next(text, &at));
    return term_at(&builder->patterns, pattern).nullable;
}

term pattern_of_length(grammar_builder *builder, uint32_t least, uint32_t most) {
    term_pool *patterns = &builder->patterns;
    term any = term_range(patterns, 0, MAX_SYMBOL);
    return most == UNBOUNDED ? term_concat(patterns, term_repeat(patterns, any, least, least), ANYTHING)
                             : term_repeat(patterns, any, least, most);
}

/* The texts that end with one of the markers. */
static term pattern_ending_in(grammar_builder *builder, const char *const *markers) {
    size_t mark = term_mark(&builder->patterns);
    for (; markers && *markers; markers++)
        term_push(&builder->patterns, pattern_of_text(builder, marked_trusted(*markers)));
    return term_concat(&builder->patterns, ANYTHING, term_any_of(&builder->patterns, mark));
}

term pattern_without(grammar_builder *builder, const char *const *markers) {
    term_pool *patterns = &builder->patterns;
    return term_not(patterns, term_concat(patterns, pattern_ending_in(builder, markers), ANYTHING));
}

/* ---- Text ---- */

grammar_part grammar_literal(grammar_builder *builder, const char *text) {
    return term_bytes(&builder->terms, text, strlen(text));
}

grammar_part grammar_marker(grammar_builder *builder, const char *text) {
    term_pool *terms = &builder->terms;
    size_t mark = term_mark(terms);
    for (marked_text rest = marked_trusted(text); rest.size > 0;) {
        size_t size = tokenizer_added_prefix(builder->text->tokenizer, rest);
        /* Some vocabularies add runs of spaces, which are ordinary text. */
        if (unicode_trim(marked_slice(rest, 0, size)).size > 0)
            term_push(terms, term_symbol(terms, ADDED_TOKEN_BYTE));
        size = max_u64(size, 1);
        term_push(terms, term_bytes(terms, rest.bytes, size));
        rest = marked_slice(rest, size, rest.size);
    }
    return term_sequence(terms, mark);
}

grammar_part grammar_space(grammar_builder *builder) {
    term_pool *terms = &builder->terms;
    term space = term_symbol(terms, ' '), carriage_return = term_optional(terms, term_symbol(terms, '\r'));
    term breaks = term_repeat(terms, term_concat(terms, carriage_return, term_symbol(terms, '\n')), 1, 2);
    term indent = term_repeat(terms, term_or(terms, space, term_symbol(terms, '\t')), 0, MAX_INDENT);
    return GRAMMAR_CHOICE(builder, EMPTY, space, term_concat(terms, breaks, indent));
}

static grammar_part free_text(grammar_builder *builder, term pattern) {
    term spelled;
    return spell_pattern(builder, pattern, UNBOUNDED, SPELL_FREE, &spelled)
               ? spelled
               : quota_fail(&builder->quota, OUT_OF_STEPS);
}

grammar_part grammar_text_without(grammar_builder *builder, const char *const *markers) {
    return free_text(builder, pattern_without(builder, markers));
}

grammar_part grammar_text_through(grammar_builder *builder, const char *last, const char *const *markers) {
    term_pool *patterns = &builder->patterns;
    term ended = pattern_ending_in(builder, (const char *[]){last, NULL});
    term marked = term_or(patterns, ended, pattern_ending_in(builder, markers));
    term overrun = term_concat(patterns, marked, pattern_of_length(builder, 1, UNBOUNDED));
    return free_text(builder, term_and(patterns, ended, term_not(patterns, overrun)));
}

/* The texts that begin with the characters of `start` that are not white space, with any before each. */
static term pattern_beginning_like(grammar_builder *builder, marked_text start) {
    term_pool *patterns = &builder->patterns;
    term spaces = regex_whole(builder, "[\\s\\x85]*"), whole = ANYTHING;
    for (size_t at = start.size; at > 0;) {
        uint32_t c = unicode_previous(start, &at);
        if (!unicode_is_space(c))
            whole = TERM_SEQUENCE(patterns, spaces, term_symbol(patterns, c), whole);
    }
    return whole;
}

grammar_part grammar_text_unless(grammar_builder *builder, const char *const *starts,
                                 const char *const *markers) {
    term_pool *patterns = &builder->patterns;
    size_t mark = term_mark(patterns);
    for (; starts && *starts; starts++)
        term_push(patterns, pattern_beginning_like(builder, marked_trusted(*starts)));
    term otherwise = term_not(patterns, term_any_of(patterns, mark));
    return free_text(builder, term_and(patterns, otherwise, pattern_without(builder, markers)));
}

grammar_part grammar_after(grammar_builder *builder, grammar_part part, const char *text, size_t size) {
    term_pool *terms = &builder->terms;
    for (size_t i = 0; i < size && part != NOTHING; i++)
        part = term_after(terms, term_or(terms, part, term_after(terms, part, ADDED_TOKEN_BYTE)),
                          (uint8_t)text[i]);
    return part;
}

/* ---- Combinations ---- */

grammar_part grammar_sequence(grammar_builder *builder, const grammar_part *parts, size_t count) {
    return term_sequence_of(&builder->terms, parts, count);
}

grammar_part grammar_choice(grammar_builder *builder, const grammar_part *parts, size_t count) {
    size_t mark = term_mark(&builder->terms);
    for (size_t i = 0; i < count; i++)
        term_push(&builder->terms, parts[i]);
    return term_any_of(&builder->terms, mark);
}

grammar_part grammar_repeat(grammar_builder *builder, grammar_part part, uint32_t least, uint32_t most) {
    return term_repeat(&builder->terms, part, least, most);
}

grammar_part grammar_optional(grammar_builder *builder, grammar_part part) {
    return term_optional(&builder->terms, part);
}
