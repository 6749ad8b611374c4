/* Slabs that are read in pieces, and computed on before they are whole or checked. The drive here finishes
 * one read each time that the caller sleeps, and until then leaves NaNs where the bytes are to go. */
#include "tests/support/session_rig.h" /* first, as its parameters would shadow the store's `lane` */

#include "base/hash.h"
#include "base/random.h"
#include "runtime/store/transfers.h"
#include "tests/support/random_container.h"
#include "tests/support/store_rig.h"
#include "tests/support/test.h"

typedef enum { IN_ORDER, LAST_FIRST, AT_RANDOM, ORDERS } read_order;

static struct test_drive {
    os_request waiting[MAX_READS];
    size_t count, most_waiting;
    read_order order;
    random_state chance;
    bool uses_threads;
    bool is_quick; /* a poll finishes a read too */
    bool is_huge;  /* as if each slab were large enough for every copy to read a share */

    unsigned ended;
    unsigned bad_read;    /* counted from 1 as they end; 0 for none */
    sluice_status fault;  /* with which that read ends; with SLUICE_OK it only has random bytes */
    const char *bad_path; /* all of whose reads have them */

    uint64_t largest, last_size;
    _Atomic uint64_t hashed;
    uint64_t hashed_before_last;
} drive;

static _Thread_local bool is_caller;

static int reset_drive(void **state) {
    (void)state;
    drive = (struct test_drive){.chance = {1}};
    return 0;
}

/* The store's own thread would load a model that fits, and leave nothing for decoding to miss. */
WRAPPER(bool, schedule_next, store *self, lane which, uint64_t lane_bytes, load *next) {
    return which == LANE_CALLER && __real_schedule_next(self, which, lane_bytes, next);
}

WRAPPER(double, copies_speed, const copy_set *copies) {
    (void)copies;
    return 1e9;
}

WRAPPER(void, copies_divide, const copy_set *copies, uint64_t size, uint64_t shares[MAX_COPIES]) {
    __real_copies_divide(copies, size, shares);
    for (unsigned i = 0; drive.is_huge && i < copies->count; i++)
        shares[i] = size * (i + 1) / copies->count - size * i / copies->count;
}

WRAPPER(size_t, os_queue_pending, const os_queue *queue) {
    return is_caller ? drive.count : __real_os_queue_pending(queue);
}

WRAPPER(os_queue *, os_queue_open, os_queue_kind kind, size_t depth, sluice_error *error) {
    drive.count = 0;
    return __real_os_queue_open(drive.uses_threads ? OS_QUEUE_THREADS : kind, depth, error);
}

WRAPPER(void, os_queue_submit, os_queue *queue, const os_request *requests, size_t count) {
    (void)queue;
    for (const os_request *request = requests; request < requests + count; request++) {
        assert_true(drive.count < MAX_READS);
        drive.waiting[drive.count++] = *request;
        drive.most_waiting = max_u64(drive.most_waiting, drive.count);
        drive.largest = max_u64(drive.largest, request->size);
        memset(request->data, 0xff, request->size);
    }
}

static os_request next_read(void) {
    size_t index = drive.order == IN_ORDER     ? 0
                   : drive.order == LAST_FIRST ? drive.count - 1
                                               : random_below(&drive.chance, drive.count);
    os_request request = drive.waiting[index];
    memmove(drive.waiting + index, drive.waiting + index + 1, (--drive.count - index) * sizeof request);
    return request;
}

static void scramble(const os_request *request) {
    for (uint64_t *word = request->data, *end = word + request->size / sizeof *word; word < end; word++)
        *word = random_u64(&drive.chance);
}

WRAPPER(size_t, os_queue_reap, os_queue *queue, os_completion *done, size_t capacity, uint64_t timeout_ns) {
    if (!is_caller || !(timeout_ns || (drive.is_quick && drive.count)))
        return __real_os_queue_reap(queue, done, capacity, timeout_ns);
    assert_true(drive.count > 0); /* or the store would sleep for good */
    os_request request = next_read();
    drive.last_size = request.size;
    drive.hashed_before_last = drive.hashed;
    __real_os_queue_submit(queue, &request, 1);
    while (!__real_os_queue_reap(queue, done, 1, OS_FOREVER))
        continue;
    bool is_bad = ++drive.ended == drive.bad_read;
    if (is_bad || (drive.bad_path && !strcmp(os_file_path(request.file), drive.bad_path)))
        scramble(&request);
    if (is_bad && drive.fault != SLUICE_OK)
        *done = (os_completion){request.tag, drive.fault, 5};
    return 1;
}

WRAPPER(void, hash_stream_add, hash_stream *state, const void *data, size_t size) {
    drive.hashed += size;
    __real_hash_stream_add(state, data, size);
}

