/* Files, folders, mappings and the read queue, on the real system and with its reads made to falter. */
#include "tests/support/test.h"

#include "base/path.h"
#include "base/system.h"
#include "base/text_file.h"

enum { BLOCK = 64 << 10, BLOCKS = 32 };

static sluice_error error;

/* The code that has this meaning on this system. */
static int code_meaning_that(code_meaning meaning) {
    int code = 1;
    while (system_meaning(code) != meaning)
        code++;
    return code;
}

static _Atomic enum { NO_FAULT, FALTER, REFUSE_DIRECT, DRIVE_FAILS, DRIVE_FULL } fault;

int __real_system_read(os_file *file, uint64_t offset, void *data, size_t size, size_t *count);
int __wrap_system_read(os_file *file, uint64_t offset, void *data, size_t size, size_t *count);
int __real_system_write(os_file *file, uint64_t offset, const void *data, size_t size, size_t *count);
int __wrap_system_write(os_file *file, uint64_t offset, const void *data, size_t size, size_t *count);

/* Faltering interrupts every other call, and halves the rest. */
static bool interrupts(void) {
    static atomic_uint calls;
    return fault == FALTER && calls++ % 2;
}

int __wrap_system_read(os_file *file, uint64_t offset, void *data, size_t size, size_t *count) {
    if (interrupts())
        return code_meaning_that(CODE_TRY_AGAIN);
    if (fault == REFUSE_DIRECT || fault == DRIVE_FAILS)
        return code_meaning_that(fault == DRIVE_FAILS ? CODE_DEVICE : CODE_INVALID);
    int code = __real_system_read(file, offset, data, size, count);
    if (fault == FALTER && *count > 2 * (size_t)OS_DIRECT_ALIGNMENT)
        *count = *count / 2 + 1;
    return code;
}

int __wrap_system_write(os_file *file, uint64_t offset, const void *data, size_t size, size_t *count) {
    if (interrupts() || fault == DRIVE_FULL)
        return code_meaning_that(fault == DRIVE_FULL ? CODE_NO_SPACE : CODE_TRY_AGAIN);
    return __real_system_write(file, offset, data, fault == FALTER ? size / 2 + 1 : size, count);
}

static os_file *must_open(const char *path, os_open_mode mode) {
    os_file *file = os_open(path, mode, &error);
    if (!file && error.status == SLUICE_E_UNSUPPORTED)
        skip();
    assert_ok(file, &error);
    return file;
}

/* Every word of the file holds its own offset. */
static const char *patterned_file(uint64_t start, size_t size) {
    fault = NO_FAULT;
    static uint64_t words[BLOCKS * BLOCK / 8];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = start + 8 * i;
    const char *path = scratch_path("pattern");
    os_file *file = must_open(path, OS_CREATE);
    assert_ok(os_write(file, start, words, size, &error), &error);
    os_close(file);
    return path;
}

static void assert_pattern(const void *data, uint64_t offset, size_t size) {
    for (size_t i = 0; i < size / 8; i++)
        assert_true(((const uint64_t *)data)[i] == offset + 8 * i);
}

static void *block_memory(void) {
    void *memory = os_pages_allocate(BLOCKS * BLOCK, false);
    assert_non_null(memory);
    return memory;
}

/* ---- Files ---- */

static void failures_to_open_say_why(void **state) {
    (void)state;
    assert_fails(os_open(scratch_path("absent"), OS_READ, &error), &error, SLUICE_E_NOT_FOUND, "(error 2)");
    assert_fails(os_open(scratch_path("no/such"), OS_CREATE, &error), &error, SLUICE_E_NOT_FOUND,
                 "cannot create");
    assert_fails(os_open(scratch_path(""), OS_READ, &error), &error, SLUICE_E_IO, "is a folder");
    assert_fails(os_open(scratch_path(""), OS_CREATE, &error), &error, SLUICE_E_IO, "is a folder");
}

