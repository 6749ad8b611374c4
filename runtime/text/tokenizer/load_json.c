/* tokenizer.json. Its two long lists, the vocabulary and the merges, are scanned straight into the model's
 * tables. Jansson parses the little that is left. */
#include "runtime/text/scan.h"
#include "runtime/text/tokenizer/pipeline.h"
#include "runtime/text/unicode.h"

#define MAX_SETTINGS_BYTES (16 * MIB)

typedef struct {
    tokenizer *tokenizer;
    const char *data;
    byte_buffer rest;   /* the document, with null in place of the two lists */
    const char *copied; /* into `rest` up to here */
    scanner vocab, merges;
    size_t token_count, merge_count;
    byte_buffer first, second; /* strings just scanned */
    allowance *memory;
    uint64_t passing_bytes; /* taken for the load alone */
    bool is_refused;        /* by `memory` */
    sluice_error *error;
} loader;

/* Turns what went wrong while scanning into an error. */
static bool check_scan(loader *self, const scanner *scan) {
    if (self->rest.failed || self->first.failed || self->second.failed)
        return fail_memory(self->error);
    return !scan->broken || fail(self->error, SLUICE_E_FORMAT, "the JSON is broken or cut short at byte %zu",
                                 (size_t)(scan->at - self->data));
}

/* ---- Setting the lists aside ---- */

/* Stops just past the limit, which find_lists reports. */
static void copy_settings(loader *self, const char *end) {
    uint64_t room = saturating_sub(MAX_SETTINGS_BYTES + 1, self->rest.size);
    size_t size = min_u64((uint64_t)(end - self->copied), room);
    if (allowance_take(self->memory, size, self->error))
        buffer_append(&self->rest, self->copied, size);
    else
        self->is_refused = true;
    self->passing_bytes += self->is_refused ? 0 : size;
}

static size_t set_aside(loader *self, scanner *scan, scanner *list) {
    *list = *scan;
    copy_settings(self, scan->at);
    buffer_append_text(&self->rest, "null");
    size_t count = scan_skip(scan);
    self->copied = scan->at;
    return count;
}

static void find_lists_in_model(loader *self, scanner *scan) {
    for (size_t i = 0; scan_item(scan, "{}", i); i++) {
        marked_text key = scan_key(scan, &self->first);
        if (marked_is(key, "vocab"))
            self->token_count = set_aside(self, scan, &self->vocab);
        else if (marked_is(key, "merges"))
            self->merge_count = set_aside(self, scan, &self->merges);
        else
            scan_skip(scan);
    }
}

static bool find_lists(loader *self, size_t size) {
    scanner scan = {self->data, self->data + size, false};
    for (size_t i = 0; scan_item(&scan, "{}", i); i++) {
        if (marked_is(scan_key(&scan, &self->first), "model"))
            find_lists_in_model(self, &scan);
        else
            scan_skip(&scan);
    }
    copy_settings(self, scan.end);
    return !self->is_refused && check_scan(self, &scan) &&
           (self->rest.size <= MAX_SETTINGS_BYTES ||
            fail(self->error, SLUICE_E_LIMIT, "its settings take over %d MiB",
                 (int)(MAX_SETTINGS_BYTES / MIB)));
}

/* ---- Spellings ---- */

/* GPT-2 spells the printable bytes as themselves, and the 68 others as U+0100 onwards. -1 for the rest. */
static int byte_spelled_as(uint32_t point) {
    if (point < 0x100)
        return (point > ' ' && point < 0x7F) || (point > 0xA0 && point != 0xAD) ? (int)point : -1;
    if (point <= 0x120)
        return (int)point - 0x100;
    if (point <= 0x142)
        return (int)point - 0x121 + 0x7F;
    return point == 0x143 ? 0xAD : -1;
}

