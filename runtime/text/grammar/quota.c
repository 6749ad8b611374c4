#include "runtime/text/grammar/quota.h"

#include <stdlib.h>
#include <string.h>

bool quota_resize(quota *self, void *address_of_items, size_t *capacity, size_t wanted, size_t item_size) {
    void *items, *moved = NULL;
    memcpy(&items, address_of_items, sizeof items);
    bool grows = wanted > *capacity;
    /* While it grows, both copies may exist. */
    if (grows && wanted * item_size > allowance_left(&self->memory))
        return quota_fail(self, OUT_OF_ROOM);
    if (!wanted)
        free(items);
    else if (!(moved = realloc(items, wanted * item_size)))
        return !grows || quota_fail(self, OUT_OF_MEMORY);
    memcpy(address_of_items, &moved, sizeof moved);
    self->memory.used += wanted * item_size - *capacity * item_size;
    *capacity = wanted;
    return true;
}

/* The key's slot, or the free one where it belongs. The table is never more than half full. */
static map_slot *find_slot(const number_map *map, uint64_t key) {
    size_t at = key * 0x9E3779B97F4A7C15U >> 32;
    for (;; at++) {
        map_slot *slot = &map->items[at & (map->capacity - 1)];
        if (!slot->is_used || slot->key == key)
            return slot;
    }
}

bool number_map_get(const number_map *map, uint64_t key, uint32_t *value) {
    const map_slot *slot = map->count ? find_slot(map, key) : NULL;
    if (!slot || !slot->is_used)
        return false;
    *value = slot->value;
    return true;
}

static bool grow_map(quota *self, number_map *map) {
    number_map larger = {.count = map->count};
    if (!QUOTA_RESIZE(self, larger, map->capacity ? 2 * map->capacity : 16))
        return false;
    memset(larger.items, 0, larger.capacity * sizeof *larger.items);
    for (size_t i = 0; i < map->capacity; i++)
        if (map->items[i].is_used)
            *find_slot(&larger, map->items[i].key) = map->items[i];
    QUOTA_FREE(self, *map);
    *map = larger;
    return true;
}

void number_map_put(quota *self, number_map *map, uint64_t key, uint32_t value) {
    if (2 * map->count >= map->capacity && !grow_map(self, map))
        return;
    map_slot *slot = find_slot(map, key);
    map->count += !slot->is_used;
    *slot = (map_slot){key, value, true};
}
