/* Writing a calibration file. The sums grow in memory, and the samples go to the file as they come. */
#ifndef CONTAINER_CALIBRATION_WRITER_H
#define CONTAINER_CALIBRATION_WRITER_H

#include "container/calibration.h"

typedef struct calibration_writer calibration_writer;

/* Whether a calibration may be written to `path`: only one of its own kind is replaced. */
bool calibration_check_output(const char *path, sluice_error *error);
/* The most that a writer takes. */
uint64_t calibration_writer_bytes(const calibration_facts *facts);

/* Starts PATH.partial, and claims its space. `path` and `facts` must outlive the writer. */
calibration_writer *calibration_create(const char *path, const calibration_facts *facts, sluice_error *error);
/* Removes an unfinished file. Accepts NULL. */
void calibration_writer_free(calibration_writer *self);

/* [layout.count], all zeros at first. */
float *calibration_writer_sums(const calibration_writer *self);

/* What a routed layer saw of some tokens. */
typedef struct {
    uint32_t count;
    const float *inputs;     /* [count][hidden] */
    const uint32_t *experts; /* [count][top_k] */
    const float *weights;    /* [count][top_k] */
} routed_tokens;

/* Give each routed layer all tokens, in order. Those past facts->samples are ignored. */
bool calibration_add_samples(calibration_writer *self, uint32_t layer, routed_tokens tokens,
                             sluice_error *error);

/* Gives the file its name. Numbers that a reader would refuse are SLUICE_E_DAMAGED. The monitor counts the
 * bytes that are read back for the last checksum. */
bool calibration_finish(calibration_writer *self, const sluice_monitor *monitor, sluice_error *error);

#endif
