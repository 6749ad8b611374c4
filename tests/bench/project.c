/* Runs one projection on the first GPU, for instructions.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "runtime/backend/loader.h"

static const gpu_backend *gpu;
static gpu_device *device;

/* Zeroed. */
static void *allocate(uint64_t bytes) {
    void *memory = gpu->allocate_shared(device, bytes + 1);
    if (!memory) {
        fputs("out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return memory;
}

static float *random_floats(size_t count) {
    random_state generator = {count};
    float *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_gaussian(&generator);
    return values;
}

/* A projection follows a norm, or else is added to the residual. No kernel branches on a weight, so they stay
 * zeros. */
static void project(matrix weights, uint32_t tokens, bool normed) {
    weights.data = allocate(matrix_bytes(weights.type, weights.rows, weights.columns));
    input_rows input = {.values = random_floats((size_t)tokens * weights.columns),
                        .width = weights.columns,
                        .stride = weights.columns,
                        .norm = normed ? random_floats(weights.columns) : NULL,
                        .norm_eps = 1e-6f};
    projection_part part = {weights, NULL, random_floats((size_t)tokens * weights.rows), weights.rows};
    gpu_step step = {STEP_PROJECT, tokens,
                     .project = {input, 1, 1, {part}, .scale = 1, .accumulate = !normed}};
    step.workspace = allocate(gpu->workspace_bytes(&step));
    gpu->run(device, &step);
}

int main(int argc, char **argv) {
    matrix weights = {0};
    if (argc != 6 || !weight_type_parse(argv[1], &weights.type)) {
        fputs("usage: project TYPE ROWS COLUMNS TOKENS norm|add\n", stderr);
        return EXIT_FAILURE;
    }
    weights.rows = strtoul(argv[2], NULL, 10);
    weights.columns = strtoul(argv[3], NULL, 10);

    loaded_backend backend = {0};
    sluice_error error = {0};
    uint64_t free_bytes;
    bool ok = backend_load(&backend, &error) && (device = backend.table->open(0, &free_bytes, &error));
    if (ok) {
        gpu = backend.table;
        project(weights, strtoul(argv[4], NULL, 10), !strcmp(argv[5], "norm"));
        ok = gpu->wait(device, gpu->mark(device, QUEUE_COMPUTE), &error);
        gpu->close(device);
    }
    backend_unload(&backend);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
