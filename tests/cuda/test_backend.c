/* The back end's table, on whichever driver is there. Tests of faults need the stand-in. */
#include "tests/support/test.h"

#include "runtime/backend/loader.h"
#include "sluice/devices.h"

enum { HIDDEN = 64, BYTES = 1 << 20 };

static loaded_backend backend;
static const gpu_backend *gpu;
static gpu_device *device;
static sluice_error error;
static bool on_standin;

static gpu_device *open_device(uint32_t index) {
    uint64_t free_bytes;
    gpu_device *opened = gpu->open(index, &free_bytes, &error);
    assert_ok(opened, &error);
    return opened;
}

/* The stand-in counts from its next cuInit, which every count makes. */
static void inject(const char *faults) {
    if (!on_standin)
        skip();
    uint32_t count;
    setenv("STANDIN_FAIL", faults, 1);
    assert_ok(gpu->count(&count, &error), &error);
}

static void finish(gpu_device *which, gpu_queue queue) {
    assert_ok(gpu->wait(which, gpu->mark(which, queue), &error), &error);
}

static void *on_device(gpu_device *which, size_t bytes) {
    void *memory = gpu->allocate(which, bytes);
    assert_non_null(memory);
    return memory;
}

static void *shared(size_t bytes) {
    void *memory = gpu->allocate_shared(device, bytes);
    assert_non_null(memory);
    return memory;
}

static uint8_t *with_pattern(uint8_t *bytes) {
    assert_non_null(bytes);
    for (size_t i = 0; i < BYTES; i++)
        bytes[i] = i % 251;
    return bytes;
}

static void assert_holds_pattern(gpu_device *which, const void *memory) {
    uint8_t *expected = with_pattern(malloc(BYTES)), *found = malloc(BYTES);
    gpu->copy(which, QUEUE_COMPUTE, found, memory, BYTES);
    finish(which, QUEUE_COMPUTE);
    assert_true(found && !memcmp(found, expected, BYTES));
    free(expected);
    free(found);
}

/* A step that adds 2 to the residual. */
typedef struct {
    float residual[HIDDEN], branch[HIDDEN];
    gpu_step step;
} addition;

static addition *new_addition(void) {
    addition *work = shared(sizeof *work);
    for (size_t i = 0; i < HIDDEN; i++)
        work->branch[i] = 1;
    work->step = (gpu_step){STEP_COMBINE, .tokens = 1,
                            .combine = {work->residual, HIDDEN, .scale = 2, .branch = work->branch}};
    return work;
}

static void the_public_calls_agree_with_the_table(void **state) {
    (void)state;
    sluice_gpu described;
    gpu_facts facts;
    assert_int_equal(sluice_count_gpus(&error), backend.devices);
    assert_ok(sluice_describe_gpu(0, &described, &error), &error);
    assert_ok(gpu->describe(0, &facts, &error), &error);
    assert_string_equal(described.name, facts.name);
    assert_int_equal(described.problem.status, SLUICE_OK);
    assert_in_range(described.free_memory, 1, facts.memory);
    assert_fails(sluice_describe_gpu(backend.devices, &described, &error), &error, SLUICE_E_DEVICE,
                 "there is no GPU");
}

static void every_kind_of_host_memory_uploads(void **state) {
    (void)state;
    uint8_t *pageable = with_pattern(malloc(BYTES)), *locked = with_pattern(os_pages_allocate(BYTES, false));
    assert_true(gpu->lock_pages(device, locked, BYTES));
    os_mapping mapping;
    os_file *file = os_open(scratch_file("mapped", pageable, BYTES), OS_READ, &error);
    assert_ok(file && os_map(file, 0, BYTES, &mapping, &error), &error);
    /* Not every real driver takes a read-only mapping. */
    assert_true(gpu->lock_pages(device, (void *)mapping.data, BYTES) || !on_standin);

    const void *sources[] = {pageable, locked, mapping.data, with_pattern(shared(BYTES))};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        void *target = on_device(device, BYTES);
        gpu->copy(device, QUEUE_TRANSFER, target, sources[i], BYTES);
        gpu->follow(device, QUEUE_COMPUTE, gpu->mark(device, QUEUE_TRANSFER));
        assert_holds_pattern(device, target);
    }
    gpu->unlock_pages(device, (void *)mapping.data);
    gpu->unlock_pages(device, locked);
    os_unmap(&mapping);
    os_close(file);
    os_pages_free(locked, BYTES);
    free(pageable);
}

