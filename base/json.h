/* JSON as people and Python write it, on top of Jansson. */
#ifndef BASE_JSON_H
#define BASE_JSON_H

#include <jansson.h>

#include "base/allowance.h"
#include "base/buffer.h"

#define MAX_JSON_DEPTH 128
#define MAX_JSON_REFERENCE_BYTES 4096
/* An empty object takes about 200 bytes once parsed, so a limit on size would not bound memory. */
#define MAX_JSON_VALUES (1 << 21)

enum {
    JSON_PARSE_UNIQUE_KEYS = 1, /* refuse a repeated key; otherwise the last one wins, as in Python */
    JSON_PARSE_ALLOW_NUL = 2,   /* accept \u0000 in string values: the caller uses json_string_length */
    JSON_PARSE_STRICT = 4,      /* only what any parser takes: plain UTF-8 and finite numbers */
};

/* Any JSON value, to release with json_decref. Accepts a byte-order mark and UTF-16. Jansson holds only
 * finite numbers, so Infinity and 1e999 are read as DBL_MAX and NaN as null; an integer past 64 bits
 * becomes a real. Errors name `name` and the line, or what the file really is. */
json_t *json_parse(const char *data, size_t size, const char *name, unsigned flags, sluice_error *error);
/* The same within `memory`, from which the tree's bytes stay taken. */
json_t *json_parse_within(const char *data, size_t size, const char *name, unsigned flags, allowance *memory,
                          sluice_error *error);
/* For text that Sluice wrote itself. NULL on any failure. */
json_t *json_from(const char *text);

/* NULL if `object` is not an object, or the key is absent or null. */
json_t *json_member(const json_t *object, const char *key);
/* What a reference within a document, such as "#/$defs/Name", points to. NULL if it is NULL or too long, or
 * if there is no such value. */
json_t *json_follow(const json_t *root, const char *reference);
/* Whether the value is a whole number, be it written 4096 or 4096.0. */
bool json_as_integer(const json_t *value, int64_t *integer);

/* Each of these leaves *value alone if the key is absent or null, so put the default there first.
 * A value of another type or out of range is SLUICE_E_FORMAT, naming the key; add the file with fail_in.
 * Strings, arrays and objects are borrowed from `object`. */
bool json_get_integer(const json_t *object, const char *key, int64_t least, int64_t most, int64_t *value,
                      sluice_error *error);
bool json_get_u32(const json_t *object, const char *key, uint32_t *value, sluice_error *error);
bool json_get_double(const json_t *object, const char *key, double *value, sluice_error *error);
/* Infinite past the range of a float. */
bool json_get_float(const json_t *object, const char *key, float *value, sluice_error *error);
/* Takes 0 and 1 too. */
bool json_get_bool(const json_t *object, const char *key, bool *value, sluice_error *error);
bool json_get_string(const json_t *object, const char *key, const char **value, sluice_error *error);
bool json_get_array(const json_t *object, const char *key, json_t **value, sluice_error *error);
bool json_get_object(const json_t *object, const char *key, json_t **value, sluice_error *error);
/* Fails if the key is absent or null. */
bool json_require(const json_t *object, const char *key, sluice_error *error);

/* For building values. Like json_pack, these take over their arguments, and give NULL if one is NULL or
 * memory runs out, so only the finished value needs checking. */
json_t *json_with_item(json_t *array, json_t *item);
json_t *json_with_members(json_t *object, json_t *members);
/* Broken UTF-8 becomes U+FFFD. */
json_t *json_repaired_string(const char *text, size_t size);

/* Appends the value, written with Jansson's flags. A NULL value marks the buffer as failed. */
void json_append(byte_buffer *out, const json_t *value, size_t flags);
/* The same, if the text fits in `memory`. */
bool json_append_within(byte_buffer *out, const json_t *value, size_t flags, allowance *memory,
                        sluice_error *error);

/* What a text holds, found without parsing it. */
typedef struct {
    uint64_t values, longest_token;
    int64_t depth;
    uint64_t tree_bytes; /* the most that its tree takes */
} json_census;

json_census json_take_census(const char *text, size_t size);
/* The most that a tree takes. */
uint64_t json_tree_bytes(json_t *value);

#endif
