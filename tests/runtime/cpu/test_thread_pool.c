#include "tests/support/test.h"

#include "base/buffer.h"
#include "base/os.h"
#include "runtime/cpu/thread_pool.h"

enum { ITEMS = 97, LOOPS = 2000, THREADS = 5, WORKERS = THREADS - 1 };
#define MILLISECOND UINT64_C(1000000)

/* The pool's clock moves only when a test moves it, so nothing here depends on the machine's load. */
static _Atomic uint64_t now_ns;
static _Atomic uint32_t clock_reads, sleepers;
static atomic_bool refuse_threads, hold_sleepers;
static const char *wait_policy;

WRAPPER(uint64_t, os_now_ns, void) {
    uint64_t now = now_ns;
    clock_reads++;
    os_yield(); /* there may be fewer cores than workers */
    return now;
}

WRAPPER(void, os_word_wait, _Atomic uint32_t *word, uint32_t expected) {
    sleepers++;
    __real_os_word_wait(word, expected);
    while (hold_sleepers)
        os_sleep(MILLISECOND);
    sleepers--;
}

WRAPPER(os_thread *, os_thread_start, void (*run)(void *), void *context, sluice_error *error) {
    return refuse_threads ? NULL : __real_os_thread_start(run, context, error);
}

WRAPPER(char *, os_environment, const char *name) {
    return wait_policy && !strcmp(name, "OMP_WAIT_POLICY") ? string_copy(wait_policy) : NULL;
}

static bool reaches(_Atomic uint32_t *counter, uint32_t wanted) {
    for (int tries = 0; tries < 10000 && *counter < wanted; tries++)
        os_sleep(MILLISECOND);
    return *counter >= wanted;
}

/* The thread that holds the OpenMP region always sleeps, so the count is that of the whole pool. */
static bool all_fall_asleep(void) {
    return reaches(&sleepers, WORKERS + 1);
}

typedef struct {
    thread_pool *pool;
    uint32_t counts[ITEMS];
    _Atomic uint32_t busy[THREADS], clashes, miscounts;
} tally;

static void count_item(const void *context, size_t item, uint32_t thread) {
    tally *t = *(tally *const *)context;
    t->clashes += t->busy[thread]++;
    t->counts[item]++;
    t->busy[thread]--;
}

static void run_loops(void *context) {
    tally *t = context;
    for (uint32_t loop = 0; loop < LOOPS; loop++) {
        size_t items = loop % (ITEMS + 1);
        memset(t->counts, 0, sizeof t->counts);
        parallel_for(t->pool, items, count_item, &t);
        for (size_t i = 0; i < ITEMS; i++)
            t->miscounts += t->counts[i] != (i < items);
        if (loop % 100 == 0) {
            thread_pool_rest(t->pool);
            os_sleep(MILLISECOND / 5);
        }
    }
}

static void every_item_runs_once_whichever_thread_calls(void **state) {
    (void)state;
    for (uint32_t size = 1; size <= THREADS; size++) {
        tally t = {.pool = thread_pool_new(size)};
        assert_non_null(t.pool);
        run_loops(&t);
        os_thread *other = os_thread_start(run_loops, &t, NULL);
        assert_non_null(other);
        os_thread_join(other);
        assert_int_equal(t.miscounts, 0);
        assert_int_equal(t.clashes, 0);
        thread_pool_free(t.pool);
    }
}

static void count_side_item(const void *context, size_t item, uint32_t thread) {
    (void)thread;
    (*(uint32_t *const *)context)[item]++;
}

static void every_item_of_a_side_job_runs_once_between_loops(void **state) {
    (void)state;
    for (uint32_t size = 1; size <= THREADS; size += 2) {
        tally t = {.pool = thread_pool_new(size)}, *shared = &t;
        assert_non_null(t.pool);
        for (uint32_t round = 0; round < LOOPS / 4; round++) {
            uint32_t counts[THREADS] = {0}, *side = counts;
            side_job_start(t.pool, round % THREADS, count_side_item, &side);
            parallel_for(t.pool, round % 3 * THREADS, count_item, &shared);
            side_job_finish(t.pool);
            for (uint32_t i = 0; i < THREADS; i++)
                assert_int_equal(counts[i], i < round % THREADS);
        }
        thread_pool_free(t.pool);
    }
}

static _Atomic uint32_t arrived, returning;
static _Thread_local uint32_t loops_joined;

static void wait_for_all(const void *context, size_t item, uint32_t thread) {
    (void)context, (void)item;
    returning += thread && loops_joined++;
    arrived++;
    reaches(&arrived, THREADS);
}

