/* A container's spares as a source of weights, found by the names that they had in their checkpoint. */
#ifndef CONVERT_SPARES_H
#define CONVERT_SPARES_H

#include "base/parallel_job.h"
#include "container/container.h"
#include "convert/family/tensor_map.h"

typedef struct spare_set spare_set;

/* `file` must outlive it. */
spare_set *spares_open(const container *file, sluice_error *error);
void spares_close(spare_set *self);

/* Checks that the spares are the prediction layers of `map`: each weight has one of the right shape, and each
 * has a place. Call it once, before spares_read. `map` must outlive the set. */
bool spares_bind(spare_set *self, const tensor_map *map, sluice_error *error);
/* Reads them all, and compares their checksums. Call it once, before spares_read, which fails if it then gets
 * other bytes. */
bool spares_check(spare_set *self, const sluice_monitor *monitor, sluice_error *error);

/* Rows [first, first + count) of a matrix of the prediction layers. `index` counts a tensor's matrices, or is
 * a slab's part. Thread-safe. */
bool spares_read(const spare_set *self, const piece *part, uint32_t index, bool bias, uint32_t first,
                 uint32_t count, float *values, sluice_error *error);

#endif
