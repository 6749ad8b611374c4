#include "runtime/text/grammar/trie.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "runtime/text/grammar/plain.h"
#include "runtime/text/grammar/term.h"
#include "runtime/text/text.h"

/* One reading of a token. */
typedef struct {
    const char *text;
    uint32_t token;
    uint16_t size; /* with the byte that an added token begins with */
    bool is_added;
} entry;

static uint8_t byte_at(const entry *one, size_t at) {
    return one->is_added && at == 0 ? ADDED_TOKEN_BYTE : (uint8_t)one->text[at - one->is_added];
}

static int compare_entries(const void *first, const void *second) {
    const entry *a = first, *b = second;
    if (a->is_added != b->is_added)
        return a->is_added - b->is_added;
    int order = memcmp(a->text, b->text, min_u64(a->size, b->size) - a->is_added);
    return order ? order : a->size - b->size;
}

/* How many nodes an entry shares with the one before. A token with the same bytes gets a last one of its own.
 */
static size_t shared_nodes(const entry *entries, size_t index) {
    const entry *one = &entries[index];
    size_t count = 0;
    while (index > 0 && count + 1 < one->size && count < one[-1].size &&
           byte_at(one, count) == byte_at(one - 1, count))
        count++;
    return count;
}

/* A long token counts as not plain. */
static uint8_t plain_length(const entry *one) {
    size_t length = 0;
    for (size_t at = 0; at < one->size; length++) {
        uint32_t c = UTF8_INVALID;
        at += one->is_added ? 0 : utf8_decode(one->text + at, one->size - at, &c);
        if (!has_plain(c, c))
            return NOT_PLAIN;
    }
    return (uint8_t)min_u64(length, NOT_PLAIN);
}

/* Returns the number of entries that the readings make. */
static size_t choose_readings(token_trie *trie, const sluice_text *text) {
    memset(trie->readings, READ_AS_TEXT, trie->vocabulary);
    bool is_special;
    int32_t id;
    for (size_t i = 0; (id = tokenizer_added(text->tokenizer, i, &is_special)) != NO_TOKEN; i++)
        trie->readings[id] = READ_AS_ADDED | (is_special ? 0 : READ_AS_TEXT);
    for (size_t i = 0; i < text->stop_ids.count; i++)
        if ((uint32_t)text->stop_ids.ids[i] < trie->vocabulary)
            trie->readings[text->stop_ids.ids[i]] = READ_AS_STOP;
    size_t count = 0;
    for (id = 0; id < (int32_t)trie->vocabulary; id++) {
        marked_text token = tokenizer_bytes(text->tokenizer, id);
        if (!token.size || token.size >= MAX_TRIE_DEPTH || memchr(token.bytes, ADDED_TOKEN_BYTE, token.size))
            trie->readings[id] &= READ_AS_STOP;
        count += !!(trie->readings[id] & READ_AS_TEXT) + !!(trie->readings[id] & READ_AS_ADDED);
    }
    return count;
}

static void list_entries(const token_trie *trie, const tokenizer *tokens, entry *entries) {
    for (uint32_t id = 0; id < trie->vocabulary; id++) {
        marked_text token = tokenizer_bytes(tokens, (int32_t)id);
        if (trie->readings[id] & READ_AS_TEXT)
            *entries++ = (entry){token.bytes, id, (uint16_t)token.size, false};
        if (trie->readings[id] & READ_AS_ADDED)
            *entries++ = (entry){token.bytes, id, (uint16_t)(token.size + 1), true};
    }
}

