#include "runtime/text/reply/prose.h"

#include "runtime/text/stream.h"
#include "runtime/text/unicode.h"

static marked_text slice(const prose *self, size_t start, size_t end) {
    return (marked_text){buffer_text(self->text) + start, NULL, end - start};
}

static void send_up_to(prose *self, size_t end) {
    size_t start = self->sent;
    self->sent = end;
    if (end == start || !self->listener->on_part)
        return;
    char *text = self->text->data, next = text[end];
    text[end] = '\0';
    self->listener->on_part(self->listener->context,
                            &(sluice_reply_part){self->kind, text + start, end - start, NULL});
    text[end] = next;
}

static void release(prose *self, bool is_final) {
    self->sent = max_u64(self->sent, min_u64(self->hidden, self->solid));
    if (self->stop || self->sent >= self->solid)
        return;
    size_t count = self->kind == SLUICE_PART_CONTENT ? self->stop_count : 0;
    marker_match match = find_marker(slice(self, self->sent, self->solid), self->stops, count);
    if (match.index != SIZE_MAX)
        self->stop = self->stops[match.index];
    send_up_to(self, is_final && !self->stop ? self->solid : self->sent + match.start);
}

void prose_restart(prose *self, sluice_reply_part_kind kind, size_t at) {
    prose_flush(self);
    if (self->stop)
        return;
    self->kind = kind;
    self->sent = self->solid = at;
    self->after_marker = true;
}

void prose_add(prose *self, size_t start, size_t end) {
    size_t size = unicode_skip_back(slice(self, start, end), end - start, unicode_is_space);
    if (size == 0 || self->stop)
        return;
    self->solid = start + size;
    if (self->after_marker) {
        marked_text text = slice(self, self->sent, self->solid);
        size_t blank = unicode_skip(text, 0, unicode_is_space);
        while (blank > 0 && text.bytes[blank - 1] != '\n')
            blank--;
        self->sent += blank;
        self->after_marker = false;
    }
    release(self, false);
}

void prose_keep_space(prose *self, size_t end) {
    if (self->after_marker)
        return;
    self->solid = end;
    release(self, false);
}

void prose_flush(prose *self) {
    release(self, true);
}
