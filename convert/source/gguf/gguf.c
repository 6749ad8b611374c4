#include "convert/source/gguf/gguf.h"

#include <stdlib.h>
#include <string.h>

/* ---- Files ---- */

#define PART_ENDING "-%05u-of-%05u.gguf"

static bool read_part(origin *from, const char *name, gguf_header *header, stored_list *tensors,
                      sluice_error *error) {
    const origin_file *file;
    if (!origin_open(from, name, &file, error))
        return false;
    if (!file)
        return fail(error, SLUICE_E_NOT_FOUND, "%s: %s is missing; finish the download and try again",
                    from->root, name);
    return gguf_read_header(file, header, tensors, error) &&
           parallel_job_advance(from->parallel, header->bytes.size, error);
}

/* Parts count from 0 in the metadata, and from 1 in their names. */
typedef struct {
    int64_t number, count;
} part_place;

static bool find_place(const gguf_header *header, part_place *place, sluice_error *error) {
    *place = (part_place){0, 1};
    return json_get_integer(header->metadata, "split.no", 0, MAX_SHARDS - 1, &place->number, error) &&
           json_get_integer(header->metadata, "split.count", 0, MAX_SHARDS, &place->count, error);
}

/* The first part has the model's metadata, so its header is the one to keep. */
static bool add_part(gguf_model *model, origin *from, int stem, part_place wanted, sluice_error *error) {
    char *name = string_format("%.*s" PART_ENDING, stem, from->gguf_name, (unsigned)wanted.number + 1,
                               (unsigned)wanted.count);
    gguf_header header = {0};
    part_place place;
    bool ok = (name || fail_memory(error)) && read_part(from, name, &header, &model->tensors, error) &&
              ((find_place(&header, &place, NULL) && place.number == wanted.number &&
                place.count == wanted.count) ||
               fail(error, SLUICE_E_FORMAT, "%s: %s is not the part that its name says; download it again",
                    from->root, name));
    gguf_header_free(wanted.number == 0 ? &model->header : &header);
    if (wanted.number == 0)
        model->header = header;
    free(name);
    return ok;
}

static bool add_other_parts(gguf_model *model, origin *from, sluice_error *error) {
    part_place given;
    if (!find_place(&model->header, &given, error))
        return fail_in(error, "%s", from->name);
    if (given.count <= 1)
        return true;
    char ending[32];
    snprintf(ending, sizeof ending, PART_ENDING, (unsigned)given.number + 1, (unsigned)given.count);
    if (!string_ends_with(from->gguf_name, ending))
        return fail(error, SLUICE_E_FORMAT,
                    "%s is one of %d parts, and the others are found by its name, which must end in %s",
                    from->name, (int)given.count, ending);
    int stem = (int)(strlen(from->gguf_name) - strlen(ending));
    for (part_place place = {0, given.count}; place.number < place.count; place.number++)
        if (place.number != given.number && !add_part(model, from, stem, place, error))
            return false;
    return true;
}

static bool load(gguf_model *model, origin *from, sluice_error *error) {
    parallel_job_begin_stage(from->parallel, "reading headers", 0, 0);
    if (!read_part(from, from->gguf_name, &model->header, &model->tensors, error) ||
        !add_other_parts(model, from, error) || !stored_list_sort(&model->tensors, error))
        return false;
    model->architecture = gguf_find_architecture(model, error);
    return model->architecture || fail_in(error, "%s", from->name);
}

gguf_model *gguf_open(origin *from, sluice_error *error) {
    gguf_model *model = calloc(1, sizeof *model);
    if (model ? load(model, from, error) : fail_memory(error))
        return model;
    gguf_close(model);
    return NULL;
}

void gguf_close(gguf_model *model) {
    if (!model)
        return;
    gguf_header_free(&model->header);
    stored_list_free(&model->tensors);
    free(model);
}

/* ---- Settings ---- */

static json_t *value_under(const gguf_model *model, const char *prefix, const char *key) {
    char whole[MAX_GGUF_NAME + 1];
    snprintf(whole, sizeof whole, "%s.%s", prefix, key);
    return json_member(model->header.metadata, whole);
}

json_t *gguf_setting(const gguf_model *model, const char *key) {
    return value_under(model, model->architecture->name, key);
}

bool put_setting(json_t *settings, const char *key, json_t *value, sluice_error *error) {
    return json_object_set_new(settings, key, value) == 0 || fail_memory(error);
}

bool gguf_copy_settings(const gguf_model *model, const char *prefix, const gguf_alias *aliases,
                        json_t *settings, sluice_error *error) {
    for (const gguf_alias *alias = aliases; alias->key; alias++) {
        json_t *value = value_under(model, prefix, alias->key);
        if (value && !put_setting(settings, alias->setting, json_incref(value), error))
            return false;
    }
    return true;
}

/* ---- A checkpoint's text files ---- */

static const struct {
    const char *name;
    gguf_file_maker *make; /* NULL for a copy of one string */
    const char *key;
} FILES[] = {
    {"config.json", .make = gguf_make_config},
    {"tokenizer.json", .make = gguf_make_tokenizer},
    {"tokenizer_config.json", .make = gguf_make_tokenizer_config},
    {"generation_config.json", .make = gguf_make_generation},
    {"chat_template.jinja", .key = "tokenizer.chat_template"},
    {"additional_chat_templates/tool_use.jinja", .key = "tokenizer.chat_template.tool_use"},
};

static bool copy_string(const gguf_model *model, const char *key, byte_buffer *text, sluice_error *error) {
    const char *string = NULL;
    if (!json_get_string(model->header.metadata, key, &string, error))
        return false;
    if (string)
        buffer_append_text(text, string);
    return true;
}

bool gguf_make_file(const gguf_model *model, const char *name, byte_buffer *text, sluice_error *error) {
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        if (strcmp(name, FILES[i].name) == 0)
            return (FILES[i].make ? FILES[i].make(model, text, error)
                                  : copy_string(model, FILES[i].key, text, error)) &&
                   (!text->failed || fail_memory(error));
    return true;
}
