/* A conversion that calibrates by itself, stopped in each of its stages. */
#include "tests/support/test.h"

#include "base/text_file.h"
#include "sluice.h"

static const char CHECKPOINT[] = "tests/fixtures/models/qwen3_moe";
static const char TEXT[] = "The gates are opened at dawn.", OTHER_TEXT[] = "And they are shut at dusk.";
static sluice_error error;
static uint64_t free_space = UINT64_MAX;

bool __real_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem);
bool __wrap_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem);
bool __wrap_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem) {
    bool ok = __real_os_free_space(folder, bytes, problem);
    *bytes = min_u64(*bytes, free_space);
    return ok;
}

typedef struct {
    const char *text, *experts, *stop_in;
    bool drafted, calibrated, discarded;
    uint64_t disk_bytes;
    sluice_convert_report report;
} attempt;

static bool watch(void *context, const char *stage, uint64_t done, uint64_t total) {
    attempt *self = context;
    self->drafted |= strcmp(stage, "drafting") == 0;
    self->calibrated |= strcmp(stage, "calibrating") == 0;
    return !self->stop_in || strcmp(stage, self->stop_in) != 0 || done < total / 2;
}

static void hear(void *context, const char *line) {
    ((attempt *)context)->discarded |= strstr(line, "discarding") != NULL;
}

static bool convert(const char *name, attempt *self) {
    const char *text = self->text ? self->text : TEXT;
    sluice_convert_options options = {
        .experts = self->experts, .threads = 1, .force = true, .alignment = 4 * KIB};
    sluice_converter *converter = sluice_converter_new(&options, &error);
    assert_ok(converter, &error);
    sluice_converter_set_calibration(converter, SLUICE_ON, text, strlen(text));
    bool ok = sluice_converter_convert(converter, CHECKPOINT, scratch_path(name),
                                       &(sluice_monitor){hear, watch, self}, &self->report, &error);
    if (ok)
        self->disk_bytes = sluice_converter_forecast(converter)->disk_bytes;
    sluice_converter_free(converter);
    return ok;
}

static void stop_in(const char *stage) {
    assert_fails(convert("m.slab", &(attempt){.stop_in = stage}), &error, SLUICE_E_CANCELLED, "");
}

/* The one file of that kind in the work folder, or NULL. */
static const char *work_file(const char *kind) {
    static char name[256];
    os_listing files;
    const char *found = NULL;
    assert_ok(os_list_folder(scratch_path("m.slab.work"), &files, &error), &error);
    for (size_t i = 0; i < files.count; i++)
        if (string_starts_with(files.names[i], kind)) {
            snprintf(name, sizeof name, "m.slab.work/%s", files.names[i]);
            found = scratch_path(name);
        }
    os_listing_free(&files);
    return found;
}

static attempt finish(void) {
    attempt last = {0};
    byte_buffer made, expected;
    assert_ok(convert("m.slab", &last) && file_read_all(scratch_path("m.slab"), GIB, &made, &error) &&
                  file_read_all(scratch_path("whole.slab"), GIB, &expected, &error),
              &error);
    assert_int_equal(made.size, expected.size);
    assert_memory_equal(made.data, expected.data, made.size);
    assert_int_equal(os_path_kind(scratch_path("m.slab.work")), OS_MISSING);
    buffer_free(&made);
    buffer_free(&expected);
    return last;
}

static int set_up(void **state) {
    (void)state;
    assert_ok(convert("whole.slab", &(attempt){0}), &error);
    return 0;
}

static void no_finished_stage_is_done_again(void **state) {
    (void)state;
    stop_in("drafting");
    attempt next = finish();
    assert_true(next.drafted && next.calibrated && !next.discarded);

    stop_in("calibrating");
    next = finish();
    assert_true(!next.drafted && next.calibrated);

    stop_in("writing");
    assert_null(work_file("draft"));
    next = finish();
    assert_true(!next.drafted && !next.calibrated && next.report.resumed_bytes > 0);
}

static void only_work_that_suits_is_kept(void **state) {
    (void)state;
    attempt other_text = {.text = OTHER_TEXT, .stop_in = "writing"};
    stop_in("calibrating");
    assert_false(convert("m.slab", &other_text));
    assert_true(!other_text.drafted && other_text.calibrated);
    attempt next = finish();
    assert_true(next.calibrated && next.discarded);

    attempt same_draft = {.experts = "q3", .stop_in = "writing"}, other_draft = {.experts = "q6"};
    stop_in("writing");
    assert_false(convert("m.slab", &same_draft));
    assert_false(same_draft.calibrated);
    assert_ok(convert("m.slab", &other_draft), &error);
    assert_true(other_draft.drafted && other_draft.discarded);
}

static void damaged_work_is_not_met_twice(void **state) {
    (void)state;
    static const char *const stages[][2] = {{"calibrating", "draft"}, {"writing", "calibration"}};
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        stop_in(stages[i][0]);
        os_file *file = os_open(work_file(stages[i][1]), OS_UPDATE, &error);
        assert_ok(file && os_truncate(file, os_file_size(file) / 2, &error), &error);
        os_close(file);
        assert_fails(convert("m.slab", &(attempt){0}), &error, SLUICE_E_DAMAGED, "");
        assert_true(finish().drafted);
    }
}

static void the_space_of_all_stages_is_checked_first(void **state) {
    (void)state;
    attempt refused = {0};
    free_space = finish().disk_bytes - 1;
    assert_fails(convert("m.slab", &refused), &error, SLUICE_E_IO, "for a draft and its calibration");
    assert_false(refused.drafted);

    /* What the draft has taken counts as there. */
    free_space++;
    stop_in("calibrating");
    free_space -= 4 * KIB;
    finish();
    free_space = UINT64_MAX;
}

static void a_second_conversion_and_a_strangers_file_are_left_alone(void **state) {
    (void)state;
    stop_in("calibrating");
    os_file *lock = os_open(scratch_path("m.slab.work/lock"), OS_CREATE, &error);
    assert_ok(lock && os_lock_file(lock, false, &error), &error);
    assert_fails(convert("m.slab", &(attempt){.experts = "q6"}), &error, SLUICE_E_LIMIT, "another process");
    os_close(lock);
    assert_non_null(work_file("draft"));

    assert_ok(file_write_atomically(scratch_path("m.slab.work/draft-notes.txt"), "mine", 4, &error) &&
                  convert("m.slab", &(attempt){0}),
              &error);
    assert_string_equal(work_file(""), scratch_path("m.slab.work/draft-notes.txt"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_finished_stage_is_done_again),
        cmocka_unit_test(only_work_that_suits_is_kept),
        cmocka_unit_test(damaged_work_is_not_met_twice),
        cmocka_unit_test(the_space_of_all_stages_is_checked_first),
        cmocka_unit_test(a_second_conversion_and_a_strangers_file_are_left_alone),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
