/* A remote FFN: the experts of a decode pass that a card other than the first holds, computed there. */
#include "runtime/gpu/pass.h"

static gpu_step lay_out(const gpu_tier *gpu, uint32_t rows, uint32_t top_k, scratch *space) {
    uint32_t hidden = gpu->desc->hidden;
    gpu_step step = {STEP_FFN, .tokens = rows, .ffn = routed_ffn(gpu, top_k)};
    step.ffn.input = (input_rows){CARVE(space, float, rows, hidden), hidden, .stride = hidden,
                                  .rotated = gpu->desc->rotated};
    step.ffn.group_count = rows * top_k;
    step.ffn.groups = CARVE(space, expert_group, step.ffn.group_count, 1);
    step.ffn.outputs = gpu->shared.miss_outputs;
    space->used = round_up(space->used, DEVICE_ALIGNMENT);
    step.workspace = carve_bytes(space, gpu->api->workspace_bytes(&step));
    return step;
}

uint64_t remote_ffn_bytes(const gpu_tier *gpu) {
    scratch space = {.memory = gpu->cards[0].arena};
    lay_out(gpu, MAX_GRAPH_ROWS, gpu->program->max_top_k, &space);
    return space.used;
}

gpu_mark remote_ffn_start(gpu_tier *gpu, uint32_t card_index, uint32_t layer, const routing *chosen) {
    uint32_t slots = chosen->rows * chosen->top_k, found = 0;
    expert_group *groups = gpu->shared.remote_groups + (size_t)card_index * slots;
    for (uint32_t slot = 0; slot < slots; slot++) {
        vram_place place = store_vram_find(gpu->host->experts, key_of(gpu, layer, chosen->choices[slot]));
        bool here = place.slot != NO_SLOT && place.device == card_index;
        groups[slot] = (expert_group){here ? vram_address(gpu, place) : NULL, slot, 1};
        found += here;
    }
    if (!found)
        return (gpu_mark){0};
    gpu_device *device = gpu->cards[card_index].device;
    gpu_step step =
        lay_out(gpu, chosen->rows, chosen->top_k, &(scratch){.memory = gpu->cards[card_index].arena});
    gpu->api->copy(device, QUEUE_COMPUTE, (void *)step.ffn.input.values, gpu->shared.remote_inputs,
                   (uint64_t)chosen->rows * gpu->desc->hidden * sizeof(float));
    gpu->api->copy(device, QUEUE_COMPUTE, (void *)step.ffn.groups, groups, slots * sizeof *groups);
    gpu->api->run(device, &step);
    return gpu->api->mark(device, QUEUE_COMPUTE);
}
