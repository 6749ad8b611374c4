/* The order in which the parts of a divergent warp take turns.
 *
 * If the part that is furthest behind always runs, the parts meet again where their paths join, as on a GPU.
 * The order of the text will not do for "behind", since nvcc moves unlikely paths to the end. So this is a
 * topological order of the control flow without its loops, and otherwise that of the text. */
#include <algorithm>
#include <queue>

#include "tests/cuda/ptx/program.h"

namespace ptx {

namespace {

struct node {
    std::vector<uint32_t> successors;
    uint32_t predecessors;
    bool is_visited, is_on_path;
};

std::vector<uint32_t> successors_of(const instruction &i, uint32_t index) {
    std::vector<uint32_t> found;
    if (i.is_guarded || (i.control != flow::branch && i.control != flow::exit))
        found.push_back(index + 1);
    if (i.control == flow::branch)
        found.push_back(i.target);
    return found;
}

/* A depth-first search that leaves out the edges which close loops. */
std::vector<node> forward_edges(const std::vector<instruction> &code) {
    std::vector<node> nodes(code.size());
    std::vector<std::pair<uint32_t, std::vector<uint32_t>>> path; /* with the edges that are still to try */
    auto enter = [&](uint32_t index) {
        nodes[index].is_visited = nodes[index].is_on_path = true;
        path.emplace_back(index, successors_of(code[index], index));
    };
    for (enter(0); !path.empty();) {
        auto &[from, untried] = path.back();
        if (untried.empty()) {
            nodes[from].is_on_path = false;
            path.pop_back();
            continue;
        }
        uint32_t to = untried.back();
        untried.pop_back();
        if (nodes[to].is_on_path)
            continue;
        nodes[from].successors.push_back(to);
        nodes[to].predecessors++;
        if (!nodes[to].is_visited)
            enter(to);
    }
    return nodes;
}

} // namespace

void rank_instructions(std::vector<instruction> &code) {
    std::vector<node> nodes = forward_edges(code);
    std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> ready;
    ready.push(0);
    for (uint32_t rank = 0; !ready.empty(); rank++) {
        uint32_t index = ready.top();
        ready.pop();
        code[index].rank = rank;
        for (uint32_t successor : nodes[index].successors)
            if (!--nodes[successor].predecessors)
                ready.push(successor);
    }
}

} // namespace ptx