/* Appends a token as the model sees it. False if it is not in the byte alphabet: no word contains it. */
static bool append_spelling(const bpe_model *model, marked_text token, byte_buffer *out) {
    if (!model->byte_level) {
        buffer_append(out, token.bytes, token.size);
        return true;
    }
    size_t size = out->size;
    char *bytes = buffer_extend(out, token.size);
    for (size_t at = 0; bytes && at < token.size; size++) {
        int byte = byte_spelled_as(unicode_next(token, &at));
        if (byte < 0)
            return false;
        *bytes++ = (char)byte;
    }
    buffer_truncate(out, size);
    return true;
}

/* Makes ▁ decode to a space, and <0x0A> to a newline. */
static bool decode_pieces(bpe_model *model, sluice_error *error) {
    marked_buffer decoded = {0};
    bool ok = true;
    for (int32_t id = 0; ok && (size_t)id < model->tokens.id_count; id++) {
        marked_text piece = vocabulary_bytes(&model->tokens, id);
        marked_truncate(&decoded, 0);
        normalize_replace(piece, SPACE_MARKER, " ", &decoded);
        if (marked_failed(&decoded))
            ok = fail_memory(error);
        else if (decoded.bytes.size != piece.size)
            ok = vocabulary_set_bytes(&model->tokens, id, decoded.bytes.data, decoded.bytes.size, error);
    }
    marked_free(&decoded);
    for (int byte = 0; ok && model->byte_fallback && byte < 256; byte++)
        if (model->byte_ids[byte] != NO_TOKEN)
            ok = vocabulary_set_bytes(&model->tokens, model->byte_ids[byte], &(char){(char)byte}, 1, error);
    return ok;
}

/* ---- The model ---- */

static bool read_vocabulary(loader *self, const char *unknown) {
    bpe_model *model = &self->tokenizer->model;
    scanner *scan = &self->vocab;
    for (size_t i = 0; scan_item(scan, "{}", i); i++) {
        marked_text token = scan_key(scan, &self->first);
        int64_t id = scan_index(scan);
        byte_buffer *spelling = &self->second;
        buffer_truncate(spelling, 0);
        bool is_reachable = append_spelling(model, token, spelling);
        if (!check_scan(self, scan))
            return false;
        if (is_reachable
                ? !vocabulary_add(&model->tokens, id, buffer_text(spelling), spelling->size, self->error)
                : !vocabulary_set_bytes(&model->tokens, id, token.bytes, token.size, self->error))
            return false;
        if (unknown && marked_is(token, unknown))
            model->unknown = (int32_t)id;
    }
    return check_scan(self, scan);
}

/* A merge is "left right" or ["left", "right"]. */
static void scan_merge(loader *self, marked_text *left, marked_text *right) {
    scanner *scan = &self->merges;
    size_t left_end, right_start;
    if (scan_peek(scan) == '[') {
        scan_expect(scan, '[');
        left_end = right_start = scan_text(scan, &self->first).size;
        scan_expect(scan, ',');
        scan_string(scan, &self->first);
        scan_expect(scan, ']');
    } else {
        marked_text both = scan_text(scan, &self->first);
        left_end = min_u64(marked_find(both, 0, marked_trusted(" ")), both.size);
        right_start = min_u64(left_end + 1, both.size);
    }
    *left = (marked_text){buffer_text(&self->first), NULL, left_end};
    *right = (marked_text){left->bytes + right_start, NULL, self->first.size - right_start};
}

static bool read_merges(loader *self) {
    bpe_model *model = &self->tokenizer->model;
    byte_buffer *joined = &self->second;
    for (size_t i = 0; scan_item(&self->merges, "[]", i); i++) {
        marked_text left, right;
        scan_merge(self, &left, &right);
        buffer_truncate(joined, 0);
        bool is_reachable = append_spelling(model, left, joined);
        size_t split = joined->size;
        is_reachable = is_reachable && append_spelling(model, right, joined);
        if (!check_scan(self, &self->merges))
            return false;
        if (!is_reachable)
            continue;
        const char *bytes = buffer_text(joined);
        int32_t left_id = vocabulary_find(&model->tokens, bytes, split);
        int32_t right_id = vocabulary_find(&model->tokens, bytes + split, joined->size - split);
        int32_t merged = vocabulary_find(&model->tokens, bytes, joined->size);
        if (left_id == NO_TOKEN || right_id == NO_TOKEN || merged == NO_TOKEN)
            return fail(self->error, SLUICE_E_FORMAT, "merge %zu, \"%.60s\", is not in the vocabulary", i + 1,
                        buffer_text(&self->first));
        bpe_add_merge(model, left_id, right_id, merged);
    }
    return check_scan(self, &self->merges);
}

