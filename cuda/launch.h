/* From a step to the kernels that carry it out. It knows their shapes and nothing of the driver. */
#ifndef CUDA_LAUNCH_H
#define CUDA_LAUNCH_H

#include "runtime/backend/steps.h"

/* What every device gives a block without being asked for more. */
enum { MAX_SHARED_BYTES = 48 * 1024 };

/* Every kernel takes one struct, by value. */
typedef struct {
    uint32_t kernel;
    uint32_t grid[3];
    uint32_t threads, shared_bytes; /* of a block; the bytes are the dynamic ones */
    const void *argument;
    size_t argument_bytes;
} kernel_launch;

typedef struct {
    void (*launch)(void *context, const kernel_launch *launch);
    void *context;
    uint32_t multiprocessors;
    bool has_tensor_cores; /* without them, mma gives the same results but is far slower than dp4a */
} launcher;

/* Kernels are numbered from 0. The name in the module; NULL past the last. */
const char *kernel_name(uint32_t kernel);

uint64_t step_workspace_bytes(const gpu_step *step);
void step_launch(const launcher *target, const gpu_step *step);

/* Tries the instructions whose meaning only hardware can confirm against plain arithmetic. It leaves
 * PROBE_PASSED in the device's word at `verdict` if all agree. */
enum { PROBE_PASSED = 0x600d };
void probe_launch(const launcher *target, uint32_t *verdict);

#endif
