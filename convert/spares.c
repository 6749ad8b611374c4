#include "convert/spares.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/hash.h"

#define CHUNK_BYTES (4 * MIB)

typedef struct {
    source_tensor facts; /* only the name, the rows and the columns */
    const piece *stored;
    bool is_claimed;
} spare;

struct spare_set {
    const container *file;
    const tensor_map *map;
    const expert_scheme *scheme;
    size_t count;
    spare items[]; /* sorted by name */
};

static int by_name(const void *left, const void *right) {
    return strcmp(((const spare *)left)->facts.name, ((const spare *)right)->facts.name);
}

spare_set *spares_open(const container *file, sluice_error *error) {
    size_t total, count = 0;
    const piece *pieces = container_pieces(file, &total);
    while (count < total && pieces[total - 1 - count].kind == PIECE_SPARE)
        count++;
    spare_set *self = calloc(1, sizeof *self + count * sizeof *self->items);
    if (!self)
        return no_memory(error);
    *self = (spare_set){file, .count = count};
    for (size_t i = 0; i < count; i++) {
        const piece *one = &pieces[total - count + i];
        self->items[i] =
            (spare){{one->name, .rows = (uint64_t)one->count * one->rows, one->columns}, .stored = one};
    }
    qsort(self->items, count, sizeof *self->items, by_name);
    return self;
}

void spares_close(spare_set *self) {
    free(self);
}

static spare *find(const spare_set *self, const char *name) {
    return bsearch(&(spare){.facts.name = name}, self->items, self->count, sizeof *self->items, by_name);
}

/* ---- Binding ---- */

/* A spare does not record its rank, only how many matrices it has and of what size. */
static bool claim(spare_set *self, mapped_tensor mapped, sluice_error *error) {
    spare *found = find(self, mapped.name);
    if (!found)
        return fail(error, SLUICE_E_UNSUPPORTED, "tensor %s is missing", mapped.name);
    const uint64_t *last = &mapped.shape[mapped.rank - 1];
    const piece *stored = found->stored;
    found->is_claimed = true;
    return (stored->columns == *last && stored->rows == (mapped.rank > 1 ? last[-1] : 1) &&
            stored->count == (mapped.rank > 2 ? last[-2] : 1)) ||
           fail(error, SLUICE_E_UNSUPPORTED, "tensor %s has another shape than the config calls for",
                mapped.name);
}

static bool claim_experts(spare_set *self, uint32_t layer, sluice_error *error) {
    const experts_desc *experts = &self->map->desc->experts;
    for (const expert_scheme *scheme = expert_schemes_of(self->map); !self->scheme && scheme->folder;
         scheme++)
        if (find(self, map_expert(self->map, scheme, (expert_part){.layer = layer}, false).name))
            self->scheme = scheme;
    self->scheme = self->scheme ? self->scheme : expert_schemes_of(self->map);
    for (uint32_t i = 0; i < experts->count * SLAB_MATRICES * (1 + experts->bias); i++) {
        uint32_t matrices = i / (1 + experts->bias);
        expert_part which = {layer, matrices / SLAB_MATRICES, matrices % SLAB_MATRICES,
                             i % (1 + experts->bias)};
        if (!claim(self, map_expert(self->map, self->scheme, which, false), error))
            return false;
    }
    return true;
}

static bool claim_layer(spare_set *self, uint32_t layer, sluice_error *error) {
    tensor_shape shape;
    for (tensor_role role = 0; role < TENSOR_ROLES; role++)
        if (tensor_shape_of(self->map->desc, layer, role, &shape) &&
            !claim(self, map_tensor(self->map, layer, role, 0), error))
            return false;
    return self->map->desc->layers[layer].ffn != FFN_ROUTED || claim_experts(self, layer, error);
}

bool spares_bind(spare_set *self, const tensor_map *map, sluice_error *error) {
    self->map = map;
    for (uint32_t layer = main_layers(map->desc); layer < map->desc->layer_count; layer++)
        if (!claim_layer(self, layer, error))
            return false;
    for (const spare *one = self->items; one < self->items + self->count; one++)
        if (!one->is_claimed && !is_copy_of_shared_tensor(one->facts.name))
            return fail(error, SLUICE_E_UNSUPPORTED, "tensor %s has no place in them", one->facts.name);
    return true;
}

/* ---- Reading ---- */

static bool check_spare(const container *file, const piece *stored, void *chunk, sluice_error *error) {
    hash_stream *hash = hash_stream_new();
    bool ok = hash || fail_memory(error);
    for (uint64_t done = 0; ok && done < stored->size; done += CHUNK_BYTES) {
        size_t size = min_u64(CHUNK_BYTES, stored->size - done);
        if ((ok = container_read(file, stored->offset + done, chunk, size, error)))
            hash_stream_add(hash, chunk, size);
    }
    ok = ok && container_check_hash(file, stored, hash_stream_digest(hash), error);
    hash_stream_free(hash);
    return ok;
}

bool spares_check(const spare_set *self, const sluice_monitor *monitor, sluice_error *error) {
    uint64_t done = 0, total = 0;
    for (size_t i = 0; i < self->count; i++)
        total += self->items[i].stored->size;
    void *chunk = malloc(CHUNK_BYTES);
    bool ok = chunk || fail_memory(error);
    for (size_t i = 0; ok && i < self->count; i++) {
        done += self->items[i].stored->size;
        ok = check_spare(self->file, self->items[i].stored, chunk, error) &&
             report_progress(monitor, "checking", done, total, error);
    }
    free(chunk);
    return ok;
}

/* Reads whole bands, since the rows of a tile are stored together. A matrix's last band may be short. */
static bool read_rows(const void *context, const source_tensor *tensor, uint64_t first, uint64_t count,
                      float *values, sluice_error *error) {
    const container *file = context;
    const piece *stored = ((const spare *)tensor)->stored;
    void *bytes = malloc(matrix_bytes(stored->type, TILE_ROWS, stored->columns));
    bool ok = bytes || fail_memory(error);
    for (uint64_t row = first; ok && row < first + count;) {
        uint32_t inside = (uint32_t)(row % stored->rows), start = inside / TILE_ROWS * TILE_ROWS;
        matrix band = {bytes, stored->type, (uint32_t)min_u64(TILE_ROWS, stored->rows - start),
                       stored->columns};
        uint64_t offset = stored->offset + row / stored->rows * (stored->size / stored->count) +
                          matrix_bytes(band.type, start, band.columns);
        ok = container_read(file, offset, bytes, matrix_bytes(band.type, band.rows, band.columns), error);
        for (; ok && inside < start + band.rows && row < first + count; inside++, row++)
            matrix_read_row(&band, inside - start, values + (row - first) * band.columns);
    }
    free(bytes);
    return ok;
}

bool spares_read(const spare_set *self, const piece *part, uint32_t index, bool bias, uint32_t first,
                 uint32_t count, float *values, sluice_error *error) {
    expert_part which = {part->layer, part->expert, index, bias};
    mapped_tensor mapped = part->kind == PIECE_SLAB ? map_expert(self->map, self->scheme, which, false)
                                                    : map_tensor(self->map, part->layer, part->role, index);
    mapped.view.source = &find(self, mapped.name)->facts;
    return view_read_from((row_source){read_rows, self->file}, &mapped.view, first, count, values, error);
}
