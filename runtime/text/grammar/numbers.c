/* Sets of numbers, as patterns that compare digit by digit. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/os.h"
#include "runtime/text/grammar/compiler.h"

enum { MAX_DIGITS = 352 }; /* of a double that is written out, before or after the point */

#define EXACT_INTEGERS 0x1p53 /* below this, a double holds every one */
#define MAX_DIVISOR 1000000

#define INTEGER "(0|[1-9]\\d{0,99})"
#define FRACTION "(\\.\\d+)?"

/* Whatever is written stays finite as a double. */
term number_syntax(grammar_builder *builder, bool only_integers) {
    return regex_whole(builder, only_integers ? "-?" INTEGER
                                              : "-?(" INTEGER FRACTION "([eE](-\\d+|\\+?0*\\d\\d?))?|"
                                                "\\d" FRACTION "[eE]\\+?([12]\\d\\d|30[0-7]))");
}

/* ---- A number's digits ---- */

typedef struct {
    bool is_negative;
    char digits[24];        /* without zeros at either end, so none for 0 */
    int exponent;           /* of the first */
    char exact[MAX_DIGITS]; /* a large double written out, since integers are compared with that; or "" */
} decimal;

/* From text such as "-12.50e3". */
static decimal read_decimal(const char *text) {
    decimal number = {.is_negative = *text == '-', .exponent = -1};
    size_t count = 0;
    bool is_whole = true;
    for (text += number.is_negative; *text && *text != 'e'; text++) {
        is_whole &= *text != '.';
        number.exponent += is_whole;
        if (*text != '.')
            number.digits[count++] = *text;
    }
    number.exponent += *text ? (int)strtol(text + 1, NULL, 10) : 0;
    while (count > 0 && number.digits[count - 1] == '0')
        number.digits[--count] = '\0';
    number.is_negative &= count > 0;
    return number;
}

/* The shortest that reads back as this double. Reading is monotonic, so a text that keeps to these digits as
 * a bound keeps to the double too. */
static decimal decimal_of_double(double value) {
    char text[32];
    os_locale *locale = os_locale_use_c();
    int precision = 0;
    do
        snprintf(text, sizeof text, "%.*e", precision, value);
    while (strtod(text, NULL) != value && ++precision <= 16);
    decimal number = read_decimal(text);
    if (fabs(value) >= EXACT_INTEGERS)
        snprintf(number.exact, sizeof number.exact, "%.0f", fabs(value));
    os_locale_restore(locale);
    return number;
}

static decimal decimal_of_integer(long long value) {
    char text[24];
    snprintf(text, sizeof text, "%lld", value);
    return read_decimal(text);
}

static decimal decimal_of(const json_t *number) {
    return json_is_integer(number) ? decimal_of_integer(json_integer_value(number))
                                   : decimal_of_double(json_real_value(number));
}

/* The digit that counts 10 to this power. */
static char digit_at(const decimal *number, int power) {
    const char *digits = *number->exact ? number->exact : number->digits;
    int first = *number->exact ? (int)strlen(digits) - 1 : number->exponent;
    return power <= first && first - power < (int)strlen(digits) ? digits[first - power] : '0';
}

/* ---- Comparing ---- */

static term when(bool condition, term t) {
    return condition ? t : NOTHING;
}

static term digits_between(term_pool *pool, uint32_t least, uint32_t most) {
    return term_repeat(pool, term_range(pool, '0', '9'), least, most);
}

/* This digit and then `same`, or one that settles the comparison and then `any`. */
static term compare_digit(term_pool *pool, unsigned relation, char digit, term same, term any) {
    term settling = term_or(pool, when(relation & LESS, term_range(pool, '0', (uint32_t)digit - 1)),
                            when(relation & GREATER, term_range(pool, (uint32_t)digit + 1, '9')));
    return term_or(pool, term_concat(pool, term_symbol(pool, (uint32_t)digit), same),
                   term_concat(pool, settling, any));
}