/* Runs a loop that needs every thread, and waits until the workers have noted the time at which it ended. */
static void use_every_thread(thread_pool *pool) {
    arrived = returning = 0;
    parallel_for(pool, THREADS, wait_for_all, NULL);
    assert_int_equal(arrived, THREADS);
    os_sleep(20 * MILLISECOND);
}

static thread_pool *busy_pool(void) {
    thread_pool *pool = thread_pool_new(THREADS);
    assert_non_null(pool);
    use_every_thread(pool);
    return pool;
}

/* Moves the clock on until the workers sleep, which a late one does only after a further step. */
static bool all_fall_asleep_in_steps_of(uint64_t step_ns, uint32_t steps) {
    for (uint32_t i = 0; i < steps && sleepers <= WORKERS; i++) {
        now_ns += step_ns;
        for (int tries = 0; tries < 500 && sleepers <= WORKERS; tries++)
            os_sleep(MILLISECOND);
    }
    return sleepers > WORKERS;
}

/* It ends only once the caller has come back from a loop. */
static void wait_for_the_caller(const void *context, size_t item, uint32_t thread) {
    (void)context, (void)item, (void)thread;
    arrived++;
    returning += reaches(&arrived, 2);
}

static void a_side_job_runs_while_the_caller_loops(void **state) {
    (void)state;
    tally t = {.pool = busy_pool()}, *shared = &t;
    arrived = returning = 0;
    side_job_start(t.pool, 1, wait_for_the_caller, NULL);
    assert_true(reaches(&arrived, 1));
    parallel_for(t.pool, ITEMS, count_item, &shared);
    arrived++;
    side_job_finish(t.pool);
    assert_int_equal(returning, 1);
    thread_pool_free(t.pool);
}

static void workers_stay_awake_between_tokens(void **state) {
    (void)state;
    thread_pool *pool = busy_pool();
    now_ns += 5 * MILLISECOND;
    assert_true(reaches(&clock_reads, clock_reads + 200));
    assert_true(sleepers <= 1);
    thread_pool_free(pool);
}

static void an_idle_pool_uses_no_cpu_and_wakes_the_same_threads(void **state) {
    (void)state;
    thread_pool *pool = busy_pool();
    assert_true(all_fall_asleep_in_steps_of(20 * MILLISECOND, 10));
    uint32_t reads = clock_reads;
    os_sleep(20 * MILLISECOND);
    assert_int_equal(clock_reads, reads);
    use_every_thread(pool);
    assert_int_equal(returning, WORKERS);
    thread_pool_free(pool);
    assert_int_equal(sleepers, 0);
}

static void a_passive_wait_policy_ends_the_spinning_early(void **state) {
    (void)state;
    wait_policy = "PASSIVE";
    thread_pool *pool = busy_pool();
    wait_policy = NULL;
    assert_true(all_fall_asleep_in_steps_of(MILLISECOND / 2, 10));
    thread_pool_free(pool);
}

static void workers_sleep_at_once_when_told_to_rest(void **state) {
    (void)state;
    thread_pool *pool = busy_pool();
    thread_pool_rest(pool);
    assert_true(all_fall_asleep());
    thread_pool_free(pool);
}

static void a_loop_does_not_wait_for_workers_that_are_slow_to_wake(void **state) {
    (void)state;
    tally t = {.pool = thread_pool_new(THREADS)};
    assert_non_null(t.pool);
    assert_true(all_fall_asleep());
    hold_sleepers = true;
    run_loops(&t);
    hold_sleepers = false;
    assert_int_equal(t.miscounts, 0);
    thread_pool_free(t.pool);
}

static void a_refused_thread_is_a_failure(void **state) {
    (void)state;
    refuse_threads = true;
    thread_pool *pool = thread_pool_new(THREADS);
    refuse_threads = false;
    assert_null(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_item_runs_once_whichever_thread_calls),
        cmocka_unit_test(every_item_of_a_side_job_runs_once_between_loops),
        cmocka_unit_test(a_side_job_runs_while_the_caller_loops),
        cmocka_unit_test(workers_stay_awake_between_tokens),
        cmocka_unit_test(an_idle_pool_uses_no_cpu_and_wakes_the_same_threads),
        cmocka_unit_test(a_passive_wait_policy_ends_the_spinning_early),
        cmocka_unit_test(workers_sleep_at_once_when_told_to_rest),
        cmocka_unit_test(a_loop_does_not_wait_for_workers_that_are_slow_to_wake),
        cmocka_unit_test(a_refused_thread_is_a_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
