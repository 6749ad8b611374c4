/* The bytes that a character may be written in. Each way to write one is a row of digits, so one routine
 * turns a set of characters into a tree of those. */
#include "runtime/text/grammar/compiler.h"
#include "runtime/text/grammar/plain.h"
#include "runtime/text/unicode.h"

enum { MAX_DIGITS = 6, MAX_RADIX = 128 };

typedef struct {
    uint8_t shift, bits; /* of the code point */
    uint8_t zero;        /* what is added to them */
    const char *before;  /* or NULL */
} digit;

typedef struct {
    uint32_t low, high, base; /* `base` is the code point whose digits are all zero */
    bool is_hexadecimal;
    digit digits[MAX_DIGITS]; /* the last has a shift of 0 */
} notation;

static const notation UTF8[] = {
    {0, 0x7F, .digits = {{0, 7, 0, NULL}}},
    {0x80, 0x7FF, .digits = {{6, 5, 0xC0, NULL}, {0, 6, 0x80, NULL}}},
    {0x800, 0xFFFF, .digits = {{12, 4, 0xE0, NULL}, {6, 6, 0x80, NULL}, {0, 6, 0x80, NULL}}},
    {0x10000, MAX_SYMBOL,
     .digits = {{18, 3, 0xF0, NULL}, {12, 6, 0x80, NULL}, {6, 6, 0x80, NULL}, {0, 6, 0x80, NULL}}},
};

/* After "\u". The second is a pair of surrogates. */
static const notation ESCAPED[] = {
    {0, 0xFFFF, 0, true, {{12, 4, 0, NULL}, {8, 4, 0, NULL}, {4, 4, 0, NULL}, {0, 4, 0, NULL}}},
    {0x10000,
     MAX_SYMBOL,
     0x10000,
     true,
     {{18, 2, 8, ""},
      {14, 4, 0, NULL},
      {10, 4, 0, NULL},
      {8, 2, 12, "\\u"},
      {4, 4, 0, NULL},
      {0, 4, 0, NULL}}},
};

typedef struct {
    grammar_builder *builder;
    const notation *notation;
    term set; /* within the notation's range */
} speller;

static void push_digit(term_pool *terms, bool is_hexadecimal, uint32_t value) {
    uint32_t byte = !is_hexadecimal ? value : value < 10 ? '0' + value : 'a' + value - 10;
    term_push_range(terms, byte, byte);
    if (is_hexadecimal && value >= 10)
        term_push_range(terms, byte - 'a' + 'A', byte - 'a' + 'A');
}

/* Digits after which the same may follow make one alternative. */
static term join_digits(const speller *self, const digit *place, term *rests) {
    term_pool *terms = &self->builder->terms;
    size_t alternatives = term_mark(terms);
    for (uint32_t first = 0, radix = 1U << place->bits; first < radix; first++) {
        term rest = rests[first];
        size_t ranges = term_mark(terms);
        for (uint32_t value = first; rest != NOTHING && value < radix; value++) {
            if (rests[value] != rest)
                continue;
            push_digit(terms, self->notation->is_hexadecimal, place->zero + value);
            rests[value] = NOTHING;
        }
        if (rest != NOTHING)
            term_push(terms, term_concat(terms, term_set(terms, ranges), rest));
    }
    return term_any_of(terms, alternatives);
}

/* The digits from `place` on, of the characters whose earlier digits are those of `base`. */
static term spell_digits(const speller *self, const digit *place, uint32_t base) {
    grammar_builder *builder = self->builder;
    term rests[MAX_RADIX] = {NOTHING}, every = place->shift ? NOTHING : EMPTY;
    for (uint32_t value = 0; value < 1U << place->bits && quota_spend(&builder->quota, 1); value++) {
        uint32_t low = base + (value << place->shift), high = low + (1U << place->shift) - 1, last = high;
        bool has_low = term_has(&builder->patterns, self->set, low, &last);
        if (last < high)
            rests[value] = spell_digits(self, place + 1, low);
        else if (has_low)
            rests[value] = every = every != NOTHING ? every : spell_digits(self, place + 1, low);
    }
    term_pool *terms = &builder->terms;
    term digits = join_digits(self, place, rests);
    if (!place->before)
        return digits;
    /* Every surrogate begins with a D. */
    term d = term_or(terms, term_symbol(terms, 'd'), term_symbol(terms, 'D'));
    return TERM_SEQUENCE(terms, grammar_literal(builder, place->before), d, digits);
}

