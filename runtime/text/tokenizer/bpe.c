#include "runtime/text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/os.h"
#include "base/random.h"
#include "runtime/text/unicode.h"

enum { RANK_BITS = 64 - 2 * TOKEN_ID_BITS, MAX_MERGES = (1 << RANK_BITS) - 1, NO_RANK = -1 };

/* ---- The table of merges ---- */

static uint64_t pair_key(int32_t left, int32_t right) {
    return (uint64_t)left << TOKEN_ID_BITS | (uint64_t)right;
}

/* The slot that holds this pair, or the empty one where it belongs. */
static uint64_t *slot_for(const bpe_model *self, uint64_t key) {
    size_t i = random_below(&(random_state){key ^ self->seed}, self->slot_count);
    while (self->merges[i] && self->merges[i] >> RANK_BITS != key)
        i = i + 1 == self->slot_count ? 0 : i + 1;
    return &self->merges[i];
}

bool bpe_prepare(bpe_model *self, size_t merge_count, sluice_error *error) {
    if (merge_count > MAX_MERGES)
        return fail(error, SLUICE_E_LIMIT, "there are %zu merges; the limit is %d", merge_count, MAX_MERGES);
    for (int byte = 0; byte < 256; byte++) {
        char spelling[8] = {(char)byte};
        int size = self->byte_level ? 1 : snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        self->byte_ids[byte] = vocabulary_find(&self->tokens, spelling, (size_t)size);
    }
    self->seed = os_random_seed();
    self->slot_count = 2 * merge_count + 1;
    uint64_t bytes = self->slot_count * sizeof *self->merges + (merge_count + 1) * sizeof *self->merged;
    if (!allowance_take(self->tokens.memory, bytes, error))
        return false;
    self->merges = calloc(self->slot_count, sizeof *self->merges);
    self->merged = calloc(merge_count + 1, sizeof *self->merged);
    return (self->merges && self->merged) || fail_memory(error);
}

void bpe_add_merge(bpe_model *self, int32_t left, int32_t right, int32_t merged) {
    uint64_t key = pair_key(left, right);
    self->merged[self->merge_count++] = merged;
    *slot_for(self, key) = key << RANK_BITS | self->merge_count;
}

void bpe_free(bpe_model *self) {
    vocabulary_free(&self->tokens);
    free(self->merges);
    free(self->merged);
}

/* ---- A binary heap, least first ---- */

static void heap_push(bpe_scratch *scratch, uint64_t entry) {
    uint64_t *heap = scratch->heap;
    size_t i = scratch->heap_count++;
    for (; i > 0 && heap[(i - 1) / 2] > entry; i = (i - 1) / 2)
        heap[i] = heap[(i - 1) / 2];
    heap[i] = entry;
}

static uint64_t heap_pop(bpe_scratch *scratch) {
    uint64_t *heap = scratch->heap;
    size_t count = --scratch->heap_count, i = 0;
    uint64_t least = heap[0], last = heap[count];
    for (size_t child = 1; child < count; i = child, child = 2 * i + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (last <= heap[child])
            break;
        heap[i] = heap[child];
    }
    heap[i] = last;
    return least;
}

/* ---- Encoding a word ---- */

/* A node of a linked list, in which symbol 0 is first and an index of symbol_count is past the last. */
typedef struct bpe_symbol {
    int32_t id;
    int32_t rank; /* of merging with the next */
    uint32_t previous, next;
} symbol;

static void add_symbol(bpe_scratch *scratch, int32_t id) {
    uint32_t index = (uint32_t)scratch->symbol_count++;
    scratch->symbols[index] = (symbol){id, NO_RANK, index - 1, index + 1};
}

