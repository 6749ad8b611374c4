/* Writing an export's weights as safetensors, a window of rows at a time. */
#ifndef CONVERT_EXPORT_SHARDS_H
#define CONVERT_EXPORT_SHARDS_H

#include "convert/export/folder.h"
#include "convert/export/plan.h"

typedef struct {
    char text[48];
} shard_name;

shard_name export_shard_name(const export_plan *plan, uint32_t shard);

/* Checks each piece of the container as it reads it. */
bool export_write_shards(const container *file, const export_plan *plan, export_folder *folder,
                         const sluice_monitor *monitor, sluice_error *error);

#endif
