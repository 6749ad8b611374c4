/* Finding, opening and closing GPUs. */
#include "cuda/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/checked.h"
#include "cuda/image.h"
#include "cuda/launch.h"

typedef struct {
    int handle, major, minor, multiprocessors, mode, unified, maps_host;
    int watchdog, integrated, tcc, memory_khz, bus_bits;
} properties;

bool device_count(uint32_t *count, sluice_error *error) {
    cuda_driver driver;
    if (!driver_load(&driver, error))
        return false;
    *count = driver.devices;
    return true;
}

static void find_problem(const cuda_driver *driver, const properties *found, gpu_facts *facts) {
    char *text = facts->problem;
    size_t room = sizeof facts->problem;
    unsigned capability = facts->capability;
    if (capability < MIN_CAPABILITY)
        snprintf(text, room,
                 "it is sm_%u, and Sluice needs sm_%d (GTX 16, RTX 20, T4) or later; use --gpu off",
                 capability, MIN_CAPABILITY);
    else if (!image_runs_on(capability))
        snprintf(text, room, "the back end has no kernels for sm_%u; build it again with %u in CUDA_ARCH",
                 capability, capability);
    else if (driver->version / 1000 < image_toolkit())
        snprintf(
            text, room,
            "the NVIDIA driver runs CUDA %d.%d, and the back end needs %d.0; update the driver, or build "
            "with an older nvcc",
            driver->version / 1000, driver->version % 1000 / 10, image_toolkit());
    else if (found->mode == CU_COMPUTEMODE_PROHIBITED)
        snprintf(text, room, "computing on it is prohibited; allow it with nvidia-smi -c DEFAULT");
    else if (!found->unified || !found->maps_host)
        snprintf(text, room, "it cannot share addresses with the host; use --gpu off");
}

/* The Turing chips TU116 and TU117 have none. No attribute tells them from the rest of sm_75, so their names
 * must. */
static bool has_tensor_cores(const gpu_facts *facts) {
    static const char *const without[] = {"GTX 16", "MX450", "MX550", "CMP 30HX", "T400", "T500",
                                          "T550",   "T600",  "T1000", "T1200",    "T2000"};
    for (size_t i = 0; facts->capability == 75 && i < COUNT_OF(without); i++)
        if (strstr(facts->name, without[i]))
            return false;
    return facts->capability >= 70;
}

static void fill_facts(const properties *found, gpu_facts *facts) {
    facts->capability = 10 * found->major + found->minor;
    facts->has_tensor_cores = has_tensor_cores(facts);
    facts->has_watchdog = found->watchdog;
    facts->is_integrated = found->integrated;
    facts->is_tcc = found->tcc;
    /* Data moves on both edges of the clock. Integrated parts misreport the clock and the width. */
    if (!found->integrated)
        facts->memory_rate = 2000 * (uint64_t)found->memory_khz * (uint64_t)found->bus_bits / 8;
}

static cu_result query_properties(const cuda_driver *driver, uint32_t index, properties *found,
                                  gpu_facts *facts) {
    const struct {
        unsigned attribute;
        int *value;
    } attributes[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &found->major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &found->minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &found->multiprocessors},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, &found->mode},
        {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, &found->unified},
        {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, &found->maps_host},
        {CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, &found->watchdog},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, &found->integrated},
        {CU_DEVICE_ATTRIBUTE_TCC_DRIVER, &found->tcc},
        {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &found->memory_khz},
        {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &found->bus_bits},
    };
    size_t memory = 0;
    cu_result result = driver->cuDeviceGet(&found->handle, index);
    if (result == CUDA_SUCCESS)
        result = driver->cuDeviceGetName(facts->name, sizeof facts->name - 1, found->handle);
    if (result == CUDA_SUCCESS)
        result = driver->cuDeviceGetUuid_v2((cu_uuid *)facts->uuid, found->handle);
    if (result == CUDA_SUCCESS)
        result = driver->cuDeviceTotalMem(&memory, found->handle);
    for (size_t i = 0; i < COUNT_OF(attributes) && result == CUDA_SUCCESS; i++)
        result = driver->cuDeviceGetAttribute(attributes[i].value, attributes[i].attribute, found->handle);
    facts->driver_code = (void (*)(void))driver->cuInit;
    facts->memory = memory;
    fill_facts(found, facts);
    return result;
}

static bool examine(cuda_driver *driver, uint32_t index, properties *found, gpu_facts *facts,
                    sluice_error *error) {
    *found = (properties){0};
    *facts = (gpu_facts){0};
    if (!driver_load(driver, error))
        return false;
    if (index >= driver->devices)
        return fail(error, SLUICE_E_DEVICE, "there is no GPU %u, since the last is %u; see `sluice devices`",
                    (unsigned)index, (unsigned)driver->devices - 1);
    if (!driver_check(driver, query_properties(driver, index, found, facts), "it does not answer", error))
        return fail_in(error, "GPU %u", (unsigned)index);
    find_problem(driver, found, facts);
    return true;
}

