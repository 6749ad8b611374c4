/* In place of the interpreter, which is not built for Windows: every kernel exists, and none can run. */
#include "tests/cuda/ptx/ptx.h"

const char *ptx_load(const void *fatbin, unsigned capability, ptx_module **module) {
    (void)fatbin, (void)capability;
    *module = NULL;
    return NULL;
}

void ptx_unload(ptx_module *module) {
    (void)module;
}

ptx_kernel *ptx_find(ptx_module *module, const char *name) {
    (void)module;
    return (ptx_kernel *)name;
}

size_t ptx_argument_bytes(const ptx_kernel *kernel) {
    (void)kernel;
    return 0;
}

const char *ptx_run(ptx_kernel *kernel, const ptx_launch *launch, uint64_t *instructions) {
    (void)kernel, (void)launch;
    *instructions = 0;
    return "no kernel runs on Windows";
}
