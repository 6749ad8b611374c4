/* What the files that make a grammar share. */
#ifndef RUNTIME_TEXT_GRAMMAR_COMPILER_H
#define RUNTIME_TEXT_GRAMMAR_COMPILER_H

#include "runtime/text/grammar/builder.h"
#include "runtime/text/grammar/term.h"
#include "runtime/text/marked.h"

#define MAX_GRAMMAR_BYTES (64 * MIB) /* while it is made */

enum { MAX_GRAMMAR_STEPS = 40 * 1000 * 1000 };

struct grammar_builder {
    const sluice_text *text;
    const sluice_monitor *monitor;
    quota quota;
    sluice_error error; /* why the quota failed, if that has been put in words */

    term_pool terms;                            /* over bytes; they become the grammar */
    term_pool patterns;                         /* over code points */
    number_map spellings, automata, properties; /* what has been made already */
};

/* Stops the work, with the builder's `error` as the reason. */
#define builder_fail(builder, ...)                                                                           \
    ((builder)->quota.failure ? (void)0 : error_set(&(builder)->error, __VA_ARGS__),                         \
     quota_fail(&(builder)->quota, OUT_OF_STEPS))
/* Puts a failure of the quota in words, unless that is done. `name` is what was being made. */
void builder_explain(grammar_builder *builder, const char *name);

/* ---- Patterns ---- */

/* The texts in which an ECMA-262 regular expression finds a match. If it cannot be used, `*problem` says why;
 * otherwise that is NULL. */
term regex_search(grammar_builder *builder, marked_text source, const char **problem);
/* The texts that one of our own matches whole. */
term regex_whole(grammar_builder *builder, const char *source);
/* The texts in which a term with assertions finds a match. */
term resolve_assertions(term_pool *pool, term t, const char **problem);
/* The set \p{name}, or NOTHING. */
term unicode_property(grammar_builder *builder, marked_text name);

/* These take valid UTF-8. */
term pattern_of_text(grammar_builder *builder, marked_text text);
bool pattern_matches(grammar_builder *builder, term pattern, marked_text text);
/* The texts in which none of a list of markers occurs. */
term pattern_without(grammar_builder *builder, const char *const *markers);
term pattern_of_length(grammar_builder *builder, uint32_t least, uint32_t most);

typedef struct {
    const char *name;
    const char *regex; /* NULL if it is a standard format that is not enforced */
    uint32_t longest;  /* 0 for no limit */
} string_format_rule;

/* NULL for a name that has no meaning here. */
const string_format_rule *string_format_named(const char *name);

enum { LESS = 1, EQUAL = 2, GREATER = 4 };

term number_syntax(grammar_builder *builder, bool only_integers);
/* These two hold only among the texts of that syntax. `relation` is EQUAL, or LESS or GREATER with or without
 * it. A divisor is positive, and false means that it has too many digits. */
term numbers_compared(grammar_builder *builder, unsigned relation, const json_t *bound);
bool numbers_divisible(grammar_builder *builder, const json_t *divisor, term *multiples);

/* ---- From patterns to bytes ---- */

typedef enum {
    SPELL_JSON, /* as inside a string */
    SPELL_BARE, /* as UTF-8 */
    SPELL_FREE, /* the same, and it may begin an added token */
} spelling;

/* One character of a set. */
term spell_set(grammar_builder *builder, term set, spelling style);
term spell_text(grammar_builder *builder, marked_text text, spelling style);
/* The pattern's texts of at most `longest` characters. False if its automaton would be too large, which
 * leaves the builder fit for use. */
bool spell_pattern(grammar_builder *builder, term pattern, uint32_t longest, spelling style, term *spelled);

#endif
