#include "runtime/text/jinja/jinja.h"

#include <stdlib.h>

#include "runtime/text/jinja/evaluate.h"

struct jinja_template {
    context arena; /* holds the tree */
    const node *statements;
    bool clock_is_stopped;
};

typedef struct {
    marked_text source;
    jinja_template *template;
} compilation;

static void compile(context *run, void *argument) {
    compilation *self = argument;
    run->line = 1;
    if (self->source.size > MAX_JINJA_SOURCE_BYTES)
        context_fail(run, SLUICE_E_LIMIT, "it is longer than %d KiB", (int)(MAX_JINJA_SOURCE_BYTES / KIB));
    self->template->statements = parse_template(run, lex(run, self->source));
}

jinja_template *jinja_compile(const char *source, size_t size, allowance *memory, sluice_error *error) {
    jinja_template *self = calloc(1, sizeof *self);
    if (!self)
        return no_memory(error);
    self->arena.memory = memory;
    bool ok = context_run(&self->arena, compile, &(compilation){{source, NULL, size}, self}, error);
    self->arena.memory = NULL;
    if (ok)
        return self;
    jinja_free(self);
    return NULL;
}

void jinja_free(jinja_template *self) {
    if (self)
        context_free(&self->arena);
    free(self);
}

typedef struct {
    const jinja_template *template;
    json_t *variables;
    jinja_trust is_trusted;
    marked_text output;
} rendering;

static value import_quoting_string(context *run, const char *bytes, size_t size, bool trusted) {
    builder text = {.context = run};
    builder_reserve(&text, size);
    bool is_quoted = false;
    for (size_t at = 0; at < size; is_quoted = !is_quoted) {
        const char *quote = memchr(bytes + at, JINJA_QUOTE, size - at);
        size_t end = quote ? (size_t)(quote - bytes) : size;
        builder_add_as(&text, bytes + at, end - at, is_quoted || !trusted);
        at = end + 1;
    }
    return string_value(builder_text(&text));
}

static value import_string(context *run, const char *bytes, size_t size, bool trusted) {
    if (memchr(bytes, JINJA_QUOTE, size))
        return import_quoting_string(run, bytes, size, trusted);
    char *marks = trusted ? NULL : memset(context_allocate(run, size, 1), 1, size);
    return string_value((marked_text){bytes, marks, size});
}

static value import(context *run, const rendering *self, json_t *json, size_t depth, bool trusted) {
    switch (json_typeof(json)) {
    case JSON_OBJECT: {
        dict *members = dict_new(run);
        const char *key;
        json_t *member;
        json_object_foreach(json, key, member) {
            list_add(run, &members->keys, import_string(run, key, strlen(key), false));
            list_add(run, &members->values,
                     import(run, self, member, depth + 1, self->is_trusted(json, key, depth)));
        }
        return (value){VALUE_DICT, .dict = members};
    }
    case JSON_ARRAY: {
        list items = {0};
        for (size_t i = 0; i < json_array_size(json); i++)
            list_add(run, &items, import(run, self, json_array_get(json, i), depth + 1, false));
        return list_value(items);
    }
    case JSON_STRING:
        return import_string(run, json_string_value(json), json_string_length(json), trusted);
    case JSON_INTEGER:
        return integer_value(json_integer_value(json));
    case JSON_REAL:
        return float_value(json_real_value(json));
    default:
        return json_is_null(json) ? NONE : boolean_value(json_is_true(json));
    }
}

static void render(context *run, void *argument) {
    rendering *self = argument;
    value variables = import(run, self, self->variables, 0, false);
    self->output = evaluate_template(run, self->template->statements, *variables.dict);
}

void jinja_stop_clock(jinja_template *self, bool stopped) {
    self->clock_is_stopped = stopped;
}

bool jinja_render(const jinja_template *self, json_t *variables, jinja_trust is_trusted, marked_buffer *out,
                  allowance *memory, sluice_error *error) {
    context run = {.memory = memory, .line = 1, .clock_is_stopped = self->clock_is_stopped};
    rendering state = {self, variables, is_trusted, marked_trusted("")};
    uint64_t left = allowance_left(memory);
    bool ok = context_run(&run, render, &state, error);
    uint64_t arena_bytes = left - allowance_left(memory);
    ok = ok && allowance_take(memory, marked_bytes(state.output), error);
    if (ok)
        marked_append(out, state.output);
    context_free(&run);
    allowance_give(memory, arena_bytes);
    return ok && (!marked_failed(out) || fail_memory(error));
}
