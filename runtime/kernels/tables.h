/* Each instruction set's part of the kernel table, and the little that all of them share. */
#ifndef RUNTIME_KERNELS_TABLES_H
#define RUNTIME_KERNELS_TABLES_H

#include "runtime/kernels/kernels.h"

#include <math.h>

/* Each overwrites the entries that it does better than the tables that select.c lists as its base. */
void fill_plain(cpu_kernels *kernels);
void fill_avx2(cpu_kernels *kernels);
void fill_avx_vnni(cpu_kernels *kernels);
void fill_avx512(cpu_kernels *kernels);
void fill_neon(cpu_kernels *kernels);
void fill_neon_dotprod(cpu_kernels *kernels);
void fill_neon_i8mm(cpu_kernels *kernels);

/* The sum of the codes that meet one of a weight type's `parts`. */
static inline float part_sum(const input_group *group, size_t part, uint32_t parts) {
    const float *quarters = group->quarter_sums + part * (QUARTERS / parts);
    return parts == 1 ? group->code_sum : parts == 2 ? quarters[0] + quarters[1] : quarters[0];
}

/* Sets a group's scale from its largest magnitude, and returns what turns a value into a code. That is 0
 * for a group that is not finite, or so small that the reciprocal would not be. */
static inline float set_group_scale(input_group *group, float largest) {
    group->scale = isfinite(largest) ? largest / MAX_INPUT_CODE : NAN;
    return group->scale > 1e-37F ? MAX_INPUT_CODE / largest : 0;
}

#endif