static void unlocking_waits_for_the_copies(void **state) {
    (void)state;
    uint8_t *locked = with_pattern(os_pages_allocate(BYTES, false));
    void *target = on_device(device, BYTES);
    assert_true(gpu->lock_pages(device, locked, BYTES));
    assert_false(gpu->lock_pages(device, locked, BYTES));
    gpu->copy(device, QUEUE_TRANSFER, target, locked, BYTES);
    gpu->unlock_pages(device, locked);
    os_pages_free(locked, BYTES);
    assert_holds_pattern(device, target);
}

static void shared_memory_starts_as_zeros(void **state) {
    (void)state;
    const uint8_t *memory = shared(BYTES);
    assert_true(memory[0] == 0 && !memcmp(memory, memory + 1, BYTES - 1));
}

static void a_refusal_does_no_harm(void **state) {
    (void)state;
    assert_null(gpu->allocate(device, 1024 * GIB));
    void *target = on_device(device, BYTES);
    gpu->copy(device, QUEUE_COMPUTE, target, with_pattern(shared(BYTES)), BYTES);
    assert_holds_pattern(device, target);

    inject("shared:1,lock:1,graph:1");
    void *pages = os_pages_allocate(BYTES, false);
    assert_null(gpu->allocate_shared(device, 1));
    assert_false(gpu->lock_pages(device, pages, BYTES));
    os_pages_free(pages, BYTES);
    gpu->start_recording(device);
    assert_fails(gpu->end_recording(device, &error), &error, SLUICE_E_DEVICE, "out of memory");
    assert_holds_pattern(device, target);
}

static void devices_copy_to_each_other(void **state) {
    (void)state;
    if (backend.devices < 2)
        skip();
    gpu_device *other = open_device(1);
    void *here = on_device(device, BYTES), *there = on_device(other, BYTES);
    gpu->copy(other, QUEUE_TRANSFER, there, with_pattern(shared(BYTES)), BYTES);
    finish(other, QUEUE_TRANSFER);
    gpu->copy(device, QUEUE_COMPUTE, here, there, BYTES);
    assert_holds_pattern(device, here);
    gpu->close(other);
}

/* More marks are pending than the ring has events at first, and it has gone round before. */
static void an_old_mark_never_waits_for_later_work(void **state) {
    (void)state;
    if (!on_standin)
        skip();
    void *target = on_device(device, HIDDEN), *source = shared(HIDDEN);
    assert_true(gpu->reached(device, (gpu_mark){0}));
    for (int i = 0; i < 300; i++)
        gpu->mark(device, QUEUE_COMPUTE);
    setenv("STANDIN_DELAY_US", "60000000", 1); /* so a copy happens only when it is waited for */
    gpu->copy(device, QUEUE_COMPUTE, target, source, HIDDEN);
    gpu_mark before = gpu->mark(device, QUEUE_COMPUTE), after[300];
    gpu->copy(device, QUEUE_COMPUTE, target, source, HIDDEN);
    for (size_t i = 0; i < COUNT_OF(after); i++)
        after[i] = gpu->mark(device, QUEUE_COMPUTE);

    assert_ok(gpu->wait(device, before, &error), &error);
    for (size_t i = 0; i < COUNT_OF(after); i++)
        assert_false(gpu->reached(device, after[i]));
    assert_ok(gpu->wait(device, after[0], &error), &error);
    assert_true(gpu->reached(device, after[1]));
}

static void a_recording_runs_only_when_replayed(void **state) {
    (void)state;
    addition *work = new_addition();
    float *middle = on_device(device, sizeof *middle), *result = shared(sizeof *result);
    gpu->start_recording(device);
    gpu->run(device, &work->step);
    gpu->copy(device, QUEUE_COMPUTE, middle, work->residual, sizeof *middle);
    gpu->copy(device, QUEUE_COMPUTE, result, middle, sizeof *middle);
    gpu_recording *recording = gpu->end_recording(device, &error);
    assert_ok(recording, &error);
    finish(device, QUEUE_COMPUTE);
    assert_true(*result == 0);

    gpu->replay(device, recording);
    gpu->replay(device, recording);
    finish(device, QUEUE_COMPUTE);
    assert_true(*result == 4);
}

static void end_recording_here(void *recording) {
    *(gpu_recording **)recording = gpu->end_recording(device, &error);
}

