/* A safetensors header, then config.json, a pattern for the data, and perhaps an index. It is converted.
 * A first part that does not start as JSON is taken for the whole file. */
#include "base/os.h"
#include "base/path.h"
#include "tests/fuzz/harness.h"

enum { HEADER, CONFIG, DATA, INDEX };
#define DATA_BYTES (288 * KIB)

static void write_shard(const input_parts *parts) {
    input_part header = parts->of[HEADER];
    byte_buffer file = {0};
    if (header.bytes[0] == '{')
        buffer_append(&file, &(uint64_t){header.size}, sizeof(uint64_t));
    buffer_append(&file, header.bytes, header.size);
    if (parts->of[DATA].bytes)
        fill_with(parts->of[DATA], buffer_extend(&file, DATA_BYTES), DATA_BYTES);
    fuzz_file("shard.safetensors", file.data, file.size);
    buffer_free(&file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char index[] = "model.safetensors.index.json";
    input_parts parts = parts_split(data, size);
    write_shard(&parts);
    char *folder = path_folder(fuzz_file("config.json", parts.of[CONFIG].bytes, parts.of[CONFIG].size));
    if (parts.of[INDEX].bytes)
        fuzz_file(index, parts.of[INDEX].bytes, parts.of[INDEX].size);
    else
        os_remove(fuzz_path(index), NULL);

    /* Weights of 4 bits have a way of their own into the container, if no type is named. */
    bool quantized = parts.of[CONFIG].bytes && strstr(parts.of[CONFIG].bytes, "quantization_config");
    sluice_convert_options options = {.experts = quantized ? NULL : "f32",
                                      .trunk = "f32",
                                      .alignment = 4 * KIB,
                                      .threads = 1,
                                      .force = true};
    sluice_error error = {0};
    const char *path = fuzz_path("model.slab");
    if (accepted(sluice_convert(folder, path, &options, NULL, NULL, &error), &error)) {
        sluice_container *file = sluice_container_open(path, &error);
        assert_ok(file, &error);
        sluice_container_close(file);
    }
    free(folder);
    parts_free(&parts);
    return 0;
}