static void short_and_interrupted_transfers_continue(void **state) {
    (void)state;
    os_file *file = must_open(patterned_file(0, 2 * BLOCK), OS_UPDATE);
    char *data = block_memory();
    fault = FALTER;
    assert_ok(os_read(file, 8, data, BLOCK, &error), &error);
    assert_pattern(data, 8, BLOCK);
    assert_ok(os_write(file, BLOCK, data, BLOCK, &error), &error);
    assert_ok(os_read(file, BLOCK, data + BLOCK, BLOCK, &error), &error);
    assert_pattern(data + BLOCK, 8, BLOCK);
    os_close(file);
    os_pages_free(data, BLOCKS * BLOCK);
}

static void a_failed_write_leaves_the_old_file_and_nothing_else(void **state) {
    (void)state;
    fault = NO_FAULT;
    const char *path = scratch_text("atomic/file", "old");
    fault = DRIVE_FULL;
    assert_fails(file_write_atomically(path, "newer", 5, &error), &error, SLUICE_E_IO, "free some space");
    fault = NO_FAULT;
    os_info before, after;
    assert_true(os_path_info(path, &before) && before.size == 3);
    assert_ok(file_write_atomically(path, "newer", 5, &error), &error);
    assert_true(os_path_info(path, &after) && after.size == 5 && !os_same_file(&before, &after));

    os_listing listing;
    assert_ok(os_list_folder(scratch_path("atomic"), &listing, &error), &error);
    assert_int_equal(listing.count, 1);
    os_listing_free(&listing);
}

static void a_change_since_opening_is_seen(void **state) {
    (void)state;
    const char *path = patterned_file(0, BLOCK);
    os_file *reader = must_open(path, OS_READ), *writer = must_open(path, OS_UPDATE);
    os_info by_file, by_path;
    assert_true(os_file_info(reader, &by_file, &error) && os_path_info(path, &by_path));
    assert_true(os_same_file(&by_file, &by_path));
    assert_in_range(by_file.modified_ns / NS_PER_SECOND, os_unix_time() - 600, os_unix_time() + 2);
    assert_false(os_file_changed(reader));
    assert_ok(os_preallocate(writer, 3 * BLOCK, &error) && os_preallocate(writer, BLOCK, &error), &error);
    assert_true(os_file_changed(reader) && os_file_size(reader) == BLOCK);
    assert_true(os_path_info(path, &by_path) && by_path.size == 3 * BLOCK);
    os_close(reader);
    os_close(writer);
}

static void a_lock_keeps_out_lockers_but_not_readers(void **state) {
    (void)state;
    const char *path = scratch_text("locked", "x");
    os_file *first = must_open(path, OS_CREATE_OR_KEEP), *second = must_open(path, OS_CREATE_OR_KEEP);
    char byte;
    assert_ok(os_lock_file(first, true, &error), &error);
    assert_fails(os_lock_file(second, false, &error), &error, SLUICE_E_LIMIT, "another process");
    assert_ok(os_read(second, 0, &byte, 1, &error), &error);
    os_close(first);
    assert_ok(os_lock_file(second, false, &error), &error);
    os_close(second);
}

static void long_and_non_ascii_paths_work(void **state) {
    (void)state;
    byte_buffer name = {0};
    for (int i = 0; i < 30; i++)
        buffer_append_text(&name, "модели 模型/");
    const char *folder = scratch_path(name.data);
    buffer_append_text(&name, "Привет.txt");
    const char *path = scratch_text(name.data, "你好");
    buffer_free(&name);

    char *other = path_join(folder, "a"), *absolute = os_absolute_path(path, &error);
    assert_ok(other && absolute && file_write_atomically(other, "", 0, &error), &error);
    assert_int_equal(os_path_kind(absolute), OS_REGULAR);
    os_listing listing;
    uint64_t space = 0;
    assert_ok(os_list_folder(folder, &listing, &error) && os_free_space(folder, &space, &error), &error);
    assert_true(listing.count == 2 && space > 0);
    assert_string_equal(listing.names[0], "a");
    assert_string_equal(listing.names[1], "Привет.txt");
    assert_ok(os_remove(path, &error) && os_remove(path, &error), &error);
    assert_int_equal(os_path_kind(path), OS_MISSING);
    assert_fails(os_make_folders(other, &error), &error, SLUICE_E_IO, "cannot make the folder");
    os_listing_free(&listing);
    free(other);
    free(absolute);
}

