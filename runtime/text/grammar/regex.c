/* A parser of ECMA-262 regular expressions, read by code points as under the u flag. It also takes what
 * Python's patterns add without ambiguity: (?P<name>...), \A, \Z, and a backslash before any punctuation. */
#include "runtime/text/grammar/compiler.h"
#include "runtime/text/unicode.h"

enum { MAX_GROUP_DEPTH = 64, MAX_COUNT = 1000 * 1000 * 1000 };

typedef struct {
    grammar_builder *builder;
    term_pool *pool;
    marked_text source;
    size_t at;
    uint32_t depth;
    const char *problem;
} parser;

static term reject(parser *self, const char *problem) {
    if (!self->problem)
        self->problem = problem;
    self->at = self->source.size;
    return NOTHING;
}

static bool at_end(const parser *self) {
    return self->at == self->source.size || self->pool->quota->failure;
}

static marked_text rest_of(const parser *self) {
    return marked_slice(self->source, self->at, self->source.size);
}

static bool sees(const parser *self, const char *text) {
    return marked_starts_with(rest_of(self), marked_trusted(text));
}

static bool take(parser *self, const char *text) {
    bool is_next = sees(self, text);
    self->at += is_next ? strlen(text) : 0;
    return is_next;
}

static marked_text take_until(parser *self, const char *closer) {
    marked_text rest = rest_of(self);
    size_t size = marked_find(rest, 0, marked_trusted(closer));
    if (size == SIZE_MAX)
        reject(self, "a name in it is not closed");
    else
        self->at += size + 1;
    return marked_slice(rest, 0, size == SIZE_MAX ? 0 : size);
}

/* Reads up to `most` digits, and returns how many. */
static size_t take_number(parser *self, uint32_t radix, size_t most, uint32_t *number) {
    size_t count = 0;
    for (*number = 0; count < most && !at_end(self); count++, self->at++) {
        uint32_t c = (uint8_t)self->source.bytes[self->at], letter = (c | 0x20) - 'a';
        uint32_t digit = c - '0' < 10 ? c - '0' : letter < 6 ? letter + 10 : radix;
        if (digit >= radix)
            break;
        *number = (uint32_t)min_u64((uint64_t)*number * radix + digit, MAX_COUNT);
    }
    return count;
}

/* ---- Characters ---- */

/* Each range is two characters of the text. */
static term set_of(parser *self, const char *ranges) {
    marked_text text = marked_trusted(ranges);
    size_t mark = term_mark(self->pool);
    for (size_t at = 0; at < text.size;) {
        uint32_t low = unicode_next(text, &at);
        term_push_range(self->pool, low, unicode_next(text, &at));
    }
    return term_set(self->pool, mark);
}

static term parse_property(parser *self) {
    term set = take(self, "{") ? unicode_property(self->builder, take_until(self, "}")) : NOTHING;
    return set != NOTHING ? set : reject(self, "it names a Unicode property that is not known");
}

static term parse_hexadecimal(parser *self, size_t digits) {
    uint32_t code, low;
    bool is_braced = take(self, "{");
    size_t count = take_number(self, 16, is_braced ? SIZE_MAX : digits, &code);
    if (is_braced ? !count || code > MAX_SYMBOL || !take(self, "}") : count < digits)
        return reject(self, "an escape in it lacks its hexadecimal digits");
    size_t after = self->at;
    if (code >> 10 == 0xD800 >> 10 && take(self, "\\u") && take_number(self, 16, 4, &low) &&
        low >> 10 == 0xDC00 >> 10)
        code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    else
        self->at = after;
    return term_symbol(self->pool, code);
}

static bool is_ascii_letter(uint32_t c) {
    return (c | 0x20) - 'a' < 26;
}

static term parse_control(parser *self) {
    uint32_t letter = at_end(self) ? 0 : unicode_next(self->source, &self->at);
    return is_ascii_letter(letter) ? term_symbol(self->pool, letter % 32)
                                   : reject(self, "a \\c in it lacks its letter");
}