/* What follows an integer part that equals the bound's. */
static term compare_fraction(term_pool *pool, unsigned relation, const decimal *bound) {
    term any = digits_between(pool, 0, UNBOUNDED);
    term rest =
        term_concat(pool, term_repeat(pool, term_symbol(pool, '0'), 0, UNBOUNDED),
                    term_or(pool, when(relation & EQUAL, EMPTY),
                            when(relation & GREATER, term_concat(pool, term_range(pool, '1', '9'), any))));
    for (int power = bound->exponent + 1 - (int)strlen(bound->digits); power < 0; power++)
        rest = term_or(pool, compare_digit(pool, relation, digit_at(bound, power), rest, any),
                       when(relation & LESS, EMPTY));
    return term_or(pool, term_concat(pool, term_symbol(pool, '.'), rest),
                   when(term_at(pool, rest).nullable, EMPTY));
}

/* Magnitudes without an exponent. */
static term compare_plain(term_pool *pool, unsigned relation, const decimal *bound) {
    term point = term_symbol(pool, '.');
    term fraction = term_optional(pool, term_concat(pool, point, digits_between(pool, 1, UNBOUNDED)));
    uint32_t length = *bound->exact         ? (uint32_t)strlen(bound->exact)
                      : bound->exponent > 0 ? (uint32_t)bound->exponent + 1
                                            : 1;
    term as_long = compare_fraction(pool, relation, bound);
    for (uint32_t power = 0; power < length; power++)
        as_long = compare_digit(pool, relation, digit_at(bound, (int)power), as_long,
                                term_concat(pool, digits_between(pool, power, power), fraction));
    term others = term_or(pool, when(relation & LESS, digits_between(pool, 1, length - 1)),
                          when(relation & GREATER, digits_between(pool, length + 1, UNBOUNDED)));
    return term_or(pool, as_long, term_concat(pool, others, fraction));
}

static unsigned mirrored(unsigned relation) {
    return (relation & EQUAL) | (relation & LESS ? GREATER : 0) | (relation & GREATER ? LESS : 0);
}

typedef term (*magnitude_comparer)(grammar_builder *builder, unsigned relation, const decimal *bound);

/* The magnitudes that may follow a minus sign, or its absence. -0 counts as less than 0. */
static term compare_signed(grammar_builder *builder, magnitude_comparer compare, unsigned relation,
                           const decimal *bound, bool is_negative) {
    term_pool *pool = &builder->patterns;
    if (is_negative == bound->is_negative)
        return compare(builder, is_negative ? mirrored(relation) : relation, bound);
    return when(relation & (is_negative ? LESS : GREATER),
                term_concat(pool, term_range(pool, '0', '9'), ANYTHING));
}

static term compare_whole(grammar_builder *builder, unsigned relation, const decimal *bound) {
    return compare_plain(&builder->patterns, relation, bound);
}

static term compare_exponent(grammar_builder *builder, unsigned relation, int exponent) {
    term_pool *pool = &builder->patterns;
    decimal bound = decimal_of_integer(exponent);
    term negative = term_and(pool, regex_whole(builder, "[1-9]\\d*"),
                             compare_signed(builder, compare_whole, relation, &bound, true));
    term positive = term_and(pool, regex_whole(builder, "0|[1-9]\\d*"),
                             compare_signed(builder, compare_whole, relation, &bound, false));
    return term_or(pool, term_concat(pool, regex_whole(builder, "[eE]-0*"), negative),
                   term_concat(pool, regex_whole(builder, "[eE]\\+?0*"), positive));
}

/* Magnitudes with one digit before the point and an exponent. No pattern could compare 0.001e5 and the like.
 */
static term compare_scientific(grammar_builder *builder, unsigned relation, const decimal *bound) {
    term_pool *pool = &builder->patterns;
    term mantissa = regex_whole(builder, "[1-9]" FRACTION);
    if (!*bound->digits)
        return when(relation & GREATER, term_concat(pool, mantissa, regex_whole(builder, "[eE].*")));
    decimal scaled = {0};
    memcpy(scaled.digits, bound->digits, sizeof scaled.digits);
    term close = term_and(pool, mantissa, compare_plain(pool, relation, &scaled));
    term far =
        relation == EQUAL ? NOTHING : compare_exponent(builder, relation & ~(unsigned)EQUAL, bound->exponent);
    return term_or(pool, term_concat(pool, close, compare_exponent(builder, EQUAL, bound->exponent)),
                   term_concat(pool, mantissa, far));
}

