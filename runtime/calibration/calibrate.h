/* What sluice_calibrate shares with the converter's calibrator. */
#ifndef RUNTIME_CALIBRATION_CALIBRATE_H
#define RUNTIME_CALIBRATION_CALIBRATE_H

#include "container/calibration.h"
#include "sluice/calibrate.h"

/* The options with which the model is opened: on the CPU, with a context of one window, and with room for the
 * statistics. */
sluice_options calibration_options(sluice_options asked, const calibration_facts *facts);

/* passages.txt, which the build turns into a string. */
extern const char calibration_passages_txt[];

#endif
