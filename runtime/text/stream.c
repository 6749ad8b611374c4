#include "runtime/text/stream.h"

#include "base/checked.h"
#include "base/utf8.h"
#include "runtime/text/text.h"

bool check_stop_strings(const sluice_text *text, const char *const *stops, size_t count,
                        sluice_error *error) {
    if (count > MAX_STOPS)
        return fail(error, SLUICE_E_ARGUMENT, "there are more than %d stop strings", MAX_STOPS);
    for (size_t i = 0; i < count; i++) {
        size_t size = strlen(stops[i]);
        if (size > MAX_STOP_STRING_BYTES || !utf8_is_valid(stops[i], size))
            return fail(error, SLUICE_E_ARGUMENT, "a stop string must be UTF-8 of at most %d bytes",
                        MAX_STOP_STRING_BYTES);
    }
    return count == 0 || text_require_tokenizer(text, error);
}

/* The start of the longest suffix of the text that is a prefix of the marker. */
static size_t partial_start(marked_text text, marked_text marker) {
    size_t start = saturating_sub(text.size, marker.size);
    while (!marked_starts_with(marker, marked_slice(text, start, text.size)))
        start++;
    return start;
}

marker_match find_marker(marked_text text, const char *const *markers, size_t count) {
    marker_match first = {text.size, SIZE_MAX};
    for (size_t i = 0; i < count; i++) {
        if (!markers[i] || !*markers[i])
            continue;
        marked_text marker = marked_trusted(markers[i]);
        size_t start = marked_find(text, 0, marker);
        if (start == SIZE_MAX) {
            if (first.index == SIZE_MAX)
                first.start = min_u64(first.start, partial_start(text, marker));
        } else if (first.index == SIZE_MAX || start + marker.size < text.size || start < first.start) {
            first = (marker_match){start, i};
            text.size = start + marker.size;
        }
    }
    return first;
}

bool stream_add(text_stream *stream, marked_text bytes, bool is_last) {
    byte_buffer *unfinished = &stream->unfinished, *text = &stream->text;
    buffer_append(unfinished, bytes.bytes, bytes.size);
    size_t whole =
        is_last ? unfinished->size : utf8_complete_prefix(buffer_text(unfinished), unfinished->size);
    utf8_append_repaired(text, buffer_text(unfinished), whole);
    buffer_consume(unfinished, whole);

    marked_text held = {buffer_text(text) + stream->released, NULL, text->size - stream->released};
    marker_match stop = find_marker(held, stream->stops, stream->stop_count);
    stream->stopped = stop.index != SIZE_MAX;
    stream->released += is_last && !stream->stopped ? held.size : stop.start;
    if (stream->stopped)
        buffer_truncate(text, stream->released);
    return !text->failed && !unfinished->failed;
}

void stream_free(text_stream *stream) {
    buffer_free(&stream->text);
    buffer_free(&stream->unfinished);
}
