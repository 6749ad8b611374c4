/* Initialization, devices and their contexts, and what happens at exit. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/size.h"
#include "tests/cuda/standin/standin.h"

enum { MULTIPROCESSORS = 4, DEFAULT_STACK_BYTES = 1024 };

static cu_context devices[MAX_DEVICES];
static int device_count;
static bool initialized;
static _Thread_local cu_context *stack[8];
static _Thread_local size_t depth;

static bool has_trait(const char *text, const char *trait) {
    const char *found = strstr(text, trait);
    return found && found < text + strcspn(text, ",");
}

static const char *read_device(const char *text) {
    require(device_count < MAX_DEVICES, "STANDIN_DEVICES lists too many");
    cu_context *device = &devices[device_count];
    *device = (cu_context){.index = device_count++, .capability = 90};
    char size[32];
    int length = strcspn(text, ":,");
    snprintf(size, sizeof size, "%.*s", length, text);
    require(size_parse(size, &device->memory, NULL), "STANDIN_DEVICES has no size in '%s'", text);
    if (text[length] == ':')
        device->capability = strtol(text + length + 1, NULL, 10);
    device->drives_display = has_trait(text, ":display");
    device->is_integrated = has_trait(text, ":integrated");
    device->is_tcc = has_trait(text, ":tcc");
    text += strcspn(text, ",");
    return text + (*text == ',');
}

cu_result cuInit(unsigned flags) {
    LOCKED;
    require(!flags, "cuInit takes no flags");
    read_faults();
    cu_result result = setting("STANDIN_INIT", CUDA_SUCCESS);
    if (result != CUDA_SUCCESS || initialized)
        return result;
    const char *text = getenv("STANDIN_DEVICES");
    text = text && *text ? text : "1G";
    if (!strcmp(text, "none"))
        return CUDA_ERROR_NO_DEVICE;
    while (*text)
        text = read_device(text);
    initialized = true;
    return CUDA_SUCCESS;
}

static void write_counts(FILE *file) {
    fputs("[", file);
    for (int i = 0; i < device_count; i++) {
        const device_counts *counts = &devices[i].counts;
        fprintf(file,
                "%s{\"peak_bytes\": %" PRIu64 ", \"launches\": %" PRIu64 ", \"graph_launches\": %" PRIu64
                ", \"kernels\": %" PRIu64 ", \"host_waits\": %" PRIu64 ", \"uploaded_locked\": %" PRIu64
                ", \"uploaded_pageable\": %" PRIu64 ", \"downloaded\": %" PRIu64 "}",
                i ? ", " : "", counts->peak_bytes, counts->launches, counts->graph_launches, counts->kernels,
                counts->host_waits, counts->uploaded_locked, counts->uploaded_pageable, counts->downloaded);
    }
    fputs("]\n", file);
}

__attribute__((destructor)) static void report(void) {
    const char *path = getenv("STANDIN_COUNTS");
    if (path && *path) {
        FILE *file = fopen(path, "w");
        require(file, "cannot write %s", path);
        write_counts(file);
        fclose(file);
    }
    fflush(stdout);
    for (int i = 0; i < device_count; i++)
        require(!devices[i].retained, "device %d is still open at exit", i);
}

cu_result cuDriverGetVersion(int *version) {
    *version = setting("STANDIN_VERSION", 13000);
    return CUDA_SUCCESS;
}

cu_result cuGetErrorString(cu_result result, const char **words) {
    *words = result == CUDA_ERROR_OUT_OF_MEMORY   ? "out of memory"
             : result == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure"
                                                  : NULL;
    return *words ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cu_context *context_at(int index) {
    require(initialized, "cuInit has not succeeded");
    return index >= 0 && index < device_count ? &devices[index] : NULL;
}

/* Handles are not ordinals, so that mixing them up shows. */
enum { FIRST_HANDLE = 100 };

static cu_context *device_of(int handle) {
    cu_context *device = context_at(handle - FIRST_HANDLE);
    require(device, "%d is no device's handle", handle);
    return device;
}

cu_result obstacle(const cu_context *context) {
    if (context && context->failure)
        return context->failure;
    return fault_strikes(FAULT_CALL) ? ERROR_UNKNOWN : CUDA_SUCCESS;
}

