/* Text to token ids and back, with the results of Hugging Face tokenizers. Once loaded, a tokenizer never
 * changes, and any number of threads may use it. */
#ifndef RUNTIME_TEXT_TOKENIZER_TOKENIZER_H
#define RUNTIME_TEXT_TOKENIZER_TOKENIZER_H

#include "base/checked.h"
#include "base/json.h"
#include "runtime/text/marked.h"

#define MAX_TOKENIZER_TEXT_BYTES (64 * MIB)
#define NO_TOKEN (-1)

typedef struct tokenizer tokenizer;

/* Starts as {0}, and fails as a byte_buffer does. The owner frees `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
    bool failed;
} id_list;

static inline void id_list_append(id_list *list, int32_t id) {
    if (list->count < list->capacity || ARRAY_RESERVE(list->ids, list->capacity, list->count + 1))
        list->ids[list->count++] = id;
    else
        list->failed = true;
}

/* `data` is a tokenizer.json or a tiktoken.model, and `config` its tokenizer_config.json or NULL. What the
 * tokenizer holds stays taken from `memory`. */
tokenizer *tokenizer_load(const char *data, size_t size, const json_t *config, allowance *memory,
                          sluice_error *error);
void tokenizer_free(tokenizer *self);

/* One more than the highest id. */
uint32_t tokenizer_size(const tokenizer *self);
/* The id of the token that is spelled so, or NO_TOKEN. */
int32_t tokenizer_find(const tokenizer *self, const char *spelling);
/* The id of one added token after another, and NO_TOKEN after the last. */
int32_t tokenizer_added(const tokenizer *self, size_t index, bool *is_special);
/* The size of the added token that the text begins with, or 0. */
size_t tokenizer_added_prefix(const tokenizer *self, marked_text text);
/* The spelling of "bos_token", say, in a tokenizer_config.json, or NULL. */
const char *tokenizer_config_token(const json_t *config, const char *key);

/* Appends the tokens that a sequence starts with, if the model has any. */
void tokenizer_start(const tokenizer *self, id_list *ids);
/* Appends the ids of valid UTF-8. Untrusted bytes are never part of an added token, unless that is mere
 * white space. */
bool tokenizer_encode(const tokenizer *self, marked_text text, id_list *ids, allowance *memory,
                      sluice_error *error);

/* Empty for an unknown id. */
marked_text tokenizer_bytes(const tokenizer *self, int32_t id);
/* Appends the text of a whole sequence, as valid UTF-8. */
void tokenizer_decode(const tokenizer *self, const int32_t *ids, size_t count, byte_buffer *text);

#endif
