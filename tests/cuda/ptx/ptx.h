/* An interpreter of the PTX that nvcc emits, which stops at what a GPU would punish only now and then.
 *
 *   image.cpp, module.cpp     find the PTX in a fatbin, and the kernels in the PTX
 *   decode.cpp, registers.cpp, order.cpp
 *                             turn a kernel's text into a program, at its first launch
 *   launch.cpp, warp.cpp      run blocks and their warps, one at a time and in shuffled orders
 *   arithmetic.cpp, transfer.cpp, collective.cpp, matrix.cpp
 *                             the instructions, each for a whole warp at once
 *   memory.h, races.h         the checks of every access
 *
 * It knows the instructions that our kernels need and their near relatives. Any other is an error that names
 * it: add it to the file where it belongs. Errors are text that lasts until the thread's next call. */
#ifndef TESTS_CUDA_PTX_PTX_H
#define TESTS_CUDA_PTX_PTX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ptx_module ptx_module;
typedef struct ptx_kernel ptx_kernel;

typedef struct {
    uint64_t start, bytes;
} ptx_range;

typedef struct {
    uint32_t grid[3], threads, shared_bytes;
    const void *argument;
    const ptx_range *memory; /* all the global memory that the kernel may touch */
    size_t range_count;
} ptx_launch;

/* Takes the newest PTX in a fatbin that a device of this capability can run. The fatbin must be uncompressed,
 * and must outlive the module. Returns NULL or an error. */
const char *ptx_load(const void *fatbin, unsigned capability, ptx_module **module);
void ptx_unload(ptx_module *module);

/* NULL if there is none of that name. */
ptx_kernel *ptx_find(ptx_module *module, const char *name);
size_t ptx_argument_bytes(const ptx_kernel *kernel);

/* Runs the whole grid on the calling thread; several threads may call it at once. An instruction counts once
 * each time that a warp, or a part of one, comes to it. Returns NULL or an error. */
const char *ptx_run(ptx_kernel *kernel, const ptx_launch *launch, uint64_t *instructions);

#ifdef __cplusplus
}
#endif
#endif
