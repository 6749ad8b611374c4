/* Errors are exceptions inside the interpreter, and text outside it. */
#ifndef TESTS_CUDA_PTX_FAULT_H
#define TESTS_CUDA_PTX_FAULT_H

#include <sstream>
#include <stdexcept>
#include <string>

namespace ptx {

template <class... PARTS> [[noreturn, gnu::cold, gnu::noinline]] void fault(PARTS... parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw std::runtime_error(message.str());
}

template <class WORK> const char *error_of(WORK work) {
    static thread_local std::string message;
    try {
        work();
        return nullptr;
    } catch (const std::runtime_error &error) {
        message = error.what();
        return message.c_str();
    }
}

} // namespace ptx

#endif
