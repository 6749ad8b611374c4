/* The bytes of a calibration file, for its reader and its writer. docs/format.md specifies them.
 *
 * The head is a header, the sums and checksums; it is held in memory, and is all of version 1. In version 2,
 * the samples of each routed layer follow it, and then a checksum of the whole. */
#ifndef CONTAINER_CALIBRATION_FILE_H
#define CONTAINER_CALIBRATION_FILE_H

#include "base/os.h"
#include "container/calibration.h"

enum { SUMS_VERSION = 1, SAMPLES_VERSION = 2 };

typedef struct {
    char magic[8];
    uint32_t version, block;
    uint64_t shape, tokens;
    uint64_t samples; /* version 1 ends before this */
} calibration_header;

/* Its version is the earliest that can store what the facts describe. */
calibration_header calibration_header_of(const calibration_facts *facts);
uint64_t calibration_shape(const model_desc *desc, uint32_t version);
bool calibration_has_magic(const void *file, size_t size);

/* A layer's samples are these arrays, each with a row for every sampled token. */
typedef enum { SAMPLE_INPUTS, SAMPLE_WEIGHTS, SAMPLE_EXPERTS, SAMPLE_ARRAYS } sample_array;

/* 0 if the layer is not routed. */
uint64_t sample_row_bytes(const model_desc *desc, uint32_t layer, sample_array array);

/* Offsets in the file. */
uint64_t calibration_sums_offset(const calibration_facts *facts);
uint64_t sample_checksum_offset(const calibration_facts *facts, uint32_t layer, sample_array array);
uint64_t sample_array_offset(const calibration_facts *facts, uint32_t layer, sample_array array);

/* Whether the numbers are within the format's limits, which keep the quantizer's arithmetic finite. */
bool sums_are_possible(const float *sums, const calibration_facts *facts);
bool samples_are_possible(const model_desc *desc, const layer_samples *samples);

/* Of the file's first `size` bytes, which it reads a piece at a time. */
bool checksum_of_file(os_file *file, uint64_t size, const sluice_monitor *monitor, uint64_t *checksum,
                      sluice_error *error);

#endif
