/* Finding and loading the GPU back end: beside the program or in its install folder, by absolute path. */
#ifndef RUNTIME_BACKEND_LOADER_H
#define RUNTIME_BACKEND_LOADER_H

#include "base/os.h"
#include "runtime/backend/backend.h"

typedef struct {
    os_library *library;
    const gpu_backend *table;
    uint32_t devices; /* at least 1 */
} loaded_backend;

/* No library, no export, another version, no driver and no device are five different errors, each
 * SLUICE_E_DEVICE and each with its remedy. A failure leaves `backend` all zeros. */
bool backend_load(loaded_backend *backend, sluice_error *error);
/* Whether both the back end and NVIDIA's driver are missing, so that building the first would not help. */
bool backend_is_of_no_use(void);
/* After its devices are closed. Accepts all zeros. */
void backend_unload(loaded_backend *backend);

/* Such a card never refuses memory, but pages it out to RAM, and it can lock only part of RAM. */
static inline bool is_under_wddm(const gpu_facts *facts) {
    return os_has_wddm() && !facts->is_tcc;
}

#endif
