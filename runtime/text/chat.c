#include "runtime/text/chat.h"

#include <stdlib.h>

#include "base/text_file.h"
#include "runtime/text/text.h"

static bool prepare(chat_template *self, json_t *special_tokens, allowance *memory, sluice_error *error) {
    const char *source = buffer_text(&self->source);
    self->jinja = jinja_compile(source, self->source.size, memory, error);
    return self->jinja && style_find(&self->style, source, self->jinja, special_tokens, memory, error);
}

chat_template *chat_template_new(marked_text source, json_t *special_tokens, allowance *memory,
                                 sluice_error *error) {
    uint64_t before = memory->used, decoded_bytes = source.size + source.size / 2;
    memory->exceeded = false;
    chat_template *self = calloc(1, sizeof *self);
    if ((self || fail_memory(error)) && allowance_take(memory, decoded_bytes, error) &&
        text_decode(source.bytes, source.size, "the chat template", &self->source, error) &&
        prepare(self, special_tokens, memory, error))
        return self;
    memory->used = before;
    if (memory->exceeded)
        error_prefix(error, "the chat template");
    chat_template_free(self);
    return NULL;
}

void chat_template_free(chat_template *self) {
    if (!self)
        return;
    jinja_free(self->jinja);
    buffer_free(&self->source);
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

void text_stop_clock(sluice_text *text, bool stopped) {
    if (text->template)
        jinja_stop_clock(text->template->jinja, stopped);
    if (text->tool_template)
        jinja_stop_clock(text->tool_template->jinja, stopped);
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

bool chat_render(const sluice_text *text, const sluice_chat *chat, marked_buffer *prompt, size_t *continued,
                 allowance *memory, sluice_error *error) {
    const chat_template *template = chat_template_for(text, chat, *memory, error);
    return template && conversation_render(chat, &template->style, template->jinja, text->special_tokens,
                                           prompt, continued, memory, error);
}

bool sluice_chat_render(const sluice_text *text, const sluice_chat *chat, char **prompt, size_t *size,
                        sluice_error *error) {
    *prompt = NULL;
    marked_buffer rendered = {0};
    size_t continued;
    allowance memory = text_allowance(text);
    bool ok = chat_render(text, chat, &rendered, &continued, &memory, error) &&
              text_hand_over(&rendered.bytes, prompt, size, error);
    marked_free(&rendered);
    return ok;
}

bool sluice_chat_encode(const sluice_text *text, const sluice_chat *chat, int32_t **ids, size_t *count,
                        sluice_error *error) {
    *ids = NULL;
    marked_buffer rendered = {0};
    size_t continued;
    allowance memory = text_allowance(text);
    /* A template writes the start token itself. */
    bool ok = chat_render(text, chat, &rendered, &continued, &memory, error) &&
              text_encode(text, marked_view(&rendered), false, ids, count, &memory, error);
    marked_free(&rendered);
    return ok;
}
