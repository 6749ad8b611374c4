/* Loading and freeing a tokenizer, applying tokenizer_config.json, and decoding. */
#include <stdlib.h>

#include "base/utf8.h"
#include "runtime/text/tokenizer/pipeline.h"

/* Its entry, again while the entries are sorted, and the least allocation. */
enum { ADDED_TOKEN_OVERHEAD = 2 * sizeof(added_token) + 32 };

const char *tokenizer_config_token(const json_t *config, const char *key) {
    const json_t *token = json_member(config, key);
    return json_string_value(json_is_object(token) ? json_member(token, "content") : token);
}

bool load_added_token(tokenizer *self, int64_t id, const json_t *entry, sluice_error *error) {
    const char *content = "";
    added_token token = {.id = (int32_t)id};
    if (!json_require(entry, "content", error) || !json_get_string(entry, "content", &content, error) ||
        !json_get_bool(entry, "special", &token.is_special, error))
        return false;
    bool normalized = !token.is_special;
    if (!json_get_bool(entry, "normalized", &normalized, error) ||
        !json_get_bool(entry, "single_word", &token.single_word, error) ||
        !json_get_bool(entry, "lstrip", &token.strip_left, error) ||
        !json_get_bool(entry, "rstrip", &token.strip_right, error) ||
        !vocabulary_set_bytes(&self->model.tokens, id, content, strlen(content), error))
        return false;

    allowance *memory = self->model.tokens.memory;
    token.spelling = marked_trusted(content);
    marked_buffer spelling = {0};
    allowance passing = {.limit = allowance_left(memory)};
    bool ok = (!normalized || tokenizer_normalize(self, &token.spelling, &spelling, &passing, error)) &&
              allowance_take(memory, ADDED_TOKEN_OVERHEAD + token.spelling.size, error) &&
              added_insert(normalized ? &self->normalized_added : &self->raw_added, token, error);
    marked_free(&spelling);
    return ok;
}

/* transformers also takes the added tokens that only tokenizer_config.json lists. */
static bool load_config_tokens(tokenizer *self, const json_t *config, sluice_error *error) {
    json_t *listed = NULL, *entry;
    if (!json_get_object(config, "added_tokens_decoder", &listed, error))
        return false;
    const char *key;
    json_object_foreach(listed, key, entry) {
        char *end;
        long long id = strtoll(key, &end, 10);
        if (end == key || *end || id < 0 || id >= MAX_TOKEN_IDS)
            return fail(error, SLUICE_E_FORMAT, "\"%.40s\" in added_tokens_decoder is not a token id", key);
        if (tokenizer_bytes(self, (int32_t)id).size == 0 && !load_added_token(self, id, entry, error))
            return false;
    }
    return true;
}

static bool apply_config(tokenizer *self, const json_t *config, sluice_error *error) {
    bool adds_start = false;
    if (!load_config_tokens(self, config, error) ||
        !json_get_bool(config, "add_bos_token", &adds_start, error))
        return fail_in(error, "tokenizer_config.json");
    const char *start = tokenizer_config_token(config, "bos_token");
    int32_t id = adds_start && start ? tokenizer_find(self, start) : NO_TOKEN;
    if (id != NO_TOKEN && self->start_ids.count == 0)
        id_list_append(&self->start_ids, id);
    return !self->start_ids.failed || fail_memory(error);
}

/* Only the start ids need checking: all others that encoding gives come from the vocabulary. */
static bool check_start_ids(const tokenizer *self, sluice_error *error) {
    for (size_t i = 0; i < self->start_ids.count; i++)
        if (tokenizer_bytes(self, self->start_ids.ids[i]).size == 0)
            return fail(error, SLUICE_E_FORMAT,
                        "tokenizer.json: the start token, %d, is not in the vocabulary",
                        (int)self->start_ids.ids[i]);
    return true;
}

