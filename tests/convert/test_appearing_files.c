/* A file appears under an output's name after the command has checked that name. */
#include "tests/support/test.h"

#include "base/text_file.h"
#include "sluice.h"

#define GOLDEN "tests/golden/format1/q4.slab"
#define THEIRS "somebody else's work"

static sluice_error error;
static const char *appearing; /* the scratch name that is taken at the next sync */

WRAPPER(bool, os_sync, os_file *file, sluice_error *problem) {
    const char *name = appearing;
    appearing = NULL;
    if (name)
        scratch_text(name, THEIRS);
    return __real_os_sync(file, problem);
}

static void assert_kept(const char *name) {
    byte_buffer found;
    assert_ok(file_read_all(scratch_path(name), 64 * MIB, &found, &error), &error);
    assert_int_equal(found.size, strlen(THEIRS));
    assert_string_equal(found.data, THEIRS);
    buffer_free(&found);
}

static void assert_same_files(const char *name, const char *other) {
    byte_buffer a, b;
    assert_ok(file_read_all(scratch_path(name), 64 * MIB, &a, &error), &error);
    assert_ok(file_read_all(scratch_path(other), 64 * MIB, &b, &error), &error);
    assert_int_equal(a.size, b.size);
    assert_memory_equal(a.data, b.data, a.size);
    buffer_free(&a);
    buffer_free(&b);
}

/* `write` must keep what appears as "taken", and leave its whole work beside it. */
static void check_writer(bool (*write)(const char *path)) {
    assert_ok(os_remove(scratch_path("free"), &error) && os_remove(scratch_path("taken"), &error), &error);
    assert_ok(write(scratch_path("free")), &error);
    appearing = "taken";
    assert_false(write(scratch_path("taken")));
    assert_non_null(strstr(error.message, "taken.partial"));
    assert_kept("taken");
    assert_same_files("taken.partial", "free");
}

static sluice_convert_options options = {.threads = 1, .alignment = 4 * KIB};
static sluice_convert_report report;

static bool convert(const char *path) {
    return sluice_convert("tests/fixtures/models/qwen3_moe", path, &options, NULL, &report, &error);
}

static bool synthesize(const char *path) {
    return sluice_synth("tests/fixtures/models/qwen3_moe", path, &options, NULL, &report, &error);
}

static void a_container_waits_for_force(void **state) {
    (void)state;
    bool (*const writers[])(const char *) = {convert, synthesize};
    for (size_t i = 0; i < COUNT_OF(writers); i++) {
        options.force = false;
        check_writer(writers[i]);
        options.force = true;
        assert_ok(writers[i](scratch_path("taken")), &error);
        assert_true(report.resumed_bytes > report.output_bytes / 2);
        assert_same_files("taken", "free");
    }
}

static const sluice_options ON_THE_CPU = {.gpu = "off", .threads = 1, .forget_heat = true};
static const int32_t IDS[] = {1, 2, 3};

static bool calibrate(const char *path) {
    sluice_calibration_request request = {.ids = IDS, .count = COUNT_OF(IDS), .block = 64, .output = path};
    return sluice_calibrate(GOLDEN, &request, &ON_THE_CPU, NULL, NULL, &error);
}

static bool save(const char *path) {
    sluice_model *model = sluice_model_open(GOLDEN, &ON_THE_CPU, &error);
    sluice_session *session = model ? sluice_session_new(model, &error) : NULL;
    assert_ok(session && sluice_session_feed(session, IDS, COUNT_OF(IDS), NULL, NULL, &error), &error);
    bool ok = sluice_session_save(session, path, NULL, &error);
    sluice_model_close(model);
    return ok;
}

static void a_calibration_replaces_only_its_own_kind(void **state) {
    (void)state;
    check_writer(calibrate);
    assert_ok(calibrate(scratch_path("free")), &error);
}

static void a_saved_session_replaces_only_its_own_kind(void **state) {
    (void)state;
    check_writer(save);
    assert_ok(save(scratch_path("free")), &error);
}

static void an_export_replaces_nothing(void **state) {
    (void)state;
    assert_ok(sluice_export(GOLDEN, scratch_path("whole"), NULL, &error), &error);
    appearing = "config/config.json";
    assert_fails(sluice_export(GOLDEN, scratch_path("config"), NULL, &error), &error, SLUICE_E_IO,
                 "config.json.partial");
    assert_kept("config/config.json");
    assert_same_files("config/config.json.partial", "whole/config.json");

    appearing = "shard/model-00001-of-00003.safetensors";
    assert_false(sluice_export(GOLDEN, scratch_path("shard"), NULL, &error));
    assert_kept("shard/model-00001-of-00003.safetensors");
    assert_same_files("shard/model-00001-of-00003.safetensors.partial",
                      "whole/model-00001-of-00003.safetensors");
    assert_same_files("shard/config.json", "whole/config.json");
}

static bool intrude_and_cancel(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)stage, (void)done, (void)total;
    scratch_text(context, THEIRS);
    return false;
}

static void a_failed_export_removes_only_its_own_files(void **state) {
    (void)state;
    sluice_monitor monitor = {.progress = intrude_and_cancel, .context = "failed/config.json"};
    assert_fails(sluice_export(GOLDEN, scratch_path("failed"), &monitor, &error), &error, SLUICE_E_CANCELLED,
                 "");
    assert_kept("failed/config.json");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_container_waits_for_force),
        cmocka_unit_test(a_calibration_replaces_only_its_own_kind),
        cmocka_unit_test(a_saved_session_replaces_only_its_own_kind),
        cmocka_unit_test(an_export_replaces_nothing),
        cmocka_unit_test(a_failed_export_removes_only_its_own_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
