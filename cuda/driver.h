/* The part of NVIDIA's driver API that the back end uses, found at run time. It is declared here so that the
 * host code builds without the toolkit; tests/cuda/declarations.c compares every line with cuda.h. */
#ifndef CUDA_DRIVER_H
#define CUDA_DRIVER_H

#include "base/error.h"

typedef unsigned cu_result;
typedef unsigned long long cu_address;
typedef struct CUuuid_st cu_uuid; /* 16 bytes */
typedef struct CUctx_st cu_context;
typedef struct CUmod_st cu_module;
typedef struct CUfunc_st cu_function;
typedef struct CUstream_st cu_stream;
typedef struct CUevent_st cu_event;
typedef struct CUgraph_st cu_graph;
typedef struct CUgraphExec_st cu_executable;

#define DRIVER_CONSTANTS(X)                                                                                  \
    X(CUDA_SUCCESS, 0)                                                                                       \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                                                           \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                           \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                           \
    X(CUDA_ERROR_DEVICE_UNAVAILABLE, 46)                                                                     \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                             \
    X(CUDA_ERROR_INVALID_DEVICE, 101)                                                                        \
    X(CUDA_ERROR_INVALID_IMAGE, 200)                                                                         \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                                                     \
    X(CUDA_ERROR_INVALID_PTX, 218)                                                                           \
    X(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)                                                                \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                                                               \
    X(CUDA_ERROR_NOT_FOUND, 500)                                                                             \
    X(CUDA_ERROR_NOT_READY, 600)                                                                             \
    X(CUDA_ERROR_LAUNCH_TIMEOUT, 702)                                                                        \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, 712)                                                        \
    X(CUDA_ERROR_LAUNCH_FAILED, 719)                                                                         \
    X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)                                                                \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                          \
    X(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT, 17)                                                           \
    X(CU_DEVICE_ATTRIBUTE_INTEGRATED, 18)                                                                    \
    X(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 19)                                                           \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 20)                                                                  \
    X(CU_DEVICE_ATTRIBUTE_TCC_DRIVER, 35)                                                                    \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                                                             \
    X(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)                                                       \
    X(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41)                                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                      \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                      \
    X(CU_COMPUTEMODE_PROHIBITED, 2)                                                                          \
    X(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, 3)                                                                 \
    X(CU_LIMIT_STACK_SIZE, 0)                                                                                \
    X(CU_MEMHOSTALLOC_PORTABLE, 1)                                                                           \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                                          \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                                                        \
    X(CU_MEMHOSTREGISTER_READ_ONLY, 8)                                                                       \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                             \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                                     \
    X(CU_EVENT_DISABLE_TIMING, 2)

/* The name, the version that is exported after it, and the parameters. */
// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(cuInit, , unsigned) \
    X(cuDriverGetVersion, , int *) \
    X(cuGetErrorString, , cu_result, const char **) \
    X(cuDeviceGetCount, , int *) \
    X(cuDeviceGet, , int *, int) \
    X(cuDeviceGetName, , char *, int, int) \
    X(cuDeviceGetUuid_v2, , cu_uuid *, int) \
    X(cuDeviceGetAttribute, , int *, unsigned, int) \
    X(cuDeviceTotalMem, _v2, size_t *, int) \
    X(cuDevicePrimaryCtxRetain, , cu_context **, int) \
    X(cuDevicePrimaryCtxRelease, _v2, int) \
    X(cuCtxPushCurrent, _v2, cu_context *) \
    X(cuCtxPopCurrent, _v2, cu_context **) \
    X(cuCtxGetLimit, , size_t *, unsigned) \
    X(cuCtxSetLimit, , unsigned, size_t) \
    X(cuModuleLoadData, , cu_module **, const void *) \
    X(cuModuleUnload, , cu_module *) \
    X(cuModuleGetFunction, , cu_function **, cu_module *, const char *) \
    X(cuFuncGetAttribute, , int *, unsigned, cu_function *) \
    X(cuMemGetInfo, _v2, size_t *, size_t *) \
    X(cuMemAlloc, _v2, cu_address *, size_t) \
    X(cuMemFree, _v2, cu_address) \
    X(cuMemHostAlloc, , void **, size_t, unsigned) \
    X(cuMemHostGetDevicePointer, _v2, cu_address *, void *, unsigned) \
    X(cuMemFreeHost, , void *) \
    X(cuMemHostRegister, _v2, void *, size_t, unsigned) \
    X(cuMemHostUnregister, , void *) \
    X(cuMemcpyAsync, , cu_address, cu_address, size_t, cu_stream *) \
    X(cuLaunchKernel, , cu_function *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      cu_stream *, void **, void **) \
    X(cuStreamCreate, , cu_stream **, unsigned) \
    X(cuStreamDestroy, _v2, cu_stream *) \
    X(cuStreamQuery, , cu_stream *) \
    X(cuStreamSynchronize, , cu_stream *) \
    X(cuStreamWaitEvent, , cu_stream *, cu_event *, unsigned) \
    X(cuStreamBeginCapture, _v2, cu_stream *, unsigned) \
    X(cuStreamEndCapture, , cu_stream *, cu_graph **) \
    X(cuEventCreate, , cu_event **, unsigned) \
    X(cuEventDestroy, _v2, cu_event *) \
    X(cuEventRecord, , cu_event *, cu_stream *) \
    X(cuEventQuery, , cu_event *) \
    X(cuEventSynchronize, , cu_event *) \
    X(cuGraphInstantiateWithFlags, , cu_executable **, cu_graph *, unsigned long long) \
    X(cuGraphUpload, , cu_executable *, cu_stream *) \
    X(cuGraphLaunch, , cu_executable *, cu_stream *) \
    X(cuGraphExecDestroy, , cu_executable *) \
    X(cuGraphDestroy, , cu_graph *)
// clang-format on

#ifndef CUDA_VERSION
#define DRIVER_CONSTANT(name, value) name = (value),
enum { DRIVER_CONSTANTS(DRIVER_CONSTANT) };
#endif

#define DRIVER_POINTER(name, version, ...)                                                                   \
    cu_result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
typedef struct {
    DRIVER_FUNCTIONS(DRIVER_POINTER)
    int version;      /* the newest CUDA that it runs: 12040 for 12.4 */
    uint32_t devices; /* at least 1 */
} cuda_driver;

/* Loads and initializes the driver. Doing so again is cheap. */
bool driver_load(cuda_driver *driver, sluice_error *error);

/* "<what>: <the driver's words> (CUDA error N); <remedy>", as SLUICE_E_DEVICE. False unless the result is a
 * success. */
bool driver_check(const cuda_driver *driver, cu_result result, const char *what, sluice_error *error);

static inline cu_address address_of(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *pointer_to(cu_address address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

#endif
