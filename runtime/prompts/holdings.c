#include "runtime/prompts/holdings.h"

#include <stdlib.h>

#include "base/buffer.h"

/* Thousands of conversations may part in the same place, after a system prompt. */
enum { MAX_PROBES = 8 };

static uint32_t probe(holdings *held, const entry *candidate) {
    sluice_error problem;
    uint32_t common;
    os_file *file = folder_open_file(held->folder, candidate->name.text, OS_READ, &problem);
    bool ok =
        file && entry_probe(file, &held->keys, candidate, held->folder->cache->layout, &common, &problem);
    os_close(file);
    if (!ok && problem.status == SLUICE_E_DAMAGED) {
        held->damage = problem;
        folder_remove(held->folder, candidate->name.text, NULL);
    }
    return ok ? common : 0;
}

static bool is_worth_probing(held_page *page, uint32_t likeness) {
    if (likeness > page->likeness) {
        page->likeness = likeness;
        page->probes = 0;
    }
    /* A name's next digit matches by chance one time in 16. */
    return likeness + 1 >= page->likeness && page->probes++ < MAX_PROBES;
}

static void consider_page(holdings *held, const entry_match *match) {
    uint32_t index = page_ending(match->found.end);
    held_page *page = &held->pages[match->found.kind][index];
    if (page->usable >= min_u64(match->found.end, held->keys.length))
        return;
    uint32_t usable = match->is_prefix                          ? match->found.end
                      : is_worth_probing(page, match->likeness) ? probe(held, &match->found)
                                                                : 0;
    if (usable > max_u64(page->usable, (uint64_t)index * KV_PAGE)) {
        page->best = match->found;
        page->usable = usable;
    }
}

static bool consider(void *context, const char *name, sluice_error *error) {
    holdings *held = context;
    entry_match match;
    if (!entry_name_matches(&held->keys, name, &match))
        return true;
    if (match.found.kind != KV_STATE) {
        consider_page(held, &match);
    } else if (match.is_prefix) {
        if (!ARRAY_RESERVE(held->states, held->state_capacity, held->state_count + 1))
            return fail_memory(error);
        held->states[held->state_count++] = match.found.end;
    }
    return true;
}

static int compare_lengths(const void *first, const void *second) {
    const uint32_t *a = first, *b = second;
    return (*a > *b) - (*a < *b);
}

bool holdings_find(holdings *held, prompt_folder *folder, uint64_t identity, const int32_t *ids,
                   uint32_t length, sluice_error *error) {
    *held = (holdings){.folder = folder};
    for (kv_block_kind kind = 0; kind < (int)KV_PAGE_KINDS; kind++)
        if (!(held->pages[kind] = calloc(kv_pages_for(length), sizeof(held_page))))
            return fail_memory(error);
    if (!prompt_keys_make(&held->keys, identity, ids, length, error) ||
        !os_visit_folder(folder->path, consider, held, error))
        return false;
    if (held->state_count)
        qsort(held->states, held->state_count, sizeof *held->states, compare_lengths);
    return true;
}

void holdings_free(holdings *held) {
    prompt_keys_free(&held->keys);
    for (kv_block_kind kind = 0; kind < (int)KV_PAGE_KINDS; kind++)
        free(held->pages[kind]);
    free(held->states);
}
