/* What is behind a sluice_text. */
#ifndef RUNTIME_TEXT_TEXT_H
#define RUNTIME_TEXT_TEXT_H

#include <stdatomic.h>

#include "runtime/text/chat.h"
#include "runtime/text/tokenizer/tokenizer.h"

enum { MAX_STOPS = 256, MAX_STOP_STRING_BYTES = 1024 };

struct sluice_text {
    char *path;
    sluice_text_info info;
    tokenizer *tokenizer;   /* or NULL */
    json_t *special_tokens; /* tokenizer_config.json's special tokens, by name */
    id_list stop_ids;
    _Atomic(struct token_trie *) trie; /* NULL until a grammar needs it */
    chat_template *template;           /* or NULL */
    sluice_error template_error;       /* why the container's template cannot be used */

    /* The same for the template that takes its place in a chat with tools. */
    bool has_tool_template;
    chat_template *tool_template;
    sluice_error tool_template_error;

    uint64_t call_limit;                      /* of the memory that one call may take */
    uint64_t tokenizer_bytes, template_bytes; /* that are held; the first counts the special tokens too */
    uint32_t model_vocabulary, model_context; /* 0 without a container */
};

static inline allowance text_allowance(const sluice_text *text) {
    return (allowance){.limit = text->call_limit};
}

/* The documents of a checkpoint. Those that it lacks have NULL bytes. */
typedef struct {
    marked_text tokenizer, tokenizer_config, chat_template, generation, tool_template;
} text_sources;

/* `path` is only for messages. */
sluice_text *text_load(const char *path, const text_sources *sources, sluice_error *error);

/* What the template holds stays taken from `memory`. */
bool text_set_template(sluice_text *text, marked_text source, allowance *memory, sluice_error *error);

/* Some templates write today's date. With the clock stopped, a chat gives the same tokens on any day. */
void text_stop_clock(sluice_text *text, bool stopped);

/* What a model's budget sets aside for a text, and this one leaves unused. */
uint64_t text_spare_bytes(const sluice_text *text);

bool text_is_stop_id(const sluice_text *text, int32_t id);
bool text_require_tokenizer(const sluice_text *text, sluice_error *error);

/* The caller frees `*ids`. */
bool text_encode(const sluice_text *text, marked_text string, bool with_start, int32_t **ids, size_t *count,
                 allowance *memory, sluice_error *error);
/* Hands the buffer's contents over. `size` may be NULL. */
bool text_hand_over(byte_buffer *buffer, char **string, size_t *size, sluice_error *error);

#endif
