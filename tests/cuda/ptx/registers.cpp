/* PTX gives nearly every result a register of its own, which comes to megabytes for a warp. So registers that
 * live between two branch targets take turns in a few rows, which stay in the processor's cache. */
#include <utility>

#include "tests/cuda/ptx/program.h"

namespace ptx {

namespace {

struct lifetime {
    bool is_used, is_local, has_row;
    uint32_t block, last_use;
    uint16_t row;
};

/* Sources come before results, as they do in time. */
template <class WORK> void for_each_register(instruction &i, WORK work) {
    auto visit = [&](operand &one, bool is_result) {
        if (!one.is_constant && one.index >= std::size(SPECIAL_REGISTERS))
            work(one, is_result);
    };
    if (i.is_guarded)
        visit(i.guard, false);
    for (uint32_t n = i.operand_count; n--;)
        visit(i.operands[n], n < i.result_count);
}

std::vector<lifetime> find_lifetimes(program &kernel) {
    std::vector<bool> is_target(kernel.code.size());
    for (const instruction &i : kernel.code)
        if (i.control == flow::branch)
            is_target[i.target] = true;

    std::vector<lifetime> lifetimes(kernel.register_rows);
    for (uint32_t index = 0, block = 0; index < kernel.code.size(); index++) {
        instruction &i = kernel.code[index];
        block += is_target[index];
        for_each_register(i, [&](operand one, bool is_result) {
            lifetime &life = lifetimes[one.index];
            life.is_local = life.is_used ? life.is_local && life.block == block : is_result && !i.is_guarded;
            life.is_used = true;
            life.block = block;
            life.last_use = index;
        });
    }
    return lifetimes;
}

} // namespace

void share_rows(program &kernel) {
    std::vector<lifetime> lifetimes = find_lifetimes(kernel);
    std::vector<uint16_t> vacant[2]; /* narrow and wide */
    kernel.register_rows = std::size(SPECIAL_REGISTERS);
    for (uint32_t index = 0; index < kernel.code.size(); index++) {
        std::vector<operand> ended;
        for_each_register(kernel.code[index], [&](operand &one, bool) {
            lifetime &life = lifetimes[one.index];
            if (!life.has_row && life.is_local && !vacant[one.is_wide].empty()) {
                life.row = vacant[one.is_wide].back();
                vacant[one.is_wide].pop_back();
            } else if (!life.has_row) {
                life.row = kernel.register_rows;
                kernel.register_rows += 1 + one.is_wide;
            }
            life.has_row = true;
            one.index = life.row;
            if (life.last_use == index && std::exchange(life.is_local, false))
                ended.push_back(one);
        });
        for (operand one : ended)
            vacant[one.is_wide].push_back(one.index);
    }
}

} // namespace ptx