static term compare_magnitude(grammar_builder *builder, unsigned relation, const decimal *bound) {
    return term_or(&builder->patterns, compare_plain(&builder->patterns, relation, bound),
                   compare_scientific(builder, relation, bound));
}

/* An exclusive bound becomes the next number that a reader can tell from it: 0.99999999999999999999 is 1. */
static bool step_past(const json_t *bound, int direction, decimal *next) {
    double value = json_number_value(bound), beside = nextafter(value, direction * HUGE_VAL);
    long long integer;
    if (json_is_integer(bound) && fabs(value) >= EXACT_INTEGERS &&
        !__builtin_add_overflow(json_integer_value(bound), direction, &integer))
        *next = decimal_of_integer(integer);
    else if (isfinite(beside))
        *next = decimal_of_double(beside);
    return isfinite(beside);
}

term numbers_compared(grammar_builder *builder, unsigned relation, const json_t *bound) {
    term_pool *pool = &builder->patterns;
    decimal limit = decimal_of(bound);
    if (!quota_spend(&builder->quota, 1000) ||
        (!(relation & EQUAL) && !step_past(bound, relation == LESS ? -1 : 1, &limit)))
        return NOTHING;
    term negative = compare_signed(builder, compare_magnitude, relation | EQUAL, &limit, true);
    if (!*limit.digits) /* the one way in which libraries write a negative zero */
        negative = term_or(pool, negative, term_bytes(pool, "0.0", 3));
    term positive = compare_signed(builder, compare_magnitude, relation | EQUAL, &limit, false);
    return term_or(pool, term_concat(pool, term_symbol(pool, '-'), negative), positive);
}

/* ---- Multiples ---- */

/* What is left of a divisor once the dividend has been multiplied by ten. */
static uint32_t without_ten(uint32_t divisor) {
    divisor /= divisor % 2 ? 1 : 2;
    return divisor / (divisor % 5 ? 1 : 5);
}

static term multiples_of_integer(grammar_builder *builder, uint32_t divisor, uint32_t zeros) {
    term_pool *pool = &builder->patterns;
    term zero = term_symbol(pool, '0');
    term leading = term_and(pool, digits_between(pool, 1, UNBOUNDED), term_multiple(pool, divisor, 0));
    term whole = term_or(pool, zero, term_concat(pool, leading, term_repeat(pool, zero, zeros, zeros)));
    /* With a point it is read as a double, which must hold every digit. */
    return term_and(pool, term_concat(pool, whole, regex_whole(builder, "(\\.0+)?")),
                    regex_whole(builder, "\\d+|\\d{1,15}\\..*"));
}

/* Of `divisor` units in the last of so many places. A number may stop short of that place. */
static term multiples_of_fraction(grammar_builder *builder, uint32_t divisor, uint32_t places) {
    term_pool *pool = &builder->patterns;
    term whole = digits_between(pool, 1, UNBOUNDED), all = NOTHING, more_zeros = regex_whole(builder, "0*");
    for (uint32_t written = places + 1; written-- > 0; divisor = without_ten(divisor), more_zeros = EMPTY) {
        term fraction = term_concat(pool, term_symbol(pool, '.'), digits_between(pool, written, written));
        term shape = term_concat(pool, whole, written ? fraction : EMPTY);
        all = term_or(pool, all,
                      term_concat(pool, term_and(pool, shape, term_multiple(pool, divisor, 0)), more_zeros));
    }
    return all;
}

bool numbers_divisible(grammar_builder *builder, const json_t *divisor, term *multiples) {
    decimal number = decimal_of(divisor);
    unsigned long long units = strtoull(number.digits, NULL, 10);
    int power = number.exponent + 1 - (int)strlen(number.digits);
    if (units > MAX_DIVISOR)
        return false;
    term magnitudes = power >= 0 ? multiples_of_integer(builder, (uint32_t)units, (uint32_t)power)
                                 : multiples_of_fraction(builder, (uint32_t)units, (uint32_t)-power);
    /* Each further digit costs a state for each remainder. */
    magnitudes = term_and(&builder->patterns, magnitudes, regex_whole(builder, "\\d{1,20}" FRACTION));
    *multiples = term_concat(&builder->patterns, regex_whole(builder, "-?"), magnitudes);
    return true;
}
