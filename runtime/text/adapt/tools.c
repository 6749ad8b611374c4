/* The definitions of tools. */
#include "runtime/text/adapt/adapter.h"

static bool spell_defaults(adapter *self, json_t *properties) {
    const char *name;
    json_t *schema;
    json_object_foreach(properties, name, schema) {
        json_t *value = json_object_get(schema, "default");
        if (value && (json_member(schema, "enum") || json_member(schema, "oneOf")) &&
            !adapter_put(self, schema, "default", adapter_text_of(self, value)))
            return false;
    }
    return true;
}

static bool complete_tool(adapter *self, json_t *function) {
    if (has_quirk(self, NEEDS_DESCRIPTION) && !json_member(function, "description") &&
        !adapter_put(self, function, "description", adapter_word(self, "")))
        return false;
    if (has_quirk(self, NEEDS_PARAMETERS) && !json_member(function, "parameters") &&
        !adapter_put(self, function, "parameters",
                     adapter_made(self, json_pack("{s:s, s:{}}", "type", "object", "properties"))))
        return false;
    return !has_quirk(self, NEEDS_TEXT_DEFAULTS) ||
           spell_defaults(self, json_member(json_member(function, "parameters"), "properties"));
}

static bool append_lesson(adapter *self, byte_buffer *out, const json_t *tools) {
    buffer_append_text(out, "# Tools\n\nYou can call these functions:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        buffer_append_byte(out, '\n');
        if (!append_untrusted(self, out, function_of(json_array_get(tools, i))))
            return false;
    }
    const call_spelling *call = self->style->spelling;
    buffer_printf(out,
                  "\n\nTo call one, write its name and its arguments in exactly this form, and wait for the "
                  "result:\n\n%s%sNAME%s{\"PARAMETER\": VALUE}%s%s",
                  call->opener, call->before_name, call->before_arguments, call->after_arguments,
                  call->closer);
    return true;
}

/* Describes the tools after the leading instructions, since the template has no place for them. */
static bool teach_tools(adapter *self, const json_t *tools, json_t *messages) {
    if (count_instructions(messages) == 0) {
        json_t *system = adapter_message(self, "system", adapter_word(self, ""));
        if (!system || json_array_insert_new(messages, 0, system) != 0)
            return system && fail_memory(self->error);
    }
    json_t *last = json_array_get(messages, count_instructions(messages) - 1);
    byte_buffer text = {0};
    append_string(&text, json_member(last, "content"));
    buffer_append_text(&text, text.size ? "\n\n" : "");
    bool ok =
        append_lesson(self, &text, tools) && adapter_put(self, last, "content", adapter_string(self, &text));
    buffer_free(&text);
    return ok;
}

bool adapt_tools(adapter *self, json_t *tools, json_t *messages) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = function_of(json_array_get(tools, i));
        if (json_is_object(function) && !complete_tool(self, function))
            return false;
    }
    if (!json_array_size(tools) || !has_quirk(self, DROPS_TOOLS))
        return true;
    return teach_tools(self, tools, messages) && json_array_clear(tools) == 0;
}
