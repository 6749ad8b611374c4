/* For every N, the Nth call fails while a container is made, checked, mended, placed, exported or calibrated.
 */
#include "tests/support/test.h"

#include "base/os.h"
#include "container/container.h"
#include "runtime/store/heat.h"
#include "sluice/calibrate.h"
#include "sluice/container.h"
#include "sluice/placement.h"
#include "tests/faults/inject.h"
#include "tests/faults/sweep.h"
#include "tests/faults/workbench.h"
#include "tests/support/tamper.h"

#define SOURCE CHECKPOINT("qwen3_moe")
#define GOLDEN "tests/golden/format1/"
#define SPARES "tests/golden/spares/qwen3_5_moe_text.slab"
enum { KEYS = 2 * 8 };

static bool all;
static const char *path, *partial, *journal, *copy;
static sluice_convert_options options = {.threads = 1, .alignment = 4 * KIB, .force = true};
static byte_buffer whole;

/* Time flies, so that a conversion commits to its journal several times. */
WRAPPER(double, os_seconds, void) {
    static atomic_int ticks;
    return 0.25 * ticks++;
}

/* ---- Converting ---- */

static const char *input = SOURCE;
static const char *config; /* to synthesize from instead, or NULL */

static bool convert(sluice_error *error) {
    if (config)
        return sluice_synth(config, path, &options, NULL, NULL, error);
    return sluice_convert(input, path, &options, NULL, NULL, error);
}

static void judge_conversion(bool succeeded) {
    sluice_error error;
    assert_whole_or_refused(partial);
    assert_true(os_path_kind(path) == OS_MISSING || has_contents(path, &whole));
    if (!succeeded && bench_file_count())
        assert_ok(succeeded = convert(&error), &error);
    assert_true(!succeeded || (has_contents(path, &whole) && bench_file_count() == 1));
}

static void converting(void **state) {
    (void)state;
    sweep_faults(&(scenario){bench_clear, convert, judge_conversion}, all);
}

static byte_buffer half_done, its_journal;

static bool until_halfway(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)context, (void)stage;
    return done <= total / 2;
}

static void restore_half_done(void) {
    bench_clear();
    put_contents(partial, &half_done);
    put_contents(journal, &its_journal);
}

static void resuming_on_three_threads(void **state) {
    (void)state;
    sluice_error error;
    bench_clear();
    assert_fails(
        sluice_convert(SOURCE, path, &options, &(sluice_monitor){.progress = until_halfway}, NULL, &error),
        &error, SLUICE_E_CANCELLED, "");
    half_done = contents_of(partial), its_journal = contents_of(journal);
    options.threads = 3;
    sweep_faults(&(scenario){restore_half_done, convert, judge_conversion}, all);
    options.threads = 1;
    buffer_free(&half_done);
    buffer_free(&its_journal);
}

static void sweep_another_conversion(void) {
    sluice_error error;
    byte_buffer usual = whole;
    assert_ok(convert(&error), &error);
    whole = contents_of(path);
    sweep_faults(&(scenario){bench_clear, convert, judge_conversion}, all);
    buffer_free(&whole);
    whole = usual;
}

static void converting_with_a_calibration(void **state) {
    (void)state;
    options.calibration = GOLDEN "q4.calibration";
    sweep_another_conversion();
    options.calibration = NULL;
}

static bool convert_and_calibrate(sluice_error *error) {
    sluice_converter *converter = sluice_converter_new(&options, error);
    if (!converter)
        return false;
    sluice_converter_set_calibration(converter, SLUICE_ON, "lock", 4);
    bool ok = sluice_converter_convert(converter, SOURCE, path, NULL, NULL, error);
    sluice_converter_free(converter);
    return ok;
}

static byte_buffer calibrated;

/* A failure to remove the work folder does not fail a finished conversion. */
static void judge_stages(bool succeeded) {
    sluice_error error;
    assert_true(os_path_kind(path) == OS_MISSING ? !succeeded : has_contents(path, &calibrated));
    if (bench_file_count() > succeeded) {
        assert_ok(convert_and_calibrate(&error), &error);
        assert_true(has_contents(path, &calibrated) && bench_file_count() == 1);
    }
}

static void converting_and_calibrating(void **state) {
    (void)state;
    sluice_error error;
    assert_ok(convert_and_calibrate(&error), &error);
    calibrated = contents_of(path);
    sweep_faults(&(scenario){bench_clear, convert_and_calibrate, judge_stages}, all);
    buffer_free(&calibrated);
}

