#include "convert/templates.h"

#include <string.h>

/* ---- Templates in files of their own ---- */

/* Reads the file, unless there is a template already. */
static bool take_file(job *self, const char *name, section_kind kind, sluice_error *error) {
    byte_buffer *template = &self->sections[kind];
    if (template->size)
        return true;
    if (!origin_read_text(self->inputs, name, MAX_CONFIG_BYTES, template, error))
        return false;
    if (template->data && !template->size) {
        parallel_job_note(self->parallel, "%s: %s is empty, and is passed over", self->inputs->name, name);
        buffer_free(template);
    }
    return true;
}

static bool take_files(job *self, sluice_error *error) {
    return take_file(self, "additional_chat_templates/default.jinja", SECTION_CHAT_TEMPLATE, error) &&
           take_file(self, "chat_template.jinja", SECTION_CHAT_TEMPLATE, error) &&
           take_file(self, "additional_chat_templates/tool_use.jinja", SECTION_TOOL_TEMPLATE, error);
}

/* ---- Templates in JSON: one string, an object of them, or a list of {"name", "template"} ---- */

/* NULL if there is none. A lone template counts as "default". */
static const json_t *template_named(const json_t *templates, const char *wanted) {
    if (json_is_object(templates))
        return json_member(templates, wanted);
    if (!json_is_array(templates))
        return strcmp(wanted, "default") == 0 ? templates : NULL;
    const json_t *found = NULL;
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *name = json_string_value(json_member(entry, "name"));
        if (name && strcmp(name, wanted) == 0)
            found = json_member(entry, "template");
    }
    return found;
}

/* Takes `value`, which may be NULL, unless there is a template already. */
static bool take_value(job *self, const char *file, const json_t *value, section_kind kind,
                       sluice_error *error) {
    byte_buffer *template = &self->sections[kind];
    if (template->size || !value)
        return true;
    if (!json_is_string(value))
        return fail(error, SLUICE_E_FORMAT, "%s: %s: chat_template is not text", self->inputs->name, file);
    buffer_append(template, json_string_value(value), json_string_length(value));
    return !template->failed || fail_memory(error);
}

static bool take_values(job *self, const char *file, const json_t *templates, sluice_error *error) {
    const json_t *usual = template_named(templates, "default");
    if (!usual && !self->sections[SECTION_CHAT_TEMPLATE].size) {
        usual = json_member(json_array_get(templates, 0), "template");
        if (usual)
            parallel_job_note(self->parallel,
                              "%s: %s has no template named default, so its first serves as that",
                              self->inputs->name, file);
    }
    return take_value(self, file, usual, SECTION_CHAT_TEMPLATE, error) &&
           take_value(self, file, template_named(templates, "tool_use"), SECTION_TOOL_TEMPLATE, error);
}

/* Reads the file into `text` even if its templates are `overridden`. */
static bool take_json(job *self, const char *file, bool overridden, byte_buffer *text, sluice_error *error) {
    json_t *settings;
    if (!origin_read_json(self->inputs, file, MAX_CONFIG_BYTES, text, &settings, error))
        return false;
    bool ok = overridden || take_values(self, file, json_member(settings, "chat_template"), error);
    json_decref(settings);
    return ok;
}

/* ---- The whole ---- */

static void tidy(byte_buffer *template) {
    if (template->size)
        text_use_unix_line_ends(template);
    else
        buffer_free(template);
}

bool templates_gather(job *self, sluice_error *error) {
    byte_buffer *usual = &self->sections[SECTION_CHAT_TEMPLATE],
                *for_tools = &self->sections[SECTION_TOOL_TEMPLATE];
    if (!take_files(self, error))
        return false;
    /* As in transformers, a default in a file hides all the templates in JSON, the one for tools too. */
    bool overridden = usual->size > 0;
    byte_buffer wrapper = {0};
    bool ok = take_json(self, "chat_template.json", overridden, &wrapper, error) &&
              take_json(self, "tokenizer_config.json", overridden, &self->sections[SECTION_TOKENIZER_CONFIG],
                        error);
    buffer_free(&wrapper);
    tidy(usual);
    tidy(for_tools);
    if (ok && for_tools->size && !usual->size) {
        parallel_job_note(self->parallel, "%s has no template named default, so tool_use serves as that",
                          self->inputs->name);
        *usual = *for_tools;
        *for_tools = (byte_buffer){0};
    }
    return ok;
}