static void a_private_folder_is_the_users_to_fill(void **state) {
    (void)state;
    const int64_t long_ago = 1000000000123456700;
    for (int round = 0; round < 2; round++)
        assert_ok(os_make_private_folder(scratch_path("above/private"), &error), &error);
    const char *path = scratch_text("above/private/file", "text");
    os_info info;
    assert_ok(os_set_modified(path, long_ago, &error) && os_path_info(path, &info), &error);
    assert_int_equal(info.modified_ns, long_ago);
    assert_fails(os_make_private_folder(path, &error), &error, SLUICE_E_IO, "a private folder");
    assert_fails(os_set_modified(scratch_path("absent"), 0, &error), &error, SLUICE_E_NOT_FOUND, "absent");
}

/* ---- Every way to read ---- */

static os_completion read_through(os_queue *queue, os_request request) {
    os_completion completion;
    os_queue_submit(queue, &request, 1);
    assert_int_equal(os_queue_reap(queue, &completion, 1, OS_FOREVER), 1);
    return completion;
}

static void for_each_reader(const char *path, void (*check)(os_queue *queue, os_file *file, char *memory)) {
    for (os_open_mode mode = OS_READ; mode <= OS_READ_DIRECT; mode++) {
        os_file *file = must_open(path, mode);
        for (os_queue_kind kind = OS_QUEUE_BEST; kind <= OS_QUEUE_THREADS; kind++) {
            char *memory = block_memory();
            os_queue *queue = os_queue_open(kind, BLOCKS, &error);
            assert_ok(queue, &error);
            check(queue, file, memory);
            os_queue_close(queue);
            os_pages_free(memory, BLOCKS * BLOCK);
        }
        os_close(file);
    }
}