/* The set that a small letter stands for after a backslash, or NOTHING. A capital stands for all others. */
static term parse_class_letter(parser *self, uint32_t letter) {
    switch (letter) {
    case 'd':
        return set_of(self, "09");
    case 'w':
        return set_of(self, "09AZ__az");
    case 's':
        return set_of(self, "\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029\u202F\u202F\u205F\u205F"
                            "\u3000\u3000\uFEFF\uFEFF");
    case 'p':
        return parse_property(self);
    default:
        return NOTHING;
    }
}

/* After a backslash. Outside a class, \b has been dealt with. */
static term parse_escape(parser *self) {
    static const char letters[] = "btnvfr"; /* for the characters from 8 on */
    if (at_end(self))
        return reject(self, "it ends in a backslash");
    uint32_t c = unicode_next(self->source, &self->at), more;
    if (c == 'k' || c - '1' < 9 || (c == '0' && take_number(self, 10, 1, &more)))
        return reject(self, "it has a backreference");
    if (!is_ascii_letter(c))
        return term_symbol(self->pool, c == '0' ? 0 : c);
    if (strchr(letters, (int)c))
        return term_symbol(self->pool, '\b' + (uint32_t)(strchr(letters, (int)c) - letters));
    if (c == 'x' || c == 'u')
        return parse_hexadecimal(self, c == 'x' ? 2 : 4);
    if (c == 'c')
        return parse_control(self);
    term set = parse_class_letter(self, c | 0x20);
    if (set == NOTHING)
        return reject(self, "it has an escape that ECMA-262 does not define");
    return c & 0x20 ? set : term_other_symbols(self->pool, set);
}

static term parse_character(parser *self) {
    return take(self, "\\") ? parse_escape(self)
                            : term_symbol(self->pool, unicode_next(self->source, &self->at));
}

static bool is_one_symbol(const parser *self, term set) {
    return term_at(self->pool, set).b == 2 &&
           term_item(self->pool, set, 0) + 1 == term_item(self->pool, set, 1);
}

/* A hyphen beside a class such as \w stands for itself. */
static void push_range(parser *self, term from, term to) {
    term_pool *pool = self->pool;
    if (!is_one_symbol(self, from) || !is_one_symbol(self, to)) {
        term_push_range(pool, '-', '-');
        term_push_set(pool, to, true, 0, MAX_SYMBOL);
    } else if (term_item(pool, from, 0) > term_item(pool, to, 0)) {
        reject(self, "a range in it runs backwards");
    } else {
        term_push_range(pool, term_item(pool, from, 0), term_item(pool, to, 0));
    }
}

/* After the bracket. */
static term parse_class(parser *self) {
    bool is_negated = take(self, "^");
    size_t mark = term_mark(self->pool);
    while (!at_end(self) && !sees(self, "]")) {
        if (sees(self, "[:") && self->at + 2 < self->source.size &&
            is_ascii_letter((uint8_t)self->source.bytes[self->at + 2])) {
            reject(self, "it has a POSIX class");
            break;
        }
        term from = parse_character(self);
        term_push_set(self->pool, from, true, 0, MAX_SYMBOL);
        if (!sees(self, "-]") && take(self, "-") && !at_end(self))
            push_range(self, from, parse_character(self));
    }
    term set = term_set(self->pool, mark);
    if (!take(self, "]"))
        return reject(self, "a bracket in it is not closed");
    return is_negated ? term_other_symbols(self->pool, set) : set;
}

/* ---- Structure ---- */

static term parse_alternatives(parser *self);

static term assertion(parser *self, term_kind kind, term operand, bool is_negated) {
    term_node node = {(uint8_t)kind, .nullable = true, .has_assertion = true, .a = operand, .b = is_negated};
    return term_make(self->pool, node);
}

