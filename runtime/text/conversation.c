#include "runtime/text/conversation.h"

#include <float.h>
#include <string.h>

/* The most that adapting adds to a message or a call, apart from text that it replaces. */
enum { ADDED_MEMBER_BYTES = 768 };

static bool string_is(const json_t *value, const char *expected) {
    return json_is_string(value) && strcmp(json_string_value(value), expected) == 0;
}

static bool is_plain_word(const json_t *string) {
    size_t size = json_string_length(string);
    return size > 0 && strspn(json_string_value(string), "abcdefghijklmnopqrstuvwxyz_") == size;
}

/* Takes ownership of the value. A NULL value means that creating it ran out of memory. */
static bool put(json_t *object, const char *key, json_t *value, sluice_error *error) {
    return json_object_set_new(object, key, value) == 0 || fail_memory(error);
}

static json_t *string_from(byte_buffer *text) {
    json_t *string = text->failed ? NULL : json_stringn(buffer_text(text), text->size);
    buffer_free(text);
    return string;
}

/* Parses one part of a chat. NULL text gives JSON null, which is an error unless the part is optional. */
static json_t *parse(const char *text, const char *name, json_type type, allowance *memory,
                     sluice_error *error) {
    json_t *value =
        text ? json_parse_within(text, strlen(text), name, JSON_PARSE_ALLOW_NUL, memory, error) : json_null();
    if (!value && error->status == SLUICE_E_FORMAT)
        error->status = SLUICE_E_ARGUMENT;
    if (!value || json_is_null(value) || json_typeof(value) == type)
        return value;
    error_set(error, SLUICE_E_ARGUMENT, "%s must be %s", name, type == JSON_ARRAY ? "an array" : "an object");
    json_decref(value);
    return NULL;
}

json_t *conversation_tools(const sluice_chat *chat, allowance *memory, sluice_error *error) {
    json_t *tools = parse(chat->tools, "\"tools\"", JSON_ARRAY, memory, error);
    if (!tools || json_array_size(tools) > 0)
        return tools;
    json_decref(tools);
    return json_null();
}

/* ---- Messages ---- */

static bool join_parts(json_t *message, const json_t *parts, sluice_error *error) {
    byte_buffer joined = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i),
                     *text = json_is_string(part) ? part : json_member(part, "text");
        if (!json_is_string(text)) {
            buffer_free(&joined);
            return string_is(json_member(message, "role"), "tool") || /* A tool's result may be any JSON. */
                   fail(error, SLUICE_E_ARGUMENT, "content part %zu is not text, and only text is supported",
                        i + 1);
        }
        buffer_append(&joined, json_string_value(text), json_string_length(text));
    }
    return put(message, "content", string_from(&joined), error);
}

static bool adapt_content(json_t *message, conversation_style style, sluice_error *error) {
    const json_t *content = json_member(message, "content");
    if (json_is_array(content) && !join_parts(message, content, error))
        return false;
    content = json_member(message, "content");
    if (content && !json_is_string(content))
        return string_is(json_member(message, "role"), "tool") ||
               fail(error, SLUICE_E_ARGUMENT, "\"content\" must be a string or an array of parts");
    bool is_null = style.null_beside_calls && json_member(message, "tool_calls");
    return json_string_length(content) > 0 ||
           put(message, "content", is_null ? json_null() : json_string(""), error);
}

static bool adapt_arguments(json_t *function, conversation_style style, allowance *memory,
                            sluice_error *error) {
    const json_t *given = json_member(function, "arguments");
    if (!given || string_is(given, ""))
        return put(function, "arguments", style.string_arguments ? json_string("{}") : json_object(), error);
    if (json_is_string(given) == style.string_arguments)
        return true;
    if (style.string_arguments) {
        byte_buffer text = {0};
        bool ok = json_append_within(&text, given, JSON_REAL_PRECISION(DBL_DIG), memory, error) &&
                  put(function, "arguments", string_from(&text), error);
        buffer_free(&text);
        return ok;
    }
    json_t *parsed = parse(json_string_value(given), "a call's \"arguments\"", JSON_OBJECT, memory, error);
    return parsed && put(function, "arguments", parsed, error);
}

static bool adapt_calls(json_t *message, conversation_style style, allowance *memory, sluice_error *error) {
    const json_t *calls = json_member(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return fail(error, SLUICE_E_ARGUMENT, "\"tool_calls\" must be an array");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *function = json_member(call, "function");
        if (!json_is_string(json_member(function ? function : call, "name")))
            return fail(error, SLUICE_E_ARGUMENT, "tool call %zu names no function", i + 1);
        if (!allowance_take(memory, ADDED_MEMBER_BYTES, error) ||
            !adapt_arguments(function ? function : call, style, memory, error) ||
            (!json_member(call, "type") && !put(call, "type", json_string("function"), error)))
            return false;
    }
    if (json_array_size(calls) == 0) /* Templates test for the key, not for an empty list. */
        json_object_del(message, "tool_calls");
    return true;
}

