/* A conversion that calibrates by itself, in three stages: a plain draft, the draft's calibration, and the
 * real container. Each is what the command of that name would make, and none is made twice. */
#ifndef CONVERT_CALIBRATED_H
#define CONVERT_CALIBRATED_H

#include "container/converter.h"

/* As sluice_converter_convert. It makes a single pass if the settings call for no calibration. */
bool convert_calibrated(sluice_converter *settings, const char *source, const char *output_path,
                        const sluice_monitor *monitor, sluice_convert_report *report, sluice_error *error);

#endif
