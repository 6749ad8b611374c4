#include "runtime/prompts/snapshot.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/prompts/holdings.h"
#include "runtime/prompts/space.h"

/* ---- Taking one ---- */

static bool write_back(kv_sequence *kv, sluice_error *error) {
    bool ok = kv_block_write_back(kv->cache, kv->state, error);
    for (size_t i = 0; ok && i < MAX_CHECKPOINTS; i++)
        ok = kv_block_write_back(kv->cache, kv->checkpoints[i].state, error);
    for (kv_block_kind kind = 0; kind < (int)KV_PAGE_KINDS; kind++)
        for (uint32_t page = 0; ok && page < kv_pages_for(kv->length); page++)
            ok = kv_block_write_back(kv->cache, kv->pages[kind][page], error);
    return ok;
}

snapshot *snapshot_take(const kv_sequence *sequence, const int32_t *ids, uint32_t length, bool with_blocks,
                        sluice_error *error) {
    snapshot *taken = malloc(sizeof *taken + length * sizeof *ids);
    if (!taken)
        return no_memory(error);
    *taken = (snapshot){.length = length};
    memcpy(taken->ids, ids, length * sizeof *ids);
    if (kv_sequence_open(&taken->kv, sequence->cache, error)) {
        kv_fork(&taken->kv, sequence, with_blocks ? length : 0);
        if (write_back(&taken->kv, error))
            return taken;
    }
    snapshot_free(taken);
    return NULL;
}

void snapshot_free(snapshot *taken) {
    kv_sequence_close(&taken->kv);
    free(taken);
}

uint64_t snapshot_bytes(const kv_cache *cache, uint32_t length) {
    return sizeof(snapshot) + (uint64_t)length * sizeof(int32_t) + kv_sequence_bytes(cache->context);
}

/* ---- When each entry counts as used ----
 *
 * An entry is of no use without those before it, so the later ones of a prompt count as a little older. A
 * spare state counts as a day old, and so makes way for the pages of other conversations. */

enum { NS_PER_TOKEN = 1000 };
#define NS_PER_SECOND ((int64_t)1000 * 1000 * 1000)
#define SPARE_STATE_AGE (NS_PER_SECOND * 60 * 60 * 24)

typedef struct {
    const snapshot *taken;
    const kv_layout *layout;
    folder_space space;
    holdings held;
    int64_t now;
    uint64_t written;
    bool has_stopped; /* at an entry that did not fit, or was not worth it */
} storing;

/* Past every other entry's time, whatever the clock says. */
static int64_t fresh_time(const storing *work) {
    int64_t clock = os_unix_time() * NS_PER_SECOND, span = ((int64_t)work->taken->length + 1) * NS_PER_TOKEN;
    int64_t last = work->space.last_used_at;
    return last > clock - span && last < INT64_MAX - span ? last + span : clock;
}

/* The next prompt starts from the snapshot's end, from its last prompt's, or from a pinned checkpoint. */
static bool is_spare_state(const storing *work, uint32_t length) {
    const snapshot *taken = work->taken;
    const kv_checkpoint *latest = kv_latest_checkpoint(&taken->kv, taken->length);
    return length != taken->length && !(latest && length == latest->length) &&
           !kv_is_pinned(&taken->kv, length);
}

static int64_t used_at(const storing *work, const entry *what) {
    if (what->kind != KV_STATE)
        return work->now - (int64_t)page_ending(what->end) * KV_PAGE * NS_PER_TOKEN;
    return work->now - (int64_t)what->end * NS_PER_TOKEN -
           (is_spare_state(work, what->end) ? SPARE_STATE_AGE : 0);
}

static void touch_held(const storing *work) {
    const holdings *held = &work->held;
    for (kv_block_kind kind = 0; kind < (int)KV_PAGE_KINDS; kind++)
        for (uint32_t page = 0; page < kv_pages_for(held->keys.length); page++)
            if (held->pages[kind][page].usable)
                space_touch(&work->space, &held->pages[kind][page].best,
                            used_at(work, &held->pages[kind][page].best));
    for (size_t i = 0; i < held->state_count; i++) {
        entry state = entry_of(&held->keys, KV_STATE, held->states[i]);
        space_touch(&work->space, &state, used_at(work, &state));
    }
}

/* ---- Storing it ---- */

static bool saves_time(const storing *work, uint32_t tokens, uint64_t bytes, double margin) {
    return tokens * work->taken->token_seconds >= margin * drive_round_trip(work->space.folder, bytes, 1);
}

