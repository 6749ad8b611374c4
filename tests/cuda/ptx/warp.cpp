/* Control flow within a warp. Its lanes part at a branch, and join when they come to the same instruction. */
#include "tests/cuda/ptx/warp.h"

namespace ptx {

namespace {

constexpr uint32_t BLOCKED = UINT32_MAX;

bool is_blocked(const path &p) {
    return p.lanes != ALL_LANES && (p.next->control == flow::collective || p.next->control == flow::barrier);
}

uint32_t turn_of(const path &p) {
    return is_blocked(p) ? BLOCKED : p.next->rank;
}

void set_aside(warp &w, path parked) {
    auto same = std::ranges::find(w.paths, parked.next, &path::next);
    if (same != w.paths.end())
        same->lanes |= parked.lanes;
    else if (parked.lanes)
        w.paths.push_back(parked);
}

path take_earliest(warp &w) {
    auto earliest = std::ranges::min_element(w.paths, {}, turn_of);
    path taken = *earliest;
    w.paths.erase(earliest);
    if (is_blocked(taken))
        fault("only some lanes of warp ", w.index, " come to `", taken.next->text, "`");
    return taken;
}

lane_mask guarded_lanes(const warp &w, const instruction &i, lane_mask lanes) {
    return i.is_guarded ? lanes & (w.lanes_where(i.guard) ^ (i.is_guard_negated ? ALL_LANES : 0)) : lanes;
}

void execute(warp &w, const instruction &i, lane_mask lanes) {
    try {
        if (i.control != flow::next && lanes != ALL_LANES)
            fault("only some lanes take part");
        i.execute(w, i, lanes);
    } catch (const std::runtime_error &error) {
        fault(error.what(), ", in warp ", w.index, " at `", i.text, "`");
    }
}

/* Runs one path until it splits, ends, is blocked or is no longer the earliest. Returns a barrier that it has
 * come to. */
const instruction *follow(warp &w, path p) {
    uint32_t others = BLOCKED;
    for (const path &other : w.paths)
        others = std::min(others, turn_of(other));

    const instruction *barrier = nullptr;
    do {
        const instruction &i = *p.next++;
        lane_mask lanes = guarded_lanes(w, i, p.lanes);
        w.executed++;
        if (!lanes)
            continue;
        if (i.control == flow::branch && lanes == p.lanes) {
            p.next = &w.kernel->code[i.target];
        } else if (i.control == flow::branch || i.control == flow::exit) {
            if (i.control == flow::branch)
                set_aside(w, {&w.kernel->code[i.target], lanes});
            p.lanes &= ~lanes;
            break;
        } else {
            execute(w, i, lanes);
            if (i.control == flow::barrier)
                barrier = &i;
        }
    } while (!barrier && turn_of(p) < others);
    set_aside(w, p);
    return barrier;
}

} // namespace

const instruction *warp::run() {
    while (!paths.empty())
        if (const instruction *barrier = follow(*this, take_earliest(*this)))
            return barrier;
    if (!copies.empty())
        fault("warp ", index, " ends with copies in flight");
    return nullptr;
}

} // namespace ptx
