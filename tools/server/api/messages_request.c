/* The body of Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include <string.h>

#include "tools/server/api/answer.h"
#include "tools/server/api/turns.h"

/* Claude Code's first system block. It changes with each request, so no prefix could be reused after it. */
#define BILLING_LINE "x-anthropic-billing-header:"

/* ---- Blocks ---- */

static bool add_members(turn_builder *turns, const json_t *block, const char *first, const char *second) {
    return (!json_member(block, first) || turn_add_paragraph(turns, json_member(block, first))) &&
           (!json_member(block, second) || turn_add_paragraph(turns, json_member(block, second)));
}

static bool add_blocks(turn_builder *turns, const json_t *content);

/* One that is text, or has text. */
static bool add_block(turn_builder *turns, const json_t *block) {
    const json_t *source = json_member(block, "source");
    if (has_type(block, "text"))
        return turn_add_paragraph(turns, json_member(block, "text"));
    if (has_type(block, "tool_reference"))
        return turn_add_paragraph(turns, json_member(block, "tool_name"));
    if (has_type(block, "search_result"))
        return add_members(turns, block, "title", "source") &&
               add_blocks(turns, json_member(block, "content"));
    if (has_type(block, "document") && (has_type(source, "text") || has_type(source, "content")))
        return add_members(turns, block, "title", "context") &&
               add_blocks(turns, json_member(source, has_type(source, "text") ? "data" : "content"));
    return turn_add_other(turns, block);
}

static bool add_blocks(turn_builder *turns, const json_t *content) {
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_block(turns, json_array_get(content, i)))
            return false;
    return json_is_array(content) || turn_add_paragraph(turns, content);
}

/* Templates have no mark for a call that failed, so its result says so. */
static bool add_result(turn_builder *turns, const json_t *block) {
    const json_t *content = json_member(block, "content");
    if (!turn_begin_result(turns, json_member(block, "tool_use_id")))
        return false;
    buffer_append_text(&turns->content, json_is_true(json_member(block, "is_error")) ? "Error:" : "");
    return !content || add_blocks(turns, content);
}

/* What another provider has redacted is of no use here. */
static bool add_assistant_block(turn_builder *turns, const json_t *block) {
    if (has_type(block, "text"))
        return turn_add_text(turns, json_member(block, "text"));
    if (has_type(block, "thinking"))
        return turn_add_reasoning(turns, json_member(block, "thinking"));
    if (has_type(block, "tool_use"))
        return turn_add_call(turns, json_member(block, "id"), json_member(block, "name"),
                             json_member(block, "input"));
    return has_type(block, "redacted_thinking") || turn_add_other(turns, block);
}

/* ---- Messages ---- */

static bool add_message_block(turn_builder *turns, const char *role, const json_t *block) {
    if (has_type(block, "tool_result"))
        return add_result(turns, block);
    return turn_continue(turns, role) &&
           (strcmp(role, "assistant") ? add_block(turns, block) : add_assistant_block(turns, block));
}

/* Messages of one role in a row are one turn. */
static bool add_turn(turn_builder *turns, const json_t *message) {
    const json_t *role = json_member(message, "role"), *content = json_member(message, "content");
    if (!is_word(role, "user") && !is_word(role, "assistant") && !is_word(role, "system"))
        return fail(turns->in->error, SLUICE_E_ARGUMENT, "\"role\" must be user, assistant or system");
    if (!turn_check_message(turns, message))
        return false;
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!add_message_block(turns, json_string_value(role), json_array_get(content, i)))
            return fail_in(turns->in->error, "content[%zu]", i);
    return json_is_array(content) ||
           (turn_continue(turns, json_string_value(role)) && turn_add_paragraph(turns, content));
}

static bool add_system(turn_builder *turns, const json_t *text) {
    if (!json_is_string(text))
        return must_be(turns->in, "a string or an array of text blocks");
    const char *words = json_string_value(text);
    bool is_billing = string_starts_with(words, BILLING_LINE) && !strchr(words, '\n');
    return is_billing || !json_string_length(text) ||
           (turn_continue(turns, "system") && turn_add_paragraph(turns, text));
}

static bool add_system_blocks(turn_builder *turns, const json_t *system) {
    turns->in->key = "system";
    for (size_t i = 0; i < json_array_size(system); i++)
        if (!add_system(turns, json_member(json_array_get(system, i), "text")))
            return false;
    return !system || json_is_array(system) || add_system(turns, system);
}