/* ---- Containers, each with a mirror ---- */

typedef struct {
    const char *path, *mirror;
} mirrored;

static mirrored write_twice(const char *name, const model_desc *desc, weight_type type) {
    container_spec spec = small_spec(desc);
    for (int part = 0; part < SLAB_MATRICES; part++)
        spec.types.experts[part] = type;
    char mirror[64];
    snprintf(mirror, sizeof mirror, "mirror of %s", name);
    mirrored files = {scratch_path(name), scratch_path(mirror)};
    write_random_container(files.path, &spec, 1);
    write_random_container(files.mirror, &spec, 1);
    return files;
}

/* Floats make slabs large at little cost: 4.4 MB. */
static mirrored write_wide(const char *name, bool has_biases) {
    static model_desc desc;
    small_description(&desc, 1, 3, 2);
    desc.experts.width = 5000;
    desc.experts.bias = has_biases;
    return write_twice(name, &desc, WEIGHT_F32);
}

static mirrored wide;

/* ---- The store ---- */

static void open_wide(store_rig *rig, bool has_mirror) {
    rig_open(rig, wide.path, 2,
             (store_options){.io = SLUICE_IO_BUFFERED, .mirrors = &wide.mirror, .mirror_count = has_mirror});
    rig->is_eager = true;
    drive.ended = 0;
}

static void only_the_last_piece_is_left_to_hash_and_only_the_back_to_compute(void **state) {
    (void)state;
    for (int is_eager = 0; is_eager < 2; is_eager++) {
        store_rig rig;
        open_wide(&rig, false);
        rig.is_eager = is_eager;
        drive.hashed = 0;
        assert_ok(rig_decode(&rig, 0, 0, 1), &rig.error);
        assert_in_range(drive.largest, MIB, 2 * MIB);
        assert_int_equal(drive.hashed_before_last, rig.slab_bytes - drive.last_size);
        assert_int_equal(drive.hashed, rig.slab_bytes);
        assert_int_equal(rig_stats(&rig).bytes_read, rig.slab_bytes);
        assert_int_equal(rig.fronts, is_eager);
        rig_close(&rig);
    }
}

static void pieces_may_end_in_any_order_on_either_queue(void **state) {
    (void)state;
    for (int trial = 0; trial < 2 * ORDERS; trial++) {
        store_rig rig;
        drive.order = trial % ORDERS;
        drive.uses_threads = trial / ORDERS;
        open_wide(&rig, trial % 2);
        assert_ok(rig_decode(&rig, 0, 0, 2), &rig.error);
        assert_int_equal(rig_stats(&rig).bytes_read, 2 * rig.slab_bytes);
        assert_int_equal(rig.notes.size, 0);
        rig_close(&rig);
    }
}

static void reads_past_the_depth_of_the_queue_wait_their_turn(void **state) {
    (void)state;
    static const char *const names[] = {"a", "b", "c", "d", "e", "f", "g"};
    enum { COPIES = COUNT_OF(names) };
    static model_desc desc;
    small_description(&desc, 1, RIG_EXPERTS, RIG_TOP_K);
    container_spec spec = small_spec(&desc);
    const char *paths[COPIES];
    for (size_t i = 0; i < COPIES; i++)
        write_random_container(paths[i] = scratch_path(names[i]), &spec, 1);
    drive.is_huge = true;
    for (drive.order = 0; drive.order < ORDERS; drive.order++) {
        store_rig rig;
        rig_open(&rig, paths[0], RIG_EXPERTS,
                 (store_options){.io = SLUICE_IO_BUFFERED, .mirrors = paths + 1, .mirror_count = COPIES - 1});
        rig.is_eager = true;
        drive.ended = drive.most_waiting = 0;
        assert_ok(rig_decode(&rig, 0, 0, RIG_EXPERTS), &rig.error);
        assert_true(drive.ended > MAX_READS);
        assert_in_range(drive.most_waiting, MAX_READS - COPIES + 1, MAX_READS);
        assert_int_equal(rig_stats(&rig).bytes_read, RIG_EXPERTS * rig.slab_bytes);
        rig_close(&rig);
    }
}

/* Calls `attempt` with each of a slab's reads going wrong in each way. */
static void for_every_bad_read(bool has_mirror, void (*attempt)(store_rig *rig)) {
    drive.order = AT_RANDOM;
    drive.is_huge = true; /* or the number of reads would follow the copies' measured speeds */
    for (unsigned nth = 1, reads = 1; nth <= reads; nth++)
        for (int is_silent = 0; is_silent < 2; is_silent++) {
            store_rig rig;
            open_wide(&rig, has_mirror);
            drive.bad_read = 0;
            assert_ok(rig_decode(&rig, 0, 1, 1), &rig.error);
            reads = drive.ended;
            assert_true(reads >= 3);
            drive.bad_read = reads + nth;
            drive.fault = is_silent ? SLUICE_OK : SLUICE_E_IO;
            attempt(&rig);
            assert_true(drive.ended >= drive.bad_read);
            rig_close(&rig);
        }
}

