#include "runtime/text/tokenizer/pattern.h"

#include <stdio.h>

#include "base/checked.h"

enum { MAX_PATTERN_BYTES = 4096 };
/* A step is one item of a pattern, or one byte that it passes over. Published patterns take tens for a byte.
 */
enum { STEPS_PER_BYTE = 256, SPARE_STEPS = 1 << 25 };

/* PCRE2's own \s takes in U+180E, which has not been a space since Unicode 6.3. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

/* From 10.40 on, a bare script name also matches what other scripts share with it, such as 。 for Han. */
#define SCRIPT_PREFIX (PCRE2_MINOR >= 40 ? "sc:" : "")

static const char *const categories[] = {"Cc", "Cf", "Cn", "Co", "Cs", "Ll", "Lm", "Lo", "Lt", "Lu",
                                         "Mc", "Me", "Mn", "Nd", "Nl", "No", "Pc", "Pd", "Pe", "Pf",
                                         "Pi", "Po", "Ps", "Sc", "Sk", "Sm", "So", "Zl", "Zp", "Zs"};

typedef struct {
    const char *at;
    byte_buffer out;
} translation;

/* These return false at a construct that PCRE2 would read differently, with `at` on it. */

static bool translate_escape(translation *self, bool in_class) {
    char letter = self->at[1];
    const char *close = strchr(self->at, '}');
    if ((letter == 'p' || letter == 'P') && self->at[2] == '{' && close) {
        int size = (int)(close - self->at) - 3;
        buffer_printf(&self->out, "\\%c{%s%.*s}", letter, size > 2 ? SCRIPT_PREFIX : "", size, self->at + 3);
        self->at = close + 1;
        return true;
    }
    if (!letter || strchr("bBhHvVwWQ", letter))
        return false;
    if (letter == 's')
        buffer_append_text(&self->out, in_class ? SPACES : "[" SPACES "]");
    else if (letter == 'S' && !in_class)
        buffer_append_text(&self->out, "[^" SPACES "]");
    else
        buffer_append(&self->out, self->at, 2);
    self->at += 2;
    return true;
}

/* Up to and including the closing bracket. */
static bool translate_members(translation *self) {
    while (*self->at != ']') {
        if (!*self->at || *self->at == '[' || string_starts_with(self->at, "&&"))
            return false;
        if (*self->at != '\\')
            buffer_append_byte(&self->out, *self->at++);
        else if (!translate_escape(self, true))
            return false;
    }
    buffer_append_byte(&self->out, *self->at++);
    return true;
}

/* Reads \p{Lu}\p{M}... as a set of bits over `categories`, and returns what follows it. */
static const char *read_categories(const char *at, uint32_t *set) {
    char name[3];
    for (int size = 0; sscanf(at, "\\p{%2[A-Za-z]}%n", name, &size) == 1 && size; at += size, size = 0)
        for (size_t i = 0; i < COUNT_OF(categories); i++)
            *set |= (uint32_t)string_starts_with(categories[i], name) << i;
    return at;
}

/* PCRE2 has no [A&&[^B]]. A look-ahead in its place would take stack for every character of a word, so
 * the class becomes [^CB], where C is all the categories that A lacks. */
static bool translate_class(translation *self) {
    buffer_append_byte(&self->out, *self->at++);
    uint32_t set = 0;
    const char *rest = read_categories(self->at, &set);
    if (!string_starts_with(rest, "&&[^"))
        return translate_members(self);
    buffer_append_byte(&self->out, '^');
    for (size_t i = 0; i < COUNT_OF(categories); i++)
        if (!(set >> i & 1))
            buffer_printf(&self->out, "\\p{%s}", categories[i]);
    self->at = rest + strlen("&&[^");
    if (!translate_members(self) || *self->at != ']')
        return false;
    self->at++;
    return true;
}

/* A repeat that falls short of its least count is one step, however far it got. \x{2028} is no repeat. */
static bool is_long_repeat(const translation *self) {
    return *self->at == '{' && strspn(self->at + 1, "0123456789") > 3 &&
           !string_ends_with(buffer_text(&self->out), "\\x");
}

static bool translate(translation *self) {
    bool ok = true;
    while (ok && *self->at) {
        if (*self->at == '\\')
            ok = translate_escape(self, false);
        else if (*self->at == '[')
            ok = translate_class(self);
        else if (string_starts_with(self->at, "}+") || is_long_repeat(self))
            ok = false; /* the first is possessive in PCRE2, and a nested repeat in Oniguruma */
        else
            buffer_append_byte(&self->out, *self->at++);
    }
    return ok;
}

