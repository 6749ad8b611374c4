/* The last part of `plan`: the same model and machine with each type of experts. */
#ifndef TOOLS_PLAN_TYPES_H
#define TOOLS_PLAN_TYPES_H

#include "sluice/placement.h"
#include "tools/cli.h"

enum { MAX_COMPARED_TYPES = 8 };

typedef struct {
    size_t count; /* 0 for a dense model */
    bool is_planned[MAX_COMPARED_TYPES];
    sluice_plan plans[MAX_COMPARED_TYPES]; /* of a type that would be refused, only `model_bytes` */
} type_comparison;

/* `usual` is the model's own plan, whose rates are used again. */
bool compare_types(const sluice_outline *summary, sluice_options options, const sluice_plan *usual,
                   const sluice_gpu_plan *gpu, type_comparison *compared, sluice_error *error);

void print_types(const type_comparison *compared);
json_t *types_json(const type_comparison *compared);

#endif