static void fail_and_cache_nothing(store_rig *rig) {
    assert_fails(rig_decode(rig, 0, 0, 1), &rig->error, drive.fault ? drive.fault : SLUICE_E_DAMAGED,
                 "wide.slab");
    assert_int_equal(drive.count, 0);
    assert_int_equal(rig_tier(rig, 0, 0), SLUICE_TIER_DISK);
    assert_ok(rig_decode(rig, 0, 0, 1), &rig->error);
}

static void a_bad_piece_fails_the_request_and_leaves_nothing_cached(void **state) {
    (void)state;
    for_every_bad_read(false, fail_and_cache_nothing);
}

static void succeed_with_a_note(store_rig *rig) {
    assert_ok(rig_decode(rig, 0, 0, 1), &rig->error);
    assert_int_equal(rig_notes(rig, "\n"), 1);
}

static void after_a_bad_piece_a_mirror_delivers_the_whole_slab_again(void **state) {
    (void)state;
    for_every_bad_read(true, succeed_with_a_note);
}

static void a_refused_piece_is_read_through_the_page_cache(void **state) {
    (void)state;
    drive.fault = SLUICE_E_UNSUPPORTED;
    for (drive.bad_read = 1; drive.bad_read <= 3; drive.bad_read++) {
        store_rig rig;
        drive.ended = 0;
        rig_open(&rig, wide.path, 2, (store_options){0});
        if (rig_stats(&rig).io != SLUICE_IO_DIRECT) {
            rig_close(&rig);
            skip();
        }
        rig.is_eager = true;
        succeed_with_a_note(&rig);
        assert_int_equal(rig_stats(&rig).io, SLUICE_IO_BUFFERED);
        rig_close(&rig);
    }
}

/* ---- Guesses ---- */

/* Decodes expert 0, and then guesses expert 1 with idle time for so many bytes. */
static void guess_after_a_request(store_rig *rig, uint64_t bytes, bool is_read_in_time) {
    assert_ok(rig_decode(rig, 0, 0, 1), &rig->error);
    rig->experts->prefetch.allowance = bytes;
    drive.is_quick = is_read_in_time;
    rig_guess(rig, 0, 1, 1);
    drive.is_quick = false;
    assert_int_equal(drive.count, !is_read_in_time);
    assert_int_equal(rig_stats(rig).bytes_read, rig->slab_bytes + (is_read_in_time ? bytes : 0));
}

static void a_guess_is_in_memory_once_all_of_it_is_read(void **state) {
    (void)state;
    for (int trial = 0; trial < 4; trial++) {
        bool is_whole = trial % 2, is_read_in_time = trial / 2, in_memory[3];
        store_rig rig;
        open_wide(&rig, false);
        guess_after_a_request(&rig, rig.slab_bytes - (is_whole ? 0 : READ_GRAIN), is_read_in_time);
        assert_true(store_in_memory(rig.experts, 0, in_memory));
        assert_true(in_memory[0] && !in_memory[2]);
        assert_int_equal(in_memory[1], is_whole && is_read_in_time);
        assert_ok(rig_decode(&rig, 0, 1, 1), &rig.error);
        assert_int_equal(rig_stats(&rig).bytes_read, 2 * rig.slab_bytes);
        rig_close(&rig);
    }
}

/* The larger guess holds the whole front, which is computed on before the damage shows. */
static void a_partly_read_guess_with_a_bad_start_is_finished_and_read_again(void **state) {
    (void)state;
    for (int trial = 0; trial < 4; trial++) {
        bool has_front = trial % 2, has_mirror = trial / 2;
        store_rig rig;
        open_wide(&rig, has_mirror);
        uint64_t bytes = has_front ? round_up(rig.experts->front_bytes, READ_GRAIN) : READ_GRAIN;
        guess_after_a_request(&rig, bytes, true);
        scramble(&(os_request){.data = lane_of(rig.experts, LANE_CALLER)->transfers[0].slot, .size = KIB});
        rig_request(&rig, 0, 1, 1, DECODE(1));
        assert_true(drive.count > !has_front);
        assert_ok(rig_collect(&rig, 0, 1, 1), &rig.error);
        assert_int_equal(rig_stats(&rig).prefetches_used, 1);
        assert_int_equal(rig_stats(&rig).bytes_read, 3 * rig.slab_bytes);
        assert_int_equal(rig_notes(&rig, "\n"), has_mirror);
        rig_close(&rig);
    }
}

