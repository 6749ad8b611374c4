/* tiktoken.model: a line for each token, with its bytes in base64 and its rank. */
#include "runtime/text/tokenizer/pipeline.h"

/* The file has no split rule and no special tokens. These are Kimi's, the one family that ships it. */
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LEADER "[^\\r\\n\\p{L}\\p{N}]?"
#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
#define KIMI_SPLIT                                                                                           \
    "[\\p{Han}]+|" LEADER UPPER "*" LOWER "+" CONTRACTION "|" LEADER UPPER "+" LOWER "*" CONTRACTION         \
    "|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

enum { RESERVED_TOKENS = 256 };

/* Decodes up to the first byte that is no base64 digit, and returns its place. */
static size_t decode_base64(marked_text text, byte_buffer *out) {
    static const char digits[64] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    size_t at = 0;
    uint32_t bits = 0, bit_count = 0;
    for (const char *digit; at < text.size && (digit = memchr(digits, text.bytes[at], sizeof digits)); at++) {
        bits = bits << 6 | (uint32_t)(digit - digits);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            buffer_append_byte(out, (char)(bits >> bit_count));
        }
    }
    return at;
}

static size_t skip_any(marked_text text, size_t at, const char *bytes) {
    while (at < text.size && text.bytes[at] && strchr(bytes, text.bytes[at]))
        at++;
    return at;
}

static bool read_line(vocabulary *tokens, marked_text line, byte_buffer *token, sluice_error *error) {
    if (skip_any(line, 0, " \t\r") == line.size)
        return true;
    buffer_truncate(token, 0);
    size_t start = skip_any(line, decode_base64(line, token), "= \t");
    size_t end = skip_any(line, start, "0123456789");
    if (token->failed)
        return fail_memory(error);
    if (token->size == 0 || end == start || end - start > 9 || skip_any(line, end, " \t\r") < line.size)
        return fail(error, SLUICE_E_FORMAT, "expected a token in base64 and its rank");
    int64_t rank = 0;
    for (size_t i = start; i < end; i++)
        rank = 10 * rank + line.bytes[i] - '0';
    return vocabulary_add(tokens, rank, token->data, token->size, error);
}

static bool read_lines(vocabulary *tokens, marked_text file, sluice_error *error) {
    size_t line_count = 1;
    for (size_t i = 0; i < file.size; i++)
        line_count += file.bytes[i] == '\n';
    if (!allowance_take(tokens->memory, file.size, error)) /* one token may be as long as that */
        return false;
    byte_buffer token = {0};
    bool ok = vocabulary_prepare(tokens, line_count, error);
    for (size_t start = 0, end, line = 1; ok && start < file.size; start = end + 1, line++) {
        end = min_u64(marked_find(file, start, marked_trusted("\n")), file.size);
        ok = read_line(tokens, marked_slice(file, start, end), &token, error) ||
             fail_in(error, "line %zu", line);
    }
    buffer_free(&token);
    allowance_give(tokens->memory, file.size);
    return ok;
}

/* The ids after the file's are special. Those that the config does not name get a name from their id. */
static bool add_reserved_tokens(tokenizer *self, const json_t *config, sluice_error *error) {
    const json_t *named = json_member(config, "added_tokens_decoder");
    bool ok = true;
    for (uint32_t id = tokenizer_size(self), end = id + RESERVED_TOKENS; ok && id < end; id++) {
        char key[16], content[40];
        snprintf(key, sizeof key, "%u", id);
        snprintf(content, sizeof content, "<|reserved_token_%u|>", id);
        if (json_member(named, key))
            continue;
        json_t *entry = json_pack("{sssb}", "content", content, "special", true);
        ok = entry ? load_added_token(self, id, entry, error) : fail_memory(error);
        json_decref(entry);
    }
    return ok;
}

bool load_tiktoken(tokenizer *self, const char *data, size_t size, const json_t *config,
                   sluice_error *error) {
    bpe_model *model = &self->model;
    model->byte_level = model->ignore_merges = model->ranked_by_id = true;
    if (!read_lines(&model->tokens, (marked_text){data, NULL, size}, error) || !bpe_prepare(model, 0, error))
        return false;
    for (int byte = 0; byte < 256; byte++)
        if (model->byte_ids[byte] == NO_TOKEN)
            return fail(error, SLUICE_E_FORMAT, "byte %d has no token, so the file may be cut short", byte);
    return steps_add_split(&self->splitters, KIMI_SPLIT, error) && add_reserved_tokens(self, config, error);
}