/* After the parenthesis. */
static term parse_group(parser *self) {
    bool is_negated = take(self, "?!"), looks_ahead = is_negated || take(self, "?=");
    if (sees(self, "?<=") || sees(self, "?<!"))
        return reject(self, "it has a lookbehind");
    if (take(self, "?<") || take(self, "?P<"))
        take_until(self, ">");
    else if (!take(self, "?:") && sees(self, "?"))
        return reject(self, "it has flags, or a kind of group that ECMA-262 does not define");
    if (++self->depth > MAX_GROUP_DEPTH)
        return reject(self, "its groups nest too deeply");
    term inside = parse_alternatives(self);
    self->depth--;
    if (!take(self, ")"))
        return reject(self, "a parenthesis in it is not closed");
    return looks_ahead ? assertion(self, TERM_LOOKAHEAD, inside, is_negated) : inside;
}

/* A brace that begins no count stands for itself. */
static bool take_quantifier(parser *self, uint32_t *least, uint32_t *most) {
    *least = sees(self, "+");
    *most = sees(self, "?") ? 1 : UNBOUNDED;
    if (take(self, "*") || take(self, "+") || take(self, "?"))
        return true;
    if (sees(self, "{,"))
        return reject(self, "a count in it lacks its lower bound");
    size_t start = self->at;
    if (take(self, "{") && take_number(self, 10, SIZE_MAX, least)) {
        *most = *least;
        if (take(self, ",") && !take_number(self, 10, SIZE_MAX, most))
            *most = UNBOUNDED;
        if (take(self, "}"))
            return *least <= *most || reject(self, "a count in it runs backwards");
    }
    self->at = start;
    return false;
}

static term parse_atom(parser *self) {
    uint32_t least, most;
    if (take_quantifier(self, &least, &most) || at_end(self))
        return reject(self, "a quantifier in it has nothing to repeat");
    if (take(self, "^") || take(self, "\\A"))
        return assertion(self, TERM_START, NOTHING, false);
    if (take(self, "$") || take(self, "\\Z") || take(self, "\\z"))
        return assertion(self, TERM_END, NOTHING, false);
    if (sees(self, "\\b") || sees(self, "\\B"))
        return reject(self, "it has a word boundary");
    if (take(self, "."))
        return term_other_symbols(self->pool, set_of(self, "\n\n\r\r\u2028\u2029"));
    if (take(self, "("))
        return parse_group(self);
    return take(self, "[") ? parse_class(self) : parse_character(self);
}

static term parse_sequence(parser *self) {
    size_t mark = term_mark(self->pool);
    while (!at_end(self) && !sees(self, "|") && !sees(self, ")")) {
        term atom = parse_atom(self);
        uint32_t least, most;
        if (take_quantifier(self, &least, &most)) {
            take(self, "?"); /* whether there is a match does not depend on greed */
            atom = term_repeat(self->pool, atom, least, most);
        }
        term_push(self->pool, atom);
    }
    return term_sequence(self->pool, mark);
}

static term parse_alternatives(parser *self) {
    size_t mark = term_mark(self->pool);
    do
        term_push(self->pool, parse_sequence(self));
    while (take(self, "|"));
    return term_any_of(self->pool, mark);
}

static parser parser_for(grammar_builder *builder, marked_text source) {
    quota_spend(&builder->quota, 4 * source.size);
    return (parser){.builder = builder, .pool = &builder->patterns, .source = source};
}

term regex_search(grammar_builder *builder, marked_text source, const char **problem) {
    parser self = parser_for(builder, source);
    term parsed = parse_alternatives(&self);
    if (!at_end(&self))
        reject(&self, "it closes a parenthesis that is not open");
    *problem = self.problem;
    return self.problem ? NOTHING : resolve_assertions(self.pool, parsed, problem);
}

term regex_whole(grammar_builder *builder, const char *source) {
    parser self = parser_for(builder, marked_trusted(source));
    return parse_alternatives(&self);
}