static bool adapt_reasoning(json_t *message, conversation_style style, sluice_error *error) {
    json_t *reasoning = json_member(message, "reasoning_content");
    if (!reasoning)
        reasoning = json_member(message, "reasoning");
    const char *key = style.wants_thinking ? "thinking" : "reasoning_content";
    /* gpt-oss's template treats the content of a message with tool calls as its thinking, and rejects a
     * message that has both. */
    bool is_taken = style.wants_thinking && json_member(message, "tool_calls") &&
                    json_string_length(json_member(message, "content")) > 0;
    return !json_is_string(reasoning) || is_taken || json_member(message, key) ||
           put(message, key, json_incref(reasoning), error);
}

/* Roles are made lower case, because many templates would silently drop a message from "User". */
static bool lower_role(json_t *message, sluice_error *error) {
    const json_t *role = json_member(message, "role");
    if (!json_is_string(role) || is_plain_word(role))
        return true;
    byte_buffer lowered = {0};
    for (size_t i = 0; i < json_string_length(role); i++) {
        char c = json_string_value(role)[i];
        buffer_append_byte(&lowered, (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c));
    }
    return put(message, "role", string_from(&lowered), error);
}

static bool adapt_message(json_t *message, conversation_style style, allowance *memory, sluice_error *error) {
    if (!allowance_take(memory, ADDED_MEMBER_BYTES, error) || !lower_role(message, error))
        return false;
    const json_t *role = json_member(message, "role");
    if (!is_plain_word(role))
        return fail(error, SLUICE_E_ARGUMENT,
                    "it must be an object with a \"role\" of one word, such as user");
    if (string_is(role, "developer") && !style.knows_developer &&
        !put(message, "role", json_string("system"), error))
        return false;
    const char *key;
    json_t *member;
    void *next;
    json_object_foreach_safe(message, next, key, member) {
        if (json_is_null(member) && strcmp(key, "content") != 0)
            json_object_del(message, key);
    }
    return adapt_calls(message, style, memory, error) && adapt_content(message, style, error) &&
           adapt_reasoning(message, style, error);
}

static bool add_messages(json_t *variables, const sluice_chat *chat, conversation_style style,
                         allowance *memory, sluice_error *error) {
    json_t *messages = parse(chat->messages, "\"messages\"", JSON_ARRAY, memory, error);
    if (!messages || !put(variables, "messages", messages, error))
        return false;
    /* A text that replaces another is built in a buffer, and then copied. */
    uint64_t copies = chat->messages ? 2 * strlen(chat->messages) : 0;
    if (!allowance_take(memory, copies, error))
        return false;
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!adapt_message(json_array_get(messages, i), style, memory, error))
            return fail_in(error, "message %zu", i + 1);
    allowance_give(memory, copies);
    return json_array_size(messages) > 0 ||
           fail(error, SLUICE_E_ARGUMENT, "the conversation has no messages");
}

static bool add_members(json_t *object, json_t *members, allowance *memory, sluice_error *error) {
    return allowance_take(memory, json_tree_bytes(members), error) &&
           (json_object_update(object, members) == 0 || fail_memory(error));
}

json_t *conversation_variables(const sluice_chat *chat, conversation_style style, json_t *special_tokens,
                               allowance *memory, sluice_error *error) {
    if (!allowance_take(memory, json_tree_bytes(special_tokens), error))
        return NULL;
    json_t *variables = json_deep_copy(special_tokens), *own = NULL, *tools = NULL;
    bool ok = (variables || fail_memory(error)) &&
              put(variables, "add_generation_prompt", json_true(), error) &&
              put(variables, "documents", json_null(), error) &&
              (own = parse(chat->variables, "the template's variables", JSON_OBJECT, memory, error)) &&
              (json_is_null(own) || add_members(variables, own, memory, error)) &&
              (tools = conversation_tools(chat, memory, error)) && put(variables, "tools", tools, error) &&
              add_messages(variables, chat, style, memory, error);
    json_decref(own);
    if (ok)
        return variables;
    json_decref(variables);
    return NULL;
}

bool conversation_trusts(const json_t *object, const char *key, size_t depth) {
    enum { MESSAGE_DEPTH = 2 };
    const json_t *role = json_member(object, "role");
    if (depth != MESSAGE_DEPTH || !json_is_string(role))
        return depth == 0;
    if (strcmp(key, "role") == 0) /* Some templates make a token of it, as in '<|' + role + '|>'. */
        return is_plain_word(role);
    return string_is(role, "system") || string_is(role, "developer") || string_is(role, "assistant");
}
