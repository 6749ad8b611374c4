/* The part of Jinja that chat templates use, set up as transformers does: trim_blocks, lstrip_blocks, loop
 * controls, and its own tojson, raise_exception and strftime_now. Errors name the template's line. */
#ifndef RUNTIME_TEXT_JINJA_JINJA_H
#define RUNTIME_TEXT_JINJA_JINJA_H

#include "base/json.h"
#include "runtime/text/marked.h"

/* Rendering does not change it, so any number of threads may render it. */
typedef struct jinja_template jinja_template;

/* `source` is valid UTF-8. What the template holds stays taken from `memory`. */
jinja_template *jinja_compile(const char *source, size_t size, allowance *memory, sluice_error *error);
void jinja_free(jinja_template *self);

/* While the clock is stopped, strftime_now gives a fixed date. No rendering may be under way. */
void jinja_stop_clock(jinja_template *self, bool stopped);

/* Whether the string under a key of an object is trusted. The variables themselves are at depth 0. */
typedef bool (*jinja_trust)(const json_t *object, const char *key, size_t depth);

/* In a string, the text between two of these is untrusted, whatever the rest is. They do not reach the
 * template. No UTF-8 holds this byte, so parsed JSON cannot forge one. */
#define JINJA_QUOTE '\xFF'

/* Appends the output, with the bytes that stem from any other string of `variables` marked. A template
 * that rejects its input, or trips over it, gives SLUICE_E_ARGUMENT. Only the output stays taken from
 * `memory`. */
bool jinja_render(const jinja_template *self, json_t *variables, jinja_trust is_trusted, marked_buffer *out,
                  allowance *memory, sluice_error *error);

#endif
