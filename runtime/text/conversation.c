#include "runtime/text/conversation.h"

#include "runtime/text/adapt/adapter.h"
#include "runtime/text/unicode.h"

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

/* ---- Continuing the last message ----
 *
 * As in transformers, the message gets a tag at its end, and the prompt is cut there. */

#define CONTINUE_TAG "SLUICE_CONTINUES_HERE"

static json_t *last_of(const json_t *messages) {
    return json_array_get(messages, json_array_size(messages) - 1);
}

static bool is_continued(const json_t *variables) {
    return json_is_true(json_member(variables, "continue_final_message"));
}

static bool tag_last_message(adapter *self, json_t *variables, const json_t *messages) {
    const json_t *asked = json_member(variables, "continue_final_message");
    if (asked && !json_is_boolean(asked))
        return fail(self->error, SLUICE_E_ARGUMENT, "\"continue_final_message\" must be true or false");
    if (!is_continued(variables))
        return true;
    json_t *last = last_of(messages);
    if (!has_role(last, "assistant") || json_member(last, "tool_calls"))
        return fail(self->error, SLUICE_E_ARGUMENT,
                    "\"continue_final_message\" needs the last message to be the assistant's, with no calls");
    byte_buffer text = {0};
    append_string(&text, json_member(last, "content"));
    buffer_append_text(&text, CONTINUE_TAG " ");
    return adapter_put(self, last, "content", adapter_string(self, &text)) &&
           adapter_put(self, variables, "add_generation_prompt", json_false());
}

/* The bytes of the whole characters in which the two end alike. */
static size_t common_end(marked_text a, marked_text b) {
    size_t size = 0;
    while (size < a.size && size < b.size && a.bytes[a.size - size - 1] == b.bytes[b.size - size - 1])
        size++;
    while (size && (a.bytes[a.size - size] & 0xC0) == 0x80)
        size--;
    return size;
}

static bool cut_at_tag(const json_t *message, marked_buffer *prompt, size_t *continued, sluice_error *error) {
    marked_text text = marked_view(prompt), tag = marked_trusted(CONTINUE_TAG);
    size_t end = SIZE_MAX;
    for (size_t at = 0; (at = marked_find(text, at, tag)) != SIZE_MAX; at += tag.size)
        end = marked_any(marked_slice(text, at, at + tag.size)) ? end : at;
    if (end == SIZE_MAX)
        return fail(error, SLUICE_E_ARGUMENT,
                    "the chat template does not show the last message, so it cannot be continued");
    const json_t *content = json_member(message, "content");
    marked_text own = {json_string_value(content), NULL, json_string_length(content) - tag.size - 1};
    /* A template that trimmed the space after the tag would have trimmed the message. */
    if (!marked_starts_with(marked_slice(text, end + tag.size, text.size), marked_trusted(" "))) {
        end = unicode_skip_back(text, end, unicode_is_space);
        own.size = unicode_skip_back(own, own.size, unicode_is_space);
    }
    *continued = common_end(marked_slice(text, 0, end), own);
    marked_truncate(prompt, end);
    return true;
}

/* ---- The template's variables ---- */

static bool adapt_each_message(adapter *self, const json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!adapt_message(self, json_array_get(messages, i)))
            return fail_in(self->error, "message %zu", i + 1);
    return json_array_size(messages) > 0 ||
           fail(self->error, SLUICE_E_ARGUMENT, "the conversation has no messages");
}

static bool add_conversation(adapter *self, json_t *variables, json_t *messages, json_t *tools) {
    json_t *paired = json_array(), *placed = json_array(), *ordered = json_array();
    bool ok =
        ((paired && placed && ordered) || fail_memory(self->error)) && adapt_each_message(self, messages) &&
        tag_last_message(self, variables, messages) && adapt_tools(self, tools, messages) &&
        adapt_calls(self, messages, paired) && adapt_instructions(self, paired, placed) &&
        adapt_turns(self, placed, json_array_size(tools), ordered) &&
        adapter_put(self, variables, "messages", json_incref(ordered)) &&
        adapter_put(self, variables, "tools", json_array_size(tools) ? json_incref(tools) : json_null());
    json_decref(paired);
    json_decref(placed);
    json_decref(ordered);
    return ok;
}

static bool add_members(adapter *self, json_t *object, json_t *members) {
    return json_is_null(members) || (allowance_take(self->memory, json_tree_bytes(members), self->error) &&
                                     (json_object_update(object, members) == 0 || fail_memory(self->error)));
}

static bool add_chat(adapter *self, json_t *variables, const sluice_chat *chat) {
    /* A text that replaces another is built in a buffer, and then copied. */
    uint64_t scratch = 2 * ((chat->messages ? strlen(chat->messages) : 0) +
                            (chat->tools && has_quirk(self, DROPS_TOOLS) ? strlen(chat->tools) : 0));
    json_t *own = NULL, *tools = NULL, *messages = NULL;
    bool ok =
        (own = parse(chat->variables, "the template's variables", JSON_OBJECT, self->memory, self->error)) &&
        add_members(self, variables, own) && adapt_effort(self, variables) &&
        (tools = conversation_tools(chat, self->memory, self->error)) &&
        (messages = parse(chat->messages, "\"messages\"", JSON_ARRAY, self->memory, self->error)) &&
        allowance_take(self->memory, scratch, self->error);
    if (ok) {
        ok = add_conversation(self, variables, messages, tools);
        allowance_give(self->memory, scratch);
    }
    json_decref(own);
    json_decref(tools);
    json_decref(messages);
    return ok;
}

/* Top-level variables are trusted, and so are the messages of the system, the developer and the assistant. */
static bool is_trusted(const json_t *object, const char *key, size_t depth) {
    enum { MESSAGE_DEPTH = 2 };
    const json_t *role = json_member(object, "role");
    if (depth != MESSAGE_DEPTH || !json_is_string(role))
        return depth == 0;
    if (strcmp(key, "role") == 0) /* Some templates make a token of it, as in '<|' + role + '|>'. */
        return is_plain_word(role);
    return is_instruction(object) || has_role(object, "assistant");
}

bool conversation_render(const sluice_chat *chat, const chat_style *style, const jinja_template *jinja,
                         json_t *special_tokens, marked_buffer *prompt, size_t *continued, allowance *memory,
                         sluice_error *error) {
    adapter self = {style, memory, error};
    uint64_t left = allowance_left(memory);
    json_t *variables = adapter_made(&self, json_deep_copy(special_tokens));
    bool ok = variables && adapter_put(&self, variables, "add_generation_prompt", json_true()) &&
              adapter_put(&self, variables, "documents", json_null()) && add_chat(&self, variables, chat);
    uint64_t tree_bytes = left - allowance_left(memory);
    *continued = 0;
    ok = ok && jinja_render(jinja, variables, is_trusted, prompt, memory, error) &&
         (!is_continued(variables) ||
          cut_at_tag(last_of(json_member(variables, "messages")), prompt, continued, error));
    json_decref(variables);
    allowance_give(memory, tree_bytes);
    return ok;
}
