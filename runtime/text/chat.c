#include "runtime/text/chat.h"

#include <stdlib.h>

#include "base/text_file.h"
#include "runtime/text/text.h"

static bool render(const chat_template *self, const sluice_chat *chat, json_t *special_tokens,
                   marked_buffer *prompt, sluice_error *error) {
    json_t *variables = conversation_variables(chat, self->style, special_tokens, error);
    bool ok = variables && jinja_render(self->jinja, variables, conversation_trusts, prompt, error);
    json_decref(variables);
    return ok;
}

/* Finds the form in which the template wants tool calls, by rendering a sample call in each until it appears
 * in the prompt. */
static bool find_call_style(chat_template *self, json_t *special_tokens, sluice_error *error) {
    static const sluice_chat probe = {
        .messages = "[{\"role\": \"user\", \"content\": \"?\"}, {\"role\": \"assistant\", \"tool_calls\": "
                    "[{\"id\": \"call00001\", \"function\": {\"name\": \"f\", \"arguments\": {\"probe_key\": "
                    "1}}}]}]"};
    for (int way = 0; way < 4; way++) {
        self->style.string_arguments = way & 1;
        self->style.null_beside_calls = way & 2;
        marked_buffer prompt = {0};
        bool rendered = render(self, &probe, special_tokens, &prompt, error);
        bool shows = rendered && strstr(buffer_text(&prompt.bytes), "probe_key");
        marked_free(&prompt);
        if (shows || (!rendered && error->status == SLUICE_E_MEMORY))
            return shows;
        if (!rendered && error->status == SLUICE_E_LIMIT)
            break;
    }
    self->style.string_arguments = self->style.null_beside_calls = false;
    return true;
}

static bool prepare(chat_template *self, const byte_buffer *source, json_t *special_tokens,
                    sluice_error *error) {
    const char *words = buffer_text(source);
    self->jinja = jinja_compile(words, source->size, error);
    self->style.knows_developer = strstr(words, "'developer'") || strstr(words, "\"developer\"");
    self->style.wants_thinking = self->has_channels = strstr(words, "<|channel|>");
    self->calls = call_syntax_of(words);
    return self->jinja && find_call_style(self, special_tokens, error);
}

chat_template *chat_template_new(marked_text source, json_t *special_tokens, sluice_error *error) {
    byte_buffer decoded;
    if (!text_decode(source.bytes, source.size, "the chat template", &decoded, error))
        return NULL;
    chat_template *self = calloc(1, sizeof *self);
    bool ok = self ? prepare(self, &decoded, special_tokens, error) : fail_memory(error);
    buffer_free(&decoded);
    if (ok)
        return self;
    chat_template_free(self);
    return NULL;
}

void chat_template_free(chat_template *self) {
    if (self)
        jinja_free(self->jinja);
    free(self);
}

bool sluice_text_set_template(sluice_text *text, const char *source, size_t size, sluice_error *error) {
    chat_template *template =
        chat_template_new((marked_text){source, NULL, size}, text->special_tokens, error);
    if (!template)
        return false;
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

const chat_template *chat_template_for(const sluice_text *text, const sluice_chat *chat,
                                       sluice_error *error) {
    json_t *tools = text->has_tool_template ? conversation_tools(chat, error) : json_null();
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

bool chat_render(const sluice_text *text, const sluice_chat *chat, marked_buffer *prompt,
                 sluice_error *error) {
    const chat_template *template = chat_template_for(text, chat, error);
    return template && render(template, chat, text->special_tokens, prompt, error);
}

bool sluice_chat_render(const sluice_text *text, const sluice_chat *chat, char **prompt, size_t *size,
                        sluice_error *error) {
    *prompt = NULL;
    marked_buffer rendered = {0};
    bool ok =
        chat_render(text, chat, &rendered, error) && text_hand_over(&rendered.bytes, prompt, size, error);
    marked_free(&rendered);
    return ok;
}

bool sluice_chat_encode(const sluice_text *text, const sluice_chat *chat, int32_t **ids, size_t *count,
                        sluice_error *error) {
    *ids = NULL;
    marked_buffer rendered = {0};
    /* A template writes the start token itself. */
    bool ok = chat_render(text, chat, &rendered, error) &&
              text_encode(text, marked_view(&rendered), false, ids, count, error);
    marked_free(&rendered);
    return ok;
}