bool device_describe(uint32_t index, gpu_facts *facts, sluice_error *error) {
    cuda_driver driver;
    properties found;
    return examine(&driver, index, &found, facts, error);
}

static cu_result reserve_stack(const cuda_driver *driver, size_t bytes) {
    size_t present = 0;
    cu_result result = driver->cuCtxGetLimit(&present, CU_LIMIT_STACK_SIZE);
    return result == CUDA_SUCCESS && present < bytes ? driver->cuCtxSetLimit(CU_LIMIT_STACK_SIZE, bytes)
                                                     : result;
}

/* By default the driver loads a kernel and enlarges the stacks at its first launch. That would take memory
 * that the experts have been promised. */
static cu_result load_kernels(gpu_device *device) {
    const cuda_driver *driver = &device->driver;
    uint32_t count = 0;
    while (kernel_name(count))
        count++;
    device->kernels = calloc(count + 1, sizeof *device->kernels);
    if (!device->kernels)
        return CUDA_ERROR_OUT_OF_MEMORY;

    size_t deepest = 0;
    cu_result result = driver->cuModuleLoadData(&device->module, image_bytes());
    for (uint32_t i = 0; i < count && result == CUDA_SUCCESS; i++) {
        int stack = 0;
        result = driver->cuModuleGetFunction(&device->kernels[i], device->module, kernel_name(i));
        if (result == CUDA_SUCCESS)
            result =
                driver->cuFuncGetAttribute(&stack, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, device->kernels[i]);
        deepest = max_u64(deepest, stack);
    }
    return result == CUDA_SUCCESS ? reserve_stack(driver, deepest) : result;
}

/* Runs the self-test kernel. It writes its result to shared host memory, which tests that memory too. */
static bool probe(gpu_device *device, sluice_error *error) {
    uint32_t *verdict = device_allocate_shared(device, sizeof *verdict);
    if (!verdict)
        return fail(error, SLUICE_E_DEVICE, "it cannot share memory with the host; use --gpu off");
    device_run_probe(device, verdict);
    if (!device_wait(device, device_mark(device, QUEUE_COMPUTE), error))
        return false;
    return *verdict == PROBE_PASSED ||
           fail(error, SLUICE_E_DEVICE,
                "it failed the test of its arithmetic (verdict %#x); use --gpu off, and report this with the "
                "output of `sluice devices`",
                (unsigned)*verdict);
}

static bool prepare(gpu_device *device, uint64_t *free_bytes, sluice_error *error) {
    const cuda_driver *driver = &device->driver;
    cu_context *context = NULL;
    if (!driver_check(driver, driver->cuDevicePrimaryCtxRetain(&context, device->handle),
                      "cannot make a context", error))
        return false;
    device->context = context;
    if (!device_enter(device))
        return device_is_sound(device, error);
    size_t available = 0, total = 0;
    bool ok =
        driver_check(driver, load_kernels(device), "cannot load the kernels", error) &&
        driver_check(driver, queues_create(device), "cannot make streams", error) && probe(device, error) &&
        driver_check(driver, driver->cuMemGetInfo(&available, &total), "cannot measure its memory", error);
    device_leave(device);
    *free_bytes = available;
    return ok;
}

gpu_device *device_open(uint32_t index, uint64_t *free_bytes, sluice_error *error) {
    cuda_driver driver;
    properties found;
    gpu_facts facts;
    if (!examine(&driver, index, &found, &facts, error))
        return NULL;
    gpu_device *device = malloc(sizeof *device);
    if (!device)
        return no_memory(error);
    *device = (gpu_device){.driver = driver,
                           .index = index,
                           .handle = found.handle,
                           .multiprocessors = found.multiprocessors,
                           .has_tensor_cores = facts.has_tensor_cores};

    if (facts.problem[0])
        error_set(error, SLUICE_E_DEVICE, "%s", facts.problem);
    else if (prepare(device, free_bytes, error))
        return device;
    error_prefix(error, "GPU %u (%s) cannot be used", (unsigned)index, facts.name);
    device_close(device);
    return NULL;
}

void device_close(gpu_device *device) {
    if (!device)
        return;
    if (device->recording)
        device_end_recording(device, NULL);
    if (device->context && device_enter_anyway(device)) {
        queues_drain(device);
        allocations_free(device);
        queues_destroy(device);
        if (device->module)
            device->driver.cuModuleUnload(device->module);
        device_leave(device);
    }
    if (device->context)
        device->driver.cuDevicePrimaryCtxRelease(device->handle);
    for (int i = 0; i < GPU_QUEUES; i++)
        free(device->queues[i].events);
    free(device->allocations);
    free(device->kernels);
    free(device);
}
