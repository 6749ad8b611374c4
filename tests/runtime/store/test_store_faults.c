/* The store on files, drives and systems that misbehave. */
#include "base/os.h"
#include "base/text_file.h"
#include "runtime/store/vram_tier.h"
#include "tests/support/store_rig.h"
#include "tests/support/tamper.h"
#include "tests/support/test.h"

static const sluice_io MODES[] = {SLUICE_IO_AUTO, SLUICE_IO_BUFFERED, SLUICE_IO_MMAP};
static const char *model;

typedef enum { DIRECT_WORKS, DIRECT_OPEN_REFUSED, DIRECT_READ_REFUSED } direct_fault;
typedef enum { MAP_WORKS, MAP_WILL_STALL, MAP_STALLS, MAP_FAILS } map_fault;

static struct {
    _Atomic direct_fault direct;
    _Atomic map_fault map; /* a mapping that stalls fails once this is reset */
    _Atomic bool ring_blocked;
    _Atomic int reads_until_failure;  /* 0 for never */
    _Atomic(const char *) lying_path; /* whose reads succeed, with the bytes of another place */
    _Atomic uint64_t available;       /* 0 for plenty */
    _Atomic uint64_t major_faults;
    _Atomic bool times_stand_still;
    int64_t lockable;
    _Atomic unsigned reaps, reads;
    os_file *direct_file;
} faults;

static int behave(void **state) {
    (void)state;
    faults.direct = DIRECT_WORKS;
    faults.map = MAP_WORKS;
    faults.ring_blocked = false;
    faults.reads_until_failure = 0;
    faults.lying_path = NULL;
    faults.available = 0;
    faults.times_stand_still = false;
    faults.lockable = INT64_MAX;
    return 0;
}

WRAPPER(bool, os_info_changed, const os_info *before, const os_info *now) {
    return !faults.times_stand_still && __real_os_info_changed(before, now);
}

/* Each load takes one fault. */
static _Thread_local uint64_t faults_of_thread;

WRAPPER(void, os_advise, const void *data, size_t size, os_advice advice) {
    faults_of_thread += advice == OS_POPULATE;
    faults.major_faults += advice == OS_POPULATE;
    __real_os_advise(data, size, advice);
}

WRAPPER(uint64_t, os_major_faults, void) {
    return faults.major_faults;
}

WRAPPER(uint64_t, os_major_faults_of_thread, void) {
    return faults_of_thread;
}

WRAPPER(os_file *, os_open, const char *path, os_open_mode mode, sluice_error *error) {
    if (mode != OS_READ_DIRECT || faults.direct == DIRECT_WORKS)
        return __real_os_open(path, mode, error);
    if (faults.direct == DIRECT_READ_REFUSED)
        return faults.direct_file = __real_os_open(path, OS_READ, error);
    error_set(error, SLUICE_E_UNSUPPORTED, "no direct reads here");
    return NULL;
}

WRAPPER(bool, os_map, os_file *file, uint64_t offset, uint64_t size, os_mapping *mapping,
        sluice_error *error) {
    map_fault fault = faults.map;
    if (fault == MAP_WORKS || fault == MAP_STALLS)
        return __real_os_map(file, offset, size, mapping, error);
    if (fault == MAP_WILL_STALL)
        faults.map = MAP_STALLS;
    while (faults.map == MAP_STALLS)
        os_sleep(100000);
    error_set(error, SLUICE_E_IO, "no mapping for now");
    return false;
}

WRAPPER(os_queue *, system_queue_open, size_t depth, sluice_error *error) {
    if (!faults.ring_blocked)
        return __real_system_queue_open(depth, error);
    error_set(error, SLUICE_E_UNSUPPORTED, "no system queue here");
    return NULL;
}

/* A tag's top byte carries the status that its read is to end with. */
enum { STATUS_SHIFT = 56 };

WRAPPER(void, os_queue_submit, os_queue *queue, const os_request *requests, size_t count) {
    for (size_t i = 0; i < count; i++) {
        os_request request = requests[i];
        faults.reads++;
        if (faults.direct == DIRECT_READ_REFUSED && request.file == faults.direct_file)
            request.tag |= (uint64_t)SLUICE_E_UNSUPPORTED << STATUS_SHIFT;
        else if (faults.reads_until_failure > 0 && --faults.reads_until_failure == 0)
            request.tag |= (uint64_t)SLUICE_E_IO << STATUS_SHIFT;
        const char *liar = faults.lying_path;
        if (request.tag != requests[i].tag || (liar && !strcmp(os_file_path(request.file), liar)))
            request.offset = 0;
        __real_os_queue_submit(queue, &request, 1);
    }
}

