/* Finding a checkpoint's safetensors files, and the tensors in them. */
#ifndef CONVERT_SOURCE_SHARDS_H
#define CONVERT_SOURCE_SHARDS_H

#include "convert/source/safetensors.h"

#define MAX_INDEX_BYTES (64 * MIB)

/* Reads every header, and sorts the tensors by name. The caller frees them, after a failure too. */
bool shards_load(origin *from, stored_list *tensors, sluice_error *error);

#endif
