/* All of a feed-forward layer while decoding, in two kernels. Tokens that chose the same expert read it once.
 */
#ifndef CUDA_KERNELS_EXPERTS_CUH
#define CUDA_KERNELS_EXPERTS_CUH

#include "cuda/kernels/combine.cuh"
#include "cuda/kernels/multiply_rows.cuh"

struct expert_block {
    uint32_t network;
    const uint8_t *slab;
    uint32_t panel;
    bool has_tokens;
};

/* By one warp, a lane to a token. Of the slots that share a slab, the first of each piece computes that
 * piece. */
DEVICE void list_sharers(const expert_products &e, uint32_t slot, const uint8_t *slab) {
    panel_space &space = shared_memory<panel_space>();
    const product &p = e.networks[ROUTED_NETWORK];
    const combine_step &s = e.combine.step;
    uint32_t token = lane_index(), same = UINT32_MAX;
    UNROLLED_BY(8)
    for (uint32_t k = 0; k < (token < p.tokens ? s.top_k : 0); k++)
        same = s.chosen_slabs[token * s.top_k + k] == slab ? token * s.top_k + k : same;
    uint32_t sharers = __ballot_sync(ALL_LANES, same != UINT32_MAX),
             earlier = __popc(__ballot_sync(ALL_LANES, same < slot));
    uint32_t place = __popc(sharers & ((1u << token) - 1)) - earlier;
    if (same != UINT32_MAX && place < p.piece_tokens) {
        space.inputs[place] = p.slots_per_input ? token : same;
        space.outputs[place] = same;
    }
    if (token == 0)
        space.count = earlier % p.piece_tokens ? 0 : min(__popc(sharers) - earlier, p.piece_tokens);
}

DEVICE expert_block find_work(const expert_products &e) {
    const product &shared = e.networks[SHARED_NETWORK];
    if (blockIdx.x < e.shared_blocks)
        return {SHARED_NETWORK, nullptr, blockIdx.x / shared.pieces,
                list_piece(shared, {nullptr, 0, shared.tokens}, blockIdx.x % shared.pieces)};
    uint32_t block = blockIdx.x - e.shared_blocks, slot = block % e.slots;
    const uint8_t *slab = e.combine.step.chosen_slabs[slot];
    if (slab && warp_index() == 0)
        list_sharers(e, slot, slab);
    __syncthreads();
    return {ROUTED_NETWORK, slab, block / e.slots, slab && shared_memory<panel_space>().count};
}

/* A block has the same panel of the gates and of the ups, and leaves their activation in place of the gates.
 */
DEVICE void run_experts_up(const expert_products &e) {
    const panel_space &space = shared_memory<panel_space>();
    expert_block b = find_work(e);
    const product &p = e.networks[b.network];
    if (!b.has_tokens)
        return;
    sum_panels(p, [&](uint32_t index) { return panel_of(part_in(p, index, b.slab), b.panel); });
    each_group(space.count, [&](uint32_t token, bool exists) {
        projection_part gate = part_in(p, SLAB_GATE, b.slab).what;
        uint32_t row = b.panel * PANEL_ROWS + column_in_group(), width = gate.weights.rows;
        float gates[8], ups[8];
        gather_eight(p, gate, SLAB_GATE, row, token, gates);
        gather_eight(p, part_in(p, SLAB_UP, b.slab).what, SLAB_UP, row, token, ups);
        activate(gates, ups, p.activation);
        write_eight(gate.outputs + (size_t)space.outputs[token] * gate.stride, row, exists ? width : 0,
                    gates);
        hand_off(p.next, space.outputs[token], row, width, gates, exists);
    });
}

/* The last block to finish a panel combines it, for every token. */
DEVICE void run_experts_down(const expert_products &e) {
    expert_block b = find_work(e);
    const product &p = e.networks[b.network];
    prefetch_panel(e.combine.next.norm, b.panel * PANEL_ROWS, e.combine.step.hidden);
    if (b.has_tokens)
        multiply_panels(p, part_in(p, 0, b.slab), b.panel);
    if (!last_to_arrive(b.panel, e.slots + e.networks[SHARED_NETWORK].pieces,
                        shared_memory<panel_space>().is_last))
        return;
    each_group(p.tokens, [&](uint32_t token, bool exists) {
        combine_eight(e.combine, token, b.panel * PANEL_ROWS + column_in_group(), exists);
    });
}

#endif
