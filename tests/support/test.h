/* What every C test includes: cmocka, checks on a sluice_error, and a scratch folder. */
#ifndef TESTS_SUPPORT_TEST_H
#define TESTS_SUPPORT_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/error.h"

/* cmocka's fail() gives way to the project's. Tests fail with fail_msg. */
#pragma push_macro("fail")
#undef fail
#include <cmocka.h>
#pragma pop_macro("fail")
#undef fail_msg

#define fail_msg(...) test_stop(__FILE__, __LINE__, __VA_ARGS__)
_Noreturn void test_stop(const char *file, int line, const char *format, ...) PRINTF_LIKE(3);

/* Unlike cmocka's own, these tell analyzers that a failed test goes no further. */
#undef assert_true
#undef assert_non_null
#define assert_true(condition) ((condition) ? (void)0 : fail_msg("%s is false", #condition))
#define assert_non_null(pointer) ((pointer) ? (void)0 : fail_msg("%s is NULL", #pointer))

/* The call returns true or a pointer; otherwise the test fails with the error's message. */
#define assert_ok(call, error) ((call) ? (void)0 : fail_msg("%s: %s", #call, (error)->message))

/* The call returns false or NULL, with this status and a message that contains `words`. */
#define assert_fails(call, error, status, words)                                                             \
    test_check_failure(__FILE__, __LINE__, !(call), error, status, words)
void test_check_failure(const char *file, int line, bool call_failed, const sluice_error *error,
                        sluice_status status, const char *words);

/* Starts the definition of a function that takes the place of `name` in this test. The original is
 * __real_name. */
#define WRAPPER(result, name, ...)                                                                           \
    result __real_##name(__VA_ARGS__);                                                                       \
    result __wrap_##name(__VA_ARGS__);                                                                       \
    result __wrap_##name(__VA_ARGS__)

/* A path inside a folder of this process, which is removed at exit. The string lasts until then. */
const char *scratch_path(const char *name);
/* Writes a file there, making folders as needed, and returns its path. */
const char *scratch_file(const char *name, const void *data, size_t size);
const char *scratch_text(const char *name, const char *text);

#endif
