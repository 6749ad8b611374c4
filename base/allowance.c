#include "base/allowance.h"

#include "base/size.h"

bool allowance_take(allowance *memory, uint64_t bytes, sluice_error *error) {
    if (!memory)
        return true;
    if (bytes <= allowance_left(memory)) {
        memory->used += bytes;
        return true;
    }
    memory->exceeded = true;
    return fail(error, SLUICE_E_MEMORY, "it needs more than the %s of memory that is left for it",
                size_format(memory->limit).text);
}

bool allowance_raise(allowance *memory, uint64_t *taken, uint64_t bytes, sluice_error *error) {
    if (bytes <= *taken)
        return true;
    if (!allowance_take(memory, bytes - *taken, error))
        return false;
    *taken = bytes;
    return true;
}
