/* A calibration file, whose checksums are made to fit. Whatever is accepted must quantize an expert to finite
 * weights. */
#include <math.h>

#include "base/hash.h"
#include "container/calibration_file.h"
#include "container/calibration_reader.h"
#include "container/container.h"
#include "convert/importance.h"
#include "tests/fuzz/harness.h"

enum { MAX_COLUMNS = 128 };

static container *model;

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    if (seed % 8 == 0)
        return LLVMFuzzerMutate(data, size, capacity);
    mutate_in_place(data, size);
    return size;
}

static void quantize_row(importance_matrix *calibration, const model_desc *desc, const matrix_slot *slot,
                         uint32_t row) {
    float values[MAX_COLUMNS];
    uint8_t tiles[MAX_COLUMNS / GROUP_SIZE * TILE_BYTES(4, 16, 1)] __attribute__((aligned(16)));
    sluice_error error;
    assert_true(slot->columns <= MAX_COLUMNS);
    for (uint32_t i = 0; i < slot->columns; i++)
        values[i] = (float)((i * i + row) % 37) - 18;
    row_run run = {.first = row, .count = 1, .values = values, .encoded = tiles, .loss = &(quantize_loss){0}};
    error_costs costs;
    if (!accepted(importance_costs(calibration, slot, &run, &costs, &error), &error) || row > 0)
        return;
    assert_ok(encode_run(desc, slot, &run, &costs, &error), &error);
    matrix_read_row(&(matrix){tiles, slot->type, 1, slot->columns}, 0, values);
    for (uint32_t i = 0; i < slot->columns; i++)
        assert_true(isfinite(values[i]));
}

static void use(importance_matrix *calibration, const model_desc *desc) {
    sluice_error error;
    const piece slab = {.kind = PIECE_SLAB};
    const weight_type types[SLAB_MATRICES] = {WEIGHT_Q4, desc->rotated ? WEIGHT_Q3 : WEIGHT_Q4, WEIGHT_Q4};
    parallel_job *parallel = parallel_job_create(NULL, &error);
    assert_ok(parallel && importance_prepare(calibration, &slab, 1, types, parallel, 1, &error), &error);
    for (slab_part part = 0; part < SLAB_MATRICES; part++) {
        matrix_slot slot = {.piece = &slab,
                            .index = part,
                            .type = types[part],
                            .columns = part == SLAB_DOWN ? desc->experts.width : desc->hidden};
        for (uint32_t row = 0; row < (part == SLAB_DOWN ? 1 : desc->experts.width); row++)
            quantize_row(calibration, desc, &slot, row);
    }
    for (size_t i = 0; i < (size_t)desc->layer_count * desc->experts.count; i++)
        assert_true(isfinite(importance_heat(calibration)[i]) && importance_heat(calibration)[i] >= 0);
    parallel_job_free(parallel);
}

static void read_samples(const char *path, const model_desc *desc) {
    sluice_error error;
    calibration_reader *file = calibration_open(path, desc, &error);
    for (uint32_t layer = 0; file && layer < desc->layer_count; layer++) {
        layer_samples samples;
        accepted(calibration_read_samples(file, layer, &samples, &error), &error);
        for (size_t i = 0; i < (size_t)samples.tokens * samples.top_k; i++)
            assert_true(samples.experts[i] < desc->experts.count && isfinite(samples.weights[i]));
        layer_samples_free(&samples);
    }
    calibration_close(file);
}

static void store_checksum(char *file, uint64_t place, uint64_t first, uint64_t size) {
    memcpy(file + place, &(uint64_t){hash_bytes(file + first, size)}, sizeof(uint64_t));
}

/* Those within a file of version 2, if it has the size that its header implies. */
static void seal_samples(char *file, size_t size, const model_desc *desc) {
    static calibration_facts facts;
    calibration_header header = {0};
    memcpy(&header, file, min_u64(size, sizeof header));
    if (header.version != SAMPLES_VERSION || !calibration_block_is_valid(header.block))
        return;
    facts = calibration_foresee(desc, header.block, header.samples);
    if (!facts.samples || size != calibration_file_bytes(&facts))
        return;
    for (uint32_t layer = 0; layer < desc->layer_count; layer++)
        for (sample_array array = 0; array < SAMPLE_ARRAYS; array++)
            store_checksum(file, sample_checksum_offset(&facts, layer, array),
                           sample_array_offset(&facts, layer, array),
                           facts.samples * sample_row_bytes(desc, layer, array));
    uint64_t covered = calibration_head_bytes(&facts) - sizeof(uint64_t);
    store_checksum(file, covered, 0, covered);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    sluice_error error;
    if (!model)
        assert_ok(model = container_open(fixture_container("qwen3_moe"), &error), &error);
    const model_desc *desc = container_description(model);
    read_samples(fuzz_file("m.calib", data, size), desc);

    byte_buffer file = {0};
    buffer_append(&file, data, size);
    buffer_append(&file, &(uint64_t){0}, sizeof(uint64_t));
    seal_samples(file.data, file.size, desc);
    store_checksum(file.data, size, 0, size);
    const char *path = fuzz_file("m.calib", file.data, file.size);
    read_samples(path, desc);
    static model_desc variant;
    variant = *desc;
    for (int rotated = 0; rotated < 2; rotated++) {
        variant.rotated = rotated;
        importance_matrix *calibration = importance_open(path, &variant, &error);
        if (accepted(calibration != NULL, &error))
            use(calibration, &variant);
        importance_free(calibration);
    }
    buffer_free(&file);
    return 0;
}
