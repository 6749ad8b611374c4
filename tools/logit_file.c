#include "tools/logit_file.h"

#include <stdlib.h>

#include "base/buffer.h"

bool logit_file_open(logit_file *saved, uint64_t rows, uint32_t vocabulary, sluice_error *error) {
    char *folder = os_cache_folder(error);
    if (!folder)
        return false;
    saved->path = string_format("%s/logits-%lu", folder, (unsigned long)os_process_id());
    saved->row_bytes = vocabulary * sizeof(float);
    saved->row = malloc(saved->row_bytes);
    if (((saved->path && saved->row) || fail_memory(error)) && os_make_folders(folder, error))
        saved->file = os_open(saved->path, OS_CREATE, error);
    free(folder);
    if (!saved->file)
        return false;
    /* Where an open file can lose its name, not even a kill leaves it behind. */
    sluice_error ignored;
    os_remove(saved->path, &ignored);
    return os_preallocate(saved->file, rows * saved->row_bytes, error);
}

void logit_file_close(logit_file *saved) {
    sluice_error ignored;
    os_close(saved->file);
    if (saved->file)
        os_remove(saved->path, &ignored);
    free(saved->path);
    free(saved->row);
}

bool logit_file_write(logit_file *saved, const float *logits, sluice_error *error) {
    return os_write(saved->file, saved->next_row++ * saved->row_bytes, logits, saved->row_bytes, error);
}

bool logit_file_read(logit_file *saved, sluice_error *error) {
    return os_read(saved->file, saved->next_row++ * saved->row_bytes, saved->row, saved->row_bytes, error);
}
