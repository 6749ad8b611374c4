/* Runs one kernel of samples.cu for test_interpreter.py. Prints the fault, or else the count of instructions
 * and the words, which start as the further arguments and then zeros. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text_file.h"
#include "tests/cuda/ptx/ptx.h"

enum { BLOCKS = 8, THREADS = 64, WORDS = 2048, FIRST_WORD = 5 };

static _Alignas(16) uint32_t words[WORDS];

static const char *run(ptx_kernel *kernel, uint32_t variant) {
    struct {
        uint32_t *words;
        uint32_t variant;
    } argument = {words, variant};
    ptx_range memory = {(uintptr_t)words, sizeof words};
    ptx_launch launch = {{BLOCKS, 1, 1}, THREADS, THREADS * sizeof *words, &argument, &memory, 1};
    uint64_t instructions;
    const char *fault = kernel ? ptx_run(kernel, &launch, &instructions) : "there is no such kernel";
    if (fault)
        return fault;
    printf("%" PRIu64 "\n", instructions);
    for (int i = 0; i < WORDS; i++)
        printf("%" PRIu32 "\n", words[i]);
    return NULL;
}

int main(int argc, char **argv) {
    byte_buffer fatbin = {0};
    if (argc < FIRST_WORD || argc > FIRST_WORD + WORDS ||
        !file_read_all(argv[1], UINT32_MAX, &fatbin, NULL)) {
        fputs("usage: run_sample FATBIN CAPABILITY KERNEL VARIANT [WORD...]\n", stderr);
        return EXIT_FAILURE;
    }
    for (int i = FIRST_WORD; i < argc; i++)
        words[i - FIRST_WORD] = strtoul(argv[i], NULL, 10);
    ptx_module *module = NULL;
    const char *fault = ptx_load(fatbin.data, strtoul(argv[2], NULL, 10), &module);
    if (!fault)
        fault = run(ptx_find(module, argv[3]), strtoul(argv[4], NULL, 10));
    if (fault)
        fprintf(stderr, "%s\n", fault);
    ptx_unload(module);
    buffer_free(&fatbin);
    return fault ? EXIT_FAILURE : EXIT_SUCCESS;
}
