#include "container/calibration_reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/sniff.h"
#include "base/text_file.h"
#include "container/calibration_file.h"

/* A pipe cannot be read again, so all of it is held. */
#define MAX_PIPED_BYTES (2 * GIB)

struct calibration_reader {
    char *path;
    os_file *file;     /* NULL for a pipe */
    byte_buffer piped; /* empty for a file */
    uint64_t size;
    char *head;
    calibration_facts facts;
};

static bool fail_damaged(const calibration_reader *self, const char *how, sluice_error *error) {
    return fail(error, SLUICE_E_DAMAGED, "%s: the calibration %s; make it again with `sluice calibrate`",
                self->path, how);
}

static uint64_t stored_checksum(const char *place) {
    uint64_t checksum;
    memcpy(&checksum, place, sizeof checksum);
    return checksum;
}

/* ---- A file or a pipe ---- */

static uint64_t pipe_limit(const model_desc *desc) {
    calibration_facts widest = {0};
    calibration_lay_out(&widest.layout, desc, MAX_CALIBRATION_BLOCK);
    return max_u64(calibration_head_bytes(&widest), MAX_PIPED_BYTES);
}

static bool open_source(calibration_reader *self, const model_desc *desc, sluice_error *error) {
    if (os_path_kind(self->path) == OS_REGULAR) {
        self->file = os_open(self->path, OS_READ, error);
        self->size = self->file ? os_file_size(self->file) : 0;
        return self->file != NULL;
    }
    bool ok = file_read_all(self->path, pipe_limit(desc), &self->piped, error);
    self->size = self->piped.size;
    return ok;
}

/* The range lies inside the file. */
static bool read_at(const calibration_reader *self, uint64_t offset, void *data, size_t size,
                    sluice_error *error) {
    if (self->file)
        return os_read(self->file, offset, data, size, error);
    memcpy(data, self->piped.data + offset, size);
    return true;
}

/* ---- Opening ---- */

/* Every version ends with a checksum of all before it. That tells a damaged header from an unwelcome one, so
 * it is tested before `error`, which is filled already, is given as the reason. Always false. */
static bool refuse_unless_damaged(const calibration_reader *self, sluice_error *error) {
    uint64_t covered = self->size - sizeof(uint64_t), stored, found = 0;
    if (!read_at(self, covered, &stored, sizeof stored, error) ||
        (self->file && !checksum_of_file(self->file, covered, NULL, &found, error)))
        return false;
    if (!self->file)
        found = hash_bytes(self->piped.data, covered);
    return stored != found && fail_damaged(self, "is damaged or cut short", error);
}

static bool read_header(const calibration_reader *self, calibration_header *header, sluice_error *error) {
    char start[SNIFF_BYTES];
    size_t size = min_u64(sizeof start, self->size);
    if (!read_at(self, 0, start, size, error) || !check_not_foreign(self->path, start, size, error))
        return false;
    if (!calibration_has_magic(start, size))
        return fail(error, SLUICE_E_FORMAT,
                    "%s: not a calibration file; `sluice calibrate` makes one from a text", self->path);
    if (size < sizeof *header)
        return fail_damaged(self, "is cut short", error);
    memcpy(header, start, sizeof *header);
    if (header->version == SUMS_VERSION)
        header->samples = 0;
    return true;
}

static bool header_is_possible(const calibration_header *header, const model_desc *desc) {
    bool samples_fit = header->samples &&
                       header->samples <= min_u64(header->tokens, MAX_CALIBRATION_SAMPLES) &&
                       choices_per_token(desc);
    return calibration_block_is_valid(header->block) && header->tokens &&
           header->tokens <= MAX_CALIBRATION_TOKENS && (header->version == SUMS_VERSION || samples_fit);
}

static bool accept_header(calibration_reader *self, const calibration_header *header, const model_desc *desc,
                          sluice_error *error) {
    if (header->version != SUMS_VERSION && header->version != SAMPLES_VERSION)
        return fail(error, SLUICE_E_UNSUPPORTED,
                    "%s: a calibration of version %" PRIu32
                    ", not %d or %d; upgrade Sluice, or calibrate again",
                    self->path, header->version, SUMS_VERSION, SAMPLES_VERSION);
    if (header->shape != calibration_shape(desc, header->version))
        return fail(
            error, SLUICE_E_FORMAT,
            "%s: the calibration was made for a model of another shape; calibrate a container of this one",
            self->path);
    if (!header_is_possible(header, desc))
        return fail_damaged(self, "has an impossible header", error);
    calibration_lay_out(&self->facts.layout, desc, header->block);
    self->facts.tokens = header->tokens;
    self->facts.samples = (uint32_t)header->samples;
    return self->size == calibration_file_bytes(&self->facts) ||
           fail_damaged(self, "has the wrong size", error);
}