static void a_partly_read_guess_whose_start_is_damaged_on_disk_fails(void **state) {
    (void)state;
    store_rig rig;
    rig_damage(wide.path, 0, 1);
    open_wide(&rig, false);
    guess_after_a_request(&rig, READ_GRAIN, true);
    assert_fails(rig_decode(&rig, 0, 1, 1), &rig.error, SLUICE_E_DAMAGED, "wide.slab");
    assert_int_equal(rig_tier(&rig, 0, 1), SLUICE_TIER_DISK);
    rig_close(&rig);
    rig_damage(wide.path, 0, 1); /* which flips the bit back */
}

/* ---- Whole models ---- */

/* ThreadSanitizer cannot see inside OpenMP, and takes its hand-overs for races. */
#ifdef __SANITIZE_THREAD__
enum { THREADS = 1 };
#else
enum { THREADS = 2 };
#endif

static sluice_model *open_streamed(const mirrored *files, bool has_mirror) {
    drive.ended = 0;
    return open_test_model(files->path, (sluice_options){.io = SLUICE_IO_BUFFERED,
                                                         .threads = THREADS,
                                                         .mirrors = &files->mirror,
                                                         .mirror_count = has_mirror});
}

/* One pass decodes a token of two sequences, which share experts. */
static void assert_decodes_exactly(const mirrored *files, sluice_model *reference) {
    sluice_error error;
    sluice_model *model = open_streamed(files, true);
    sluice_feed feeds[] = {{new_session(model), story_ids(0), .count = 1},
                           {new_session(model), story_ids(1), .count = 1}};
    assert_ok(sluice_sessions_feed(feeds, COUNT_OF(feeds), SLUICE_PHASE_DECODE, NULL, &error), &error);
    assert_true(drive.ended > drive.bad_read);
    for (size_t i = 0; i < COUNT_OF(feeds); i++) {
        assert_like_fresh(feeds[i].session, reference, 0);
        sluice_session_free(feeds[i].session);
    }
    sluice_model_close(model);
}

static sluice_model *open_mapped(const mirrored *files) {
    return open_test_model(files->path, (sluice_options){.io = SLUICE_IO_MMAP, .threads = 1});
}

static void logits_are_exact_whichever_piece_was_bad(void **state) {
    (void)state;
    const mirrored models[] = {wide, write_wide("biased.slab", true)};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        sluice_model *reference = open_mapped(&models[i]);
        for (drive.bad_read = 0; drive.bad_read <= 9; drive.bad_read += 3)
            assert_decodes_exactly(&models[i], reference);
        sluice_model_close(reference);
    }
}

static void every_type_survives_random_bytes_and_they_reach_no_logits(void **state) {
    (void)state;
    static model_desc desc;
    small_description(&desc, 2, 4, 3);
    for (weight_type type = 0; type < WEIGHT_TYPES; type++) {
        desc.experts.bias = type % 2;
        mirrored files = write_twice("typed.slab", &desc, type);
        sluice_model *reference = open_mapped(&files);
        drive.bad_path = files.path;
        assert_decodes_exactly(&files, reference);

        sluice_error error;
        sluice_model *model = open_streamed(&files, false);
        sluice_session *session = new_session(model);
        assert_fails(sluice_session_feed(session, story_ids(0), 1, NULL, NULL, &error), &error,
                     SLUICE_E_DAMAGED, "typed.slab");
        assert_int_equal(session_length(session), 0);
        drive.bad_path = NULL;
        feed_story(session, 0, 1);
        assert_like_fresh(session, reference, 0);
        sluice_session_free(session);
        sluice_model_close(model);
        sluice_model_close(reference);
    }
}

#define drive_test(test) cmocka_unit_test_setup(test, reset_drive)

int main(void) {
    is_caller = true;
    wide = write_wide("wide.slab", false);
    const struct CMUnitTest tests[] = {
        drive_test(only_the_last_piece_is_left_to_hash_and_only_the_back_to_compute),
        drive_test(pieces_may_end_in_any_order_on_either_queue),
        drive_test(reads_past_the_depth_of_the_queue_wait_their_turn),
        drive_test(a_bad_piece_fails_the_request_and_leaves_nothing_cached),
        drive_test(after_a_bad_piece_a_mirror_delivers_the_whole_slab_again),
        drive_test(a_refused_piece_is_read_through_the_page_cache),
        drive_test(a_guess_is_in_memory_once_all_of_it_is_read),
        drive_test(a_partly_read_guess_with_a_bad_start_is_finished_and_read_again),
        drive_test(a_partly_read_guess_whose_start_is_damaged_on_disk_fails),
        drive_test(logits_are_exact_whichever_piece_was_bad),
        drive_test(every_type_survives_random_bytes_and_they_reach_no_logits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