static void another_thread_may_take_over(void **state) {
    (void)state;
    addition *work = new_addition();
    gpu_recording *recording = NULL;
    gpu->start_recording(device);
    gpu->run(device, &work->step);
    os_thread_join(os_thread_start(end_recording_here, &recording, &error));
    assert_ok(recording, &error);
    gpu->replay(device, recording);
    finish(device, QUEUE_COMPUTE);
    assert_true(work->residual[0] == 2);
}

static void a_mark_inside_a_recording_is_an_error(void **state) {
    (void)state;
    gpu->start_recording(device);
    gpu->mark(device, QUEUE_COMPUTE);
    assert_fails(gpu->end_recording(device, &error), &error, SLUICE_E_DEVICE, "while recording");
}

static void closing_ends_a_recording(void **state) {
    (void)state;
    addition *work = new_addition();
    gpu->start_recording(device);
    gpu->run(device, &work->step);
    gpu->close(device);
    device = open_device(0);
}

static void assert_stays_failed(const char *words) {
    for (gpu_queue queue = 0; queue < GPU_QUEUES; queue++) {
        gpu_mark mark = gpu->mark(device, queue);
        assert_fails(gpu->wait(device, mark, &error), &error, SLUICE_E_DEVICE, words);
        assert_true(gpu->reached(device, mark));
    }
    assert_fails(gpu->wait(device, (gpu_mark){0}, &error), &error, SLUICE_E_DEVICE, words);
    assert_null(gpu->allocate(device, 1));
    gpu->start_recording(device);
    assert_fails(gpu->end_recording(device, &error), &error, SLUICE_E_DEVICE, words);
}

static void a_lost_device_is_reported_by_every_wait(void **state) {
    (void)state;
    addition *work = new_addition();
    inject("kernel:1");
    gpu->run(device, &work->step);
    assert_stays_failed("GPU 0 failed while working: unspecified launch failure (CUDA error 719); check");
}

static void nothing_runs_after_a_failed_copy(void **state) {
    (void)state;
    addition *work = new_addition();
    void *target = on_device(device, HIDDEN);
    inject("copy:1");
    gpu->copy(device, QUEUE_TRANSFER, target, work->branch, HIDDEN);
    gpu->run(device, &work->step);
    assert_stays_failed("GPU 0 failed while copying");
    os_sleep(20000000);
    assert_true(work->residual[0] == 0);
}

/* The stand-in itself reports whatever a failed attempt leaks. */
static void opening_survives_the_failure_of_any_call(void **state) {
    (void)state;
    gpu_device *opened = NULL;
    unsigned call = 0;
    while (!opened) {
        char fault[32];
        uint64_t free_bytes;
        snprintf(fault, sizeof fault, "call:%u", ++call + 1); /* the first is that of `inject` */
        inject(fault);
        error.status = SLUICE_OK;
        opened = gpu->open(1, &free_bytes, &error);
        assert_true(opened || error.status == SLUICE_E_DEVICE);
    }
    gpu->close(opened);
    assert_true(call > 20);
}

static int open_first(void **state) {
    (void)state;
    unsetenv("STANDIN_FAIL");
    setenv("STANDIN_DELAY_US", "50000", 1);
    device = open_device(0);
    return 0;
}

static int close_first(void **state) {
    (void)state;
    gpu->close(device);
    return 0;
}

#define ON_DEVICE(test) cmocka_unit_test_setup_teardown(test, open_first, close_first)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_public_calls_agree_with_the_table),
        ON_DEVICE(every_kind_of_host_memory_uploads),
        ON_DEVICE(unlocking_waits_for_the_copies),
        ON_DEVICE(shared_memory_starts_as_zeros),
        ON_DEVICE(a_refusal_does_no_harm),
        ON_DEVICE(devices_copy_to_each_other),
        ON_DEVICE(an_old_mark_never_waits_for_later_work),
        ON_DEVICE(a_recording_runs_only_when_replayed),
        ON_DEVICE(another_thread_may_take_over),
        ON_DEVICE(a_mark_inside_a_recording_is_an_error),
        ON_DEVICE(closing_ends_a_recording),
        ON_DEVICE(a_lost_device_is_reported_by_every_wait),
        ON_DEVICE(nothing_runs_after_a_failed_copy),
        cmocka_unit_test(opening_survives_the_failure_of_any_call),
    };
    setenv("STANDIN_DEVICES", "64M,64M", 1);
    gpu_facts facts;
    if (!backend_load(&backend, &error) || !backend.table->describe(0, &facts, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    gpu = backend.table;
    on_standin = !strcmp(facts.name, "Stand-in 0");
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    backend_unload(&backend);
    return failures;
}
