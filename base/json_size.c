/* How much memory JSON takes in Jansson's hands. Every figure errs on the high side. */
#include <string.h>

#include "base/json.h"
#include "base/os.h"

/* With malloc's headers, and with the old and the new table while an object or an array grows. */
enum { OBJECT_BYTES = 224, ARRAY_BYTES = 128, MEMBER_BYTES = 96, VALUE_BYTES = 56, STRING_BYTES = 48 };

static bool is_punctuation(char c) {
    return c == ',' || c == ':' || c == '[' || c == ']' || c == '{' || c == '}';
}

/* Every value but the first follows a comma or an opening bracket. */
json_census json_take_census(const char *text, size_t size) {
    json_census found = {.values = 1};
    int64_t depth = 0;
    bool in_string = false;
    char last = 0;
    size_t token_start = 0;
    for (size_t at = 0; at < size; at++) {
        char c = text[at];
        if (in_string) {
            at += c == '\\';
            in_string = c != '"';
            continue;
        }
        if ((unsigned char)c <= ' ' || is_punctuation(c)) {
            found.longest_token = max_u64(found.longest_token, at - token_start);
            found.tree_bytes += at - token_start;
            token_start = at + 1;
        }
        if ((unsigned char)c <= ' ')
            continue;
        found.values += c == ',' || ((last == '[' || last == '{') && c != ']' && c != '}');
        found.tree_bytes += (c == '{') * OBJECT_BYTES + (c == '[') * ARRAY_BYTES + (c == ':') * MEMBER_BYTES +
                            (c == '"') * STRING_BYTES;
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        found.depth = depth > found.depth ? depth : found.depth;
        in_string = c == '"';
        last = c;
    }
    found.longest_token = max_u64(found.longest_token, size - token_start);
    found.tree_bytes += size - token_start + found.values * VALUE_BYTES;
    return found;
}

uint64_t json_tree_bytes(json_t *value) {
    uint64_t bytes = VALUE_BYTES;
    if (json_is_string(value))
        return bytes + STRING_BYTES + json_string_length(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        bytes += json_tree_bytes(json_array_get(value, i));
    const char *key;
    json_t *member;
    json_object_foreach(value, key, member) {
        bytes += MEMBER_BYTES + STRING_BYTES + strlen(key) + json_tree_bytes(member);
    }
    return bytes + (json_is_object(value) ? OBJECT_BYTES : json_is_array(value) ? ARRAY_BYTES : 0);
}

bool json_append_within(byte_buffer *out, const json_t *value, size_t flags, allowance *memory,
                        sluice_error *error) {
    os_locale *locale = os_locale_use_c();
    size_t size = json_dumpb(value, NULL, 0, flags | JSON_ENCODE_ANY);
    os_locale_restore(locale);
    if (!allowance_take(memory, size, error))
        return false;
    json_append(out, value, flags);
    return !out->failed || fail_memory(error);
}
