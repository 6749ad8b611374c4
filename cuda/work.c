/* What goes into the queues: copies, kernels, and recordings of both as CUDA graphs. */
#include <stdio.h>

#include "cuda/device.h"
#include "cuda/launch.h"

static cu_stream *compute_stream(const gpu_device *device) {
    return device->queues[QUEUE_COMPUTE].stream;
}

void device_copy(gpu_device *device, gpu_queue queue, void *to, const void *from, uint64_t bytes) {
    if (!bytes || !device_enter(device))
        return;
    cu_stream *stream = device->queues[queue].stream;
    device_check(device, device->driver.cuMemcpyAsync(address_of(to), address_of(from), bytes, stream),
                 "copying");
    device_leave(device);
}

static void launch_kernel(void *context, const kernel_launch *launch) {
    gpu_device *device = context;
    if (!device_is_sound(device, NULL))
        return;
    void *parameters[] = {(void *)launch->argument};
    cu_result result = device->driver.cuLaunchKernel(
        device->kernels[launch->kernel], launch->grid[0], launch->grid[1], launch->grid[2], launch->threads,
        1, 1, launch->shared_bytes, compute_stream(device), parameters, NULL);
    if (result != CUDA_SUCCESS) {
        char doing[96];
        snprintf(doing, sizeof doing, "starting the kernel %s", kernel_name(launch->kernel));
        device_check(device, result, doing);
    }
}

static launcher launcher_of(gpu_device *device) {
    return (launcher){.launch = launch_kernel,
                      .context = device,
                      .multiprocessors = device->multiprocessors,
                      .has_tensor_cores = device->has_tensor_cores};
}

void device_run(gpu_device *device, const gpu_step *step) {
    if (!device_enter(device))
        return;
    launcher target = launcher_of(device);
    step_launch(&target, step);
    device_leave(device);
}

void device_run_probe(gpu_device *device, uint32_t *verdict) {
    if (!device_enter(device))
        return;
    launcher target = launcher_of(device);
    probe_launch(&target, verdict);
    device_leave(device);
}

/* The relaxed mode lets another thread end the capture, and forbids nothing to the rest of the program. */
void device_start_recording(gpu_device *device) {
    if (!device_enter(device))
        return;
    cu_result result =
        device->driver.cuStreamBeginCapture(compute_stream(device), CU_STREAM_CAPTURE_MODE_RELAXED);
    device->recording |= device_check(device, result, "starting a graph");
    device_leave(device);
}

/* Uploaded now, so that the first replay neither takes memory nor waits for the device. */
static cu_executable *instantiate(gpu_device *device, cu_graph *graph, sluice_error *error) {
    const cuda_driver *driver = &device->driver;
    cu_executable *executable = NULL;
    cu_result result = driver->cuGraphInstantiateWithFlags(&executable, graph, 0);
    if (result == CUDA_SUCCESS && !allocations_add(device, ALLOCATION_RECORDING, executable))
        return no_memory(error);
    if (result == CUDA_SUCCESS)
        result = driver->cuGraphUpload(executable, compute_stream(device));
    if (driver_check(driver, result, "cannot make a graph", error))
        return executable;
    if (executable)
        device_forget_recording(device, (gpu_recording *)executable);
    error_prefix(error, "GPU %u", (unsigned)device->index);
    return NULL;
}

/* A device that failed while recording must still end its capture. */
gpu_recording *device_end_recording(gpu_device *device, sluice_error *error) {
    if (!device_enter_anyway(device)) {
        device_is_sound(device, error);
        return NULL;
    }
    cu_graph *graph = NULL;
    cu_result result = device->recording ? device->driver.cuStreamEndCapture(compute_stream(device), &graph)
                                         : CUDA_ERROR_INVALID_VALUE;
    device->recording = false;
    device_check(device, result, "ending a graph");
    cu_executable *executable = device_is_sound(device, error) ? instantiate(device, graph, error) : NULL;
    if (graph)
        device->driver.cuGraphDestroy(graph);
    device_leave(device);
    return (gpu_recording *)executable;
}

void device_replay(gpu_device *device, gpu_recording *recording) {
    if (!device_enter(device))
        return;
    cu_result result = device->driver.cuGraphLaunch((cu_executable *)recording, compute_stream(device));
    device_check(device, result, "starting a graph");
    device_leave(device);
}
