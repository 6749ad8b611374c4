/* An open GPU, and the functions of the back end's table. runtime/backend/backend.h says what each does. */
#ifndef CUDA_DEVICE_H
#define CUDA_DEVICE_H

#include "cuda/driver.h"
#include "runtime/backend/backend.h"

/* A stream and a ring of events. Mark n uses events[n % capacity] until it is known to have passed. */
typedef struct {
    cu_stream *stream;
    cu_event **events;
    uint64_t capacity, issued, passed;
} work_queue;

typedef enum {
    ALLOCATION_DEVICE,
    ALLOCATION_SHARED,
    ALLOCATION_LOCKED_PAGES,
    ALLOCATION_RECORDING
} allocation_kind;

/* Closing frees each of these itself, because the host program may share the context and keep it alive. */
typedef struct {
    allocation_kind kind;
    void *handle;
} allocation;

struct gpu_device {
    cuda_driver driver;
    uint32_t index, multiprocessors;
    bool has_tensor_cores;
    int handle;
    cu_context *context;
    cu_module *module;
    cu_function **kernels;
    work_queue queues[GPU_QUEUES];
    allocation *allocations;
    size_t allocation_count, allocation_capacity;
    bool recording;
    sluice_error failure; /* the first one; later work is ignored */
};

/* ---- device.c ---- */

bool device_count(uint32_t *count, sluice_error *error);
bool device_describe(uint32_t index, gpu_facts *facts, sluice_error *error);
gpu_device *device_open(uint32_t index, uint64_t *free_bytes, sluice_error *error);
void device_close(gpu_device *device);

/* ---- context.c ---- */

/* Makes the device's context current on this thread, until device_leave restores the previous one. False
 * once the device has failed, and device_leave must then not be called. */
bool device_enter(gpu_device *device);
/* The same for cleaning up, which a failure must not prevent. */
bool device_enter_anyway(gpu_device *device);
void device_leave(gpu_device *device);
/* Whether the result is a success. Any other is recorded as the device's failure. */
bool device_check(gpu_device *device, cu_result result, const char *doing);
bool device_is_sound(const gpu_device *device, sluice_error *error);

/* ---- allocations.c ---- */

void *device_allocate(gpu_device *device, uint64_t bytes);
void *device_allocate_shared(gpu_device *device, uint64_t bytes);
bool device_lock_pages(gpu_device *device, void *pages, uint64_t bytes);
void device_unlock_pages(gpu_device *device, void *pages);
void device_forget_recording(gpu_device *device, gpu_recording *recording);

/* These two need the context to be current. When out of memory, allocations_add frees the handle. */
bool allocations_add(gpu_device *device, allocation_kind kind, void *handle);
void allocations_free(gpu_device *device);

/* ---- queues.c ---- */

gpu_mark device_mark(gpu_device *device, gpu_queue which);
void device_follow(gpu_device *device, gpu_queue queue, gpu_mark mark);
bool device_reached(gpu_device *device, gpu_mark mark);
bool device_wait(gpu_device *device, gpu_mark mark, sluice_error *error);

/* These three need the context to be current. */
cu_result queues_create(gpu_device *device);
void queues_drain(gpu_device *device);
void queues_destroy(gpu_device *device);

/* ---- work.c ---- */

void device_copy(gpu_device *device, gpu_queue queue, void *to, const void *from, uint64_t bytes);
void device_run(gpu_device *device, const gpu_step *step);
void device_run_probe(gpu_device *device, uint32_t *verdict);
void device_start_recording(gpu_device *device);
gpu_recording *device_end_recording(gpu_device *device, sluice_error *error);
void device_replay(gpu_device *device, gpu_recording *recording);

#endif
