/* JSON Pointers (RFC 6901), as the fragment of a URI. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

static void decode_percents(const char *text, char *out) {
    while (*text) {
        bool is_escape = text[0] == '%' && isxdigit((uint8_t)text[1]) && isxdigit((uint8_t)text[2]);
        *out++ = (char)(is_escape ? strtol((char[]){text[1], text[2], 0}, NULL, 16) : *text);
        text += is_escape ? 3 : 1;
    }
    *out = '\0';
}

/* Unescapes the step at *at where it lies, and moves past it. */
static json_t *take_step(const json_t *parent, char **at) {
    char *key = *at, *next = key;
    size_t size = 0;
    for (; *next && *next != '/'; next++) {
        bool is_escape = next[0] == '~' && (next[1] == '0' || next[1] == '1');
        key[size++] = (char)(!is_escape ? *next : *++next == '0' ? '~' : '/');
    }
    *at = next;
    if (!json_is_array(parent))
        return json_object_getn(parent, key, size);
    return size && strspn(key, "0123456789") == size ? json_array_get(parent, strtoul(key, NULL, 10)) : NULL;
}

json_t *json_follow(const json_t *root, const char *reference) {
    if (!reference || *reference != '#' || strlen(reference) > MAX_JSON_REFERENCE_BYTES)
        return NULL;
    char path[MAX_JSON_REFERENCE_BYTES], *at = path;
    decode_percents(reference + 1, path);
    json_t *target = (json_t *)root;
    while (target && *at)
        target = *at++ == '/' ? take_step(target, &at) : NULL;
    return target;
}
