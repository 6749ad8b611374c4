/* Memory, threads, sockets and libraries on the real system. */
#include "tests/support/test.h"

#include "base/listener.h"
#include "base/path.h"

static sluice_error error;

static void pages_take_memory_only_between_touch_and_discard(void **state) {
    (void)state;
    const size_t size = 64 * MIB;
    uint64_t before = os_resident_bytes();
    char *pages = os_pages_reserve(16 * size, true);
    assert_true(pages && (uintptr_t)pages % (2 * MIB) == 0 && os_pages_commit(pages, size));
    assert_true(os_resident_bytes() < before + size / 2);
    memset(pages, 1, size);
    uint64_t touched = os_resident_bytes();
    assert_true(touched > before + size / 2 && os_peak_resident_bytes() > before + size / 2);

    os_pages_discard(pages + 1, size - 1);
    assert_true(os_resident_bytes() < touched - size / 2);
    assert_true(os_pages_commit(pages, size));
    assert_true(pages[os_page_size() - 1] == 1 && pages[os_page_size()] == 0 && pages[size - 1] == 0);
    os_pages_free(pages, 16 * size);
    assert_null(os_pages_allocate(SIZE_MAX, false));
}

static void the_machine_is_described(void **state) {
    (void)state;
    os_memory memory = os_memory_now();
    assert_in_range(memory.available, MIB, memory.total);
    assert_in_range(os_usable_cores(), 1, 4096);
    assert_int_not_equal(os_random_seed(), os_random_seed());
    assert_null(os_environment("SLUICE_NO_SUCH_VARIABLE"));

    char *program = os_program_path(&error);
    assert_ok(program, &error);
    assert_true(string_starts_with(path_name(program), "test_process"));
    free(program);
}

enum { WORKERS = 4, ROUNDS = 1000 };

typedef struct {
    _Atomic uint32_t started;
    os_mutex *mutex;
    os_condition *changed;
    int count;
} tally;

static void count_up(void *context) {
    tally *shared = context;
    while (!shared->started)
        os_word_wait(&shared->started, 0);
    for (int i = 0; i < ROUNDS; i++) {
        os_mutex_lock(shared->mutex);
        shared->count++;
        os_condition_broadcast(shared->changed);
        os_mutex_unlock(shared->mutex);
    }
}

static void threads_wait_for_each_other(void **state) {
    (void)state;
    tally shared = {.mutex = os_mutex_new(), .changed = os_condition_new()};
    os_thread *workers[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        assert_ok(workers[i] = os_thread_start(count_up, &shared, &error), &error);
    os_mutex_lock(shared.mutex);
    while (os_condition_wait(shared.changed, shared.mutex, 10 * NS_PER_MS))
        continue;
    assert_int_equal(shared.count, 0);

    shared.started = 1;
    os_word_wake(&shared.started);
    while (shared.count < WORKERS * ROUNDS)
        os_condition_wait(shared.changed, shared.mutex, OS_FOREVER);
    os_mutex_unlock(shared.mutex);
    for (int i = 0; i < WORKERS; i++)
        os_thread_join(workers[i]);
    os_condition_free(shared.changed);
    os_mutex_free(shared.mutex);
}

static os_socket connect_to(const os_listener *listener, os_socket *accepted) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(listener->port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    os_socket client = (os_socket)socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(client, (const struct sockaddr *)&address, sizeof address), 0);
    while ((*accepted = (os_socket)accept(listener->socket, NULL, NULL)) == -1)
        os_yield();
    return client;
}

static void await_peer_past(os_socket served, os_peer state) {
    for (int waits = 0; waits < 5000 && os_peer_state(served) <= state; waits++)
        os_sleep(NS_PER_MS);
}

static void a_listener_sees_its_client_leave(void **state) {
    (void)state;
    os_listener listener, second;
    assert_ok(os_listen("127.0.0.1", 0, &listener, &error), &error);
    assert_true(listener.port && listener.loopback && !listener.ipv6);
    assert_fails(os_listen("127.0.0.1", listener.port, &second, &error), &error, SLUICE_E_IO, "another port");

    os_socket served, client = connect_to(&listener, &served);
    assert_int_equal(os_peer_state(served), OS_PEER_QUIET);
    os_socket_close(client);
    await_peer_past(served, OS_PEER_QUIET);
    assert_int_equal(os_peer_state(served), OS_PEER_MAY_HAVE_LEFT);
    assert_int_equal(send(served, " ", 1, 0), 1);
    await_peer_past(served, OS_PEER_MAY_HAVE_LEFT);
    assert_int_equal(os_peer_state(served), OS_PEER_GONE);
    os_socket_close(served);
    os_socket_close(listener.socket);
}

static void a_missing_library_differs_from_a_broken_one(void **state) {
    (void)state;
    assert_fails(os_library_open(scratch_path("absent.lib"), &error), &error, SLUICE_E_NOT_FOUND,
                 "is missing");
    assert_fails(os_library_open(scratch_text("text.lib", "not code"), &error), &error, SLUICE_E_UNSUPPORTED,
                 "text.lib is there");
    assert_fails(os_library_open_system("no-such-driver", &error), &error, SLUICE_E_NOT_FOUND,
                 "no-such-driver");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_take_memory_only_between_touch_and_discard),
        cmocka_unit_test(the_machine_is_described),
        cmocka_unit_test(threads_wait_for_each_other),
        cmocka_unit_test(a_listener_sees_its_client_leave),
        cmocka_unit_test(a_missing_library_differs_from_a_broken_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
