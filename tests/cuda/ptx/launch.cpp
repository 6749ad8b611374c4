/* A grid runs one block at a time, and a block one warp at a time from barrier to barrier. The orders are
 * shuffled anew each time, since a GPU promises none. */
#include <numeric>

#include "base/random.h"
#include "tests/cuda/ptx/module.h"
#include "tests/cuda/ptx/warp.h"

namespace ptx {

namespace {

constexpr uint32_t MAX_SHARED_BYTES = 48 << 10;

std::vector<uint32_t> shuffled(size_t count) {
    static thread_local random_state generator = {1};
    std::vector<uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = count; i > 1; i--)
        std::swap(order[i - 1], order[random_below(&generator, i)]);
    return order;
}

void check_limits(const ptx_kernel &kernel, const ptx_launch &launch) {
    auto [x, y, z] = launch.grid;
    if (!x || !y || !z || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX)
        fault("the grid is empty or too large");
    if (!launch.threads || launch.threads % LANES || launch.threads > kernel.max_threads)
        fault("a block must be whole warps, within the kernel's launch bounds");
    if (launch.shared_bytes > MAX_SHARED_BYTES)
        fault("a block asks for more than 48 KiB of shared memory");
}

std::vector<warp> make_warps(const program &kernel, block_memory &memory, uint32_t count) {
    static thread_local std::vector<row> registers;
    registers.resize(std::max<size_t>(registers.size(), count * kernel.register_rows));
    std::vector<warp> warps;
    for (uint32_t i = 0; i < count; i++)
        warps.push_back({&kernel, &memory, i, &registers[i * kernel.register_rows], {}, {}, 0});
    return warps;
}

void start_warp(warp &w, const ptx_launch &launch, uint32_t block) {
    auto [x, y, z] = launch.grid;
    const uint32_t special[std::size(SPECIAL_REGISTERS)] = {
        w.index * LANES, 0, launch.threads, block % x, block / x % y, block / x / y, x, y, z};
    for (uint32_t i = 0; i < std::size(special); i++)
        std::ranges::fill(w.registers[i].lane, special[i]);
    for (uint32_t i : {0, 1}) /* %tid.x and %laneid */
        std::iota(std::begin(w.registers[i].lane), std::end(w.registers[i].lane), special[i]);
    w.paths = {{w.kernel->code.data(), ALL_LANES}};
}

/* False once the block has ended. */
bool run_to_barrier(std::vector<warp> &warps) {
    std::vector<const instruction *> stops;
    for (uint32_t index : shuffled(warps.size()))
        stops.push_back(warps[index].run());
    for (const instruction *stop : stops)
        if (stop != stops[0])
            fault("only some warps come to `", (stop ? stop : stops[0])->text, "`");
    return stops[0];
}

uint64_t run_grid(const ptx_kernel &kernel, const ptx_launch &launch) {
    block_memory memory(kernel, launch);
    std::vector<warp> warps = make_warps(kernel.program, memory, launch.threads / LANES);
    for (uint32_t block : shuffled(size_t(launch.grid[0]) * launch.grid[1] * launch.grid[2])) {
        memory.start_block();
        for (warp &w : warps)
            start_warp(w, launch, block);
        while (run_to_barrier(warps))
            memory.races.pass_barrier();
    }
    uint64_t executed = 0;
    for (const warp &w : warps)
        executed += w.executed;
    return executed;
}

} // namespace

} // namespace ptx

const char *ptx_run(ptx_kernel *kernel, const ptx_launch *launch, uint64_t *instructions) {
    return ptx::error_of([&] {
        ptx::check_limits(*kernel, *launch);
        std::call_once(kernel->is_decoded, [&] { kernel->program = ptx::decode(*kernel); });
        *instructions = ptx::run_grid(*kernel, *launch);
    });
}
