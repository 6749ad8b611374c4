/* Reading a calibration file. The sums are held in memory; the samples are too many, and are read a layer at
 * a time. */
#ifndef CONTAINER_CALIBRATION_READER_H
#define CONTAINER_CALIBRATION_READER_H

#include "container/calibration.h"

typedef struct calibration_reader calibration_reader;

/* The most that calibration_open would hold in memory, found without reading a pipe or more than a file's
 * header. It is 0 for what that refuses unread. */
uint64_t calibration_open_bytes(const char *path, const model_desc *desc);

/* Checks all but the samples, and that the file was made for a model of this shape. `desc` must outlive the
 * result. Errors name the file. */
calibration_reader *calibration_open(const char *path, const model_desc *desc, sluice_error *error);
/* Accepts NULL. */
void calibration_close(calibration_reader *self);

const calibration_facts *calibration_facts_of(const calibration_reader *self);
/* [layout.count]. The caller may rewrite them in place. */
float *calibration_sums(const calibration_reader *self);

/* Reads and checks one layer's. There are no tokens if the file has no samples, or the layer is not a routed
 * one of the main model. After a failure there is nothing to free. Thread-safe. */
bool calibration_read_samples(const calibration_reader *self, uint32_t layer, layer_samples *samples,
                              sluice_error *error);

#endif
