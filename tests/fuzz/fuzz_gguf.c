/* A GGUF header, and a pattern for the data. It is converted, as the second of two parts if it says so. */
#include "tests/fuzz/harness.h"

enum { HEADER, DATA };
#define DATA_BYTES (640 * KIB)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input_parts parts = parts_split(data, size);
    byte_buffer file = {0};
    buffer_append(&file, parts.of[HEADER].bytes, parts.of[HEADER].size);
    if (parts.of[DATA].bytes)
        fill_with(parts.of[DATA], buffer_extend(&file, DATA_BYTES), DATA_BYTES);
    fuzz_file("m-00001-of-00002.gguf", parts.of[HEADER].bytes, parts.of[HEADER].size);
    const char *source = fuzz_file("m-00002-of-00002.gguf", buffer_text(&file), file.size);

    sluice_convert_options options = {
        .alignment = 4 * KIB, .threads = 1, .force = true, .dry_run = true, .check_text = sluice_text_check};
    sluice_convert_report report;
    sluice_error error = {0};
    const char *path = fuzz_path("model.slab");
    if (accepted(sluice_convert(source, path, &options, NULL, &report, &error), &error) &&
        report.output_bytes <= MAX_FUZZED_BYTES) {
        options.dry_run = false;
        if (accepted(sluice_convert(source, path, &options, NULL, NULL, &error), &error)) {
            sluice_container *container = sluice_container_open(path, &error);
            assert_ok(container, &error);
            sluice_container_close(container);
        }
    }
    buffer_free(&file);
    parts_free(&parts);
    return 0;
}