static bool load(tokenizer *self, const char *data, size_t size, const json_t *config, sluice_error *error) {
    marked_text file = {data, NULL, size}, byte_order_mark = marked_trusted("\xEF\xBB\xBF");
    if (marked_starts_with(file, byte_order_mark))
        file = marked_slice(file, byte_order_mark.size, size);
    self->model.unknown = NO_TOKEN;
    if (memchr(file.bytes, '{', file.size)) {
        if (!load_tokenizer_json(self, file.bytes, file.size, error))
            return fail_in(error, "tokenizer.json");
    } else if (!load_tiktoken(self, file.bytes, file.size, config, error)) {
        return fail_in(error, "tiktoken.model");
    }
    if (config && !apply_config(self, config, error))
        return false;
    added_sort(&self->raw_added);
    added_sort(&self->normalized_added);
    return check_start_ids(self, error);
}

tokenizer *tokenizer_load(const char *data, size_t size, const json_t *config, allowance *memory,
                          sluice_error *error) {
    tokenizer *self = calloc(1, sizeof *self);
    if (!self)
        return no_memory(error);
    self->model.tokens.memory = memory;
    bool ok = load(self, data, size, config, error);
    self->model.tokens.memory = NULL;
    if (ok)
        return self;
    tokenizer_free(self);
    return NULL;
}

void tokenizer_free(tokenizer *self) {
    if (!self)
        return;
    added_free(&self->raw_added);
    added_free(&self->normalized_added);
    for (size_t i = 0; i < self->splitters.count; i++)
        pcre2_code_free(self->splitters.items[i].pattern);
    bpe_free(&self->model);
    free(self->start_ids.ids);
    free(self);
}

uint32_t tokenizer_size(const tokenizer *self) {
    return (uint32_t)self->model.tokens.id_count;
}

int32_t tokenizer_find(const tokenizer *self, const char *spelling) {
    const added_set *sets[] = {&self->raw_added, &self->normalized_added};
    for (size_t s = 0; s < COUNT_OF(sets); s++)
        for (size_t i = 0; i < sets[s]->count; i++)
            if (marked_is(tokenizer_bytes(self, sets[s]->tokens[i].id), spelling))
                return sets[s]->tokens[i].id;
    return vocabulary_find(&self->model.tokens, spelling, strlen(spelling));
}

int32_t tokenizer_added(const tokenizer *self, size_t index, bool *is_special) {
    const added_set *set = index < self->raw_added.count ? &self->raw_added : &self->normalized_added;
    index -= set == &self->raw_added ? 0 : self->raw_added.count;
    if (index >= set->count)
        return NO_TOKEN;
    *is_special = set->tokens[index].is_special;
    return set->tokens[index].id;
}

size_t tokenizer_added_prefix(const tokenizer *self, marked_text text) {
    const added_set *sets[] = {&self->raw_added, &self->normalized_added};
    for (size_t s = 0; s < COUNT_OF(sets); s++) {
        const added_token *token = sets[s]->count ? added_at(sets[s], text, 0) : NULL;
        if (token && marked_equal(token->spelling, tokenizer_bytes(self, token->id)))
            return token->spelling.size;
    }
    return 0;
}

void tokenizer_start(const tokenizer *self, id_list *ids) {
    for (size_t i = 0; i < self->start_ids.count; i++)
        id_list_append(ids, self->start_ids.ids[i]);
}

marked_text tokenizer_bytes(const tokenizer *self, int32_t id) {
    return vocabulary_bytes(&self->model.tokens, id);
}

void tokenizer_decode(const tokenizer *self, const int32_t *ids, size_t count, byte_buffer *text) {
    byte_buffer raw = {0};
    for (size_t i = 0; i < count; i++) {
        marked_text token = tokenizer_bytes(self, ids[i]);
        buffer_append(&raw, token.bytes, token.size);
    }
    size_t skipped = self->strips_first_space && buffer_text(&raw)[0] == ' ';
    utf8_append_repaired(text, buffer_text(&raw) + skipped, raw.size - skipped);
    text->failed |= raw.failed;
    buffer_free(&raw);
}