static void explain(int code, const char *what, sluice_error *error) {
    PCRE2_UCHAR reason[160];
    pcre2_get_error_message(code, reason, sizeof reason);
    bool is_memory =
        code == PCRE2_ERROR_HEAP_FAILED || code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAPLIMIT;
    error_set(error, is_memory ? SLUICE_E_MEMORY : SLUICE_E_UNSUPPORTED,
              "the tokenizer's split pattern %s: %s", what, (const char *)reason);
}

static pcre2_code *compile(const char *source, uint32_t options, sluice_error *error) {
    int code;
    PCRE2_SIZE offset;
    pcre2_code *pattern =
        pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options, &code, &offset, NULL);
    if (pattern) /* Where the system forbids generated code, PCRE2 interprets, with the same results. */
        pcre2_jit_compile(pattern, PCRE2_JIT_COMPLETE);
    else
        explain(code, "does not compile", error);
    return pattern;
}

/* A back reference can compare a long run and fail, which count_steps would take for one step. */
static pcre2_code *without_back_references(pcre2_code *pattern, sluice_error *error) {
    uint32_t highest = 0;
    if (!pattern || (pcre2_pattern_info(pattern, PCRE2_INFO_BACKREFMAX, &highest) == 0 && !highest))
        return pattern;
    pcre2_code_free(pattern);
    error_set(error, SLUICE_E_UNSUPPORTED, "a split pattern with a back reference is not supported");
    return NULL;
}

pcre2_code *pattern_compile(const char *source, sluice_error *error) {
    translation translated = {.at = source};
    pcre2_code *pattern = NULL;
    if (strlen(source) > MAX_PATTERN_BYTES)
        error_set(error, SLUICE_E_LIMIT, "a split pattern has over %d bytes", MAX_PATTERN_BYTES);
    else if (!translate(&translated))
        error_set(error, SLUICE_E_UNSUPPORTED, "a split pattern is not supported from \"%.20s\" on",
                  translated.at);
    else if (translated.out.failed)
        (void)fail_memory(error);
    else
        pattern = compile(buffer_text(&translated.out),
                          PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT, error);
    buffer_free(&translated.out);
    return without_back_references(pattern, error);
}

pcre2_code *pattern_compile_literal(const char *text, sluice_error *error) {
    return compile(text, PCRE2_LITERAL, error);
}

/* PCRE2 calls this before each item. Its own limit starts anew with every match, and does not count the bytes
 * that a repeat passes over, so under it `a*b|a` would take quadratic time. */
static int count_steps(pcre2_callout_block *block, void *context) {
    pattern_matcher *matcher = context;
    size_t now = block->current_position, before = matcher->position;
    matcher->position = now;
    matcher->steps_left -= 1 + (int64_t)(now > before ? now - before : 0);
    return matcher->steps_left < 0 ? PCRE2_ERROR_CALLOUT : 0;
}

bool pattern_matcher_open(pattern_matcher *matcher, size_t size, uint64_t memory, sluice_error *error) {
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    if (!matcher->data || !matcher->context)
        return fail_memory(error);
    matcher->steps_left = SPARE_STEPS + STEPS_PER_BYTE * (int64_t)size;
    pcre2_set_callout(matcher->context, count_steps, matcher);
    pcre2_set_match_limit(matcher->context, UINT32_MAX);
    pcre2_set_heap_limit(matcher->context, (uint32_t)min_u64(memory / KIB, UINT32_MAX));
    return true;
}

void pattern_matcher_close(pattern_matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
}

bool pattern_find(const pcre2_code *pattern, pattern_matcher *matcher, marked_text text, size_t from,
                  size_t *start, size_t *end, sluice_error *error) {
    matcher->position = from;
    /* Checking the encoding on every call would take quadratic time. */
    int code = pcre2_match(pattern, (PCRE2_SPTR)text.bytes, text.size, from,
                           PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, matcher->data, matcher->context);
    if (code == PCRE2_ERROR_CALLOUT)
        return fail(
            error, SLUICE_E_LIMIT,
            "the tokenizer's split pattern gave up on this text, after %d steps for each byte; break up "
            "its long runs of like characters, or convert with the publisher's tokenizer",
            STEPS_PER_BYTE);
    if (code < 0 && code != PCRE2_ERROR_NOMATCH) {
        explain(code, "gave up on this text", error);
        return false;
    }
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(matcher->data);
    *start = code < 0 ? text.size : ends[0];
    *end = code < 0 ? text.size : ends[1];
    return true;
}
