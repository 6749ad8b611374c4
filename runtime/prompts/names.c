#include "runtime/prompts/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/hash.h"

#define SUFFIX ".kv"
#define HEX_DIGITS "0123456789abcdef"
enum { TOKENS_PER_DIGIT = 8, KEY_DIGITS = 16 };

static const char KIND_LETTERS[] = {[KV_FULL_PAGE] = 'p', [KV_WINDOW_PAGE] = 'w', [KV_STATE] = 's'};

static uint64_t key_at(const prompt_keys *keys, uint32_t end) {
    size_t page = page_ending(end), start = page * KV_PAGE;
    return hash_seeded(keys->ids + start, (end - start) * sizeof *keys->ids, keys->parents[page]);
}

bool prompt_keys_make(prompt_keys *keys, uint64_t identity, const int32_t *ids, uint32_t length,
                      sluice_error *error) {
    *keys = (prompt_keys){identity, ids, length, malloc((length / KV_PAGE + 1) * sizeof *keys->parents)};
    if (!keys->parents)
        return fail_memory(error);
    keys->parents[0] = identity;
    for (uint32_t page = 1; page <= length / KV_PAGE; page++)
        keys->parents[page] = key_at(keys, page * KV_PAGE);
    return true;
}

void prompt_keys_free(prompt_keys *keys) {
    free(keys->parents);
}

entry entry_of(const prompt_keys *keys, kv_block_kind kind, uint32_t end) {
    uint32_t page = page_ending(end), digits = 0;
    char sketch[KV_PAGE / TOKENS_PER_DIGIT + 1] = "";
    for (uint32_t at = page * KV_PAGE + TOKENS_PER_DIGIT; at <= end; at += TOKENS_PER_DIGIT)
        sketch[digits++] = HEX_DIGITS[key_at(keys, at) % 16];
    entry made = {.kind = kind, .end = end};
    snprintf(made.name.text, sizeof made.name.text, "%c%" PRIu32 "-%016" PRIx64 "-%s-%016" PRIx64 SUFFIX,
             KIND_LETTERS[kind], end, keys->parents[page], sketch, key_at(keys, end));
    return made;
}

/* The caller's folder may hold files of its own. */
static bool begins_like_entry(const char *name) {
    if (name[0] < 'a' || name[0] > 'z')
        return false;
    size_t digits = strspn(name + 1, "0123456789");
    const char *rest = name + 1 + digits;
    return digits && *rest == '-' && strspn(rest + 1, HEX_DIGITS) == KEY_DIGITS &&
           rest[1 + KEY_DIGITS] == '-';
}

bool is_entry_name(const char *name) {
    return begins_like_entry(name) && string_ends_with(name, SUFFIX) && strlen(name) < sizeof(entry_name);
}

bool is_entry_draft_name(const char *name) {
    return begins_like_entry(name) && string_ends_with(name, SUFFIX ".partial");
}

static uint32_t common_length(const char *a, const char *b) {
    uint32_t length = 0;
    while (a[length] && a[length] == b[length])
        length++;
    return length;
}

bool entry_name_matches(const prompt_keys *keys, const char *name, entry_match *match) {
    const char *letter = memchr(KIND_LETTERS, name[0], sizeof KIND_LETTERS);
    if (!letter || !is_entry_name(name))
        return false;
    char *rest;
    uint64_t end = strtoull(name + 1, &rest, 10);
    if (end == 0 || end > (uint64_t)kv_pages_for(keys->length) * KV_PAGE ||
        strtoull(rest + 1, NULL, 16) != keys->parents[page_ending((uint32_t)end)])
        return false;

    kv_block_kind kind = (kv_block_kind)(letter - KIND_LETTERS);
    entry own = entry_of(keys, kind, (uint32_t)min_u64(end, keys->length));
    *match = (entry_match){.found = {.kind = kind, .end = (uint32_t)end},
                           .is_prefix = strcmp(name, own.name.text) == 0,
                           .likeness = common_length(rest, strchr(own.name.text, '-'))};
    memcpy(match->found.name.text, name, strlen(name) + 1);
    return true;
}
