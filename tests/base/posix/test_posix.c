/* What only a POSIX system can show: signals, limits, pipes and the page cache. */
#include "tests/support/test.h"

#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/os.h"
#include "base/text_file.h"

static sluice_error error;

/* Returns the child's wait status, and what it wrote to stderr. */
static int in_child(int (*run)(void), char output[1024]) {
    int ends[2], status;
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(ends[1], STDERR_FILENO);
        _exit(run());
    }
    close(ends[1]);
    assert_int_equal(waitpid(child, &status, 0), child);
    memset(output, 0, 1024);
    assert_true(read(ends[0], output, 1023) >= 0);
    close(ends[0]);
    return status;
}

static os_mapping cut_mapping;

static int touch_the_cut_mapping(void) {
    os_exit_on_mapping_fault("the model was cut short");
    return *(const volatile uint8_t *)cut_mapping.data;
}

static void a_truncated_mapping_is_an_error_not_a_crash(void **state) {
    (void)state;
    os_file *file = os_open(scratch_text("cut", "weights"), OS_UPDATE, &error);
    assert_ok(file && os_map(file, 0, 7, &cut_mapping, &error) && os_truncate(file, 0, &error), &error);
    char output[1024];
    int status = in_child(touch_the_cut_mapping, output);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) == 1);
    assert_string_equal(output, "the model was cut short\n");
    os_unmap(&cut_mapping);
    os_close(file);
}

static int interrupt_repeatedly(void) {
    os_catch_interrupts();
    for (int signals = 0; signals < 2; signals++) {
        raise(signals ? SIGTERM : SIGINT);
        fputs(os_interrupted() ? "set " : "clear ", stderr);
        os_clear_interrupt();
        fputs(os_interrupted() ? "set " : "clear ", stderr);
    }
    raise(SIGINT);
    fputs("alive", stderr);
    raise(SIGINT);
    return 0;
}

static void ctrl_c_sets_a_flag_and_then_ends_the_process(void **state) {
    (void)state;
    char output[1024];
    int status = in_child(interrupt_repeatedly, output);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGINT);
    assert_string_equal(output, "set clear set set alive");
}

static int lock_past_the_limit(void) {
    /* Root is exempt from the limit. */
    struct rlimit limit = {64 * KIB, 64 * KIB};
    if (setrlimit(RLIMIT_MEMLOCK, &limit) < 0 || (getuid() == 0 && setuid(65534) < 0))
        return 2;
    char *pages = os_pages_allocate(MIB, false);
    if (!os_lock_memory(pages, 32 * KIB, &error) || os_lock_memory(pages, MIB, &error))
        return 1;
    fputs(error.message, stderr);
    return 0;
}

static void a_refused_lock_gives_the_limit_and_the_remedy(void **state) {
    (void)state;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip(); /* the sanitizers replace mlock with nothing */
#endif
    char output[1024];
    assert_int_equal(in_child(lock_past_the_limit, output), 0);
    assert_non_null(strstr(output, "only 64.0 KiB; raise that with `ulimit -l"));
}

static void write_to_pipe(void *path) {
    FILE *stream = fopen(path, "w");
    for (int i = 0; stream && i < 50000; i++)
        fputs("four", stream);
    if (stream)
        fclose(stream);
}

static void a_pipe_is_read_as_text_but_is_no_file(void **state) {
    (void)state;
    const char *path = scratch_path("pipe");
    assert_int_equal(mkfifo(path, 0600), 0);
    assert_fails(os_open(path, OS_READ, &error), &error, SLUICE_E_IO, "is a pipe or a device");
    assert_fails(file_write_atomically(path, "", 0, &error), &error, SLUICE_E_IO, "is a pipe or a device");

    os_thread *writer = os_thread_start(write_to_pipe, (void *)path, &error);
    byte_buffer text;
    assert_ok(writer && text_file_read(path, MIB, &text, &error), &error);
    assert_int_equal(text.size, 200000);
    os_thread_join(writer);
    buffer_free(&text);
}

static void the_page_cache_is_counted(void **state) {
    (void)state;
    static const char zeros[256 << 10];
    os_file *file = os_open(scratch_file("cached", zeros, sizeof zeros), OS_UPDATE, &error);
    assert_ok(file && os_truncate(file, 2 * sizeof zeros, &error), &error);
    assert_int_equal(os_cached_bytes(file, 0, 0), sizeof zeros);
    assert_int_equal(os_cached_bytes(file, 64 * KIB, 64 * KIB), 64 * KIB);
    os_close(file);
}

static bool is_like_nfs;

WRAPPER(int, posix_rename_new, const char *from, const char *to) {
    errno = EINVAL;
    return is_like_nfs ? -1 : __real_posix_rename_new(from, to);
}

static void renaming_to_a_new_name_replaces_only_a_dead_link(void **state) {
    (void)state;
    for (int round = 0; round < 2; round++) {
        is_like_nfs = round;
        const char *from = scratch_text("from", "ours"), *to = scratch_text("to", "");
        bool taken;
        os_info info;
        assert_false(os_rename_new(from, to, &taken, &error));
        assert_true(taken && os_path_info(to, &info) && info.size == 0);
        assert_true(unlink(to) == 0 && symlink("nowhere", to) == 0);
        assert_ok(os_rename_new(from, to, &taken, &error), &error);
        assert_ok(os_rename_new(to, from, &taken, &error), &error);
        assert_true(!taken && os_path_info(from, &info) && info.size == 4 && os_path_kind(to) == OS_MISSING);
    }
}

static void a_private_folder_is_closed_to_others_or_refused(void **state) {
    (void)state;
    const char *path = scratch_path("private");
    struct stat status;
    for (int round = 0; round < 2; round++) {
        assert_ok(os_make_private_folder(path, &error), &error);
        assert_true(stat(path, &status) == 0 && (status.st_mode & ACCESSPERMS) == S_IRWXU);
        assert_int_equal(chmod(path, ACCESSPERMS), 0);
    }
    if (chown(path, geteuid() + 1, getegid()) == 0) /* which only the superuser may */
        assert_fails(os_make_private_folder(path, &error), &error, SLUICE_E_IO, "a private folder");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_truncated_mapping_is_an_error_not_a_crash),
        cmocka_unit_test(ctrl_c_sets_a_flag_and_then_ends_the_process),
        cmocka_unit_test(a_refused_lock_gives_the_limit_and_the_remedy),
        cmocka_unit_test(a_pipe_is_read_as_text_but_is_no_file),
        cmocka_unit_test(the_page_cache_is_counted),
        cmocka_unit_test(renaming_to_a_new_name_replaces_only_a_dead_link),
        cmocka_unit_test(a_private_folder_is_closed_to_others_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
