/* A conversion that calibrates by itself, stopped in each of its stages. */
#include "tests/support/test.h"

#include "base/text_file.h"
#include "sluice.h"

#define CHECKPOINT "tests/fixtures/models/qwen3_moe"
static const char TEXT[] = "The gates are opened at dawn.", OTHER_TEXT[] = "And they are shut at dusk.";
static sluice_error error;
static uint64_t free_space = UINT64_MAX, free_space_inside; /* the latter, if not 0, is the work folder's */

bool __real_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem);
bool __wrap_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem);
bool __wrap_os_free_space(const char *folder, uint64_t *bytes, sluice_error *problem) {
    bool ok = __real_os_free_space(folder, bytes, problem);
    *bytes = min_u64(*bytes, free_space_inside && strstr(folder, ".work") ? free_space_inside : free_space);
    return ok;
}

/* What another conversion removes as it ends, just before this one has the lock. */
static const char *vanishing;

WRAPPER(bool, os_lock_file, os_file *file, bool wait, sluice_error *problem) {
    if (vanishing)
        assert_ok(os_remove(vanishing, problem), problem);
    vanishing = NULL;
    return __real_os_lock_file(file, wait, problem);
}

typedef struct {
    const char *source, *text, *experts, *stop_in;
    const char *touched; /* a file whose time changes during the calibration */
    bool drafted, calibrated, discarded;
    uint64_t disk_bytes;
    sluice_convert_report report;
} attempt;

static bool watch(void *context, const char *stage, uint64_t done, uint64_t total) {
    attempt *self = context;
    self->drafted |= strcmp(stage, "drafting") == 0;
    self->calibrated |= strcmp(stage, "calibrating") == 0;
    if (self->touched && self->calibrated)
        assert_ok(os_set_modified(self->touched, 0, &error), &error);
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
    bool ok =
        sluice_converter_convert(converter, self->source ? self->source : CHECKPOINT, scratch_path(name),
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

static void a_work_folder_on_another_drive_has_its_own_space(void **state) {
    (void)state;
    attempt whole = finish(), refused = {0};
    assert_ok(os_make_folders(scratch_path("m.slab.work"), &error), &error);
    free_space_inside = whole.disk_bytes - 1;
    assert_fails(convert("m.slab", &refused), &error, SLUICE_E_IO, "m.slab.work needs");
    free_space_inside++;
    free_space = whole.report.output_bytes - 1;
    assert_fails(convert("m.slab", &refused), &error, SLUICE_E_IO, "m.slab needs");
    assert_false(refused.drafted);
    free_space = UINT64_MAX;
    free_space_inside = 0;
}

static void a_text_past_the_limit_is_refused_before_the_draft(void **state) {
    (void)state;
    char *text = calloc(49 * MIB + 1, 1);
    assert_non_null(text);
    attempt refused = {.text = memset(text, 'a', 49 * MIB), .stop_in = "drafting"};
    assert_fails(convert("m.slab", &refused), &error, SLUICE_E_LIMIT, "past the limit of 16777216");
    free(text);
}

/* Under Wine a removed file keeps its name until it is closed, so a lock on it still keeps others out. */
static bool open_files_lose_their_names(void) {
    const char *path = scratch_path("probe");
    os_file *file = os_open(path, OS_CREATE_OR_KEEP, &error);
    assert_ok(file && os_remove(path, &error), &error);
    bool is_gone = os_path_kind(path) == OS_MISSING;
    os_close(file);
    return is_gone;
}

static void only_what_is_there_under_the_lock_counts(void **state) {
    (void)state;
    stop_in("calibrating");
    vanishing = work_file("draft");
    assert_true(finish().drafted);

    if (!open_files_lose_their_names())
        return;
    vanishing = scratch_path("m.slab.work/lock");
    assert_fails(convert("m.slab", &(attempt){0}), &error, SLUICE_E_LIMIT, "another process");
    finish();
}

static void a_source_that_changes_between_stages_is_refused(void **state) {
    (void)state;
    static const char *const names[][2] = {{CHECKPOINT "/config.json", "source/config.json"},
                                           {CHECKPOINT "/tokenizer.json", "source/tokenizer.json"},
                                           {CHECKPOINT "/model.safetensors", "source/model.safetensors"}};
    assert_ok(os_make_folders(scratch_path("source"), &error), &error);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        byte_buffer bytes;
        assert_ok(file_read_all(names[i][0], GIB, &bytes, &error) &&
                      file_write_atomically(scratch_path(names[i][1]), bytes.data, bytes.size, &error),
                  &error);
        buffer_free(&bytes);
    }
    attempt changed = {.source = scratch_path("source"), .touched = scratch_path("source/model.safetensors")};
    assert_fails(convert("changed.slab", &changed), &error, SLUICE_E_DAMAGED, "changed while");
    assert_int_equal(os_path_kind(scratch_path("changed.slab")), OS_MISSING);
    assert_int_equal(os_path_kind(scratch_path("changed.slab.work")), OS_MISSING);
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
        cmocka_unit_test(a_work_folder_on_another_drive_has_its_own_space),
        cmocka_unit_test(a_text_past_the_limit_is_refused_before_the_draft),
        cmocka_unit_test(only_what_is_there_under_the_lock_counts),
        cmocka_unit_test(a_source_that_changes_between_stages_is_refused),
        cmocka_unit_test(a_second_conversion_and_a_strangers_file_are_left_alone),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