static void fill(token_trie *trie, const entry *entries, size_t count) {
    uint32_t path[MAX_TRIE_DEPTH] = {0}, next = 0;
    for (size_t i = 0; i < count; i++) {
        const entry *one = &entries[i];
        uint8_t length = plain_length(one);
        for (size_t depth = shared_nodes(entries, i); depth < one->size; depth++) {
            uint32_t token = depth + 1 == one->size ? one->token : trie->vocabulary;
            trie->nodes[next] =
                (trie_node){.token = token, .depth = (uint16_t)depth, .byte = byte_at(one, depth)};
            path[depth] = next++;
        }
        for (size_t depth = 0; depth < one->size; depth++) {
            trie_node *above = &trie->nodes[path[depth]];
            above->end = next;
            above->longest = max_u64(above->longest, length);
        }
        if (length <= MAX_PLAIN_RUN)
            trie->plain_masks[length * trie->words + one->token / 32] |= 1U << one->token % 32;
    }
    for (size_t i = trie->words; i < (MAX_PLAIN_RUN + 1) * trie->words; i++)
        trie->plain_masks[i] |= trie->plain_masks[i - trie->words];
}

static void *allocate(size_t count, size_t size, uint64_t *total, allowance *memory, sluice_error *error) {
    if (!allowance_take(memory, (uint64_t)count * size, error)) {
        error_prefix(error, "the index of the vocabulary for grammars");
        return NULL;
    }
    *total += (uint64_t)count * size;
    void *items = calloc(count + 1, size);
    return items ? items : no_memory(error);
}

static bool check_size(const token_trie *trie, sluice_error *error) {
    return (trie->vocabulary < 1 << TRIE_TOKEN_BITS && trie->node_count < 1 << TRIE_NODE_BITS) ||
           fail(error, SLUICE_E_LIMIT,
                "a grammar needs a vocabulary of under %d tokens and %d distinct prefixes, and this one is "
                "larger",
                1 << TRIE_TOKEN_BITS, 1 << TRIE_NODE_BITS);
}

static bool build(token_trie *trie, const sluice_text *text, allowance *memory, sluice_error *error) {
    if (!(trie->readings = allocate(trie->vocabulary, 1, &trie->bytes, memory, error)))
        return false;
    size_t count = choose_readings(trie, text);
    /* Twice, since qsort may take as much again. */
    entry *entries = allocate(2 * count, sizeof *entries, &(uint64_t){0}, memory, error);
    if (!entries)
        return false;
    list_entries(trie, text->tokenizer, entries);
    qsort(entries, count, sizeof *entries, compare_entries);
    allowance_give(memory, count * sizeof *entries);
    for (size_t i = 0; i < count; i++)
        trie->node_count += entries[i].size - (uint32_t)shared_nodes(entries, i);
    bool ok = check_size(trie, error) &&
              (trie->nodes = allocate(trie->node_count, sizeof *trie->nodes, &trie->bytes, memory, error)) &&
              (trie->plain_masks = allocate((MAX_PLAIN_RUN + 1) * trie->words, sizeof *trie->plain_masks,
                                            &trie->bytes, memory, error));
    if (ok)
        fill(trie, entries, count);
    free(entries);
    return ok;
}

const token_trie *trie_of_text(const sluice_text *text, token_trie **owned, allowance *memory,
                               sluice_error *error) {
    token_trie *kept = atomic_load(&text->trie);
    if (kept)
        return kept;
    token_trie *trie = malloc(sizeof *trie);
    if (!trie)
        return no_memory(error);
    uint32_t vocabulary = text->info.vocabulary;
    *trie = (token_trie){.vocabulary = vocabulary, .words = vocabulary / 32 + 1, .bytes = sizeof *trie};
    if (!build(trie, text, memory, error)) {
        trie_free(trie);
        return NULL;
    }
    if (trie->bytes > text_spare_bytes(text))
        return *owned = trie;
    /* It is the one part of a text that is filled in later. Of two threads that build it, the first wins. */
    if (atomic_compare_exchange_strong(&((sluice_text *)text)->trie, &kept, trie))
        return trie;
    trie_free(trie);
    return kept;
}

void trie_free(token_trie *trie) {
    if (!trie)
        return;
    free(trie->nodes);
    free(trie->plain_masks);
    free(trie->readings);
    free(trie);
}
