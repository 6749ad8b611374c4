/* What the line editors of all systems share. */
#include "base/system.h"
#include "base/text_file.h"

os_line_status finish_line(byte_buffer *typed, size_t limit, const char **line) {
    *line = "";
    if (os_interrupted())
        return OS_LINE_INTERRUPTED;
    if (typed->size == 0 || typed->failed)
        return OS_LINE_END;
    if (typed->size > limit)
        return OS_LINE_TOO_LONG;
    /* PowerShell starts piped text with a byte-order mark. */
    if (string_starts_with(typed->data, "\xEF\xBB\xBF"))
        buffer_consume(typed, 3);
    text_use_unix_line_ends(typed);
    if (string_ends_with(typed->data, "\n"))
        buffer_truncate(typed, typed->size - 1);
    *line = typed->data;
    return OS_LINE_READ;
}
