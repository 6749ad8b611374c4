/* The memory that one piece of work may take. Code whose needs follow from its input asks here first, so that
 * an input which is too large is refused before it overruns a budget. */
#ifndef BASE_ALLOWANCE_H
#define BASE_ALLOWANCE_H

#include "base/checked.h"
#include "base/error.h"

/* Starts with only its limit set. Wherever one is passed, NULL allows anything. */
typedef struct {
    uint64_t limit, used;
    bool exceeded; /* something was refused */
} allowance;

#define UNLIMITED UINT64_MAX

/* More than is left is SLUICE_E_MEMORY, and takes nothing. The caller adds what the work was, and a remedy.
 */
bool allowance_take(allowance *memory, uint64_t bytes, sluice_error *error);
/* For a buffer that is reused: takes what `bytes` exceeds `*taken` by, and raises that. */
bool allowance_raise(allowance *memory, uint64_t *taken, uint64_t bytes, sluice_error *error);

static inline void allowance_give(allowance *memory, uint64_t bytes) {
    if (memory)
        memory->used -= bytes;
}

static inline uint64_t allowance_left(const allowance *memory) {
    return memory ? memory->limit - memory->used : UNLIMITED;
}

#endif
