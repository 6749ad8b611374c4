#include "runtime/text/jinja/context.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/utf8.h"

enum { BLOCK_BYTES = 64 * 1024, ALIGNMENT = 8 };

typedef struct arena_block {
    struct arena_block *next;
    uint64_t contents[];
} arena_block;

bool context_run(context *self, void (*work)(context *, void *), void *argument, sluice_error *error) {
    self->error = error;
    if (setjmp(self->escape))
        return false;
    work(self, argument);
    return true;
}

void context_free(context *self) {
    for (arena_block *block = self->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

void context_fail(context *self, sluice_status status, const char *format, ...) {
    char cause[sizeof self->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(self->error, status, "chat template, line %u: %s", self->line, cause);
    longjmp(self->escape, 1);
}

void context_spend(context *self, uint64_t steps) {
    self->steps += steps;
    if (self->steps > MAX_JINJA_STEPS)
        context_fail(self, SLUICE_E_LIMIT, "stopped at the limit of %d steps", MAX_JINJA_STEPS);
}

void context_enter(context *self) {
    context_spend(self, 1);
    if (++self->depth > MAX_JINJA_DEPTH)
        context_fail(self, SLUICE_E_LIMIT, "nested more than %d deep", MAX_JINJA_DEPTH);
}

void context_leave(context *self) {
    self->depth--;
}

static char *add_block(context *self, size_t size) {
    if (!allowance_take(self->memory, size, self->error))
        longjmp(self->escape, 1);
    arena_block *block = calloc(1, sizeof *block + size);
    if (!block) {
        (void)fail_memory(self->error);
        longjmp(self->escape, 1);
    }
    block->next = self->blocks;
    self->blocks = block;
    return (char *)block->contents;
}

void *context_allocate(context *self, size_t count, size_t size) {
    uint64_t bytes;
    if (!checked_mul(count, size, &bytes) || !range_fits(self->allocated, bytes, MAX_JINJA_MEMORY))
        context_fail(self, SLUICE_E_LIMIT, "needs over %d MiB of memory", (int)(MAX_JINJA_MEMORY / MIB));
    bytes = round_up(max_u64(bytes, 1), ALIGNMENT);
    self->allocated += bytes;
    if (bytes > BLOCK_BYTES / 8)
        return add_block(self, bytes);
    if (bytes > self->spare_size) {
        self->spare = add_block(self, BLOCK_BYTES);
        self->spare_size = BLOCK_BYTES;
    }
    self->spare += bytes;
    self->spare_size -= bytes;
    return self->spare - bytes;
}

static void *copy_larger(context *self, const void *items, size_t count, size_t capacity, size_t item_size) {
    void *copy = context_allocate(self, capacity, item_size);
    return items ? memcpy(copy, items, count * item_size) : copy;
}

void *context_grow(context *self, void *items, size_t count, size_t *capacity, size_t item_size) {
    if (count < *capacity)
        return items;
    *capacity = 2 * count + 2;
    return copy_larger(self, items, count, *capacity, item_size);
}

void builder_reserve(builder *self, size_t more) {
    if (!range_fits(self->size, more, MAX_JINJA_STRING_BYTES))
        context_fail(self->context, SLUICE_E_LIMIT, "makes over %d MiB of text",
                     (int)(MAX_JINJA_STRING_BYTES / MIB));
    if (self->bytes && self->size + more <= self->capacity)
        return;
    self->capacity = max_u64(self->size + more, 2 * self->capacity);
    self->bytes = copy_larger(self->context, self->bytes, self->size, self->capacity, 1);
    if (self->marks)
        self->marks = copy_larger(self->context, self->marks, self->size, self->capacity, 1);
}

static char *marks_of(builder *self) {
    if (!self->marks)
        self->marks = context_allocate(self->context, self->capacity, 1);
    return self->marks;
}

void builder_add_as(builder *self, const char *bytes, size_t size, bool untrusted) {
    builder_reserve(self, size);
    memcpy(self->bytes + self->size, bytes, size);
    if (untrusted)
        memset(marks_of(self) + self->size, 1, size);
    self->size += size;
}

void builder_add(builder *self, marked_text text) {
    builder_add_as(self, text.bytes, text.size, false);
    if (text.marks)
        memcpy(marks_of(self) + self->size - text.size, text.marks, text.size);
}

void builder_add_string(builder *self, const char *trusted) {
    builder_add(self, marked_trusted(trusted));
}

void builder_add_character(builder *self, uint32_t code_point, bool untrusted) {
    char bytes[4];
    builder_add_as(self, bytes, utf8_write(code_point, bytes), untrusted);
}

marked_text builder_text(const builder *self) {
    return (marked_text){self->bytes ? self->bytes : "", self->marks, self->size};
}