cu_result cuDeviceGetCount(int *count) {
    LOCKED;
    require(initialized, "cuInit has not succeeded");
    *count = device_count;
    return obstacle(NULL);
}

cu_result cuDeviceGet(int *handle, int index) {
    LOCKED;
    *handle = FIRST_HANDLE + index;
    return context_at(index) ? obstacle(NULL) : CUDA_ERROR_INVALID_DEVICE;
}

cu_result cuDeviceGetName(char *name, int capacity, int handle) {
    LOCKED;
    const char *model = getenv("STANDIN_MODEL");
    snprintf(name, capacity, "Stand-in %d%s%s", device_of(handle)->index, model ? " as " : "",
             model ? model : "");
    return obstacle(NULL);
}

cu_result cuDeviceGetUuid_v2(cu_uuid *uuid, int handle) {
    LOCKED;
    const uint64_t halves[2] = {setting("STANDIN_UUID", 0), device_of(handle)->index};
    memcpy(uuid, halves, sizeof halves);
    return obstacle(NULL);
}

cu_result cuDeviceTotalMem_v2(size_t *bytes, int handle) {
    LOCKED;
    *bytes = device_of(handle)->memory;
    return obstacle(NULL);
}

static int attribute_of(const cu_context *device, unsigned attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return device->capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return device->capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return (int)setting("STANDIN_MULTIPROCESSORS", MULTIPROCESSORS); /* few keep the grids small */
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
        return device->drives_display;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return device->is_integrated;
    case CU_DEVICE_ATTRIBUTE_TCC_DRIVER:
        return device->is_tcc;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: /* with the width, as an RTX 3060 reports its 360 GB/s */
        return 7501000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
        return 192;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return 0;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
        return 1;
    default:
        misuse("attribute %u is not known here", attribute);
    }
}

cu_result cuDeviceGetAttribute(int *value, unsigned attribute, int handle) {
    LOCKED;
    *value = attribute_of(device_of(handle), attribute);
    return obstacle(NULL);
}

cu_result cuDevicePrimaryCtxRetain(cu_context **context, int handle) {
    LOCKED;
    cu_context *device = device_of(handle);
    cu_result result = obstacle(device);
    if (result != CUDA_SUCCESS)
        return result;
    if (!device->retained++)
        device->stack_bytes = DEFAULT_STACK_BYTES;
    *context = device;
    return CUDA_SUCCESS;
}

cu_result cuDevicePrimaryCtxRelease_v2(int handle) {
    LOCKED;
    cu_context *device = device_of(handle);
    require(device->retained, "a context is released once too often");
    require(!depth, "a context is left current");
    if (!--device->retained) {
        require(!device->objects, "device %d leaks %u objects, with %" PRIu64 " bytes of its memory",
                device->index, device->objects, device->allocated);
        device->failure = CUDA_SUCCESS;
    }
    return CUDA_SUCCESS;
}

cu_result cuCtxPushCurrent_v2(cu_context *context) {
    LOCKED;
    require(context && context->retained, "a context that is not retained is made current");
    require(depth < COUNT_OF(stack), "contexts are pushed and not popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

cu_result cuCtxPopCurrent_v2(cu_context **context) {
    *context = current_context();
    depth--;
    return CUDA_SUCCESS;
}

cu_context *current_context(void) {
    require(depth, "this thread has no current context");
    return stack[depth - 1];
}

cu_context *same_context(const cu_context *owner) {
    cu_context *context = current_context();
    require(context == owner, "an object of device %d is used in the context of %d", owner->index,
            context->index);
    return context;
}

cu_result cuCtxGetLimit(size_t *value, unsigned limit) {
    LOCKED;
    require(limit == CU_LIMIT_STACK_SIZE, "limit %u is not known here", limit);
    *value = current_context()->stack_bytes;
    return obstacle(current_context());
}

cu_result cuCtxSetLimit(unsigned limit, size_t value) {
    LOCKED;
    require(limit == CU_LIMIT_STACK_SIZE, "limit %u is not known here", limit);
    device_finish(current_context());
    current_context()->stack_bytes = value;
    return obstacle(current_context());
}