static bool add(storing *work, kv_block_kind kind, uint32_t end, const kv_block *block, sluice_error *error) {
    entry added = entry_of(&work->held.keys, kind, end);
    uint64_t bytes = entry_file_bytes(work->layout, kind, end);
    bool fits;
    if (!space_make_room(&work->space, bytes, used_at(work, &added), &fits, error))
        return false;
    work->has_stopped = !fits;
    if (!fits)
        return !work->space.drive_is_full || (kind == KV_STATE && is_spare_state(work, end)) ||
               fail(error, SLUICE_E_IO, "%s may take only %s, given the free space on its drive; make more",
                    work->space.folder->path, size_format(work->space.limit).text);
    if (!space_add(&work->space, &work->held.keys, &added, block, used_at(work, &added), error))
        return false;
    work->written += bytes;
    return true;
}

/* The drive may turn out slower than it seemed when the snapshot was taken. */
static bool store_page(storing *work, kv_block_kind kind, uint32_t page, sluice_error *error) {
    const kv_block *block = work->taken->kv.pages[kind][page];
    const held_page *held = &work->held.pages[kind][page];
    uint32_t end = (uint32_t)min_u64((uint64_t)(page + 1) * KV_PAGE, work->taken->length);
    if (!block || held->usable >= end || work->has_stopped)
        return true;
    work->has_stopped = !saves_time(work, KV_PAGE, kv_block_bytes(work->layout, kind), 1);
    if (!work->has_stopped && !add(work, kind, end, block, error))
        return false;
    if (!work->has_stopped && held->usable && held->usable == held->best.end)
        space_remove(&work->space, &held->best); /* the same page, when it had fewer tokens */
    return true;
}

/* `stored` is the length of the last state before it that the folder is known to have, and moves on. */
static bool store_state(storing *work, uint32_t length, const kv_block *state, uint32_t *stored,
                        sluice_error *error) {
    const holdings *held = &work->held;
    for (size_t i = 0; i < held->state_count && held->states[i] <= length; i++)
        *stored = (uint32_t)max_u64(*stored, held->states[i]);
    uint64_t bytes = kv_block_bytes(work->layout, KV_STATE);
    bool is_worth_it = is_spare_state(work, length)
                           ? saves_time(work, length - *stored, bytes, SPARE_WRITE_MARGIN)
                           : saves_time(work, length, bytes, 1);
    if (!state || *stored == length || !is_worth_it || work->has_stopped)
        return true;
    *stored = length;
    return add(work, KV_STATE, length, state, error);
}

/* Those after `from` and up to `to`, in order. */
static bool store_states(storing *work, uint32_t from, uint32_t to, bool spare, sluice_error *error) {
    const kv_sequence *kv = &work->taken->kv;
    uint32_t stored = 0;
    for (uint32_t length = from + 1; length <= min_u64(to, kv->length); length++) {
        const kv_checkpoint *latest = kv_latest_checkpoint(kv, length);
        const kv_block *state = length == kv->length                 ? kv->state
                                : latest && latest->length == length ? latest->state
                                                                     : NULL;
        if (state && is_spare_state(work, length) == spare &&
            !store_state(work, length, state, &stored, error))
            return false;
    }
    return true;
}

/* From the start, so that what is there at any moment can be used. */
static bool store_missing(storing *work, sluice_error *error) {
    uint32_t length = work->taken->kv.length;
    for (uint32_t page = 0; page < kv_pages_for(length); page++)
        if (!store_page(work, KV_FULL_PAGE, page, error) || !store_page(work, KV_WINDOW_PAGE, page, error) ||
            !store_states(work, page * KV_PAGE, (page + 1) * KV_PAGE, false, error))
            return false;
    return store_states(work, 0, length, true, error);
}

bool snapshot_store(const snapshot *taken, prompt_folder *folder, double patience, uint64_t *written,
                    sluice_error *error) {
    storing work = {.taken = taken, .layout = folder->cache->layout};
    bool fits, ok = space_claim(&work.space, folder, patience, error) &&
                    holdings_find(&work.held, folder, taken->identity, taken->ids, taken->length, error);
    if (ok) {
        work.now = fresh_time(&work);
        touch_held(&work);
        ok = space_make_room(&work.space, 0, INT64_MAX, &fits, error) && store_missing(&work, error);
    }
    holdings_free(&work.held);
    space_release(&work.space);
    *written += work.written;
    return ok;
}