WRAPPER(size_t, os_queue_reap, os_queue *queue, os_completion *done, size_t capacity, uint64_t timeout_ns) {
    faults.reaps++;
    size_t count = __real_os_queue_reap(queue, done, capacity, timeout_ns);
    for (size_t i = 0; i < count; i++)
        if (done[i].tag >> STATUS_SHIFT)
            done[i] = (os_completion){(uint32_t)done[i].tag, (sluice_status)(done[i].tag >> STATUS_SHIFT), 5};
    return count;
}

WRAPPER(os_memory, os_memory_now, void) {
    return (os_memory){64 * GIB, faults.available ? faults.available : 32 * GIB};
}

WRAPPER(bool, os_lock_memory, const void *data, size_t size, sluice_error *error) {
    (void)data;
    faults.lockable -= (int64_t)size;
    if (faults.lockable >= 0)
        return true;
    error_set(error, SLUICE_E_LIMIT, "raise the limit");
    return false;
}

static const char *copy_of_model(const char *name) {
    byte_buffer bytes;
    sluice_error error;
    assert_ok(file_read_all(model, GIB, &bytes, &error), &error);
    const char *path = scratch_file(name, bytes.data, bytes.size);
    buffer_free(&bytes);
    return path;
}

static void refused_direct_reads_fall_back_with_one_note(void **state) {
    (void)state;
    for (direct_fault fault = DIRECT_OPEN_REFUSED; fault <= DIRECT_READ_REFUSED; fault++) {
        faults.direct = fault;
        store_rig rig;
        rig_open(&rig, model, 20, (store_options){0});
        assert_ok(rig_decode(&rig, 1, 0, RIG_TOP_K) && rig_prefill(&rig), &rig.error);
        assert_int_equal(rig_notes(&rig, "through the page cache"), 1);
        assert_int_equal(rig_stats(&rig).io, SLUICE_IO_BUFFERED);
        rig_close(&rig);

        assert_fails(rig_try_open(&rig, model, 20, (store_options){.io = SLUICE_IO_DIRECT}) &&
                         rig_decode(&rig, 1, 0, RIG_TOP_K),
                     &rig.error, SLUICE_E_UNSUPPORTED, "use --io buffered");
        rig_close(&rig);
    }
}

static void a_blocked_system_queue_falls_back_with_one_note(void **state) {
    (void)state;
    faults.ring_blocked = true;
    store_rig rig;
    rig_open(&rig, model, 20, (store_options){0});
    assert_ok(rig_decode(&rig, 1, 0, RIG_TOP_K) && rig_prefill(&rig), &rig.error);
    assert_int_equal(rig_notes(&rig, "pool of threads"), 1);
    rig_close(&rig);
}

static void threads_sleep_instead_of_polling(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 20, (store_options){0});
    faults.reaps = 0;
    assert_ok(rig_decode(&rig, 1, 0, RIG_EXPERTS) && rig_prefill(&rig), &rig.error);
    os_sleep(50000000);
    assert_in_range(faults.reaps, 1, 8 * rig_stats(&rig).misses);
    rig_close(&rig);
}

static bool short_run(store_rig *rig) {
    rig_request(rig, 1, 0, RIG_TOP_K, DECODE(1));
    rig_guess(rig, 2, 0, RIG_TOP_K);
    if (!rig_collect(rig, 1, 0, RIG_TOP_K) || !rig_decode(rig, 2, 0, RIG_TOP_K))
        return false;
    rig_request(rig, 2, 4, 20, PREFILL(100));
    return rig_collect(rig, 2, 4, 20);
}