static void synthesizing(void **state) {
    (void)state;
    config = CHECKPOINT("gpt_oss") "/config.json";
    sweep_another_conversion();
    config = NULL;
}

static void bringing_spares_into_use(void **state) {
    (void)state;
    input = SPARES;
    options.alignment = 0;
    sweep_another_conversion();
    options.alignment = 4 * KIB;
    input = SOURCE;
}

static bool spoil_a_spare_once_checked(void *context, const char *stage, uint64_t done, uint64_t total) {
    if (strcmp(stage, "checking") == 0 && done == total) {
        container *file = container_open(context, NULL);
        assert_non_null(file);
        size_t count;
        const piece *pieces = container_pieces(file, &count);
        write_file_at(context, pieces[count - 1].offset, "rubbish", 8);
        container_close(file);
    }
    return true;
}

static void a_spare_is_checked_as_it_is_used(void **state) {
    (void)state;
    sluice_error error;
    const char *source = scratch_path("spares.slab");
    byte_buffer old = contents_of(SPARES);
    put_contents(source, &old);
    buffer_free(&old);
    bench_clear();
    sluice_monitor monitor = {.progress = spoil_a_spare_once_checked, .context = (void *)source};
    assert_fails(
        sluice_convert(source, path, &(sluice_convert_options){.threads = 1}, &monitor, NULL, &error), &error,
        SLUICE_E_DAMAGED, "between two reads");
}

/* ---- Verifying and repairing ---- */

static uint64_t damaged_byte;
static size_t wrong_parts, unreadable_parts, repaired_parts;

static void put_whole(void) {
    bench_clear();
    put_contents(path, &whole);
}

static void count_damage(sluice_verdict *verdict) {
    wrong_parts = unreadable_parts = repaired_parts = 0;
    for (const sluice_damage *part = verdict->damage; part < verdict->damage + verdict->damage_count;
         part++) {
        bool holds_it = damaged_byte - part->offset < part->size;
        wrong_parts += holds_it;
        unreadable_parts += !holds_it && part->unreadable;
        repaired_parts += part->repaired;
    }
    assert_int_equal(wrong_parts + unreadable_parts, verdict->damage_count);
    sluice_verdict_free(verdict);
}

static void leave_as_it_is(void) {
}

static bool verify(sluice_error *error) {
    sluice_verdict verdict;
    bool ok = sluice_verify(path, NULL, &verdict, error);
    count_damage(&verdict);
    return ok;
}

static void judge_verdict(bool succeeded) {
    assert_true(!succeeded || wrong_parts == (damaged_byte < whole.size));
}

static void verifying(void **state) {
    (void)state;
    put_whole();
    damaged_byte = whole.size;
    sweep_faults(&(scenario){leave_as_it_is, verify, judge_verdict}, all);
    flip_bit(path, damaged_byte = whole.size - 5000, 3);
    sweep_faults(&(scenario){leave_as_it_is, verify, judge_verdict}, all);
}

static void wipe_the_superblock(void) {
    write_file_at(path, damaged_byte = 0, &(superblock){0}, sizeof(superblock));
}

static bool repair(sluice_error *error) {
    sluice_verdict verdict;
    bool ok = sluice_repair(path, copy, NULL, &verdict, error);
    count_damage(&verdict);
    return ok;
}

static void judge_repair(bool succeeded) {
    assert_true(!succeeded || repaired_parts < wrong_parts + unreadable_parts || has_contents(path, &whole));
    write_file_at(path, 0, whole.data, sizeof(superblock));
    assert_true(has_contents(path, &whole) && has_contents(copy, &whole));
}

static void repairing(void **state) {
    (void)state;
    put_whole();
    put_contents(copy, &whole);
    sweep_faults(&(scenario){wipe_the_superblock, repair, judge_repair}, all);
}

/* ---- Heat ---- */

static const float CHOICES[KEYS] = {3, 0, 1, 0, 0, 0, 2, 0, 0, 0, 0, 4, 0, 1, 1, 0};

static bool learn(sluice_error *error) {
    container *file = container_open(path, error);
    bool ok = file && heat_add(file, CHOICES, error);
    container_close(file);
    return ok;
}

/* How many runs' choices the heat holds. So few tokens let it decay by less than a hundredth. */
static int runs_in_heat(bool learned) {
    sluice_error error;
    sluice_placement placement;
    assert_ok(sluice_placement_read(path, learned, NULL, &placement, &error), &error);
    int runs = (int)(placement.heat[0] / CHOICES[0] + 0.5F);
    for (int key = 0; key < KEYS; key++)
        assert_float_equal(placement.heat[key], runs * CHOICES[key], 0.04);
    sluice_placement_free(&placement);
    return runs;
}

