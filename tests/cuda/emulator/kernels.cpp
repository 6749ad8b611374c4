/* The kernels, compiled for the CPU. */
#include "tests/cuda/emulator/hardware.h"

#include "cuda/kernels.cu"

template <typename type> static void clear_padding(type *argument) {
    __builtin_clear_padding(argument);
}

/* GCC 12 clears the wrong bytes of a struct that holds a long array. */
static void clear_padding(product *argument) {
    clear_padding(&argument->input);
    for (product_part &part : argument->parts)
        clear_padding(&part);
}

static void clear_padding(caching_product *argument) {
    clear_padding(&argument->heads);
    clear_padding(&argument->step);
}

static void clear_padding(routing_product *argument) {
    clear_padding(&argument->scores);
    clear_padding(&argument->step);
}

static void clear_padding(expert_products *argument) {
    clear_padding(&argument->routed);
    clear_padding(&argument->shared);
    clear_padding(&argument->combine);
}

#define EMULATED(name, type, threads, blocks)                                                                \
    {#name, [](const void *argument) { name(*(const type *)argument); }, sizeof(type), threads,              \
     [](void *argument) { clear_padding((type *)argument); }},

static const emulated_kernel ALL_KERNELS[] = {KERNELS(EMULATED)};

const emulated_kernel *emulator_find(const char *name) {
    for (const emulated_kernel &kernel : ALL_KERNELS)
        if (!strcmp(kernel.name, name))
            return &kernel;
    return nullptr;
}