static void any_failed_read_is_an_error_that_the_store_outlives(void **state) {
    (void)state;
    unsigned errors = 0;
    for (int nth = 1; nth <= 32; nth++) {
        store_rig rig;
        rig_open(&rig, model, 12, (store_options){0});
        faults.reads_until_failure = nth;
        if (!short_run(&rig)) {
            assert_fails(false, &rig.error, SLUICE_E_IO, "model.slab");
            errors++;
        }
        faults.reads_until_failure = 0;
        store_set_budget(rig.experts, 2 * rig.slab_bytes);
        assert_ok(short_run(&rig), &rig.error);
        rig_close(&rig);
    }
    assert_true(errors >= 20);
}

static void a_request_fails_only_for_a_load_of_its_own(void **state) {
    (void)state;
    for (int is_own = 0; is_own <= 1; is_own++) {
        store_rig rig;
        rig_open(&rig, model, 12, (store_options){.io = SLUICE_IO_MMAP});
        faults.map = MAP_WILL_STALL;
        rig_request(&rig, 1, 0, 1, DECODE(1));
        while (faults.map != MAP_STALLS)
            os_sleep(100000);
        if (!is_own)
            rig_request(&rig, 1, 0, 1, DECODE(1));
        faults.map = MAP_WORKS;
        assert_int_equal(rig_collect(&rig, 1, 0, 1), !is_own);
        rig_close(&rig);
    }
}

static void a_mirror_serves_any_failed_read(void **state) {
    (void)state;
    const char *mirror = copy_of_model("mirror.slab");
    for (int nth = 1; nth <= 20; nth++) {
        store_rig rig;
        rig_open(&rig, model, 12, (store_options){.mirrors = &mirror, .mirror_count = 1});
        faults.reads_until_failure = nth;
        assert_ok(short_run(&rig), &rig.error);
        assert_int_equal(rig_notes(&rig, "another copy"), 1);
        rig_close(&rig);
    }
}

static void a_damaged_slab_is_never_handed_over(void **state) {
    (void)state;
    const char *path = copy_of_model("damaged.slab"), *mirror = copy_of_model("other damage.slab");
    rig_damage(path, 2, 9);
    rig_damage(mirror, 3, 1);
    for (size_t trial = 0; trial < 2 * COUNT_OF(MODES); trial++) {
        uint32_t slots = trial % 2 ? RIG_SLABS : 10;
        store_options options = {.io = MODES[trial / 2]};
        store_rig rig;
        rig_open(&rig, path, slots, options);
        assert_fails(rig_prefill(&rig), &rig.error, SLUICE_E_DAMAGED, "layer 2, expert 9");
        assert_fails(rig_decode(&rig, 2, 8, 2), &rig.error, SLUICE_E_DAMAGED, "damaged.slab");
        assert_ok(rig_decode(&rig, 2, 10, RIG_TOP_K), &rig.error);
        rig_close(&rig);

        options.mirrors = &mirror;
        options.mirror_count = 1;
        rig_open(&rig, path, slots, options);
        assert_ok(rig_prefill(&rig) && rig_prefill(&rig), &rig.error);
        rig_close(&rig);
    }
}

/* The file's size and times stay as they were, and every slab has passed before. */
static void a_drive_that_starts_to_lie_is_noticed(void **state) {
    (void)state;
    const char *mirror = copy_of_model("honest.slab");
    for (size_t trial = 0; trial < 4; trial++) {
        store_rig rig;
        store_options options = {.io = trial / 2 ? SLUICE_IO_BUFFERED : SLUICE_IO_AUTO};
        options.mirrors = &mirror, options.mirror_count = trial % 2;
        faults.lying_path = NULL;
        rig_open(&rig, model, 4, options);
        assert_ok(rig_prefill(&rig) && rig_prefill(&rig), &rig.error);
        faults.lying_path = model;
        if (options.mirror_count)
            assert_ok(rig_prefill(&rig) && rig_decode(&rig, 1, 0, RIG_EXPERTS), &rig.error);
        else
            assert_fails(rig_decode(&rig, 1, 0, RIG_EXPERTS), &rig.error, SLUICE_E_DAMAGED,
                         "layer 1, expert");
        rig_close(&rig);
    }
}

/* With slabs that are large enough to divide. */
static void open_on_two_drives(store_rig *rig, const char *paths[2]) {
    static const char *made[2];
    for (int i = 0; i < 2; i++)
        paths[i] = made[i] =
            made[i] ? made[i] : rig_aligned_container(i ? "right.slab" : "left.slab", 1, MIB);
    rig_open(rig, paths[0], 4, (store_options){.mirrors = paths + 1, .mirror_count = 1});
}

