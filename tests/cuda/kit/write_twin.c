/* Writes the twin straight into a container with a q4 trunk, where converting it takes a 60 GB checkpoint.
 *
 * The recipe and its constants are those of tests/bench/twin_model.py, so routing is as skewed and as
 * predictable. The random numbers are others. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/random.h"
#include "convert/job.h"

static const float POOL_DEVIATION = 1.0f / 64, ROUTER_SKEW = 0.45f, SHARED_SHARE = 0.5f;
static const float EXPERT_GAIN = 2.4f, ATTENTION_GAIN = 0.25f, GROWTH = 1.03f;

enum { TILE_WEIGHTS = TILE_ROWS * GROUP_SIZE, QUERIES_IN_POOL = 8 };

typedef struct {
    job work;
    float *shared; /* [hidden]: the direction that all embeddings share, and that routers favour */
    /* Tiles of each type in use. A layer's matrices are windows of them, so writing runs at the drive's
     * speed. */
    uint8_t *pools[WEIGHT_TYPES];
    uint64_t pool_tiles;
} twin;

static uint64_t tile_bytes(weight_type type) {
    return matrix_bytes(type, TILE_ROWS, GROUP_SIZE);
}

static void fill_gaussian(random_state *generator, float deviation, size_t count, float *values) {
    for (size_t i = 0; i < count; i++)
        values[i] = deviation * random_gaussian(generator);
}

/* Gaussian weights are just as likely after a rotation, so they need none. */
static bool fill_pool(twin *self, weight_type type, random_state *generator, sluice_error *error) {
    if (!weight_is_quantized(type))
        return fail(error, SLUICE_E_ARGUMENT, "the twin's experts must be of a quantized type");
    if (self->pools[type])
        return true;
    uint8_t *pool = self->pools[type] = malloc(self->pool_tiles * tile_bytes(type));
    if (!pool)
        return fail_memory(error);
    for (uint64_t tile = 0; tile < self->pool_tiles; tile++) {
        float values[TILE_WEIGHTS];
        quantize_loss ignored = {0};
        fill_gaussian(generator, POOL_DEVIATION, TILE_WEIGHTS, values);
        if (!quantize_rows(type, values, TILE_ROWS, GROUP_SIZE, NULL, pool + tile * tile_bytes(type),
                           &ignored, error))
            return false;
    }
    return true;
}

static bool prepare(twin *self, sluice_error *error) {
    const container_spec *spec = &self->work.spec;
    const attention_desc *attention = &spec->desc->layers[0].attention;
    self->pool_tiles = (uint64_t)QUERIES_IN_POOL * attention->heads * attention->head_dim *
                       spec->desc->hidden / TILE_WEIGHTS;
    self->shared = malloc(spec->desc->hidden * sizeof *self->shared);
    if (!self->shared)
        return fail_memory(error);
    random_state generator = {1};
    fill_gaussian(&generator, 1, spec->desc->hidden, self->shared);
    bool ok = fill_pool(self, spec->types.trunk, &generator, error);
    for (slab_part part = 0; ok && part < SLAB_MATRICES; part++)
        ok = fill_pool(self, spec->types.experts[part], &generator, error);
    return ok;
}

static random_state generator_at(const matrix_slot *slot, uint32_t row) {
    uint64_t place[] = {slot->piece_index, slot->index, row};
    return (random_state){hash_bytes(place, sizeof place)};
}

static bool copy_window(const twin *self, const matrix_slot *slot, const row_run *run, sluice_error *error) {
    uint64_t tiles = (uint64_t)slot->rows * slot->columns / TILE_WEIGHTS;
    if (slot->rows % TILE_ROWS || slot->columns % GROUP_SIZE || tiles >= self->pool_tiles)
        return fail(error, SLUICE_E_UNSUPPORTED,
                    "a matrix of %u by %u is no window of the pool; give a config in the twin's proportions",
                    (unsigned)slot->rows, (unsigned)slot->columns);
    random_state generator = generator_at(slot, 0);
    uint64_t first = random_below(&generator, self->pool_tiles - tiles) +
                     (uint64_t)run->first * slot->columns / TILE_WEIGHTS;
    memcpy(run->encoded, self->pools[slot->type] + first * tile_bytes(slot->type),
           matrix_bytes(slot->type, run->count, slot->columns));
    return true;
}

/* The residual grows from layer to layer, and the updates with it. An expert's is quadratic in its input. */
static float norm_gain(tensor_role role, uint32_t layer) {
    if (role == ROLE_MIXER_NORM)
        return ATTENTION_GAIN * powf(GROWTH, (float)layer);
    return role == ROLE_FFN_NORM ? EXPERT_GAIN * powf(GROWTH, (float)layer / 2) : 1;
}

static void draw_row(const twin *self, const matrix_slot *slot, uint32_t row, float *values) {
    random_state generator = generator_at(slot, row);
    tensor_role role = slot->piece->role;
    float columns = (float)slot->columns, deviation = 1 / sqrtf(columns), shared = 0;
    if (role == ROLE_EMBEDDING) {
        deviation = 1;
        shared = SHARED_SHARE;
    } else if (role == ROLE_ROUTER) {
        float gain = norm_gain(ROLE_FFN_NORM, slot->piece->layer);
        deviation /= gain;
        shared = ROUTER_SKEW * random_gaussian(&generator) / (SHARED_SHARE * columns * gain);
    }
    for (uint32_t i = 0; i < slot->columns; i++)
        values[i] = deviation * random_gaussian(&generator) + shared * self->shared[i];
}

static bool is_drawn(const piece *part) {
    return part->kind == PIECE_TENSOR &&
           (part->role == ROLE_EMBEDDING || part->role == ROLE_HEAD || part->role == ROLE_ROUTER);
}

static bool encode(void *context, const matrix_slot *slot, const row_run *run, sluice_error *error) {
    const twin *self = context;
    if (copy_computed(&self->work, slot, run))
        return true;
    if (is_drawn(slot->piece)) {
        for (uint32_t row = 0; row < run->count; row++)
            draw_row(self, slot, run->first + row, run->values + (size_t)row * slot->columns);
    } else if (self->pools[slot->type]) {
        return copy_window(self, slot, run, error);
    } else {
        for (size_t i = 0; i < (size_t)run->count * slot->columns; i++)
            run->values[i] = norm_gain(slot->piece->role, slot->piece->layer);
    }
    return encode_run(self->work.spec.desc, slot, run, NULL, error);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s config.json M.slab EXPERT_TYPE\n", argv[0]);
        return 2;
    }
    sluice_error error;
    twin self = {0};
    bool ok = job_begin(&self.work, argv[2],
                        &(sluice_converter){.options = {.experts = argv[3], .trunk = "q4"}}, NULL, &error) &&
              job_open_config(&self.work, argv[1], &error) && prepare(&self, &error) &&
              job_write(&self.work, "the twin", (weight_supplier){encode, .context = &self}, &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    job_end(&self.work, NULL);
    for (weight_type type = 0; type < WEIGHT_TYPES; type++)
        free(self.pools[type]);
    free(self.shared);
    return !ok;
}
