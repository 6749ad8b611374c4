/* The instruction set, by whole names such as `mul.wide.u32`, so that no modifier can be overlooked. */
#ifndef TESTS_CUDA_PTX_INSTRUCTIONS_H
#define TESTS_CUDA_PTX_INSTRUCTIONS_H

#include <string>
#include <unordered_map>

#include "tests/cuda/ptx/program.h"

namespace ptx {

struct definition {
    handler execute;
    uint32_t operand_count;
    flow control = flow::next;
    transfer memory = {};
};

/* Where operands change the meaning, the name shows it: `mov.b64 {}=` unpacks a register, `mov.b64 ={}` packs
 * one, and `shfl.sync.up.b32 |` has a second result. */
using instruction_set = std::unordered_map<std::string, definition>;

void define_arithmetic(instruction_set &set);
void define_transfers(instruction_set &set);
void define_collectives(instruction_set &set);
void define_matrices(instruction_set &set);

} // namespace ptx

#endif
