#include "runtime/text/tokenizer/normalize.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/checked.h"
#include "base/utf8.h"
#include "runtime/text/unicode.h"

enum { MAX_DECOMPOSITION = 18 };

/* Some releases of utf8proc compose this vowel into the Hangul syllable before it, and so lose it. */
#define JUNGSEONG_O_YAE 0x11A7

typedef struct {
    utf8proc_option_t options;
    int32_t *points;
    size_t count, capacity;
    uint64_t *keys;
    size_t key_capacity;
    byte_buffer result;
} normalizer;

static bool decompose(normalizer *self, marked_text text) {
    self->count = 0;
    for (size_t at = 0; at < text.size;) {
        if (!ARRAY_RESERVE(self->points, self->capacity, self->count + MAX_DECOMPOSITION))
            return false;
        int32_t point = (int32_t)unicode_next(text, &at);
        self->count += (size_t)utf8proc_decompose_char(point, self->points + self->count, MAX_DECOMPOSITION,
                                                       self->options, NULL);
    }
    return true;
}

static uint64_t combining_class(int32_t point) {
    return (uint64_t)utf8proc_get_property(point)->combining_class;
}

static int compare_keys(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

/* Sorts each run of combining marks by class, stably. utf8proc's own sort takes quadratic time. */
static bool order_marks(normalizer *self) {
    for (size_t start = 0; start < self->count; start++) {
        int32_t *run = self->points + start;
        size_t length = 0;
        while (start + length < self->count && combining_class(run[length]))
            length++;
        start += length;
        if (length < 2)
            continue;
        if (!ARRAY_RESERVE(self->keys, self->key_capacity, length))
            return false;
        for (size_t i = 0; i < length; i++)
            self->keys[i] = combining_class(run[i]) << 56 | (uint64_t)i << 24 | (uint64_t)run[i];
        qsort(self->keys, length, sizeof *self->keys, compare_keys);
        for (size_t i = 0; i < length; i++)
            run[i] = (int32_t)(self->keys[i] & 0xFFFFFF);
    }
    return true;
}

static bool normalize_stretch(normalizer *self, marked_text text, marked_buffer *out) {
    if (!decompose(self, text) || !order_marks(self))
        return false;
    utf8proc_ssize_t count =
        utf8proc_normalize_utf32(self->points, (utf8proc_ssize_t)self->count, self->options);
    byte_buffer *result = &self->result;
    buffer_truncate(result, 0);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        utf8_append(result, (uint32_t)self->points[i]);

    size_t same = 0;
    while (same < text.size && same < result->size && text.bytes[same] == result->data[same])
        same++;
    marked_append(out, marked_slice(text, 0, same));
    marked_append_as(out, buffer_text(result) + same, result->size - same,
                     marked_any(marked_slice(text, same, text.size)));
    return !result->failed;
}

static bool is_ascii(uint32_t point) {
    return point < 0x80;
}

static bool may_join_previous(uint32_t point) {
    return !is_ascii(point) && point != JUNGSEONG_O_YAE;
}

/* ASCII is normal already and never joins what precedes it, so only the stretches between need work. */
void normalize_unicode(marked_text text, unicode_form form, marked_buffer *out) {
    static const utf8proc_option_t options[] = {
        [FORM_NFC] = UTF8PROC_COMPOSE,
        [FORM_NFD] = UTF8PROC_DECOMPOSE,
        [FORM_NFKC] = UTF8PROC_COMPOSE | UTF8PROC_COMPAT,
        [FORM_NFKD] = UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT,
    };
    normalizer self = {.options = options[form] | UTF8PROC_STABLE};
    for (size_t at = 0; at < text.size;) {
        size_t start = unicode_skip(text, at, is_ascii);
        start -= start > at; /* The last letter may take an accent. */
        marked_append(out, marked_slice(text, at, start));
        at = start;
        unicode_next(text, &at);
        at = unicode_skip(text, at, may_join_previous);
        if (!normalize_stretch(&self, marked_slice(text, start, at), out))
            out->bytes.failed = true;
    }
    free(self.points);
    free(self.keys);
    buffer_free(&self.result);
}

uint64_t normalize_unicode_bytes(marked_text text, unicode_form form) {
    /* For each byte of the result, a stretch takes at most a code point, two sort keys, and the byte. */
    enum { WORK_BYTES = sizeof(int32_t) + 2 * sizeof(uint64_t) + 1 };
    uint64_t growth = form == FORM_NFKC || form == FORM_NFKD ? 11 : 3, others = 0, run = 0, longest = 0;
    for (size_t i = 0; i < text.size; i++) {
        run = is_ascii((uint8_t)text.bytes[i]) ? 0 : run + 1;
        others += run > 0;
        longest = max_u64(longest, run);
    }
    uint64_t result = text.size + others * (growth - 1);
    return result * (text.marks ? 2 : 1) + (longest + 1) * growth * WORK_BYTES;
}

void normalize_replace(marked_text text, const char *from, const char *to, marked_buffer *out) {
    marked_text needle = marked_trusted(from);
    size_t at = 0;
    for (size_t found; (found = marked_find(text, at, needle)) != SIZE_MAX;) {
        marked_append(out, marked_slice(text, at, found));
        at = found + needle.size;
        marked_append_as(out, to, strlen(to), marked_any(marked_slice(text, found, at)));
    }
    marked_append(out, marked_slice(text, at, text.size));
}