static void check_a_full_queue(os_queue *queue, os_file *file, char *memory) {
    uint64_t start = os_file_size(file) - BLOCKS * BLOCK;
    os_request requests[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        requests[i] = (os_request){file, start + i * BLOCK, BLOCK, memory + i * BLOCK, i};
    os_queue_submit(queue, requests, BLOCKS);
    uint64_t seen = 0;
    while (os_queue_pending(queue)) {
        os_completion done[5];
        for (size_t i = 0, count = os_queue_reap(queue, done, COUNT_OF(done), OS_FOREVER); i < count; i++) {
            assert_int_equal(done[i].status, SLUICE_OK);
            assert_pattern(memory + done[i].tag * BLOCK, start + done[i].tag * BLOCK, BLOCK);
            seen += (uint64_t)1 << done[i].tag;
        }
    }
    assert_int_equal(seen, ((uint64_t)1 << BLOCKS) - 1);
    /* Left for os_queue_close to wait for. */
    os_queue_submit(queue, requests, BLOCKS);
}

static void bytes_beyond_2_and_4_gib_are_right_on_every_path(void **state) {
    (void)state;
    for (uint64_t border = 2 * GIB; border <= 4 * GIB; border *= 2) {
        const char *path = patterned_file(border - MIB, BLOCKS * BLOCK);
        os_file *file = must_open(path, OS_READ);
        os_mapping mapping;
        assert_ok(os_map(file, border + 24, BLOCK, &mapping, &error), &error);
        os_close(file);
        for (os_advice advice = OS_WILL_NEED; advice <= OS_HUGE; advice++) {
            os_advise(mapping.data, mapping.size, advice);
            assert_pattern(mapping.data, border + 24, BLOCK);
        }
        os_unmap(&mapping);
        for_each_reader(path, check_a_full_queue);
    }
}

static void queued_reads_continue_too(void **state) {
    (void)state;
    const char *path = patterned_file(0, BLOCKS * BLOCK);
    fault = FALTER;
    for_each_reader(path, check_a_full_queue);
}

static void check_the_end(os_queue *queue, os_file *file, char *memory) {
    for (uint64_t offset = BLOCK; offset <= 2 * BLOCK; offset += BLOCK) {
        os_completion completion = read_through(queue, (os_request){file, offset, BLOCK, memory, 0});
        assert_fails(os_read_error(file, &completion, &error), &error, SLUICE_E_DAMAGED, "truncated");
        assert_fails(os_read(file, offset, memory, BLOCK, &error), &error, SLUICE_E_DAMAGED, "truncated");
    }
}

static void reading_past_the_end_is_damage(void **state) {
    (void)state;
    for_each_reader(patterned_file(0, BLOCK + 1000), check_the_end);
    for_each_reader(patterned_file(0, BLOCK + 5000), check_the_end);
}

static void a_refused_direct_read_differs_from_a_failing_drive(void **state) {
    (void)state;
    os_file *file = must_open(patterned_file(0, BLOCK), OS_READ_DIRECT);
    char *memory = block_memory();
    fault = REFUSE_DIRECT;
    assert_fails(os_read(file, 0, memory, BLOCK, &error), &error, SLUICE_E_UNSUPPORTED,
                 "refuses direct reads");
    fault = DRIVE_FAILS;
    assert_fails(os_read(file, 0, memory, BLOCK, &error), &error, SLUICE_E_IO, "check the drive");
    os_pages_free(memory, BLOCKS * BLOCK);
    os_close(file);
}

static void wake_soon(void *queue) {
    os_sleep(5 * NS_PER_MS);
    os_queue_wake(queue);
}

static void check_sleeping(os_queue *queue, os_file *file, char *memory) {
    os_completion none;
    os_queue_wake(queue);
    assert_int_equal(os_queue_reap(queue, &none, 1, 0), 0);
    assert_int_equal(os_queue_reap(queue, &none, 1, OS_FOREVER), 0);

    uint64_t start = os_now_ns();
    assert_int_equal(os_queue_reap(queue, &none, 1, 10 * NS_PER_MS), 0);
    assert_true(os_now_ns() - start >= 10 * NS_PER_MS);

    os_thread *waker = os_thread_start(wake_soon, queue, &error);
    assert_ok(waker, &error);
    assert_int_equal(os_queue_reap(queue, &none, 1, OS_FOREVER), 0);
    os_thread_join(waker);
    assert_int_equal(read_through(queue, (os_request){file, 0, BLOCK, memory, 9}).tag, 9);
}

static void a_sleeping_queue_times_out_or_is_woken(void **state) {
    (void)state;
    for_each_reader(patterned_file(0, BLOCK), check_sleeping);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_private_folder_is_the_users_to_fill),
        cmocka_unit_test(failures_to_open_say_why),
        cmocka_unit_test(short_and_interrupted_transfers_continue),
        cmocka_unit_test(a_failed_write_leaves_the_old_file_and_nothing_else),
        cmocka_unit_test(a_change_since_opening_is_seen),
        cmocka_unit_test(a_lock_keeps_out_lockers_but_not_readers),
        cmocka_unit_test(long_and_non_ascii_paths_work),
        cmocka_unit_test(bytes_beyond_2_and_4_gib_are_right_on_every_path),
        cmocka_unit_test(queued_reads_continue_too),
        cmocka_unit_test(reading_past_the_end_is_damage),
        cmocka_unit_test(a_refused_direct_read_differs_from_a_failing_drive),
        cmocka_unit_test(a_sleeping_queue_times_out_or_is_woken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
