/* The importance matrix, read from a calibration file: what an error in each column of each matrix costs.
 * The file also gives the experts' heat. */
#ifndef CONVERT_IMPORTANCE_H
#define CONVERT_IMPORTANCE_H

#include "base/parallel_job.h"
#include "convert/pipeline.h"

typedef struct importance_matrix importance_matrix;

/* Reads and checks the file. `desc` must outlive the result. */
importance_matrix *importance_open(const char *path, const model_desc *desc, sluice_error *error);
void importance_free(importance_matrix *self);

const calibration_facts *importance_facts(const importance_matrix *self);
/* For the manifest: [layers][experts.count]. */
const float *importance_heat(const importance_matrix *self);

/* Factors the inputs of the pieces that will need it. `experts` are the types of a slab. */
bool importance_prepare(importance_matrix *self, const piece *pieces, size_t count,
                        const weight_type experts[SLAB_MATRICES], parallel_job *parallel, unsigned threads,
                        sluice_error *error);

/* The costs of a run of rows, whose `values` are filled; all NULL if nothing is known. They last until the
 * same worker's next call. A worker gives a slab's runs in order. Thread-safe. */
bool importance_costs(importance_matrix *self, const matrix_slot *slot, const row_run *run,
                      error_costs *costs, sluice_error *error);

#endif
