/* Trunk matrices times the rows of a slice, shared among the threads. */
#ifndef RUNTIME_CPU_PROJECT_H
#define RUNTIME_CPU_PROJECT_H

#include "runtime/cpu/pass.h"

/* One kernel call covers at most this many tokens, whose inputs then stay in the second-level cache. */
enum { MATMUL_TOKENS = 128 };

/* Rows that feed a matrix, in both forms that weights may want. */
typedef struct {
    float *values;
    input_group *groups;
    uint32_t width;
} activations;

activations carve_activations(scratch *space, uint64_t rows, uint32_t width);

static inline float *row_values(const activations *rows, size_t row) {
    return rows->values + row * rows->width;
}

static inline input_group *row_groups(const activations *rows, size_t row) {
    return rows->groups + row * ceil_div(rows->width, GROUP_SIZE);
}

static inline const void *row_for(const activations *rows, size_t row, const matrix *weights) {
    return weight_is_quantized(weights->type) ? (const void *)row_groups(rows, row) : row_values(rows, row);
}

/* Rounds values to the int8 groups that the model's quantized matrices take. */
static inline void quantize_inputs(const cpu_pass *p, const float *values, size_t count,
                                   input_group *groups) {
    (p->cpu->program->desc->rotated ? p->kernels->quantize_rotated : p->kernels->quantize)(values, count,
                                                                                           groups);
}

/* Room for an input with `heads` to a row. It uses the value's own floats if they need no change. */
activations carve_input(const cpu_pass *p, scratch *space, op_input input, uint32_t heads);
/* Normalizes, scales and quantizes the input into that room. */
void prepare_input(const cpu_pass *p, op_input input, uint32_t heads, const activations *rows);

typedef struct {
    const matrix *weights; /* skipped if the layer has no such tensor */
    float *outputs;        /* [rows, the matrix's rows] */
    const float *bias;     /* may be NULL */
} projection;

/* Matrices that share their inputs run as one loop. */
void project_rows(const cpu_pass *p, const activations *inputs, const projection *projections, size_t count);

/* One kernel call. */
void multiply_job(const cpu_pass *p, const matmul_job *job);
/* The most of a matrix that a thread keeps in memory, if the executor drops the trunk. */
uint64_t bytes_held_by_task(weight_type type, uint32_t columns);

/* Scales a row of results into the output's row, or adds it there. */
void write_output(const cpu_pass *p, op_output output, size_t row, const float *results);

/* How many of a matrix's rows to give each task: enough to stream well, yet few enough to balance the
 * threads. */
uint32_t rows_per_task(const cpu_pass *p, uint64_t total_rows);

#endif