static bool add_turns(turn_builder *turns, const json_t *messages) {
    turns->in->key = "messages";
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!add_turn(turns, json_array_get(messages, i)))
            return fail_in(turns->in->error, "messages[%zu]", i);
    return json_array_size(messages) || must_be(turns->in, "an array of at least one message");
}

/* The reply goes on from a last turn of the assistant's. An empty one is where it would begin anyway. */
static bool continue_last_turn(turn_builder *turns) {
    if (!turns->role || strcmp(turns->role, "assistant") != 0)
        return true;
    if (turns->calls)
        return fail(turns->in->error, SLUICE_E_ARGUMENT,
                    "the last message has a tool_use; add a user's message with its tool_result");
    if (turns->content.size || turns->reasoning.size)
        return set_variable(turns->in, "continue_final_message", json_true());
    turns->role = NULL;
    return true;
}

static bool read_conversation(request_reader *in) {
    turn_builder turns = {.in = in};
    return turns_finish(&turns, add_system_blocks(&turns, json_member(in->body, "system")) &&
                                    add_turns(&turns, json_member(in->body, "messages")) &&
                                    continue_last_turn(&turns));
}

/* ---- Settings ---- */

static bool add_tool(request_reader *in, const json_t *tool) {
    if (type_of(tool)[0] && !has_type(tool, "custom"))
        return skip_hosted_tool(in, tool);
    if (json_array_size(json_member(tool, "input_examples")))
        read_unheeded(in, &(parameter){.name = "input_examples"}, NULL);
    return add_function(in, json_member(tool, "name"), json_member(tool, "description"),
                        json_member(tool, "input_schema"), json_is_true(json_member(tool, "strict")));
}

static bool read_tools(request_reader *in, const parameter *row, json_t *value) {
    (void)row;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!add_tool(in, json_array_get(value, i)))
            return fail_in(in->error, "tools[%zu]", i);
    return json_is_array(value) || must_be(in, "an array");
}

static bool read_choice(request_reader *in, const parameter *row, json_t *value) {
    (void)row;
    in->request->job.single_tool_call = json_is_true(json_member(value, "disable_parallel_tool_use"));
    if (has_type(value, "tool"))
        return require_tool(in, json_member(value, "name"));
    in->forbids_calls = has_type(value, "none");
    in->request->must_call = has_type(value, "any");
    return in->forbids_calls || in->request->must_call || has_type(value, "auto") ||
           must_be(in, "an object with the \"type\" auto, any, tool or none");
}

static bool read_output_config(request_reader *in, const parameter *row, json_t *value) {
    json_t *format = json_member(value, "format"), *effort = json_member(value, "effort");
    if (!json_is_object(value))
        return must_be(in, "an object");
    return (!format || read_format(in, row, format)) && (!effort || read_effort(in, row, effort));
}

/* In this API a model thinks only when it is asked to. */
static bool prepare(request_reader *in) {
    return set_thinking(in, false);
}

static const parameter parameters[] = {
    {.name = "messages"},
    {.name = "system"},
    {"max_tokens", read_limit, .min = 0},
    {"tools", .read = read_tools},
    {"tool_choice", .read = read_choice},
    {"output_config", .read = read_output_config},
    {"output_format", .read = read_format},
    {"mcp_servers", read_refused, .text = "let the client call them, and offer their tools in 'tools'"},
    {"container", .read = read_refused},
    {"thread", read_refused, .text = "it stores nothing, so send the whole conversation in 'messages'"},
    {"response_format", read_refused, .text = "in this API it is \"output_config\": {\"format\": ...}"},
    {"n", read_only, .text = "1"},
    {.name = "inference_geo"},
    {.name = "speed"},
    {0},
};

const dialect messages_dialect = {
    .input = "messages",
    .parameters = {parameters, template_parameters, common_parameters},
    .prepare = prepare,
    .settle = read_conversation,
    .writer = &messages_writer,
};

const dialect messages_count_dialect = {
    .input = "messages",
    .parameters = {parameters, template_parameters, common_parameters},
    .prepare = prepare,
    .settle = read_conversation,
    .report = report_input_tokens,
};
