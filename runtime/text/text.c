/* Opening a container's text side, and the calls on tokens. */
#include "runtime/text/text.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "container/container.h"

#define MAX_CONFIG_BYTES (16 * MIB)

static bool parse_document(marked_text source, const char *name, json_t **document, sluice_error *error) {
    *document = NULL;
    if (!source.bytes)
        return true;
    *document = json_parse(source.bytes, source.size, name, 0, error);
    return *document && (json_is_object(*document) || fail(error, SLUICE_E_FORMAT, "%s is no object", name));
}

/* Keeps only the special tokens that templates use, such as "bos_token", since the config can be large. */
static bool keep_special_tokens(sluice_text *text, json_t *config, sluice_error *error) {
    text->special_tokens = json_object();
    bool ok = text->special_tokens;
    for (void *entry = json_object_iter(config); ok && entry; entry = json_object_iter_next(config, entry)) {
        const char *key = json_object_iter_key(entry), *token = tokenizer_config_token(config, key);
        if (token && string_ends_with(key, "_token"))
            ok = json_object_set_new(text->special_tokens, key, json_string(token)) == 0;
    }
    return ok || fail_memory(error);
}

static bool read_tokenizer(sluice_text *text, const text_sources *sources, sluice_error *error) {
    json_t *config;
    bool ok = parse_document(sources->tokenizer_config, "tokenizer_config.json", &config, error) &&
              keep_special_tokens(text, config, error);
    if (ok && sources->tokenizer.bytes) {
        text->tokenizer = tokenizer_load(sources->tokenizer.bytes, sources->tokenizer.size, config, error);
        ok = text->info.has_tokenizer = text->tokenizer;
        text->info.vocabulary = ok ? tokenizer_size(text->tokenizer) : 0;
    }
    json_decref(config);
    return ok;
}

bool text_is_stop_id(const sluice_text *text, int32_t id) {
    for (size_t i = 0; i < text->stop_ids.count; i++)
        if (text->stop_ids.ids[i] == id)
            return true;
    return false;
}

static void add_stop_id(sluice_text *text, int32_t id) {
    if (id != NO_TOKEN && !text_is_stop_id(text, id))
        id_list_append(&text->stop_ids, id);
}

static bool read_stop_ids(sluice_text *text, const json_t *generation, sluice_error *error) {
    json_t *listed = NULL;
    if (!json_get_array(generation, "eos_token_id", &listed, error))
        return false;
    if (json_array_size(listed) > MAX_STOPS)
        return fail(error, SLUICE_E_LIMIT, "there are more than %d stop ids", MAX_STOPS);
    for (size_t i = 0; i < json_array_size(listed); i++) {
        int64_t id;
        if (!json_as_integer(json_array_get(listed, i), &id) || id < NO_TOKEN || id > INT32_MAX)
            return fail(error, SLUICE_E_FORMAT, "\"eos_token_id\" holds something other than token ids");
        add_stop_id(text, (int32_t)id);
    }
    const char *end = tokenizer_config_token(text->special_tokens, "eos_token");
    if (end && text->tokenizer)
        add_stop_id(text, tokenizer_find(text->tokenizer, end));
    text->info.stop_ids = text->stop_ids.ids;
    text->info.stop_id_count = text->stop_ids.count;
    return !text->stop_ids.failed || fail_memory(error);
}

static bool read_sampling(sluice_sampling *sampling, const json_t *generation, sluice_error *error) {
    /* These defaults apply only if the publisher sets no temperature. Otherwise, a filter left out is off. */
    static const sluice_sampling moderate = {.temperature = 0.7f, .top_k = 40, .top_p = 0.95f};
    *sampling = json_member(generation, "temperature") ? (sluice_sampling){0} : moderate;
    bool samples = true;
    int64_t top_k = sampling->top_k;
    bool ok = json_get_bool(generation, "do_sample", &samples, error) &&
              json_get_float(generation, "temperature", &sampling->temperature, error) &&
              json_get_integer(generation, "top_k", -1, UINT32_MAX, &top_k, error) &&
              json_get_float(generation, "top_p", &sampling->top_p, error) &&
              json_get_float(generation, "min_p", &sampling->min_p, error) &&
              json_get_float(generation, "repetition_penalty", &sampling->repetition_penalty, error);
    sampling->top_k = top_k < 0 ? 0 : (uint32_t)top_k;
    if (!samples)
        sampling->temperature = 0;
    return ok;
}

static bool read_generation(sluice_text *text, marked_text source, sluice_error *error) {
    json_t *generation;
    bool ok =
        parse_document(source, "generation_config.json", &generation, error) &&
        ((read_stop_ids(text, generation, error) && read_sampling(&text->info.sampling, generation, error)) ||
         fail_in(error, "generation_config.json"));
    json_decref(generation);
    return ok;
}

/* A template that does not compile fails only the calls that need it, so that it can be replaced. */
static bool read_template(sluice_text *text, marked_text source, sluice_error *error) {
    text->info.has_template = source.bytes;
    if (!source.bytes || sluice_text_set_template(text, source.bytes, source.size, &text->template_error))
        return true;
    return text->template_error.status != SLUICE_E_MEMORY || fail_memory(error);
}

static bool read_tool_template(sluice_text *text, marked_text source, sluice_error *error) {
    text->has_tool_template = source.bytes;
    if (!source.bytes)
        return true;
    text->tool_template = chat_template_new(source, text->special_tokens, &text->tool_template_error);
    return text->tool_template || text->tool_template_error.status != SLUICE_E_MEMORY || fail_memory(error);
}

