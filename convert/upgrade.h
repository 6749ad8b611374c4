/* Converting a container whose prediction layers are only spares into one in which they run. */
#ifndef CONVERT_UPGRADE_H
#define CONVERT_UPGRADE_H

#include "convert/job.h"

/* Whether the source of a conversion is a file that starts as a container does. */
bool is_container(const char *source);

/* For a job that has begun. */
bool upgrade_container(job *work, const char *source, const sluice_monitor *monitor, sluice_error *error);

#endif
