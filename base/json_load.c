/* Hands JSON text to Jansson's parser: checks the limits, and respells the numbers that it refuses. */
#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "base/json.h"
#include "base/os.h"
#include "base/sniff.h"
#include "base/text_file.h"

#define MAX_DOUBLE "1.7976931348623157e308"

enum { INT64_DIGITS = 19 };

static bool check_limits(json_census found, const char *name, sluice_error *error) {
    if (found.depth > MAX_JSON_DEPTH)
        return fail(error, SLUICE_E_LIMIT, "%s nests deeper than the limit of %d levels", name,
                    MAX_JSON_DEPTH);
    return found.values <= MAX_JSON_VALUES ||
           fail(error, SLUICE_E_LIMIT, "%s holds more than the limit of %d JSON values", name,
                MAX_JSON_VALUES);
}

/* ---- What Python writes and Jansson refuses ---- */

static bool is_word(const char *word, size_t size, const char *wanted) {
    return size == strlen(wanted) && !memcmp(word, wanted, size);
}

static bool overflows(const char *word, size_t size, size_t flags) {
    if (size < INT64_DIGITS && !memchr(word, 'e', size) && !memchr(word, 'E', size))
        return false;
    json_error_t fault = {0};
    json_decref(json_loadb(word, size, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | flags, &fault));
    return json_error_code(&fault) == json_error_numeric_overflow && (size_t)fault.position == size;
}

static void append_word(byte_buffer *out, const char *word, size_t size, bool strict) {
    bool negative = *word == '-', too_large = overflows(word, size, 0);
    bool infinite = too_large ? overflows(word, size, JSON_DECODE_INT_AS_REAL)
                              : is_word(word + negative, size - negative, "Infinity");
    if (!strict && infinite) {
        buffer_append_text(out, negative ? "-" MAX_DOUBLE : MAX_DOUBLE);
    } else if (!strict && is_word(word, size, "NaN")) {
        buffer_append_text(out, "null");
    } else {
        buffer_append(out, word, size);
        if (too_large && !infinite)
            buffer_append_text(out, ".0");
    }
}

static const char *skip_string(const char *at) {
    for (at++; *at && *at != '"'; at++)
        at += *at == '\\' && at[1];
    return at + (*at == '"');
}

/* Keeps the lines, for error messages. */
static void respell(const char *text, bool strict, byte_buffer *out) {
    static const char PUNCTUATION[] = "{}[],: \t\r\n", WORD_ENDS[] = "{}[],: \t\r\n\"";
    for (const char *at = text, *end; *at; at = end) {
        end = at + strcspn(at, WORD_ENDS);
        if (end > at) {
            append_word(out, at, (size_t)(end - at), strict);
        } else {
            end = *at == '"' ? skip_string(at) : at + strspn(at, PUNCTUATION);
            buffer_append(out, at, (size_t)(end - at));
        }
    }
}

/* ---- Parsing ---- */

typedef struct {
    const char *at;
    size_t probe_bytes; /* unless 0, ENOMEM is believed only if this much cannot be allocated */
    bool out_of_memory;
} cursor;

static bool can_allocate(size_t size) {
    json_malloc_t allocate;
    json_free_t release;
    json_get_alloc_funcs(&allocate, &release);
    void *probe = allocate(size);
    if (probe)
        release(probe);
    return probe != NULL;
}

/* When Jansson cannot grow its token buffer it drops characters and carries on, and only errno tells. So
 * each piece ends where that must be known: before a quote, and after digits, whose conversion clears it. */
static size_t read_piece(void *piece, size_t capacity, void *context) {
    cursor *self = context;
    self->out_of_memory |= errno == ENOMEM && !(self->probe_bytes && can_allocate(self->probe_bytes));
    if (self->out_of_memory)
        return (size_t)-1;
    errno = 0;
    const unsigned char *at = (const unsigned char *)self->at;
    size_t size = *at != 0;
    while (size < capacity && at[size] && at[size] != '"' && (!isdigit(at[size - 1]) || isdigit(at[size])))
        size++;
    memcpy(piece, at, size);
    self->at += size;
    return size;
}