static sluice_text *load(const char *path, const text_sources *sources, sluice_error *error) {
    sluice_text *text = calloc(1, sizeof *text);
    if (text)
        text->path = string_copy(path);
    if (((text && text->path) || fail_memory(error)) && read_tokenizer(text, sources, error) &&
        read_generation(text, sources->generation, error) &&
        read_template(text, sources->chat_template, error) &&
        read_tool_template(text, sources->tool_template, error))
        return text;
    sluice_text_close(text);
    return NULL;
}

sluice_text *text_load(const char *path, const text_sources *sources, sluice_error *error) {
    sluice_text *text = load(path, sources, error);
    if (!text)
        error_prefix(error, "%s", path);
    return text;
}

#define SOURCE(file) ((marked_text){(file).bytes, NULL, (file).size})

bool sluice_text_check(const sluice_text_files *files, const sluice_monitor *monitor, sluice_error *error) {
    text_sources sources = {.tokenizer = SOURCE(files->tokenizer),
                            .tokenizer_config = SOURCE(files->tokenizer_config),
                            .chat_template = SOURCE(files->chat_template),
                            .generation = SOURCE(files->generation)};
    sluice_text *text = load("", &sources, error);
    if (!text)
        return false;
    sluice_error problem;
    if (text->info.has_template && !text->template)
        note(monitor, "warning: %s; runs will need --template or --raw", text->template_error.message);
    if (!sluice_sampling_check(&text->info.sampling, 1, &problem))
        note(monitor, "warning: generation_config.json: %s; runs will need the option that overrides it",
             problem.message);
    sluice_text_close(text);
    return true;
}

sluice_text *sluice_text_open(const char *path, sluice_error *error) {
    container *file = container_open(path, error);
    text_sources sources = {0};
    const struct {
        section_kind kind;
        uint64_t limit;
        marked_text *source;
    } sections[] = {
        {SECTION_TOKENIZER, MAX_SECTION_BYTES, &sources.tokenizer},
        {SECTION_TOKENIZER_CONFIG, MAX_CONFIG_BYTES, &sources.tokenizer_config},
        {SECTION_CHAT_TEMPLATE, MAX_CONFIG_BYTES, &sources.chat_template},
        {SECTION_TOOL_TEMPLATE, MAX_CONFIG_BYTES, &sources.tool_template},
        {SECTION_GENERATION, MAX_CONFIG_BYTES, &sources.generation},
    };
    bool ok = file;
    for (size_t i = 0; ok && i < COUNT_OF(sections); i++) {
        marked_text *source = sections[i].source;
        if (container_has_section(file, sections[i].kind)) {
            source->bytes =
                container_section(file, sections[i].kind, sections[i].limit, &source->size, error);
            ok = source->bytes;
        }
    }
    container_close(file);
    sluice_text *text = ok ? text_load(path, &sources, error) : NULL;
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        free((char *)sections[i].source->bytes);
    return text;
}

void sluice_text_close(sluice_text *text) {
    if (!text)
        return;
    tokenizer_free(text->tokenizer);
    chat_template_free(text->template);
    chat_template_free(text->tool_template);
    json_decref(text->special_tokens);
    free(text->stop_ids.ids);
    free(text->path);
    free(text);
}

void sluice_text_free(void *result) {
    free(result);
}

const sluice_text_info *sluice_text_describe(const sluice_text *text) {
    return &text->info;
}

/* ---- Tokens ---- */

bool text_require_tokenizer(const sluice_text *text, sluice_error *error) {
    return text->tokenizer ||
           fail(error, SLUICE_E_UNSUPPORTED,
                "%s has no tokenizer; give token ids, or convert a checkpoint that has a tokenizer.json",
                text->path);
}

bool text_encode(const sluice_text *text, marked_text string, bool with_start, int32_t **ids, size_t *count,
                 sluice_error *error) {
    id_list list = {0};
    bool ok = text_require_tokenizer(text, error);
    if (ok && with_start)
        tokenizer_start(text->tokenizer, &list);
    ok = ok && tokenizer_encode(text->tokenizer, string, &list, error);
    if (!ok)
        free(list.ids);
    *ids = ok ? list.ids : NULL;
    *count = ok ? list.count : 0;
    return ok;
}

bool text_hand_over(byte_buffer *buffer, char **string, size_t *size, sluice_error *error) {
    if (size)
        *size = buffer->failed ? 0 : buffer->size;
    *string = buffer_take(buffer);
    return *string || fail_memory(error);
}

bool sluice_encode(const sluice_text *text, const char *string, size_t size, unsigned flags, int32_t **ids,
                   size_t *count, sluice_error *error) {
    *ids = NULL;
    size_t valid = utf8_valid_prefix(string, size);
    if (valid < size)
        return fail(error, SLUICE_E_ARGUMENT, "the text is not UTF-8 at byte %zu; save it as UTF-8", valid);
    marked_buffer input = {0};
    marked_append_as(&input, string, size, flags & SLUICE_ENCODE_PLAIN);
    bool ok = (!marked_failed(&input) || fail_memory(error)) &&
              text_encode(text, marked_view(&input), flags & SLUICE_ENCODE_START, ids, count, error);
    marked_free(&input);
    return ok;
}

bool sluice_decode(const sluice_text *text, const int32_t *ids, size_t count, char **string, size_t *size,
                   sluice_error *error) {
    *string = NULL;
    if (!text_require_tokenizer(text, error))
        return false;
    byte_buffer decoded = {0};
    tokenizer_decode(text->tokenizer, ids, count, &decoded);
    return text_hand_over(&decoded, string, size, error);
}

const char *sluice_token_bytes(const sluice_text *text, int32_t id, size_t *size) {
    marked_text token = text->tokenizer ? tokenizer_bytes(text->tokenizer, id) : marked_trusted("");
    *size = token.size;
    return token.bytes;
}
