/* What the quantizer will take in time and memory. `calibration` is NULL for a plain conversion. */
#ifndef CONVERT_ESTIMATE_H
#define CONVERT_ESTIMATE_H

#include "container/calibration.h"
#include "convert/survey.h"

/* Beyond the pipeline's buffers, and the head of the calibration file. */
uint64_t quantizer_bytes(const calibration_facts *calibration, uint32_t threads);

/* On one core of this machine, which it times for a moment. Waits for the drive and the network are not
 * counted. */
bool conversion_seconds(const conversion_survey *survey, const calibration_facts *calibration,
                        double *seconds, sluice_error *error);

#endif
