/* Where one matrix of a container lies in a checkpoint's tensor. Fusing, interleaving and transposing
 * all come down to picking some rows and columns, so one value describes them all, in both directions. */
#ifndef CONVERT_FAMILY_VIEW_H
#define CONVERT_FAMILY_VIEW_H

#include "convert/source/checkpoint.h"

/* `count` indices from `first` on: `run` consecutive ones out of every `stride`. */
typedef struct {
    uint64_t first;
    uint32_t count, run, stride;
} selection;

static inline uint64_t selection_at(const selection *from, uint32_t i) {
    return from->first +
           (from->run == from->stride ? i : (uint64_t)(i / from->run) * from->stride + i % from->run);
}

/* The source counts as a matrix whose columns are its last dimension. */
typedef struct {
    const source_tensor *source; /* has the name for errors, and the type for PRECISION_SOURCE */
    selection rows, columns;     /* of the source */
    bool transposed;             /* any read passes over all selected source rows, so ask for many at once */
    float addend;
} source_view;

/* Writes rows [first, first + count) of the container's matrix. Thread-safe. */
bool view_read(const checkpoint *from, const source_view *view, uint32_t first, uint32_t count, float *values,
               sluice_error *error);

/* What stands in for a checkpoint: `read` does as checkpoint_read_rows. */
typedef struct {
    bool (*read)(const void *context, const source_tensor *tensor, uint64_t first, uint64_t count,
                 float *values, sluice_error *error);
    const void *context;
} row_source;

bool view_read_from(row_source from, const source_view *view, uint32_t first, uint32_t count, float *values,
                    sluice_error *error);

/* Whether the matrix is simply the source's rows from view->rows.first on, so that quantized codes
 * may be carried over as they are. */
bool view_is_plain(const source_view *view);

#endif
