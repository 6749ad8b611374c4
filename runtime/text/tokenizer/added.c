#include "runtime/text/tokenizer/added.h"

#include <stdlib.h>

#include "runtime/text/unicode.h"

bool added_insert(added_set *set, added_token token, sluice_error *error) {
    if (token.spelling.size == 0)
        return true;
    if (token.spelling.size > MAX_ADDED_TOKEN_BYTES || set->count == MAX_ADDED_TOKENS)
        return fail(error, SLUICE_E_LIMIT, "added token %d is past the limit of %d tokens of %d bytes each",
                    token.id, MAX_ADDED_TOKENS, MAX_ADDED_TOKEN_BYTES);
    if (!ARRAY_RESERVE(set->tokens, set->capacity, set->count + 1))
        return fail_memory(error);
    token.spelling.bytes = string_copy_bytes(token.spelling.bytes, token.spelling.size);
    if (!token.spelling.bytes)
        return fail_memory(error);
    set->first_bytes[(uint8_t)token.spelling.bytes[0]] = true;
    set->tokens[set->count++] = token;
    return true;
}

static int compare_tokens(const void *first, const void *second) {
    const added_token *a = first, *b = second;
    int order = marked_compare(a->spelling, b->spelling);
    return order ? order : a->id - b->id;
}

void added_sort(added_set *set) {
    if (set->count)
        qsort(set->tokens, set->count, sizeof *set->tokens, compare_tokens);
}

void added_free(added_set *set) {
    for (size_t i = 0; i < set->count; i++)
        free((char *)set->tokens[i].spelling.bytes);
    free(set->tokens);
}

/* Of sorted tokens that share `depth` bytes, the first whose next byte is at least this one. */
static const added_token *lower_bound(const added_token *low, const added_token *high, size_t depth,
                                      int byte) {
    while (low < high) {
        const added_token *middle = low + (high - low) / 2;
        if (middle->spelling.size > depth && (uint8_t)middle->spelling.bytes[depth] >= byte)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Some vocabularies add runs of spaces as tokens. Those are ordinary text, whoever wrote it. */
static bool may_be_token(marked_text text) {
    return !marked_any(text) || unicode_skip(text, 0, unicode_is_space) == text.size;
}

/* The sorted array serves as a trie: each byte narrows the range of candidates. */
const added_token *added_at(const added_set *set, marked_text text, size_t at) {
    const added_token *low = set->tokens, *high = low + set->count, *longest = NULL;
    for (size_t depth = 0; low < high && at + depth < text.size; depth++) {
        int byte = (uint8_t)text.bytes[at + depth];
        low = lower_bound(low, high, depth, byte);
        high = lower_bound(low, high, depth, byte + 1);
        if (low < high && low->spelling.size == depth + 1 &&
            may_be_token(marked_slice(text, at, at + depth + 1)))
            longest = low;
    }
    return longest;
}

static bool touches_word(marked_text text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(unicode_previous(text, &start))) ||
           (end < text.size && unicode_is_word(unicode_next(text, &end)));
}

added_match added_find(const added_set *set, marked_text text, size_t from) {
    for (size_t start = from; start < text.size; start++) {
        const added_token *token =
            set->first_bytes[(uint8_t)text.bytes[start]] ? added_at(set, text, start) : NULL;
        if (!token)
            continue;
        size_t end = start + token->spelling.size;
        if (token->single_word && touches_word(text, start, end)) {
            start = end - 1;
            continue;
        }
        if (token->strip_left)
            start = from + unicode_skip_back(marked_slice(text, from, start), start - from, unicode_is_space);
        if (token->strip_right)
            end = unicode_skip(text, end, unicode_is_space);
        return (added_match){start, end, token->id};
    }
    return (added_match){text.size, text.size, NO_TOKEN};
}
