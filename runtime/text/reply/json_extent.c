#include "runtime/text/reply/json_extent.h"

/* Punctuation, numbers, and the letters of true, false and null, and of Python's words for them. */
static const char plain_bytes[] = " \t\r\n,:0123456789+-.Eaeflnrstu"
                                  "FNTo";

static bool read_in_string(json_extent *self, char byte) {
    if ((uint8_t)byte < ' ')
        return false;
    self->in_string = self->after_backslash || byte != '"';
    self->after_backslash = !self->after_backslash && byte == '\\';
    self->is_closed = !self->in_string && self->depth == 0;
    return true;
}

static bool read_outside(json_extent *self, char byte) {
    if (byte == '"')
        self->in_string = true;
    else if (byte == '{' || byte == '[')
        self->depth++;
    else if ((byte == '}' || byte == ']') && self->depth > 0)
        self->is_closed = --self->depth == 0;
    else
        return byte && strchr(plain_bytes, byte);
    return true;
}

size_t json_extent_read(json_extent *self, marked_text text) {
    size_t taken = 0;
    while (taken < text.size && !self->is_closed && !self->is_broken) {
        self->is_broken = !(self->in_string ? read_in_string : read_outside)(self, text.bytes[taken]);
        taken += !self->is_broken;
    }
    return taken;
}