static void a_lone_miss_is_read_from_both_drives(void **state) {
    (void)state;
    const char *paths[2];
    store_rig rig;
    open_on_two_drives(&rig, paths);
    faults.reads = 0;
    assert_ok(rig_decode(&rig, 1, 0, 1), &rig.error);
    assert_int_equal(faults.reads, 2);
    assert_int_equal(rig_stats(&rig).bytes_read, rig.slab_bytes);
    rig_close(&rig);
}

static void a_divided_read_outlives_either_drive(void **state) {
    (void)state;
    for (int trial = 0; trial < 4; trial++) {
        const char *paths[2];
        store_rig rig;
        open_on_two_drives(&rig, paths);
        faults.lying_path = trial < 2 ? paths[trial] : NULL;
        faults.reads_until_failure = trial < 2 ? 0 : trial - 1;
        assert_ok(rig_decode(&rig, 1, 0, 1), &rig.error);
        assert_int_equal(rig_notes(&rig, trial < 2 ? "the container or a mirror" : "another copy"), 1);
        assert_ok(rig_decode(&rig, 2, 0, RIG_TOP_K), &rig.error);
        rig_close(&rig);
    }
}

static void a_mirror_of_another_model_is_refused(void **state) {
    (void)state;
    const char *other = rig_container("other.slab", 2);
    store_rig rig;
    assert_fails(rig_try_open(&rig, model, 10, (store_options){.mirrors = &other, .mirror_count = 1}),
                 &rig.error, SLUICE_E_FORMAT, "is not a copy of");
    rig_close(&rig);
}

/* Longer than the step of any file system's clock that these tests meet. */
static void let_the_clock_tick(void) {
    os_sleep(20000000);
}

static void overwriting_a_checked_slab_is_an_error(void **state) {
    (void)state;
    for (size_t mode = 0; mode < COUNT_OF(MODES); mode++) {
        const char *path = copy_of_model("overwritten.slab");
        store_rig rig;
        rig_open(&rig, path, 2, (store_options){.io = MODES[mode]});
        assert_ok(rig_decode(&rig, 1, 0, RIG_EXPERTS), &rig.error);
        let_the_clock_tick();
        uint32_t gone = 0;
        while (rig_tier(&rig, 1, gone) != SLUICE_TIER_DISK)
            gone++;
        rig_damage(path, 1, gone);
        assert_fails(rig_decode(&rig, 1, gone, 1), &rig.error, SLUICE_E_DAMAGED, "overwritten.slab");
        rig_close(&rig);
    }
}

static void overwriting_a_mapped_slab_is_an_error_but_new_heat_is_not(void **state) {
    (void)state;
    const char *path = copy_of_model("mapped.slab");
    store_rig rig;
    rig_open(&rig, path, RIG_SLABS, (store_options){0});
    rig_await_cached(&rig, RIG_SLABS);
    let_the_clock_tick();
    assert_ok(container_write_heat(rig.file, (float[RIG_LAYERS * RIG_EXPERTS]){0}, &rig.error), &rig.error);
    assert_ok(store_check_file(rig.experts, &rig.error), &rig.error);
    let_the_clock_tick();
    rig_damage(path, 4, 31);
    assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED, "overwritten");
    rig_close(&rig);
}

static void a_mapped_slab_that_was_overwritten_used_and_evicted_is_an_error(void **state) {
    (void)state;
    const char *path = copy_of_model("evicted.slab");
    store_rig rig;
    rig_open(&rig, path, 2, (store_options){.io = SLUICE_IO_MMAP});
    assert_ok(rig_decode(&rig, 1, 0, 1) && store_check_file(rig.experts, &rig.error), &rig.error);
    let_the_clock_tick();
    rig_damage(path, 1, 0);
    rig_request(&rig, 1, 0, 1, DECODE(1));
    for (int round = 0; round < 100 && rig_tier(&rig, 1, 0) != SLUICE_TIER_DISK; round++)
        assert_ok(rig_decode(&rig, 2, 0, 4), &rig.error);
    assert_int_equal(rig_tier(&rig, 1, 0), SLUICE_TIER_DISK);
    assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED, "overwritten");
    rig_close(&rig);
}

