/* What the machine offers. These calls need no model and no initialization. */
#ifndef SLUICE_DEVICES_H
#define SLUICE_DEVICES_H

#include "sluice/common.h"

typedef struct {
    char processor[64];
    char features[128];                /* those that the kernels care about, separated by spaces */
    char kernels[64];                  /* likewise, the usable values of sluice_options.kernels, best first */
    uint32_t cores;                    /* the physical ones that this process may use */
    uint64_t memory, available_memory; /* within the limit of a cgroup or job */
} sluice_host;

SLUICE_API void sluice_describe_host(sluice_host *host);

typedef struct {
    char name[128];
    uint32_t capability; /* 86 for sm_86 */
    uint64_t memory;
    uint64_t free_memory; /* once the kernels are loaded; 0 if there is a problem */
    sluice_error problem; /* SLUICE_OK if the GPU can be used */
} sluice_gpu;

/* Loads the GPU back end and the driver to find out. Where there is none, the result is 0 and the error is
 * SLUICE_E_DEVICE with the exact reason. */
SLUICE_API uint32_t sluice_count_gpus(sluice_error *error);

/* Opens the GPU and tests it, which may take a second. For an unusable GPU it still returns true, with the
 * reason in `problem`. */
SLUICE_API bool sluice_describe_gpu(uint32_t index, sluice_gpu *gpu, sluice_error *error);

typedef struct {
    double memory_rate; /* the peak in bytes a second, by the bus's width and clock; 0 if unknown */
    bool has_tensor_cores;
    bool drives_display;
    bool is_under_wddm; /* Windows manages its memory, also under WSL; a display then goes unnoticed */
    bool is_integrated; /* its memory is the host's, and counts against sluice_options.ram */
} sluice_gpu_traits;

/* What kind of card it is. Does not open it. */
SLUICE_API bool sluice_describe_gpu_traits(uint32_t index, sluice_gpu_traits *traits, sluice_error *error);

#endif
