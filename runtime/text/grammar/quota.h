/* The memory and the steps that work on a grammar may take. The first failure sticks, so that a long
 * computation goes on with harmless results, ends soon, and is checked once. */
#ifndef RUNTIME_TEXT_GRAMMAR_QUOTA_H
#define RUNTIME_TEXT_GRAMMAR_QUOTA_H

#include <stddef.h>

#include "base/allowance.h"

typedef enum { WITHIN_QUOTA, OUT_OF_STEPS, OUT_OF_ROOM, OUT_OF_MEMORY, TOO_DEEP } quota_failure;

typedef struct {
    allowance memory;
    uint64_t steps; /* that are left; one takes some ten nanoseconds */
    quota_failure failure;
} quota;

/* Always false. */
static inline bool quota_fail(quota *self, quota_failure failure) {
    if (!self->failure)
        self->failure = failure;
    return false;
}

/* False after any failure. */
static inline bool quota_spend(quota *self, uint64_t steps) {
    if (self->failure || steps > self->steps)
        return quota_fail(self, OUT_OF_STEPS);
    self->steps -= steps;
    return true;
}

/* ---- Arrays, whose capacity counts against the quota ---- */

/* Starts as {0}. */
#define ARRAY_OF(type)                                                                                       \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }

/* The items that are gained are not cleared. A capacity of 0 frees the array, and shrinking never fails. */
bool quota_resize(quota *self, void *address_of_items, size_t *capacity, size_t wanted, size_t item_size);

#define QUOTA_RESIZE(quota, array, wanted)                                                                   \
    quota_resize(quota, &(array).items, &(array).capacity, wanted, sizeof *(array).items)
#define QUOTA_RESERVE(quota, array, total)                                                                   \
    (((array).items && (total) <= (array).capacity) || QUOTA_RESIZE(quota, array, (total) + (total) / 2 + 8))
/* The item is evaluated last, so it must not be a call that could append to the same array. */
#define QUOTA_APPEND(quota, array, ...)                                                                      \
    (QUOTA_RESERVE(quota, array, (array).count + 1) && ((array).items[(array).count++] = __VA_ARGS__, true))
#define QUOTA_TRIM(quota, array) ((void)QUOTA_RESIZE(quota, array, (array).count))
#define QUOTA_FREE(quota, array) ((void)QUOTA_RESIZE(quota, array, (array).count = 0))

/* ---- A hash table of numbers ---- */

typedef struct {
    uint64_t key;
    uint32_t value;
    bool is_used;
} map_slot;

/* Starts as {0}, and is released with QUOTA_FREE. */
typedef ARRAY_OF(map_slot) number_map;

bool number_map_get(const number_map *map, uint64_t key, uint32_t *value);
void number_map_put(quota *self, number_map *map, uint64_t key, uint32_t value);

#endif