static void overwriting_a_mapped_mirror_is_an_error(void **state) {
    (void)state;
    const char *path = copy_of_model("bad.slab"), *mirror = copy_of_model("spare.slab");
    rig_damage(path, 1, 0);
    store_rig rig;
    rig_open(&rig, path, 10, (store_options){.io = SLUICE_IO_MMAP, .mirrors = &mirror, .mirror_count = 1});
    assert_ok(rig_decode(&rig, 1, 0, 1) && store_check_file(rig.experts, &rig.error), &rig.error);
    let_the_clock_tick();
    rig_damage(mirror, 1, 0);
    assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED,
                 "spare.slab was overwritten");
    rig_close(&rig);
}

static void a_change_while_the_trunk_is_checked_is_not_missed(void **state) {
    (void)state;
    sluice_error error;
    const char *path = copy_of_model("loading.slab");
    container *file = container_open(path, &error);
    host_trunk trunk;
    assert_ok(file && trunk_map(file, &trunk, &error) && trunk_load(&trunk, 0, NULL, &error), &error);
    let_the_clock_tick();
    flip_bit(path, container_tensor(file, NO_LAYER, ROLE_FINAL_NORM)->offset, 0);
    store *experts = store_open(file, &(store_options){.trunk = &trunk}, &error);
    assert_ok(experts, &error);
    assert_fails(store_check_file(experts, &error), &error, SLUICE_E_DAMAGED, "overwritten");
    store_close(experts);
    /* Windows may refuse to replace a file that is mapped. */
    if (os_replace(copy_of_model("newer.slab"), path, &error))
        assert_fails(store_open(file, &(store_options){0}, &error), &error, SLUICE_E_DAMAGED, "was replaced");
    trunk_close(&trunk);
    container_close(file);
}

static bool decode_and_check(store_rig *rig, uint32_t layer, uint32_t expert) {
    store_request(rig->experts, layer, &(expert_demand){expert, 1}, 1, DECODE(1));
    return store_check_file(rig->experts, &rig->error);
}

static void after_a_major_fault_mapped_slabs_are_checked_as_they_are_used(void **state) {
    (void)state;
    const char *path = copy_of_model("reread.slab");
    store_rig rig;
    faults.times_stand_still = true;
    rig_open(&rig, path, RIG_SLABS, (store_options){.mirrors = &model, .mirror_count = 1});
    assert_ok(store_check_file(rig.experts, &rig.error), &rig.error);
    rig_await_cached(&rig, RIG_SLABS);
    assert_ok(rig_prefill(&rig), &rig.error);
    rig_damage(path, 2, 5);
    /* The loads' own faults cost no check, so nothing notices yet. */
    assert_ok(decode_and_check(&rig, 2, 5), &rig.error);

    faults.major_faults++;
    assert_ok(decode_and_check(&rig, 2, 4), &rig.error);
    assert_fails(decode_and_check(&rig, 2, 5), &rig.error, SLUICE_E_DAMAGED, "layer 2, expert 5");
    assert_ok(rig_decode(&rig, 2, 5, 1) && store_check_file(rig.experts, &rig.error), &rig.error);
    assert_int_equal(rig_notes(&rig, "reading from another copy"), 1);
    rig_close(&rig);
}

static bool admit_to_vram(void *experts, const expert_arrival *arrivals, size_t count, sluice_error *error) {
    (void)count, (void)error;
    uint32_t evicted;
    store_vram_admit(experts, arrivals->key, &evicted);
    return true;
}

/* The upload ends in the pass that asked for the slab, or in a later one. */
static void damage_that_may_have_reached_vram_fails_every_later_pass(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 2, .device_count = 1, .slots = {2}};
    faults.times_stand_still = true;
    for (int passes_between = 0; passes_between < 2; passes_between++) {
        const char *path = copy_of_model("uploaded.slab");
        store_rig rig;
        rig_open(&rig, path, 8, (store_options){.io = SLUICE_IO_MMAP, .gpu = &gpu});
        expert_consumer consumer = {.consume = admit_to_vram, .context = rig.experts, .group_size = 1};
        rig_request(&rig, 1, 20, 1, DECODE(1));
        assert_ok(store_deliver(rig.experts, &consumer, &rig.error), &rig.error);
        if (passes_between)
            assert_ok(store_check_file(rig.experts, &rig.error), &rig.error);
        rig_damage(path, 1, 20);
        faults.major_faults++;
        store_vram_uploaded(rig.experts, RIG_EXPERTS + 20);
        assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED, "expert 20");
        assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED, "start again");
        rig_close(&rig);
    }
}