static bool add_byte_symbols(const bpe_model *self, marked_text character, bpe_scratch *scratch) {
    const uint8_t *bytes = (const uint8_t *)character.bytes;
    for (size_t i = 0; i < character.size; i++)
        if (self->byte_ids[bytes[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.size; i++)
        add_symbol(scratch, self->byte_ids[bytes[i]]);
    return true;
}

/* False if the character is unknown. */
static bool add_character(const bpe_model *self, marked_text character, bpe_scratch *scratch) {
    if (self->byte_level)
        return add_byte_symbols(self, character, scratch);
    int32_t id = vocabulary_find(&self->tokens, character.bytes, character.size);
    if (id == NO_TOKEN)
        return self->byte_fallback && add_byte_symbols(self, character, scratch);
    add_symbol(scratch, id);
    return true;
}

static void split_into_symbols(const bpe_model *self, marked_text word, bpe_scratch *scratch) {
    scratch->symbol_count = 0;
    bool after_unknown = false;
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        if (self->byte_level)
            end++;
        else
            unicode_next(word, &end);
        bool unknown = !add_character(self, marked_slice(word, start, end), scratch);
        if (unknown && self->unknown != NO_TOKEN && !(after_unknown && self->fuse_unknown))
            add_symbol(scratch, self->unknown);
        after_unknown = unknown;
    }
}

/* Ranks the pair that starts at this symbol, and queues it if it can merge. */
static void rank_pair(const bpe_model *self, marked_text word, bpe_scratch *scratch, uint32_t index) {
    symbol *left = &scratch->symbols[index];
    left->rank = NO_RANK;
    if (left->next == scratch->symbol_count)
        return;
    const symbol *right = &scratch->symbols[left->next];
    if (self->ranked_by_id) /* tiktoken starts from single bytes, so a symbol's index is its offset. */
        left->rank = vocabulary_find(&self->tokens, word.bytes + index, right->next - index);
    else
        left->rank = (int32_t)(*slot_for(self, pair_key(left->id, right->id)) & MAX_MERGES) - 1;
    if (left->rank != NO_RANK)
        heap_push(scratch, (uint64_t)left->rank << 32 | index);
}

static void merge_symbols(const bpe_model *self, marked_text word, bpe_scratch *scratch) {
    symbol *symbols = scratch->symbols;
    for (uint32_t index = 0; index < scratch->symbol_count; index++)
        rank_pair(self, word, scratch, index);
    while (scratch->heap_count) {
        uint64_t entry = heap_pop(scratch);
        uint32_t index = (uint32_t)entry;
        symbol *left = &symbols[index];
        if (left->rank != (int32_t)(entry >> 32))
            continue; /* A stale entry: one of the pair has been merged since it was queued. */
        symbol *right = &symbols[left->next];
        left->id = self->ranked_by_id ? left->rank : self->merged[left->rank];
        left->next = right->next;
        right->rank = NO_RANK;
        if (left->next < scratch->symbol_count)
            symbols[left->next].previous = index;
        rank_pair(self, word, scratch, index);
        if (index > 0)
            rank_pair(self, word, scratch, left->previous);
    }
}

void bpe_encode(const bpe_model *self, marked_text word, bpe_scratch *scratch, id_list *ids) {
    int32_t whole = self->ignore_merges ? vocabulary_find(&self->tokens, word.bytes, word.size) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        id_list_append(ids, whole);
        return;
    }
    /* The heap starts with a pair for each symbol, and each merge takes one out and puts two in. */
    if (!ARRAY_RESERVE(scratch->symbols, scratch->symbol_capacity, word.size) ||
        !ARRAY_RESERVE(scratch->heap, scratch->heap_capacity, 2 * word.size)) {
        ids->failed = true;
        return;
    }
    split_into_symbols(self, word, scratch);
    merge_symbols(self, word, scratch);
    for (uint32_t index = 0; index < scratch->symbol_count; index = scratch->symbols[index].next)
        id_list_append(ids, scratch->symbols[index].id);
}

uint64_t bpe_scratch_bytes(size_t word_size) {
    return (uint64_t)word_size * (sizeof(symbol) + 2 * sizeof(uint64_t));
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
}