static bool read_model(loader *self, const json_t *settings) {
    bpe_model *model = &self->tokenizer->model;
    sluice_error *error = self->error;
    const char *type = "BPE", *unknown = NULL, *prefix = "", *suffix = "";
    double dropout = 0;
    if (!json_get_string(settings, "type", &type, error) ||
        !json_get_string(settings, "unk_token", &unknown, error) ||
        !json_get_string(settings, "continuing_subword_prefix", &prefix, error) ||
        !json_get_string(settings, "end_of_word_suffix", &suffix, error) ||
        !json_get_double(settings, "dropout", &dropout, error) ||
        !json_get_bool(settings, "fuse_unk", &model->fuse_unknown, error) ||
        !json_get_bool(settings, "byte_fallback", &model->byte_fallback, error) ||
        !json_get_bool(settings, "ignore_merges", &model->ignore_merges, error))
        return false;
    if (strcmp(type, "BPE") != 0)
        return fail(error, SLUICE_E_UNSUPPORTED, "the model is %.40s, and only BPE is supported", type);
    if (*prefix || *suffix || dropout != 0)
        return fail(error, SLUICE_E_UNSUPPORTED, "BPE with dropout, a prefix or a suffix is not supported");
    if (!self->vocab.at || !self->merges.at)
        return fail(error, SLUICE_E_FORMAT, "it has no model with \"vocab\" and \"merges\"");
    return vocabulary_prepare(&model->tokens, self->token_count, error) && read_vocabulary(self, unknown) &&
           bpe_prepare(model, self->merge_count, error) && read_merges(self) &&
           (model->byte_level || decode_pieces(model, error));
}

static bool read_added_tokens(tokenizer *self, const json_t *document, sluice_error *error) {
    json_t *entries = NULL;
    if (!json_get_array(document, "added_tokens", &entries, error))
        return false;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        int64_t id = 0;
        if (!json_require(entry, "id", error) ||
            !json_get_integer(entry, "id", 0, MAX_TOKEN_IDS - 1, &id, error) ||
            !load_added_token(self, id, entry, error))
            return fail_in(error, "added token %zu", i + 1);
    }
    return true;
}

static json_t *read_settings(loader *self, size_t size) {
    /* A merge is two strings, which are scanned and then joined. */
    uint64_t longest = json_take_census(self->data, size).longest_token;
    if (!allowance_raise(self->memory, &self->passing_bytes, min_u64(4 * longest, 2 * size), self->error) ||
        !find_lists(self, size))
        return NULL;
    uint64_t left = allowance_left(self->memory);
    json_t *document =
        json_parse_within(self->rest.data, self->rest.size, "settings", 0, self->memory, self->error);
    self->passing_bytes += left - allowance_left(self->memory);
    return document;
}

bool load_tokenizer_json(tokenizer *self, const char *data, size_t size, sluice_error *error) {
    loader state = {
        .tokenizer = self, .data = data, .copied = data, .memory = self->model.tokens.memory, .error = error};
    json_t *document = read_settings(&state, size);
    bool ok = document && load_steps(self, document, error) &&
              read_model(&state, json_member(document, "model")) && read_added_tokens(self, document, error);
    json_decref(document);
    buffer_free(&state.rest);
    buffer_free(&state.first);
    buffer_free(&state.second);
    allowance_give(state.memory, state.passing_bytes);
    return ok && (tokenizer_size(self) > 0 || fail(error, SLUICE_E_FORMAT, "it has no tokens"));
}
