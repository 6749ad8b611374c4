/* Kills and power cuts at seeded moments, several in a row, in everything that writes. */
#include "tests/support/test.h"

#include "base/os.h"
#include "container/container.h"
#include "runtime/store/heat.h"
#include "sluice/placement.h"
#include "sluice/text.h"
#include "tests/faults/drive.h"
#include "tests/faults/workbench.h"

#define SOURCE CHECKPOINT("qwen3_moe")
enum { KEYS = 2 * 8, CRASHES_IN_A_ROW = 4 };

static int seeds = 50;
static const char *path, *partial;
static sluice_error error;

/* Time flies, so that a conversion commits to its journal several times. */
WRAPPER(double, os_seconds, void) {
    static atomic_int ticks;
    return 0.25 * ticks++;
}

typedef struct {
    void (*prepare)(void);
    void (*work)(void);
    void (*judge)(bool finished); /* after each crash */
    void (*recover)(void);        /* after the last */
} crash_scenario;

static random_state chance;
static int seed;

static void crash_often(const crash_scenario *subject) {
    int counts[2] = {0};
    for (seed = 0; seed < seeds; seed++) {
        chance = (random_state){seed};
        bench_clear();
        subject->prepare();
        drive_settle();
        for (int i = 0; i < CRASHES_IN_A_ROW; i++) {
            crash_kind kind = random_below(&chance, 2) ? CRASH_POWER_CUT : CRASH_KILL;
            counts[kind]++;
            subject->judge(drive_crash_during(subject->work, kind, &chance));
        }
        subject->recover();
    }
    print_message("%d kills and %d power cuts\n", counts[CRASH_KILL], counts[CRASH_POWER_CUT]);
}

static int name_the_seed(void **state) {
    (void)state;
    if (seed < seeds)
        print_error("with seed %d\n", seed);
    return 0;
}

/* ---- Converting ---- */

/* The two give files of one size and other bytes, so that the leftovers of one could pass for the other's. */
static const sluice_convert_options PLANS[] = {
    {.experts = "q4", .trunk = "q8", .alignment = 16 * KIB, .threads = 1, .force = true},
    {.experts = "q6", .trunk = "q8", .alignment = 16 * KIB, .threads = 1, .force = true},
};
static byte_buffer wholes[COUNT_OF(PLANS)];
static size_t plan;
static bool has_output;
static int resumptions;

static void convert(void) {
    sluice_convert_report report;
    assert_ok(sluice_convert(SOURCE, path, &PLANS[plan], NULL, &report, &error), &error);
    assert_true(has_contents(path, &wholes[plan]));
    assert_int_equal(bench_file_count(), 1);
    resumptions += report.resumed_bytes > 0;
}

/* A conversion that is killed just before its rename leaves a whole partial file. */
static void perhaps_with_leftovers(void) {
    plan = 0;
    if (random_below(&chance, 2))
        put_contents(partial, &wholes[1]);
    has_output = random_below(&chance, 2);
    if (has_output)
        put_contents(path, &wholes[1]);
}

static void judge_conversion(bool finished) {
    assert_whole_or_refused(partial);
    if (finished)
        assert_true(has_contents(path, &wholes[plan]));
    else if (has_output || os_path_kind(path) != OS_MISSING)
        assert_true(has_contents(path, &wholes[0]) || has_contents(path, &wholes[1]));
    plan ^= random_below(&chance, 3) == 0;
}

static void converting(void **state) {
    (void)state;
    assert_int_equal(wholes[0].size, wholes[1].size);
    crash_often(&(crash_scenario){perhaps_with_leftovers, convert, judge_conversion, convert});
    print_message("%d conversions resumed\n", resumptions);
    assert_true(resumptions >= seeds / 2);
}

/* ---- Heat ---- */

typedef struct {
    float of[KEYS];
} heat;

static heat read_heat(bool learned) {
    heat found;
    sluice_placement placement;
    assert_ok(sluice_placement_read(path, learned, NULL, &placement, &error), &error);
    assert_true(placement.learned == learned);
    memcpy(found.of, placement.heat, sizeof found.of);
    sluice_placement_free(&placement);
    return found;
}