static void learn_once(void) {
    sluice_error error;
    put_whole();
    assert_ok(learn(&error), &error);
}

static void judge_learning(bool succeeded) {
    assert_in_range(runs_in_heat(true), 1 + succeeded, 2);
    assert_int_equal(bench_file_count(), 3); /* the container, its heat and the lock */
}

static void learning_heat(void **state) {
    (void)state;
    sweep_faults(&(scenario){learn_once, learn, judge_learning}, all);
}

static bool place(sluice_error *error) {
    return sluice_placement_write(path, NULL, error);
}

static void place_once_and_learn_more(void) {
    sluice_error error;
    learn_once();
    assert_ok(place(&error) && learn(&error), &error);
}

static void judge_placing(bool succeeded) {
    sluice_error error;
    assert_in_range(runs_in_heat(false), 1 + succeeded, 2);
    assert_ok(succeeded || place(&error), &error);
    assert_int_equal(runs_in_heat(false), 2);
    assert_whole_or_refused(path);
}

static void placing(void **state) {
    (void)state;
    sweep_faults(&(scenario){place_once_and_learn_more, place, judge_placing}, all);
}

/* ---- Other work that writes into an empty folder ---- */

/* The first, undisturbed run sets what the others must give. Nothing opens without the last file. */
static uint64_t expected_digest;
static const char *last_file;

static void judge_folder(bool succeeded) {
    uint64_t digest = bench_digest();
    expected_digest = expected_digest ? expected_digest : digest;
    assert_true(digest == expected_digest || (!succeeded && os_path_kind(last_file) == OS_MISSING));
}

static void sweep_into_folder(bool (*work)(sluice_error *error), const char *last_name) {
    expected_digest = 0;
    last_file = bench_path(last_name);
    sweep_faults(&(scenario){bench_clear, work, judge_folder}, all);
}

static bool export(sluice_error *error) {
    return sluice_export(GOLDEN "q2.slab", bench_folder(), NULL, error);
}

static void exporting(void **state) {
    (void)state;
    sweep_into_folder(export, "config.json");
}

static bool overwrite_at_the_end(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)stage;
    if (done == total) {
        container *file = container_open(context, NULL);
        assert_non_null(file);
        os_sleep(20000000); /* longer than a step of the file system's clock */
        write_file_at(context, container_tensor(file, 0, ROLE_MIXER_NORM)->offset, "rubbish", 8);
        container_close(file);
    }
    return true;
}

static void an_export_notices_that_its_container_was_overwritten(void **state) {
    (void)state;
    sluice_error error;
    const char *source = scratch_path("overwritten.slab");
    put_contents(source, &whole);
    bench_clear();
    sluice_monitor monitor = {.progress = overwrite_at_the_end, .context = (void *)source};
    assert_fails(sluice_export(source, bench_folder(), &monitor, &error), &error, SLUICE_E_DAMAGED,
                 "overwritten.slab");
    assert_int_equal(bench_file_count(), 0);
}

static bool calibrate(sluice_error *error) {
    sluice_calibration_request request = {
        .ids = (int32_t[]){1, 2, 3}, .count = 3, .block = 64, .output = last_file};
    return sluice_calibrate(GOLDEN "q4.slab", &request, &(sluice_options){.gpu = "off", .threads = 1}, NULL,
                            NULL, error);
}

static void calibrating(void **state) {
    (void)state;
    sweep_into_folder(calibrate, "calibration");
}

static int set_up(void **state) {
    (void)state;
    path = bench_path("m.slab"), partial = bench_path("m.slab.partial");
    journal = bench_path("m.slab.journal"), copy = bench_path("copy.slab");
    whole = converted(SOURCE, &options);
    return 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        sweep_test(converting),
        sweep_test(resuming_on_three_threads),
        sweep_test(verifying),
        sweep_test(repairing),
        sweep_test(learning_heat),
        sweep_test(placing),
        sweep_test(exporting),
        cmocka_unit_test(an_export_notices_that_its_container_was_overwritten),
        sweep_test(synthesizing),
        sweep_test(bringing_spares_into_use),
        cmocka_unit_test(a_spare_is_checked_as_it_is_used),
        sweep_test(calibrating),
        sweep_test(converting_with_a_calibration),
        sweep_test(converting_and_calibrating),
    };
    inject_start();
    all = wants_all(argc, argv);
    return cmocka_run_group_tests(tests, set_up, NULL);
}
