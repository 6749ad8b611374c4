#include "convert/family/redundant.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "convert/family/tensor_map.h"

/* Each read from the hub waits for a round trip, so reads are long, or many are in flight. */
enum { COMPARED_VALUES = 1 << 21, BIAS_READERS = 16 };
enum { MAX_BIAS_VALUES = 1 << 24 };

static bool same_values(const float *left, const float *right, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (left[i] != right[i])
            return false;
    return true;
}

bool compare_matrices(const origin *inputs, const checkpoint *from, const source_tensor *left,
                      const source_tensor *right, bool *equal, sluice_error *error) {
    uint64_t run = min_u64(max_u64(COMPARED_VALUES / left->columns, 1), left->rows);
    size_t room = run * left->columns;
    float *values = malloc(2 * room * sizeof *values);
    bool ok = values || fail_memory(error);
    *equal = true;
    parallel_job_begin_stage(inputs->parallel, "comparing weights", 0, 0);
    for (uint64_t first = 0; ok && *equal && first < left->rows; first += run) {
        uint64_t count = min_u64(run, left->rows - first);
        ok = checkpoint_read_rows(from, left, first, count, values, error) &&
             checkpoint_read_rows(from, right, first, count, values + room, error) &&
             parallel_job_advance(inputs->parallel, 0, error);
        *equal = ok && same_values(values, values + room, count * left->columns);
    }
    free(values);
    return ok;
}

static bool is_bias_of_a_matrix(const checkpoint *from, const source_tensor *tensor) {
    if (!string_ends_with(tensor->name, ".bias") || tensor->storage == STORAGE_OTHER || tensor->rank != 1 ||
        tensor->columns == 0 || tensor->columns > MAX_BIAS_VALUES)
        return false;
    char name[MAPPED_NAME_SIZE];
    int stem = (int)(strlen(tensor->name) - strlen(".bias"));
    if (snprintf(name, sizeof name, "%.*s.weight", stem, tensor->name) >= (int)sizeof name)
        return false;
    const source_tensor *weight = checkpoint_find(from, name);
    return weight && weight->rank == 2 && weight->rows == tensor->columns;
}

typedef struct {
    const checkpoint *from;
    bool *zero; /* set for the tensors to read, and cleared for each that holds something else */
} bias_search;

static bool check_bias(void *context, unsigned worker, size_t index, sluice_error *error) {
    (void)worker;
    const bias_search *search = context;
    if (!search->zero[index])
        return true;
    const source_tensor *bias = checkpoint_tensor(search->from, index);
    float *values = malloc(bias->columns * sizeof *values);
    bool ok = values ? checkpoint_read_rows(search->from, bias, 0, 1, values, error) : fail_memory(error);
    for (size_t i = 0; ok && i < bias->columns; i++)
        search->zero[index] &= values[i] == 0;
    free(values);
    return ok;
}

bool find_zero_biases(const origin *inputs, const checkpoint *from, bool *zero, sluice_error *error) {
    size_t count = checkpoint_tensor_count(from);
    bool any = false;
    for (size_t i = 0; i < count; i++) {
        zero[i] = zero[i] && is_bias_of_a_matrix(from, checkpoint_tensor(from, i));
        any |= zero[i];
    }
    if (!any)
        return true;
    parallel_job_begin_stage(inputs->parallel, "reading biases", 0, 0);
    return parallel_job_run(inputs->parallel, count, inputs->hub ? BIAS_READERS : 1, check_bias,
                            &(bias_search){from, zero}, error);
}
