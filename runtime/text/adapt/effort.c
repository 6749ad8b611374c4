/* How hard to think. */
#include "runtime/text/adapt/adapter.h"

/* As adapter_put, unless the chat has set that variable itself. */
static bool put_default(adapter *self, json_t *variables, const char *name, json_t *value) {
    if (!value || !json_member(variables, name))
        return adapter_put(self, variables, name, value);
    json_decref(value);
    return true;
}

/* Qwen and GLM read the first switch, DeepSeek, Granite and Kimi the second, and MiniMax the third. One that
 * the chat has set decides for all. */
static bool switch_thinking(adapter *self, json_t *variables, bool is_on) {
    const json_t *own = json_member(variables, "enable_thinking");
    own = own ? own : json_member(variables, "thinking");
    if (json_member(variables, "thinking_mode") || (own && !json_is_boolean(own)))
        return true;
    is_on = own ? json_is_true(own) : is_on;
    return put_default(self, variables, "enable_thinking", json_boolean(is_on)) &&
           put_default(self, variables, "thinking", json_boolean(is_on)) &&
           (!style_names(self->style, "disabled") ||
            put_default(self, variables, "thinking_mode",
                        adapter_word(self, is_on ? "enabled" : "disabled")));
}

bool adapt_effort(adapter *self, json_t *variables) {
    if (!self->style->effort_variable)
        return true;
    const json_t *given = json_object_get(variables, "reasoning_effort");
    size_t level = json_is_string(given) ? 0 : EFFORT_LEVELS;
    while (level < EFFORT_LEVELS &&
           !string_equal_ignoring_case(json_string_value(given), EFFORT_NAMES[level]))
        level++;
    if (level < EFFORT_LEVELS || json_is_null(given))
        json_object_del(variables, "reasoning_effort");
    if (level == EFFORT_LEVELS) /* The template may have levels of its own, such as numbers. */
        return true;
    const char *variable = self->style->effort_variable, *name = self->style->efforts[level];
    name = name || level == 0 ? name : EFFORT_NAMES[level];
    return switch_thinking(self, variables, level > 0) &&
           (!name || put_default(self, variables, variable, adapter_word(self, name)));
}
