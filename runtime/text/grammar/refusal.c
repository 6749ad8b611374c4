/* Saying which keyword of a schema is at fault, and where. */
#include "base/hash.h"
#include "runtime/text/grammar/facet.h"

enum { MAX_NOTES = 16, MAX_PATH_BYTES = 400 };

static void append_step(byte_buffer *path, const char *key) {
    buffer_append_byte(path, '/');
    for (; *key && path->size < MAX_PATH_BYTES; key++)
        if (*key == '~' || *key == '/')
            buffer_append_text(path, *key == '~' ? "~0" : "~1");
        else
            buffer_append_byte(path, *key);
}

/* Appends the JSON Pointer from `from` to `wanted`. Faults are rare, so paths are searched for, not kept. */
static bool find_path(json_t *from, const json_t *wanted, byte_buffer *path) {
    size_t size = path->size;
    if (from == wanted)
        return true;
    for (size_t i = 0; i < json_array_size(from); i++) {
        buffer_printf(path, "/%zu", i);
        if (find_path(json_array_get(from, i), wanted, path))
            return true;
        buffer_truncate(path, size);
    }
    for (void *entry = json_object_iter(from); entry; entry = json_object_iter_next(from, entry)) {
        append_step(path, json_object_iter_key(entry));
        if (find_path(json_object_iter_value(entry), wanted, path))
            return true;
        buffer_truncate(path, size);
    }
    return false;
}

/* Each place and keyword once, and not without end. */
static bool deserves_note(schema_compiler *self, const json_t *where, const char *keyword) {
    uint64_t key = hash_seeded(keyword, strlen(keyword), (uintptr_t)where);
    if (self->noted.count > MAX_NOTES || number_map_get(&self->noted, key, &(uint32_t){0}))
        return false;
    number_map_put(&self->builder->quota, &self->noted, key, true);
    if (self->noted.count > MAX_NOTES)
        note(self->builder->monitor, "%s: more keywords are not enforced", self->schema->name);
    return self->noted.count <= MAX_NOTES;
}

/* With SLUICE_OK it is a note. */
static void report(schema_compiler *self, sluice_status status, const json_t *where, const char *keyword,
                   const char *reason, const char *detail) {
    grammar_builder *builder = self->builder;
    if (builder->quota.failure || (!status && !deserves_note(self, where, keyword)))
        return;
    byte_buffer path = {0};
    find_path((json_t *)self->schema->root, where, &path);
    if (status)
        builder_fail(builder, status, "%s: \"%s\" at #%s cannot be enforced: %s%s; change or remove it",
                     self->schema->name, keyword, buffer_text(&path), reason, detail);
    else
        note(builder->monitor, "%s: \"%s\" at #%s is not enforced: %s%s", self->schema->name, keyword,
             buffer_text(&path), reason, detail);
    buffer_free(&path);
}

void refuse_keyword(schema_compiler *self, const json_t *where, const char *keyword, const char *reason) {
    report(self, self->schema->lenient ? SLUICE_OK : SLUICE_E_UNSUPPORTED, where, keyword, reason, "");
}

void refuse_malformed(schema_compiler *self, const json_t *where, const char *keyword, const char *expected) {
    report(self, self->schema->lenient ? SLUICE_OK : SLUICE_E_FORMAT, where, keyword, "it must be ",
           expected);
}

void note_keyword(schema_compiler *self, const json_t *where, const char *keyword, const char *reason) {
    report(self, SLUICE_OK, where, keyword, reason, "");
}