static bool same_heat(heat a, heat b) {
    bool same = true;
    for (int key = 0; key < KEYS; key++)
        same &= a.of[key] == b.of[key];
    return same;
}

static void learn(void) {
    heat choices = {0};
    choices.of[random_below(&chance, KEYS)] = 2;
    container *file = container_open(path, &error);
    assert_ok(file && heat_add(file, choices.of, &error), &error);
    container_close(file);
}

/* Of the manifest, then of the cache folder. */
static heat before[2], after[2];

static void learn_and_place(void) {
    before[0] = read_heat(false), before[1] = read_heat(true);
    learn();
    assert_ok(sluice_placement_write(path, NULL, &error), &error);
    after[0] = read_heat(false), after[1] = read_heat(true);
}

static void with_some_heat(void) {
    put_contents(path, &wholes[0]);
    learn();
}

/* What a killed process wrote was seen by the next, and may yet be lost; so anything since the last work
 * that finished is right. */
static heat allowed[2][2 * CRASHES_IN_A_ROW];
static size_t allowed_count;

static void judge_heat(bool finished) {
    allowed_count = finished ? 0 : allowed_count;
    for (int learned = 0; learned <= 1; learned++) {
        allowed[learned][allowed_count] = finished ? after[learned] : before[learned];
        allowed[learned][allowed_count + 1] = after[learned];
        heat found = read_heat(learned);
        bool right = false;
        for (size_t i = 0; i < allowed_count + 2; i++)
            right |= same_heat(found, allowed[learned][i]);
        assert_true(right);
    }
    allowed_count += 2;
}

/* A torn slot is damage to `verify` until the next write mends it. */
static void place_again(void) {
    allowed_count = 0;
    learn_and_place();
    assert_true(same_heat(after[0], after[1]));
    assert_whole_or_refused(path);
    assert_int_equal(bench_file_count(), 3); /* the container, its heat and the lock */
}

static void learning_and_placing(void **state) {
    (void)state;
    crash_often(&(crash_scenario){with_some_heat, learn_and_place, judge_heat, place_again});
}

/* ---- Saved sessions ---- */

static sluice_session *session;
static size_t saved_length, durable_length;

static void save_one_token_more(void) {
    static const int32_t IDS[2 + CRASHES_IN_A_ROW] = {3, 1, 4, 1, 5, 9};
    assert_ok(sluice_session_prefill(session, IDS, ++saved_length, NULL, NULL, &error) &&
                  sluice_session_save(session, path, NULL, &error),
              &error);
}

static void with_a_saved_session(void) {
    saved_length = 0, durable_length = 1;
    save_one_token_more();
}

static void judge_session(bool finished) {
    size_t length;
    assert_ok(sluice_session_load(session, path, NULL, &error), &error);
    sluice_session_ids(session, &length);
    durable_length = finished ? saved_length : durable_length;
    assert_in_range(length, durable_length, saved_length);
}

static void save_again(void) {
    save_one_token_more();
    judge_session(true);
}

static void saving_a_session(void **state) {
    (void)state;
    const char *weights = scratch_path("model.slab");
    put_contents(weights, &wholes[0]);
    sluice_options options = {.gpu = "off", .threads = 1, .context = 16, .forget_heat = true};
    sluice_model *model = sluice_model_open(weights, &options, &error);
    assert_ok(model && (session = sluice_session_new(model, &error)), &error);
    crash_often(&(crash_scenario){with_a_saved_session, save_one_token_more, judge_session, save_again});
    sluice_model_close(model);
}

static int set_up(void **state) {
    (void)state;
    path = bench_path("m.slab"), partial = bench_path("m.slab.partial");
    for (size_t i = 0; i < COUNT_OF(PLANS); i++)
        wholes[i] = converted(SOURCE, &PLANS[i]);
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(converting, name_the_seed),
        cmocka_unit_test_teardown(learning_and_placing, name_the_seed),
        cmocka_unit_test_teardown(saving_a_session, name_the_seed),
    };
    seeds = wants_all(argc, argv) ? 500 : seeds;
    return cmocka_run_group_tests(tests, set_up, NULL);
}