static bool read_head(calibration_reader *self, sluice_error *error) {
    uint64_t size = calibration_head_bytes(&self->facts), covered = size - sizeof(uint64_t);
    self->head = self->file ? malloc(size) : self->piped.data;
    if (!self->head)
        return fail_memory(error);
    if (self->file && !os_read(self->file, 0, self->head, size, error))
        return false;
    self->facts.checksum = stored_checksum(self->head + covered);
    if (self->facts.checksum != hash_bytes(self->head, covered))
        return fail_damaged(self, "is damaged", error);
    return sums_are_possible(calibration_sums(self), &self->facts) ||
           fail_damaged(self, "holds impossible numbers", error);
}

static bool load(calibration_reader *self, const model_desc *desc, sluice_error *error) {
    calibration_header header;
    return open_source(self, desc, error) && read_header(self, &header, error) &&
           (accept_header(self, &header, desc, error) || refuse_unless_damaged(self, error)) &&
           read_head(self, error);
}

uint64_t calibration_open_bytes(const char *path, const model_desc *desc) {
    os_kind kind = os_path_kind(path);
    if (kind != OS_REGULAR)
        return kind == OS_SPECIAL || strcmp(path, "-") == 0 ? pipe_limit(desc) : 0;
    calibration_reader peek = {.path = (char *)path};
    calibration_header header;
    sluice_error ignored;
    bool ok = open_source(&peek, desc, &ignored) && read_header(&peek, &header, &ignored) &&
              accept_header(&peek, &header, desc, &ignored);
    os_close(peek.file);
    return ok ? calibration_head_bytes(&peek.facts) : 0;
}

calibration_reader *calibration_open(const char *path, const model_desc *desc, sluice_error *error) {
    calibration_reader *self = calloc(1, sizeof *self);
    if (self)
        self->path = string_copy(path);
    if (self && self->path ? load(self, desc, error) : fail_memory(error))
        return self;
    calibration_close(self);
    return NULL;
}

void calibration_close(calibration_reader *self) {
    if (!self)
        return;
    if (self->file)
        free(self->head);
    os_close(self->file);
    buffer_free(&self->piped);
    free(self->path);
    free(self);
}

const calibration_facts *calibration_facts_of(const calibration_reader *self) {
    return &self->facts;
}

float *calibration_sums(const calibration_reader *self) {
    return (float *)(self->head + calibration_sums_offset(&self->facts));
}

/* ---- Samples ---- */

static bool read_array(const calibration_reader *self, uint32_t layer, sample_array array, void *data,
                       sluice_error *error) {
    const calibration_facts *facts = &self->facts;
    size_t size = facts->samples * sample_row_bytes(facts->layout.desc, layer, array);
    uint64_t expected = stored_checksum(self->head + sample_checksum_offset(facts, layer, array));
    return read_at(self, sample_array_offset(facts, layer, array), data, size, error) &&
           (hash_bytes(data, size) == expected || fail_damaged(self, "has damaged samples", error));
}

bool calibration_read_samples(const calibration_reader *self, uint32_t layer, layer_samples *samples,
                              sluice_error *error) {
    const model_desc *desc = self->facts.layout.desc;
    *samples = (layer_samples){0};
    if (!self->facts.samples || layer >= main_layers(desc) || !choices_in(desc, layer))
        return true;
    if (layer_samples_allocate(samples, self->facts.samples, desc->hidden, choices_in(desc, layer), error) &&
        read_array(self, layer, SAMPLE_INPUTS, samples->inputs, error) &&
        read_array(self, layer, SAMPLE_WEIGHTS, samples->weights, error) &&
        read_array(self, layer, SAMPLE_EXPERTS, samples->experts, error) &&
        (samples_are_possible(desc, samples) || fail_damaged(self, "holds impossible samples", error)))
        return true;
    layer_samples_free(samples);
    return false;
}
