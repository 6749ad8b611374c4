/* A checkpoint's chat templates, from the several places that may hold them. */
#ifndef CONVERT_TEMPLATES_H
#define CONVERT_TEMPLATES_H

#include "convert/job.h"

/* Fills the job's sections for the two templates and for tokenizer_config.json. */
bool templates_gather(job *self, sluice_error *error);

#endif
