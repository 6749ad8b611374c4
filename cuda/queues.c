/* The two CUDA streams, each with a ring of events for its marks. Waiting for a mark never waits for
 * later work, which is meant to run beside the host's. */
#include <stdlib.h>

#include "cuda/device.h"

enum { FIRST_CAPACITY = 256 };

/* Makes the ring, or doubles a full one. Reusing a pending event would move its mark later in the stream. */
static cu_result grow_ring(const cuda_driver *driver, work_queue *queue) {
    uint64_t capacity = queue->capacity ? 2 * queue->capacity : FIRST_CAPACITY;
    cu_event **events = calloc(capacity, sizeof *events);
    if (!events)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (uint64_t i = 0, number = queue->passed + 1; i < queue->capacity; i++, number++)
        events[number % capacity] = queue->events[number % queue->capacity];
    free(queue->events);
    queue->events = events;
    queue->capacity = capacity;

    cu_result result = CUDA_SUCCESS;
    for (uint64_t i = 0; i < capacity && result == CUDA_SUCCESS; i++)
        if (!events[i])
            result = driver->cuEventCreate(&events[i], CU_EVENT_DISABLE_TIMING);
    return result;
}

cu_result queues_create(gpu_device *device) {
    cu_result result = CUDA_SUCCESS;
    for (int i = 0; i < GPU_QUEUES && result == CUDA_SUCCESS; i++) {
        result = device->driver.cuStreamCreate(&device->queues[i].stream, CU_STREAM_NON_BLOCKING);
        if (result == CUDA_SUCCESS)
            result = grow_ring(&device->driver, &device->queues[i]);
    }
    return result;
}

static bool is_being_recorded(const gpu_device *device, gpu_queue queue) {
    return device->recording && queue == QUEUE_COMPUTE;
}

void queues_drain(gpu_device *device) {
    for (gpu_queue i = 0; i < GPU_QUEUES; i++)
        if (device->queues[i].stream && !is_being_recorded(device, i))
            device_check(device, device->driver.cuStreamSynchronize(device->queues[i].stream), "working");
}

void queues_destroy(gpu_device *device) {
    for (work_queue *queue = device->queues; queue < device->queues + GPU_QUEUES; queue++) {
        for (uint64_t i = 0; i < queue->capacity; i++)
            if (queue->events[i])
                device->driver.cuEventDestroy(queue->events[i]);
        if (queue->stream)
            device->driver.cuStreamDestroy(queue->stream);
    }
}

static bool has_passed(const gpu_device *device, gpu_mark mark) {
    return mark.number <= device->queues[mark.queue].passed;
}

static cu_event *event_of(const gpu_device *device, gpu_mark mark) {
    const work_queue *queue = &device->queues[mark.queue];
    return queue->events[mark.number % queue->capacity];
}

/* Records the result of a query or a wait on a pending mark. */
static void update_passed(gpu_device *device, gpu_mark mark, cu_result result) {
    if (result != CUDA_ERROR_NOT_READY && device_check(device, result, "working"))
        device->queues[mark.queue].passed = mark.number;
}

static bool make_room(gpu_device *device, gpu_queue which) {
    work_queue *queue = &device->queues[which];
    if (queue->issued - queue->passed < queue->capacity)
        return true;
    gpu_mark oldest = {which, queue->passed + 1};
    update_passed(device, oldest, device->driver.cuEventQuery(event_of(device, oldest)));
    return has_passed(device, oldest) ||
           device_check(device, grow_ring(&device->driver, queue), "making events");
}

/* Marks cannot be recorded, so using one on a queue that is being recorded fails the device. */
static bool enter_unless_recorded(gpu_device *device, gpu_queue queue) {
    if (is_being_recorded(device, queue) && device_is_sound(device, NULL))
        error_set(&device->failure, SLUICE_E_DEVICE,
                  "GPU %u was given a mark while recording; this is a bug in Sluice, so use --gpu off",
                  (unsigned)device->index);
    return device_enter(device);
}

gpu_mark device_mark(gpu_device *device, gpu_queue which) {
    work_queue *queue = &device->queues[which];
    gpu_mark mark = {which, queue->issued + 1};
    if (!enter_unless_recorded(device, which))
        return mark;
    if (make_room(device, which) &&
        device_check(device, device->driver.cuEventRecord(event_of(device, mark), queue->stream),
                     "working")) {
        queue->issued = mark.number;
        /* Windows and WSL batch launches, and a query makes them submit the batch. */
        update_passed(device, mark, device->driver.cuStreamQuery(queue->stream));
    }
    device_leave(device);
    return mark;
}

void device_follow(gpu_device *device, gpu_queue queue, gpu_mark mark) {
    if (!mark.number || !enter_unless_recorded(device, queue))
        return;
    cu_stream *stream = device->queues[queue].stream;
    if (mark.queue != queue && !has_passed(device, mark))
        device_check(device, device->driver.cuStreamWaitEvent(stream, event_of(device, mark), 0), "working");
    device_leave(device);
}

bool device_reached(gpu_device *device, gpu_mark mark) {
    if (!has_passed(device, mark) && device_enter(device)) {
        update_passed(device, mark, device->driver.cuEventQuery(event_of(device, mark)));
        device_leave(device);
    }
    return has_passed(device, mark) || !device_is_sound(device, NULL);
}

bool device_wait(gpu_device *device, gpu_mark mark, sluice_error *error) {
    if (!has_passed(device, mark) && device_enter(device)) {
        update_passed(device, mark, device->driver.cuEventSynchronize(event_of(device, mark)));
        device_leave(device);
    }
    return device_is_sound(device, error);
}
