/* The rows of an embedding that stays on the drive, from whichever copy has them intact. */
#include "runtime/store/state.h"

bool store_embedding_row(store *experts, uint32_t token, void *scratch, float *values, sluice_error *error) {
    const host_trunk *trunk = experts->options.trunk;
    const copy_set *copies = &experts->copies;
    sluice_error problem;
    if (trunk_embedding_row(trunk, copies->each[0].handle, token, scratch, values, &problem))
        return true;
    for (unsigned copy = 1; copy < copies->count; copy++) {
        if (!trunk_embedding_row(trunk, copies->each[copy].handle, token, scratch, values, NULL))
            continue;
        os_mutex_lock(experts->lock);
        note_bad_copy(experts, 0, &problem);
        unlock_and_notify(experts);
        return true;
    }
    return fail(error, problem.status, "%s", problem.message);
}