static void an_uploaded_slab_that_cannot_be_mapped_again_is_checked_later(void **state) {
    (void)state;
    const store_gpu gpu = {.layers = 2, .device_count = 1, .slots = {2}};
    faults.times_stand_still = true;
    for (int is_damaged = 0; is_damaged < 2; is_damaged++) {
        const char *path = copy_of_model("evicted.slab");
        store_rig rig;
        rig_open(&rig, path, 8, (store_options){.io = SLUICE_IO_MMAP, .gpu = &gpu});
        expert_consumer consumer = {.consume = admit_to_vram, .context = rig.experts, .group_size = 1};
        rig_request(&rig, 1, 20, 1, DECODE(1));
        assert_ok(store_deliver(rig.experts, &consumer, &rig.error), &rig.error);
        store_vram_uploaded(rig.experts, RIG_EXPERTS + 20);
        for (uint32_t expert = 0; expert < RIG_EXPERTS; expert += RIG_TOP_K)
            assert_ok(rig_decode(&rig, 2, expert, RIG_TOP_K), &rig.error);
        if (is_damaged)
            rig_damage(path, 1, 20);
        faults.major_faults++;
        faults.map = MAP_FAILS;
        assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_IO, "no mapping");
        faults.map = MAP_WORKS;
        if (is_damaged)
            assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED,
                         "expert 20");
        else
            assert_ok(store_check_file(rig.experts, &rig.error), &rig.error);
        rig_close(&rig);
    }
}

static void after_a_major_fault_a_mapped_trunk_is_checked(void **state) {
    (void)state;
    sluice_error error;
    const char *path = copy_of_model("trunk.slab");
    container *file = container_open(path, &error);
    host_trunk trunk;
    faults.times_stand_still = true;
    assert_ok(file && trunk_map(file, &trunk, &error) && trunk_load(&trunk, 0, NULL, &error), &error);
    store *experts = store_open(file, &(store_options){.trunk = &trunk, .io = SLUICE_IO_MMAP}, &error);
    assert_ok(experts, &error);
    flip_bit(path, container_tensor(file, NO_LAYER, ROLE_FINAL_NORM)->offset, 0);
    faults.major_faults++;
    for (int pass = 0; pass < 2; pass++)
        assert_fails(store_check_file(experts, &error), &error, SLUICE_E_DAMAGED, "final_norm");
    store_close(experts);
    trunk_close(&trunk);
    container_close(file);
}

static void truncation_is_an_error(void **state) {
    (void)state;
    for (size_t mode = 0; mode < COUNT_OF(MODES); mode++) {
        const char *path = copy_of_model("truncated.slab");
        store_rig rig;
        rig_open(&rig, path, 10, (store_options){.io = MODES[mode]});
        os_file *file = os_open(path, OS_UPDATE, &rig.error);
        assert_ok(file, &rig.error);
        /* Windows refuses to cut a file that is mapped, which protects as well. */
        if (os_truncate(file, container_slab(rig.file, 3, 0)->offset + 100, &rig.error)) {
            assert_fails(rig_prefill(&rig), &rig.error, SLUICE_E_DAMAGED, "truncated.slab");
            assert_fails(store_check_file(rig.experts, &rig.error), &rig.error, SLUICE_E_DAMAGED, "size");
        }
        os_close(file);
        rig_close(&rig);
    }
}

static void memory_pressure_shrinks_the_cache_until_it_passes(void **state) {
    (void)state;
    store_rig rig;
    rig_open(&rig, model, 60, (store_options){.budget_is_auto = true});
    assert_ok(rig_prefill(&rig), &rig.error);
    rig_await_cached(&rig, 60);
    faults.available = MIB;
    rig_await_cached(&rig, 2);
    assert_ok(rig_prefill(&rig), &rig.error);
    assert_int_equal(rig_notes(&rig, "short of memory"), 1);
    faults.available = 0;
    for (double deadline = os_seconds() + 30; rig_stats(&rig).cached_bytes < 60 * rig.slab_bytes;)
        assert_true(rig_prefill(&rig) && os_seconds() < deadline);
    rig_close(&rig);
}

