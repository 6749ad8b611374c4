/* The kernels and variables of one PTX text. */
#ifndef TESTS_CUDA_PTX_MODULE_H
#define TESTS_CUDA_PTX_MODULE_H

#include <list>
#include <map>
#include <mutex>

#include "tests/cuda/ptx/lexer.h"
#include "tests/cuda/ptx/program.h"
#include "tests/cuda/ptx/ptx.h"

struct ptx_kernel {
    const ptx_module *module;
    std::string_view argument_name, body;
    uint32_t argument_bytes, max_threads = 1024;
    std::once_flag is_decoded;
    ptx::program program;
};

struct ptx_module {
    std::map<std::string_view, ptx_kernel> kernels;
    std::map<std::string_view, uint64_t> addresses; /* of variables, each within its own state space */
    std::list<std::vector<ptx::row>> storage;
    std::vector<ptx_range> globals;
};

namespace ptx {

/* Dynamic shared memory does not start at 0 on every GPU. */
constexpr uint32_t SHARED_START = 1024;

struct variable {
    std::string_view name;
    uint32_t element_bytes, bytes;
};

/* Reads the likes of `.align 8 .b8 name[24]`. */
variable parse_variable(lexer &in);

/* image.cpp */
std::string_view ptx_in_fatbin(const void *fatbin, unsigned capability);

/* decode.cpp */
program decode(const ptx_kernel &kernel);

} // namespace ptx

#endif
