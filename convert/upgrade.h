/* Converting a container whose prediction layers are only spares into one in which they run. */
#ifndef CONVERT_UPGRADE_H
#define CONVERT_UPGRADE_H

#include "convert/job.h"

/* Finds whether the source of a conversion is a file that starts as a container does. */
bool detect_container(const char *source, bool *is_one, sluice_error *error);

/* For a job that has begun. */
bool upgrade_container(job *work, const char *source, const sluice_monitor *monitor, sluice_error *error);

#endif
