#include "convert/family/view.h"

#include <stdlib.h>

#include "base/checked.h"
#include "base/error.h"

/* Source values read at once: few requests to the hub, yet little memory for each thread. */
enum { WINDOW_VALUES = 1 << 20 };

bool view_is_plain(const source_view *view) {
    return !view->transposed && view->addend == 0 && view->rows.run >= view->rows.count &&
           view->columns.count == view->source->columns;
}

/* Some of the selected rows and columns, and how far apart their values go in the result. */
typedef struct {
    uint32_t first_row, end_row, first_column, end_column;
    size_t row_step, column_step;
} view_block;

static void pick_row(const source_view *view, const view_block *block, const float *row, float *values) {
    const selection *columns = &view->columns;
    uint32_t column = block->first_column;
    while (column < block->end_column) {
        const float *run = row + selection_at(columns, column);
        uint32_t length = min_u64(columns->run - column % columns->run, block->end_column - column);
        for (uint32_t i = 0; i < length; i++, values += block->column_step)
            *values = run[i] + view->addend;
        column += length;
    }
}

static bool read_block(row_source from, const source_view *view, const view_block *block, float *values,
                       sluice_error *error) {
    uint64_t width = view->source->columns;
    uint64_t end = selection_at(&view->rows, block->end_row - 1) + 1;
    uint64_t window_rows =
        min_u64(max_u64(WINDOW_VALUES / width, 1), end - selection_at(&view->rows, block->first_row));
    float *window = malloc(window_rows * width * sizeof *window);
    bool ok = window || fail_memory(error);
    for (uint32_t row = block->first_row; ok && row < block->end_row;) {
        uint64_t start = selection_at(&view->rows, row), count = min_u64(window_rows, end - start);
        ok = from.read(from.context, view->source, start, count, window, error);
        for (; ok && row < block->end_row && selection_at(&view->rows, row) < start + count; row++)
            pick_row(view, block, window + (selection_at(&view->rows, row) - start) * width,
                     values + (row - block->first_row) * block->row_step);
    }
    free(window);
    return ok;
}

bool view_read_from(row_source from, const source_view *view, uint32_t first, uint32_t count, float *values,
                    sluice_error *error) {
    if (count == 0)
        return true;
    if (view_is_plain(view))
        return from.read(from.context, view->source, view->rows.first + first, count, values, error);
    uint32_t rows = view->rows.count, columns = view->columns.count;
    view_block block = view->transposed ? (view_block){0, rows, first, first + count, 1, rows}
                                        : (view_block){first, first + count, 0, columns, columns, 1};
    return read_block(from, view, &block, values, error);
}

static bool read_checkpoint(const void *context, const source_tensor *tensor, uint64_t first, uint64_t count,
                            float *values, sluice_error *error) {
    return checkpoint_read_rows(context, tensor, first, count, values, error);
}

bool view_read(const checkpoint *from, const source_view *view, uint32_t first, uint32_t count, float *values,
               sluice_error *error) {
    return view_read_from((row_source){read_checkpoint, from}, view, first, count, values, error);
}
