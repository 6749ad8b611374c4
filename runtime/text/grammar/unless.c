/* Taking texts out of a part by how they begin. */
#include "runtime/text/grammar/compiler.h"

static term beginning_like(term_pool *terms, const char *start) {
    static const char space[] = " \t\r\n";
    size_t mark = term_mark(terms);
    for (const char *byte = space; *byte; byte++)
        term_push_range(terms, (uint8_t)*byte, (uint8_t)*byte);
    term spaces = term_repeat(terms, term_set(terms, mark), 0, UNBOUNDED), whole = ANYTHING;
    for (size_t at = strlen(start); at-- > 0;)
        if (!strchr(space, start[at]))
            whole = TERM_SEQUENCE(terms, spaces, term_symbol(terms, (uint8_t)start[at]), whole);
    return whole;
}

grammar_part grammar_unless(grammar_builder *builder, const char *const *starts, grammar_part part) {
    term_pool *terms = &builder->terms;
    size_t mark = term_mark(terms);
    for (; starts && *starts; starts++)
        term_push(terms, beginning_like(terms, *starts));
    return term_and(terms, part, term_not(terms, term_any_of(terms, mark)));
}
