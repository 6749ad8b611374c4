/* From floats to the stored weight types. The same input gives the same bytes on every processor. */
#ifndef CONVERT_QUANTIZE_H
#define CONVERT_QUANTIZE_H

#include "container/weights.h"
#include "convert/correlation.h"
#include "sluice/common.h"

/* The relative RMS error is sqrt(squared_error / squared_norm). Neither sum is weighted by costs. */
typedef struct {
    double squared_error, squared_norm;
} quantize_loss;

/* How calibration weights the rounding errors of a row. Either part may be NULL. */
typedef struct {
    const correlation *correlation; /* of the inputs, factored */
    /* [columns], finite: multiplies the cost of each column's squared error. Not negative, and with a
     * correlation above 0. */
    const float *importance;
} error_costs;

/* Whether calibration improves the type. Those of 8 bits or more lose too little for it to matter, and those
 * of several parts are for weights that are quantized already. A trellis heeds it only in a rotated model. */
bool type_heeds_costs(weight_type type);

/* Encodes values[rows][columns] as matrix_bytes(type, rows, columns) bytes, and adds to `loss`. A matrix
 * may be encoded in runs of rows, each but the last a multiple of TILE_ROWS.
 *
 * `costs` is NULL if all errors count alike. Values that are not finite, or too large for the type, are
 * SLUICE_E_FORMAT; the caller adds the tensor's name. */
bool quantize_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                   const error_costs *costs, void *encoded, quantize_loss *loss, sluice_error *error);

/* The same for a rotated model. `inputs` is NULL, or comes from correlation_factor_rotated(). */
bool quantize_rotated_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                           const correlation *inputs, void *encoded, quantize_loss *loss,
                           sluice_error *error);

#endif
