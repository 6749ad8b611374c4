#include "runtime/text/chat.h"

#include <stdlib.h>

#include "base/text_file.h"
#include "runtime/text/text.h"

static bool render(const chat_template *self, const sluice_chat *chat, json_t *special_tokens,
                   marked_buffer *prompt, allowance *memory, sluice_error *error) {
    uint64_t left = allowance_left(memory);
    json_t *variables = conversation_variables(chat, self->style, special_tokens, memory, error);
    uint64_t tree_bytes = left - allowance_left(memory);
    bool ok = variables && jinja_render(self->jinja, variables, conversation_trusts, prompt, memory, error);
    json_decref(variables);
    allowance_give(memory, tree_bytes);
    return ok;
}

/* Finds the form in which the template wants tool calls, by rendering a sample call in each until it appears
 * in the prompt. */
static bool find_call_style(chat_template *self, json_t *special_tokens, allowance *memory,
                            sluice_error *error) {
    static const sluice_chat probe = {
        .messages = "[{\"role\": \"user\", \"content\": \"?\"}, {\"role\": \"assistant\", \"tool_calls\": "
                    "[{\"id\": \"call00001\", \"function\": {\"name\": \"f\", \"arguments\": {\"probe_key\": "
                    "1}}}]}]"};
    for (int way = 0; way < 4; way++) {
        self->style.string_arguments = way & 1;
        self->style.null_beside_calls = way & 2;
        marked_buffer prompt = {0};
        allowance trial = {.limit = allowance_left(memory)};
        bool rendered = render(self, &probe, special_tokens, &prompt, &trial, error);
        bool shows = rendered && strstr(buffer_text(&prompt.bytes), "probe_key");
        marked_free(&prompt);
        memory->exceeded |= trial.exceeded;
        if (shows || (!rendered && error->status == SLUICE_E_MEMORY))
            return shows;
        if (!rendered && error->status == SLUICE_E_LIMIT)
            break;
    }
    self->style.string_arguments = self->style.null_beside_calls = false;
    return true;
}

static bool prepare(chat_template *self, const byte_buffer *source, json_t *special_tokens, allowance *memory,
                    sluice_error *error) {
    const char *words = buffer_text(source);
    self->jinja = jinja_compile(words, source->size, memory, error);
    self->style.knows_developer = strstr(words, "'developer'") || strstr(words, "\"developer\"");
    self->style.wants_thinking = self->has_channels = strstr(words, "<|channel|>");
    self->calls = call_syntax_of(words);
    return self->jinja && find_call_style(self, special_tokens, memory, error);
}

chat_template *chat_template_new(marked_text source, json_t *special_tokens, allowance *memory,
                                 sluice_error *error) {
    uint64_t before = memory->used, decoded_bytes = source.size + source.size / 2;
    byte_buffer decoded = {0};
    memory->exceeded = false;
    chat_template *self = calloc(1, sizeof *self);
    bool ok = (self || fail_memory(error)) && allowance_take(memory, decoded_bytes, error) &&
              text_decode(source.bytes, source.size, "the chat template", &decoded, error) &&
              prepare(self, &decoded, special_tokens, memory, error);
    buffer_free(&decoded);
    memory->used = ok ? memory->used - decoded_bytes : before;
    if (ok)
        return self;
    if (memory->exceeded)
        error_prefix(error, "the chat template");
    chat_template_free(self);
    return NULL;
}

void chat_template_free(chat_template *self) {
    if (self)
        jinja_free(self->jinja);
    free(self);
}

bool sluice_text_set_template(sluice_text *text, const char *source, size_t size, sluice_error *error) {
    allowance memory = text_allowance(text);
    return text_set_template(text, (marked_text){source, NULL, size}, &memory, error);
}

bool text_set_template(sluice_text *text, marked_text source, allowance *memory, sluice_error *error) {
    uint64_t before = memory->used;
    chat_template *template = chat_template_new(source, text->special_tokens, memory, error);
    if (!template)
        return false;
    text->template_bytes = memory->used - before;
    chat_template_free(text->template);
    text->template = template;
    text->info.has_template = true;
    chat_template_free(text->tool_template);
    text->tool_template = NULL;
    text->has_tool_template = false;
    return true;
}

static const chat_template *require(const sluice_text *text, const chat_template *template, const char *which,
                                    const char *reason, sluice_error *error) {
    if (!template)
        error_set(error, SLUICE_E_UNSUPPORTED, "%s: %s%s; give one with --template, or a prompt with --raw",
                  text->path, which, reason);
    return template;
}

const chat_template *chat_template_for(const sluice_text *text, const sluice_chat *chat, allowance memory,
                                       sluice_error *error) {
    json_t *tools = text->has_tool_template ? conversation_tools(chat, &memory, error) : json_null();
    if (!tools)
        return NULL;
    bool has_tools = json_array_size(tools) > 0;
    json_decref(tools);
    if (has_tools)
        return require(text, text->tool_template, "tool_use: ", text->tool_template_error.message, error);
    return require(text, text->template, "",
                   text->info.has_template ? text->template_error.message : "there is no chat template",
                   error);
}

bool chat_render(const sluice_text *text, const sluice_chat *chat, marked_buffer *prompt, allowance *memory,
                 sluice_error *error) {
    const chat_template *template = chat_template_for(text, chat, *memory, error);
    return template && render(template, chat, text->special_tokens, prompt, memory, error);
}

bool sluice_chat_render(const sluice_text *text, const sluice_chat *chat, char **prompt, size_t *size,
                        sluice_error *error) {
    *prompt = NULL;
    marked_buffer rendered = {0};
    allowance memory = text_allowance(text);
    bool ok = chat_render(text, chat, &rendered, &memory, error) &&
              text_hand_over(&rendered.bytes, prompt, size, error);
    marked_free(&rendered);
    return ok;
}

bool sluice_chat_encode(const sluice_text *text, const sluice_chat *chat, int32_t **ids, size_t *count,
                        sluice_error *error) {
    *ids = NULL;
    marked_buffer rendered = {0};
    allowance memory = text_allowance(text);
    /* A template writes the start token itself. */
    bool ok = chat_render(text, chat, &rendered, &memory, error) &&
              text_encode(text, marked_view(&rendered), false, ids, count, &memory, error);
    marked_free(&rendered);
    return ok;
}
