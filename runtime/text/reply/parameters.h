/* What a tool's schema says of an argument, for syntaxes in which 12 may be a number or a string. */
#ifndef RUNTIME_TEXT_REPLY_PARAMETERS_H
#define RUNTIME_TEXT_REPLY_PARAMETERS_H

#include "base/json.h"
#include "runtime/text/marked.h"

enum {
    TYPE_OBJECT = 1 << JSON_OBJECT,
    TYPE_ARRAY = 1 << JSON_ARRAY,
    TYPE_STRING = 1 << JSON_STRING,
    TYPE_INTEGER = 1 << JSON_INTEGER,
    TYPE_FRACTION = 1 << JSON_REAL,
    TYPE_BOOLEAN = 1 << JSON_TRUE | 1 << JSON_FALSE,
    TYPE_NULL = 1 << JSON_NULL,
};

typedef struct {
    unsigned types;   /* that it may have, or 0 if the schema does not say */
    bool is_expected; /* the schema lists it, or lists none */
} parameter_info;

/* `parameters` may be NULL. Given a `value`, constants that differ from it add no type but string. */
parameter_info parameter_describe(const json_t *parameters, marked_text key, const json_t *value);

/* Whether text that is the JSON of `value` stands for that value, and not for a string. */
bool parameter_takes(const json_t *parameters, marked_text key, const json_t *value);

#endif
