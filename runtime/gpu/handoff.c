/* In a graph, the step that computes a row also quantizes it for the next, so that no input is quantized
 * twice and none needs a kernel of its own. */
#include "runtime/gpu/pass.h"

typedef struct {
    const operation *op; /* NULL at the stage's end */
    uint32_t layer;
    bool is_in_same_list;
} successor;

static successor start_of(const op_list *list, uint32_t layer) {
    return (successor){list->count ? list->ops : NULL, layer, false};
}

static successor successor_of(const gpu_pass *p, const operation *op) {
    const model_program *program = p->gpu->program;
    if (op + 1 < p->list->ops + p->list->count)
        return (successor){op + 1, p->layer, true};
    if (p->layer == NO_LAYER)
        return (successor){0};
    if (p->list == &program->layers[p->layer].mixer)
        return start_of(&program->layers[p->layer].ffn, p->layer);
    if (p->layer + 1 < p->gpu->share.layers)
        return start_of(&program->layers[p->layer + 1].mixer, p->layer + 1);
    return runs_head(p->gpu) ? start_of(&program->head, NO_LAYER) : (successor){0};
}

/* Its value is NO_VALUE if the operation multiplies nothing. */
static op_input multiplied_by(const operation *op) {
    switch (op->kind) {
    case OP_PROJECT:
        return op->project.input;
    case OP_FFN:
        return op->ffn.input;
    case OP_EXPERTS:
        return op->experts.input;
    default:
        return (op_input){0};
    }
}

/* Heads of whole groups are quantized alike, whether as one row or as many. */
static bool takes_whole_rows(const operation *op, uint32_t width) {
    op_input input = multiplied_by(op);
    uint64_t heads = op->kind == OP_PROJECT ? op->project.heads : 1;
    return input.stride == input.width && heads * input.width == width &&
           (heads == 1 || (input.width % GROUP_SIZE == 0 && input.norm == NO_VECTOR));
}

handoff handoff_of(const gpu_pass *p, const operation *op, value_id result) {
    successor next = is_graph(p) ? successor_of(p, op) : (successor){0};
    if (!next.op || multiplied_by(next.op).value != result ||
        !(next.is_in_same_list || result == VALUE_RESIDUAL) ||
        !takes_whole_rows(next.op, p->list->widths[result]))
        return (handoff){0};
    *p->handed_to = next.op;
    return (handoff){p->quantized[result],
                     vector_in(weights_of(p->gpu->weights, next.layer), multiplied_by(next.op).norm),
                     p->gpu->desc->rotated};
}

input_rows input_of(const gpu_pass *p, const operation *op) {
    op_input input = multiplied_by(op);
    return (input_rows){.values = p->values[input.value],
                        .width = input.width,
                        .stride = input.stride,
                        .norm = vector_in(p->weights, input.norm),
                        .norm_eps = input.norm_eps,
                        .quantized = *p->handed_to == op ? p->quantized[input.value] : NULL,
                        .rotated = p->gpu->desc->rotated};
}
