/* The safetensors format: 8 bytes that give the size of a JSON header, the header, and the data. */
#ifndef CONVERT_SOURCE_SAFETENSORS_H
#define CONVERT_SOURCE_SAFETENSORS_H

#include "convert/source/stored.h"

#define MAX_HEADER_BYTES (32 * MIB)

/* The text of a file's header. The caller frees it. */
char *safetensors_read_header(const origin_file *file, size_t *size, sluice_error *error);

/* Appends the tensors of a header, having checked that each lies in the file and none overlaps another.
 * Uses only the path and the size of `file`. */
bool safetensors_parse(const char *header, size_t size, const origin_file *file, stored_list *tensors,
                       sluice_error *error);

#endif