static json_t *try_load(cursor *self, size_t options, json_error_t *fault) {
    errno = 0;
    json_t *value = json_load_callback(read_piece, self, options, fault);
    self->out_of_memory |= !value && errno == ENOMEM;
    if (!self->out_of_memory)
        return value;
    json_decref(value);
    return NULL;
}

static json_t *load(const char *text, const char *name, unsigned flags, sluice_error *error) {
    size_t options = JSON_DECODE_ANY | (flags & JSON_PARSE_UNIQUE_KEYS ? JSON_REJECT_DUPLICATES : 0) |
                     (flags & JSON_PARSE_ALLOW_NUL ? JSON_ALLOW_NUL : 0);
    cursor self = {.at = text};
    json_error_t fault;
    json_t *value = try_load(&self, options, &fault);
    /* glibc's malloc also leaves ENOMEM behind when it succeeds by falling back to mmap. So try again, and go
     * on for as long as there is room for the largest token buffer that this text could need. */
    if (self.out_of_memory) {
        self = (cursor){.at = text, .probe_bytes = 2 * (strlen(text) + 1)};
        value = try_load(&self, options, &fault);
    }
    if (self.out_of_memory)
        return no_memory(error);
    if (!value && check_not_foreign(name, text, strlen(text), error))
        error_set(error, SLUICE_E_FORMAT, "%s is not valid JSON: line %d, column %d: %s", name, fault.line,
                  fault.column, fault.text);
    return value;
}

static bool check_encoding(const char *data, size_t size, const byte_buffer *text, const char *name,
                           bool strict, sluice_error *error) {
    if (memchr(buffer_text(text), 0, text->size))
        return check_not_foreign(name, text->data, text->size, error) &&
               fail(error, SLUICE_E_FORMAT, "%s is not valid JSON: it holds a zero byte", name);
    return !strict || !size || (text->size == size && !memchr(data, 0, size)) ||
           fail(error, SLUICE_E_FORMAT, "%s is not valid JSON: plain UTF-8 is expected", name);
}

/* The text as Jansson takes it, which is at most sizeof MAX_DOUBLE longer for each value. */
static bool standardize(const char *data, size_t size, const char *name, bool strict, allowance *memory,
                        json_census *found, byte_buffer *standard, sluice_error *error) {
    byte_buffer text = {0};
    uint64_t decoded_bytes = size + size / 2; /* from UTF-16 */
    if (!allowance_take(memory, decoded_bytes, error) || !text_decode(data, size, name, &text, error))
        return false;
    *found = json_take_census(text.data, text.size);
    bool ok = check_limits(*found, name, error) && check_encoding(data, size, &text, name, strict, error) &&
              allowance_take(memory, text.size + found->values * sizeof MAX_DOUBLE, error);
    if (ok)
        respell(buffer_text(&text), strict, standard);
    buffer_free(&text);
    return ok && (!standard->failed || fail_memory(error));
}

json_t *json_parse_within(const char *data, size_t size, const char *name, unsigned flags, allowance *memory,
                          sluice_error *error) {
    allowance work = memory ? *memory : (allowance){.limit = UNLIMITED};
    uint64_t before = work.used;
    byte_buffer standard = {0};
    json_census found;
    json_t *value = NULL;
    work.exceeded = false;
    os_locale *locale = os_locale_use_c();
    if (standardize(data, size, name, flags & JSON_PARSE_STRICT, &work, &found, &standard, error)) {
        work.used = before + standard.size;
        /* Jansson keeps the token that it is reading in a buffer, which it copies to grow. */
        if (allowance_take(&work, found.tree_bytes + 2 * found.longest_token, error))
            value = load(buffer_text(&standard), name, flags, error);
    }
    os_locale_restore(locale);
    buffer_free(&standard);
    if (memory) {
        memory->used += value ? found.tree_bytes : 0;
        memory->exceeded |= work.exceeded;
    }
    if (work.exceeded)
        error_prefix(error, "%s", name);
    return value;
}

json_t *json_parse(const char *data, size_t size, const char *name, unsigned flags, sluice_error *error) {
    return json_parse_within(data, size, name, flags, NULL, error);
}

json_t *json_from(const char *text) {
    return json_parse(text, strlen(text), "", 0, NULL);
}
