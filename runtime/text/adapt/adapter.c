#include "runtime/text/adapt/adapter.h"

#include <float.h>

/* The most that a member of an object takes, apart from its value. */
enum { MEMBER_BYTES = 192 };

bool string_is(const json_t *value, const char *expected) {
    return json_is_string(value) && json_string_length(value) == strlen(expected) &&
           strcmp(json_string_value(value), expected) == 0;
}

bool has_role(const json_t *message, const char *role) {
    return string_is(json_member(message, "role"), role);
}

bool is_instruction(const json_t *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

size_t count_instructions(const json_t *messages) {
    size_t count = 0;
    while (is_instruction(json_array_get(messages, count)))
        count++;
    return count;
}

bool is_plain_word(const json_t *string) {
    size_t size = json_string_length(string);
    return size > 0 && strspn(json_string_value(string), "abcdefghijklmnopqrstuvwxyz_") == size;
}

json_t *function_of(json_t *item) {
    json_t *function = json_member(item, "function");
    return function ? function : item;
}

bool adapter_put(adapter *self, json_t *object, const char *key, json_t *value) {
    if (value && (json_object_get(object, key) || allowance_take(self->memory, MEMBER_BYTES, self->error)))
        return json_object_set_new(object, key, value) == 0 || fail_memory(self->error);
    json_decref(value);
    return false;
}

bool adapter_append(adapter *self, json_t *array, json_t *value) {
    /* An array doubles as it grows. */
    if (value && allowance_take(self->memory, 2 * sizeof value, self->error))
        return json_array_append_new(array, value) == 0 || fail_memory(self->error);
    json_decref(value);
    return false;
}

json_t *adapter_made(adapter *self, json_t *value) {
    if (!value)
        return no_memory(self->error);
    if (allowance_take(self->memory, json_tree_bytes(value), self->error))
        return value;
    json_decref(value);
    return NULL;
}

json_t *adapter_word(adapter *self, const char *word) {
    return adapter_made(self, json_string(word));
}

json_t *adapter_string(adapter *self, byte_buffer *text) {
    json_t *string = text->failed ? NULL : json_stringn_nocheck(buffer_text(text), text->size);
    buffer_free(text);
    return adapter_made(self, string);
}

static bool append_text_of(adapter *self, byte_buffer *out, const json_t *value) {
    if (!json_is_string(value))
        return json_append_within(out, value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(DBL_DIG), self->memory,
                                  self->error);
    append_string(out, value);
    return true;
}

json_t *adapter_text_of(adapter *self, json_t *value) {
    if (json_is_string(value))
        return json_incref(value);
    byte_buffer text = {0};
    json_t *string = append_text_of(self, &text, value) ? adapter_string(self, &text) : NULL;
    buffer_free(&text);
    return string;
}

json_t *adapter_message(adapter *self, const char *role, json_t *content) {
    json_t *message = content ? adapter_made(self, json_pack("{s:s}", "role", role)) : NULL;
    bool ok = message && adapter_put(self, message, "content", json_incref(content));
    json_decref(content);
    if (ok)
        return message;
    json_decref(message);
    return NULL;
}

void append_string(byte_buffer *out, const json_t *string) {
    if (json_string_length(string))
        buffer_append(out, json_string_value(string), json_string_length(string));
}

bool append_untrusted(adapter *self, byte_buffer *out, json_t *value) {
    buffer_append_byte(out, JINJA_QUOTE);
    bool ok = append_text_of(self, out, value);
    buffer_append_byte(out, JINJA_QUOTE);
    return ok;
}

bool append_calls(adapter *self, byte_buffer *out, const json_t *calls) {
    const call_spelling *spelling = self->style->spelling;
    buffer_append_text(out, spelling->opener);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = function_of(json_array_get(calls, i));
        buffer_printf(out, "%s%s", i ? spelling->separator : "", spelling->before_name);
        if (!append_untrusted(self, out, json_member(function, "name")))
            return false;
        buffer_append_text(out, spelling->before_arguments);
        if (!append_untrusted(self, out, json_member(function, "arguments")))
            return false;
        buffer_append_text(out, spelling->after_arguments);
    }
    buffer_append_text(out, spelling->closer);
    return true;
}
