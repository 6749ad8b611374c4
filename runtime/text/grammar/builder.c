/* The builder, and the grammar that it leaves. */
#include <stdlib.h>

#include "base/size.h"
#include "runtime/text/grammar/compiler.h"
#include "runtime/text/grammar/grammar.h"
#include "runtime/text/text.h"

#define MAX_SCHEMA_BYTES MIB

_Static_assert((int)GRAMMAR_NOTHING == NOTHING && (int)GRAMMAR_EMPTY == EMPTY &&
                   GRAMMAR_UNBOUNDED == UNBOUNDED,
               "a part is a term");

static void builder_free(grammar_builder *builder) {
    term_pool_close(&builder->terms);
    term_pool_close(&builder->patterns);
    QUOTA_FREE(&builder->quota, builder->spellings);
    QUOTA_FREE(&builder->quota, builder->automata);
    QUOTA_FREE(&builder->quota, builder->properties);
    free(builder);
}

void builder_explain(grammar_builder *builder, const char *name) {
    quota_failure failure = builder->error.status ? WITHIN_QUOTA : builder->quota.failure;
    uint64_t room = builder->quota.memory.limit;
    if (failure == OUT_OF_MEMORY)
        (void)fail_memory(&builder->error);
    else if (failure == TOO_DEEP)
        error_set(&builder->error, SLUICE_E_LIMIT, "%s nests past the limit; flatten it", name);
    else if (failure == OUT_OF_ROOM && builder->text->call_limit <= MAX_GRAMMAR_BYTES)
        error_set(&builder->error, SLUICE_E_MEMORY,
                  "%s needs more than the %s of memory that is left for it; simplify it, or raise --ram",
                  name, size_format(room).text);
    else if (failure)
        error_set(&builder->error, SLUICE_E_LIMIT, "%s is past the limit of %s for a grammar; simplify it",
                  name, failure == OUT_OF_ROOM ? "memory" : "work");
}

static bool check_builder(grammar_builder *builder, sluice_error *error) {
    builder_explain(builder, "the grammar");
    if (builder->error.status && error)
        *error = builder->error;
    return !builder->error.status;
}

grammar_builder *grammar_builder_new(const sluice_text *text, const sluice_monitor *monitor,
                                     sluice_error *error) {
    if (!text_require_tokenizer(text, error))
        return NULL;
    grammar_builder *builder = malloc(sizeof *builder);
    if (!builder)
        return no_memory(error);
    quota limits = {.memory.limit = min_u64(text->call_limit, MAX_GRAMMAR_BYTES), .steps = MAX_GRAMMAR_STEPS};
    *builder = (grammar_builder){.text = text, .monitor = monitor, .quota = limits};
    if (term_pool_open(&builder->terms, NULL, &builder->quota) &&
        term_pool_open(&builder->patterns, NULL, &builder->quota))
        return builder;
    check_builder(builder, error);
    builder_free(builder);
    return NULL;
}

void grammar_builder_count(grammar_builder *builder, uint64_t bytes) {
    if (!allowance_take(&builder->quota.memory, bytes, NULL))
        quota_fail(&builder->quota, OUT_OF_ROOM);
}

/* Moves the builder's terms to a new grammar. */
static sluice_grammar *take_terms(grammar_builder *builder, term whole, sluice_error *error) {
    sluice_grammar *grammar = malloc(sizeof *grammar);
    if (!grammar)
        return no_memory(error);
    term_pool_freeze(&builder->terms);
    *grammar = (sluice_grammar){.text = builder->text, .terms = builder->terms, .whole = whole};
    const term_pool *terms = &grammar->terms;
    grammar->terms.quota = &grammar->quota;
    grammar->quota.memory.used =
        terms->nodes.capacity * sizeof(term_node) + terms->lists.capacity * sizeof(term) +
        terms->states.capacity * sizeof(automaton_state) + terms->edges.capacity * sizeof(automaton_edge);
    builder->terms = (term_pool){0};
    return grammar;
}

sluice_grammar *grammar_finish(grammar_builder *builder, grammar_part whole, sluice_error *error) {
    if (whole == NOTHING)
        builder_fail(builder, SLUICE_E_ARGUMENT, "no reply can satisfy the grammar; loosen its rules");
    sluice_grammar *grammar = check_builder(builder, error) ? take_terms(builder, whole, error) : NULL;
    builder_free(builder);
    if (!grammar)
        return NULL;
    allowance memory = {.limit = saturating_sub(grammar->text->call_limit, grammar->quota.memory.used)};
    grammar->trie = trie_of_text(grammar->text, &grammar->own_trie, &memory, error);
    if (grammar->trie)
        return grammar;
    sluice_grammar_free(grammar);
    return NULL;
}

void sluice_grammar_free(sluice_grammar *grammar) {
    if (!grammar)
        return;
    term_pool_close(&grammar->terms);
    trie_free(grammar->own_trie);
    free(grammar);
}

uint64_t sluice_grammar_bytes(const sluice_grammar *grammar) {
    if (!grammar)
        return 0;
    return sizeof *grammar + grammar->quota.memory.used + (grammar->own_trie ? grammar->own_trie->bytes : 0);
}

sluice_grammar *sluice_grammar_from_schema(const sluice_text *text, const char *schema, size_t size,
                                           unsigned flags, const sluice_monitor *monitor,
                                           sluice_error *error) {
    if (size > MAX_SCHEMA_BYTES) {
        error_set(error, SLUICE_E_LIMIT, "the schema has %zu bytes, and the limit is %s; shorten it", size,
                  size_format(MAX_SCHEMA_BYTES).text);
        return NULL;
    }
    grammar_builder *builder = grammar_builder_new(text, monitor, error);
    if (!builder)
        return NULL;
    grammar_schema source = {.name = "the schema", .lenient = flags & SLUICE_SCHEMA_LENIENT};
    json_t *root =
        json_parse_within(schema, size, source.name, JSON_PARSE_ALLOW_NUL, &builder->quota.memory, error);
    if (!root) {
        builder_free(builder);
        return NULL;
    }
    source.root = root;
    term whole = term_concat(&builder->terms, grammar_space(builder), grammar_json(builder, &source));
    json_decref(root);
    return grammar_finish(builder, whole, error);
}
