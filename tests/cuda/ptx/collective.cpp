/* Shuffles, votes and barriers. Our kernels give each of them the whole warp or block, and that is required
 * here. */
#include "tests/cuda/ptx/instructions.h"
#include "tests/cuda/ptx/warp.h"

namespace ptx {

namespace {

/* The mask of members is always the last operand. */
void require_whole_warp(const warp &w, const instruction &i) {
    lane_mask members = ALL_LANES;
    for (lane_mask named : w.read(i.operands[i.operand_count - 1])->lane)
        members &= named;
    if (members != ALL_LANES)
        fault("the mask must name every lane");
}

enum class shuffle_mode { up, down, butterfly, index };

/* `limits` has the last lane of a segment in its low byte, and above that the bits which tell segments apart.
 */
template <shuffle_mode MODE, uint32_t RESULTS> void shuffle(warp &w, const instruction &i, lane_mask lanes) {
    require_whole_warp(w, i);
    const row &values = *w.read(i.operands[RESULTS]), &steps = *w.read(i.operands[RESULTS + 1]),
              &limits = *w.read(i.operands[RESULTS + 2]);
    row results[2];
    for (int lane = 0; lane < int(LANES); lane++) {
        int step = steps.lane[lane] % LANES, segment = (limits.lane[lane] >> 8) % LANES;
        int limit = (lane & segment) | (limits.lane[lane] % LANES & ~segment);
        int source = MODE == shuffle_mode::up          ? lane - step
                     : MODE == shuffle_mode::down      ? lane + step
                     : MODE == shuffle_mode::butterfly ? lane ^ step
                                                       : (lane & segment) | (step & ~segment);
        bool is_inside = MODE == shuffle_mode::up ? source >= limit : source <= limit;
        results[0].lane[lane] = is_inside ? source : lane;
        results[1].lane[lane] = is_inside;
    }
    for (uint32_t &source : results[0].lane)
        source = values.lane[source];
    for (uint32_t n = 0; n < RESULTS; n++)
        w.write(i.operands[n], results[n], lanes);
}

template <shuffle_mode MODE> void define_shuffle(instruction_set &set, const std::string &name) {
    set[name] = {shuffle<MODE, 1>, 5, flow::collective};
    set[name + " |"] = {shuffle<MODE, 2>, 6, flow::collective};
}

template <class VERDICT> definition vote(VERDICT) {
    handler count = [](warp &w, const instruction &i, lane_mask lanes) {
        require_whole_warp(w, i);
        row result;
        std::ranges::fill(result.lane, VERDICT()(w.lanes_where(i.operands[1])));
        w.write(i.operands[0], result, lanes);
    };
    return {count, 3, flow::collective};
}

void sync_warp(warp &w, const instruction &i, lane_mask) {
    require_whole_warp(w, i);
    w.memory->races.sync_warp(w.index);
}

/* The waiting is done by launch.cpp. */
void sync_block(warp &w, const instruction &i, lane_mask) {
    if (w.read(i.operands[0])->lane[0] != 0)
        fault("only barrier 0 is known here");
}

} // namespace

void define_collectives(instruction_set &set) {
    define_shuffle<shuffle_mode::up>(set, "shfl.sync.up.b32");
    define_shuffle<shuffle_mode::down>(set, "shfl.sync.down.b32");
    define_shuffle<shuffle_mode::butterfly>(set, "shfl.sync.bfly.b32");
    define_shuffle<shuffle_mode::index>(set, "shfl.sync.idx.b32");
    set["vote.sync.ballot.b32"] = vote([](lane_mask ayes) { return ayes; });
    set["vote.sync.any.pred"] = vote([](lane_mask ayes) { return ayes != 0; });
    set["vote.sync.all.pred"] = vote([](lane_mask ayes) { return ayes == ALL_LANES; });
    set["bar.warp.sync"] = {sync_warp, 1, flow::collective};
    set["bar.sync"] = {sync_block, 1, flow::barrier};
}

} // namespace ptx