static void pins_stop_at_the_limit_and_yield_to_the_budget(void **state) {
    (void)state;
    for (size_t mode = 0; mode < COUNT_OF(MODES); mode++) {
        store_options options = {.io = MODES[mode], .pin_bytes = SLUICE_PIN_ALL};
        store_rig rig;
        faults.lockable = INT64_MAX;
        rig_open(&rig, model, 20, options);
        uint64_t slab = rig.slab_bytes;
        assert_int_equal(rig_stats(&rig).locked_bytes, (20 - RIG_TOP_K) * slab);
        assert_int_equal(rig_notes(&rig, "raise --ram"), 1);
        assert_ok(rig_prefill(&rig), &rig.error);
        assert_int_equal(rig_tier(&rig, 4, 3), SLUICE_TIER_PINNED);
        store_set_budget(rig.experts, 6 * slab);
        assert_int_equal(rig_stats(&rig).locked_bytes, (6 - RIG_TOP_K) * slab);
        assert_ok(rig_prefill(&rig), &rig.error);
        rig_close(&rig);

        faults.lockable = (int64_t)(3 * slab);
        rig_open(&rig, model, 20, options);
        assert_int_equal(rig_stats(&rig).locked_bytes, 3 * slab);
        assert_int_equal(rig_notes(&rig, "wanted: raise the limit"), 1);
        rig_close(&rig);
    }
}

static void pinning_stops_at_a_damaged_slab_and_says_so(void **state) {
    (void)state;
    const char *path = copy_of_model("pinned.slab");
    rig_damage(path, 1, 1);
    for (size_t mode = 0; mode < COUNT_OF(MODES); mode++) {
        store_rig rig;
        rig_open(&rig, path, 20, (store_options){.io = MODES[mode], .pin_bytes = SLUICE_PIN_ALL});
        assert_int_equal(rig_notes(&rig, "run `sluice verify`"), 1);
        assert_fails(rig_decode(&rig, 1, 1, 1), &rig.error, SLUICE_E_DAMAGED, "pinned.slab");
        rig_close(&rig);
    }
}

#define faulty_test(test) cmocka_unit_test_setup(test, behave)

int main(void) {
    model = rig_container("model.slab", 1);
    const struct CMUnitTest tests[] = {
        faulty_test(refused_direct_reads_fall_back_with_one_note),
        faulty_test(a_blocked_system_queue_falls_back_with_one_note),
        faulty_test(threads_sleep_instead_of_polling),
        faulty_test(any_failed_read_is_an_error_that_the_store_outlives),
        faulty_test(a_request_fails_only_for_a_load_of_its_own),
        faulty_test(a_mirror_serves_any_failed_read),
        faulty_test(a_damaged_slab_is_never_handed_over),
        faulty_test(a_drive_that_starts_to_lie_is_noticed),
        faulty_test(a_lone_miss_is_read_from_both_drives),
        faulty_test(a_divided_read_outlives_either_drive),
        faulty_test(a_mirror_of_another_model_is_refused),
        faulty_test(overwriting_a_checked_slab_is_an_error),
        faulty_test(overwriting_a_mapped_slab_is_an_error_but_new_heat_is_not),
        faulty_test(a_mapped_slab_that_was_overwritten_used_and_evicted_is_an_error),
        faulty_test(overwriting_a_mapped_mirror_is_an_error),
        faulty_test(a_change_while_the_trunk_is_checked_is_not_missed),
        faulty_test(after_a_major_fault_mapped_slabs_are_checked_as_they_are_used),
        faulty_test(damage_that_may_have_reached_vram_fails_every_later_pass),
        faulty_test(an_uploaded_slab_that_cannot_be_mapped_again_is_checked_later),
        faulty_test(after_a_major_fault_a_mapped_trunk_is_checked),
        faulty_test(pinning_stops_at_a_damaged_slab_and_says_so),
        faulty_test(truncation_is_an_error),
        faulty_test(memory_pressure_shrinks_the_cache_until_it_passes),
        faulty_test(pins_stop_at_the_limit_and_yield_to_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
