/* The order of messages. */
#include "runtime/text/adapt/adapter.h"

/* Adds the first of a run of messages, with the texts of them all as its paragraphs. */
static bool add_joined(adapter *self, const json_t *messages, size_t from, size_t to, json_t *out) {
    json_t *first = json_array_get(messages, from);
    if (to - from > 1) {
        byte_buffer text = {0};
        for (size_t i = from; i < to; i++) {
            const json_t *content = json_member(json_array_get(messages, i), "content");
            buffer_append_text(&text, text.size && json_string_length(content) ? "\n\n" : "");
            append_string(&text, content);
        }
        if (!adapter_put(self, first, "content", adapter_string(self, &text)))
            return false;
    }
    return adapter_append(self, out, json_incref(first));
}

/* ---- Instructions ---- */

static bool is_dropped_later(const adapter *self, const json_t *message) {
    return (has_role(message, "system") && has_quirk(self, DROPS_LATER_SYSTEM)) ||
           (has_role(message, "developer") && has_quirk(self, DROPS_LATER_DEVELOPER));
}

static bool give_to_user(adapter *self, json_t *message) {
    return adapter_put(self, message, "role", adapter_word(self, "user"));
}

/* The leading ones are joined. A later one becomes the user's where it stands: moved to the top, it would
 * change the whole prompt, which would then be computed again. */
bool adapt_instructions(adapter *self, const json_t *messages, json_t *out) {
    size_t count = json_array_size(messages), leading = count_instructions(messages), joined = 0;
    for (size_t i = 1; i < leading; i++)
        joined = is_dropped_later(self, json_array_get(messages, i)) ? leading : joined;
    bool has_no_place =
        has_quirk(self, DROPS_SYSTEM) || (has_quirk(self, SYSTEM_NEEDS_LAST_USER) && leading < count &&
                                          !has_role(json_array_get(messages, count - 1), "user"));
    if (leading && has_no_place) {
        joined = leading + has_role(json_array_get(messages, leading), "user");
        if (!give_to_user(self, json_array_get(messages, 0)))
            return false;
    }
    bool ok = !joined || add_joined(self, messages, 0, joined, out);
    for (size_t i = joined; ok && i < count; i++) {
        json_t *message = json_array_get(messages, i);
        ok = (i == 0 || !is_dropped_later(self, message) || give_to_user(self, message)) &&
             adapter_append(self, out, json_incref(message));
    }
    return ok;
}

/* ---- Turns ---- */

static bool add_silence(adapter *self, const char *role, json_t *out) {
    return adapter_append(self, out, adapter_message(self, role, adapter_word(self, "")));
}

/* Calls and results are no turns of their own. */
static bool is_turn_of(const json_t *message, const char *role) {
    return has_role(message, role) && !json_member(message, "tool_calls");
}

static bool lacks_user(const adapter *self, const json_t *messages, size_t first, bool has_tools) {
    if (has_quirk(self, NEEDS_ALTERNATION) || (has_tools && has_quirk(self, TOOLS_NEED_FIRST_USER)))
        return !has_role(json_array_get(messages, first), "user");
    for (size_t i = first; i < json_array_size(messages); i++)
        if (has_role(json_array_get(messages, i), "user"))
            return false;
    return has_quirk(self, NEEDS_USER);
}

bool adapt_turns(adapter *self, const json_t *messages, bool has_tools, json_t *out) {
    size_t at = 0, leading = count_instructions(messages);
    bool ok = true, is_users_turn = !lacks_user(self, messages, leading, has_tools);
    while (ok && at < leading)
        ok = adapter_append(self, out, json_incref(json_array_get(messages, at++)));
    ok = ok && (is_users_turn || add_silence(self, "user", out));
    for (size_t end; ok && at < json_array_size(messages); at = end) {
        const json_t *message = json_array_get(messages, at);
        bool is_user = has_role(message, "user");
        const char *role = is_user ? "user" : "assistant", *other = is_user ? "assistant" : "user";
        end = at + 1;
        if (has_quirk(self, NEEDS_ALTERNATION) && is_turn_of(message, role)) {
            while (is_turn_of(json_array_get(messages, end), role))
                end++;
            ok = is_user == is_users_turn || add_silence(self, other, out);
            is_users_turn = !is_user;
        }
        ok = ok && add_joined(self, messages, at, end, out);
    }
    return ok;
}
