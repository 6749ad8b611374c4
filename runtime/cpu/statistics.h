/* The observer that adds up a calibration. Each sum takes its terms in the order of the tokens, so neither
 * the batch size nor the thread count changes a bit. */
#ifndef RUNTIME_CPU_STATISTICS_H
#define RUNTIME_CPU_STATISTICS_H

#include "container/calibration_writer.h"
#include "runtime/cpu/observer.h"

typedef struct {
    const calibration_layout *layout;
    calibration_writer *file;
    float *sums; /* the file's */
} statistics;

pass_observer statistics_observer(statistics *totals);

#endif
