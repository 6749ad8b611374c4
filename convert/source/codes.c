#include "convert/source/codes.h"

void spans_to_floats(level_set levels, const code_span *spans, size_t count, float *restrict values) {
    for (const code_span *span = spans; span < spans + count; span++)
        for (size_t i = 0; i < SPAN_COLUMNS; i++)
            *values++ = span->scale * level_of(levels, span->codes[i]) - span->offset;
}
