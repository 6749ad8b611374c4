/* Rows of logits that wait for a later run, in a temporary file in the cache folder. */
#ifndef TOOLS_LOGIT_FILE_H
#define TOOLS_LOGIT_FILE_H

#include "base/os.h"

typedef struct {
    os_file *file;
    char *path;
    float *row; /* the one read last */
    size_t row_bytes;
    uint64_t next_row; /* to write or read; set it to 0 to start again */
} logit_file;

/* Claims the space for `rows`. Starts from zeros, and needs logit_file_close even after a failure. */
bool logit_file_open(logit_file *saved, uint64_t rows, uint32_t vocabulary, sluice_error *error);
void logit_file_close(logit_file *saved);

bool logit_file_write(logit_file *saved, const float *logits, sluice_error *error);
bool logit_file_read(logit_file *saved, sluice_error *error);

#endif
