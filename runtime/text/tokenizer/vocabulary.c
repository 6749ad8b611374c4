#include "runtime/text/tokenizer/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/os.h"

#define MAX_RECORDS_BYTES (64 * MIB)
#define RECORD_MASK ((uint32_t)MAX_RECORDS_BYTES - 1)

typedef struct {
    int32_t id;
    uint32_t size;
} record_header;

/* A record is named by the offset of its bytes, just after its header. So offset 0 can mean no record. */
static record_header header_of(const vocabulary *self, uint32_t record) {
    record_header header;
    memcpy(&header, self->records.data + record - sizeof header, sizeof header);
    return header;
}

static marked_text bytes_of(const vocabulary *self, uint32_t record) {
    return (marked_text){self->records.data + record, NULL, header_of(self, record).size};
}

/* The slot that holds this spelling, or the empty one where it belongs. A slot's high bits hold part of the
 * hash, so most probes reject it without reading its record. */
static uint32_t *slot_for(const vocabulary *self, marked_text spelling, uint32_t *tag) {
    uint64_t hash = hash_seeded(spelling.bytes, spelling.size, self->seed);
    *tag = (uint32_t)(hash >> 32) & ~RECORD_MASK;
    for (uint64_t i = hash;; i++) {
        uint32_t *slot = &self->by_spelling[i & (self->slot_count - 1)];
        if (!*slot ||
            ((*slot & ~RECORD_MASK) == *tag && marked_equal(bytes_of(self, *slot & RECORD_MASK), spelling)))
            return slot;
    }
}

bool vocabulary_prepare(vocabulary *self, size_t count, sluice_error *error) {
    if (count > MAX_TOKEN_IDS)
        return fail(error, SLUICE_E_LIMIT, "there are %zu tokens; the limit is %d", count, MAX_TOKEN_IDS);
    for (self->slot_count = 2; self->slot_count <= 2 * count;)
        self->slot_count *= 2;
    if (!allowance_take(self->memory, self->slot_count * sizeof *self->by_spelling, error))
        return false;
    self->seed = os_random_seed();
    self->by_spelling = calloc(self->slot_count, sizeof *self->by_spelling);
    return self->by_spelling || fail_memory(error);
}

bool vocabulary_set_bytes(vocabulary *self, int64_t id, const char *bytes, size_t size, sluice_error *error) {
    if (id < 0 || id >= MAX_TOKEN_IDS)
        return fail(error, SLUICE_E_LIMIT, "token id %" PRId64 " is not from 0 to %d", id, MAX_TOKEN_IDS - 1);
    if (size > MAX_TOKEN_BYTES)
        return fail(error, SLUICE_E_LIMIT, "token %" PRId64 " has over %d bytes", id, MAX_TOKEN_BYTES);
    if (self->records.size + sizeof(record_header) >= MAX_RECORDS_BYTES)
        return fail(error, SLUICE_E_LIMIT, "the tokens take over %d MiB", (int)(MAX_RECORDS_BYTES / MIB));
    uint64_t new_ids = saturating_sub((uint64_t)id + 1, self->id_count);
    if (!allowance_take(self->memory, new_ids * sizeof *self->by_id + sizeof(record_header) + size, error))
        return false;
    if (!ARRAY_RESERVE(self->by_id, self->id_capacity, (size_t)id + 1))
        return fail_memory(error);
    while (self->id_count <= (size_t)id)
        self->by_id[self->id_count++] = 0;

    record_header header = {(int32_t)id, (uint32_t)size};
    buffer_append(&self->records, &header, sizeof header);
    self->by_id[id] = (uint32_t)self->records.size;
    buffer_append(&self->records, bytes, size);
    return !self->records.failed || fail_memory(error);
}

bool vocabulary_add(vocabulary *self, int64_t id, const char *spelling, size_t size, sluice_error *error) {
    if (!vocabulary_set_bytes(self, id, spelling, size, error))
        return false;
    uint32_t tag, *slot = slot_for(self, (marked_text){spelling, NULL, size}, &tag);
    *slot = tag | self->by_id[id];
    return true;
}

int32_t vocabulary_find(const vocabulary *self, const char *spelling, size_t size) {
    uint32_t tag, record = *slot_for(self, (marked_text){spelling, NULL, size}, &tag) & RECORD_MASK;
    return record ? header_of(self, record).id : NO_TOKEN;
}

marked_text vocabulary_bytes(const vocabulary *self, int32_t id) {
    bool known = id >= 0 && (size_t)id < self->id_count && self->by_id[id];
    return known ? bytes_of(self, self->by_id[id]) : marked_trusted("");
}

void vocabulary_free(vocabulary *self) {
    buffer_free(&self->records);
    free(self->by_id);
    free(self->by_spelling);
}