static term spell_in(grammar_builder *builder, term set, const notation *notations, size_t count) {
    size_t alternatives = term_mark(&builder->terms);
    for (const notation *one = notations; one < notations + count; one++) {
        size_t ranges = term_mark(&builder->patterns);
        term_push_set(&builder->patterns, set, true, one->low, one->high);
        speller self = {builder, one, term_set(&builder->patterns, ranges)};
        if (self.set != NOTHING)
            term_push(&builder->terms, spell_digits(&self, one->digits, one->base));
    }
    return term_any_of(&builder->terms, alternatives);
}

/* A model that is refused the letter it wants would rather begin an escape than write another, and then keeps
 * to escapes. So unless any character will do, only those are escaped that some JSON library escapes. */
static term escapable(term_pool *patterns, term set) {
    uint32_t last = MAX_SYMBOL;
    if (term_has(patterns, set, 0, &last) && last >= 0xD7FF)
        return set;
    size_t ranges = term_mark(patterns);
    term_push_set(patterns, set, true, 0, ' ' - 1);
    for (const char *c = "\"&'+<=>\\`"; *c; c++)
        term_push_set(patterns, set, true, (uint8_t)*c, (uint8_t)*c);
    term_push_set(patterns, set, true, '~' + 1, MAX_SYMBOL);
    return term_set(patterns, ranges);
}

static term spell_for_json(grammar_builder *builder, term set) {
    static const char characters[] = "\"\\/\b\f\n\r\t", letters[] = "\"\\/bfnrt";
    term_pool *terms = &builder->terms, *patterns = &builder->patterns;
    size_t ranges = term_mark(patterns);
    term_push_set(patterns, set, true, ' ', '"' - 1);
    term_push_set(patterns, set, true, '"' + 1, '\\' - 1);
    term_push_set(patterns, set, true, '\\' + 1, MAX_SYMBOL);
    term itself = spell_in(builder, term_set(patterns, ranges), UTF8, COUNT_OF(UTF8));

    ranges = term_mark(terms);
    for (size_t i = 0; letters[i]; i++)
        if (term_after(patterns, set, (uint8_t)characters[i]) != NOTHING)
            term_push_range(terms, (uint8_t)letters[i], (uint8_t)letters[i]);
    term letter = term_set(terms, ranges),
         number = spell_in(builder, escapable(patterns, set), ESCAPED, COUNT_OF(ESCAPED));
    term escape = term_or(terms, letter, term_concat(terms, term_symbol(terms, 'u'), number));
    return term_or(terms, itself, term_concat(terms, term_symbol(terms, '\\'), escape));
}

term spell_set(grammar_builder *builder, term set, spelling style) {
    term_pool *terms = &builder->terms;
    uint64_t key = (uint64_t)style << 32 | set;
    term spelled;
    if (number_map_get(&builder->spellings, key, &spelled))
        return spelled;
    spelled =
        style == SPELL_JSON ? spell_for_json(builder, set) : spell_in(builder, set, UTF8, COUNT_OF(UTF8));
    if (style == SPELL_FREE)
        spelled = term_concat(terms, term_optional(terms, term_symbol(terms, ADDED_TOKEN_BYTE)), spelled);
    number_map_put(&builder->quota, &builder->spellings, key, spelled);
    return spelled;
}

term spell_text(grammar_builder *builder, marked_text text, spelling style) {
    size_t mark = term_mark(&builder->terms);
    for (size_t at = 0; at < text.size && !builder->quota.failure;) {
        term character = term_symbol(&builder->patterns, unicode_next(text, &at));
        term_push(&builder->terms, spell_set(builder, character, style));
    }
    return term_sequence(&builder->terms, mark);
}
