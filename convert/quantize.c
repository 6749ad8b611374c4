#include "convert/quantize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/error.h"
#include "base/half.h"
#include "container/rotation.h"
#include "convert/quantize/tile.h"

/* The floor on a column's importance, relative to the largest in its group. It covers columns that the
 * calibration text never used. */
#define MIN_IMPORTANCE 0x1p-10f

/* The ranges that the search tries. They were chosen greedily on Gaussian and Student-t weights: each is the
 * one that lowered the error most. */
static const range_trim Q6_TRIMS[] = {{0, 0},          {0.25f, -0.75f}, {0.25f, 0},
                                      {-0.25f, 0.25f}, {0.5f, -0.25f},  {0, 0.25f}};
static const range_trim Q4_TRIMS[] = {
    {0, 0},        {0, 0.5f},  {0.5f, 0},  {0.5f, 0.5f}, {0.75f, 0},     {0.25f, 0.5f},
    {0.5f, 0.25f}, {0, 0.75f}, {0.25f, 0}, {0, 0.25f},   {0.5f, -0.25f}, {0.25f, 0.25f},
};
static const range_trim Q2_TRIMS[] = {
    {0, 0},         {0.5f, 0.5f},   {0.75f, 0.375f}, {0.375f, 0.75f},
    {0.5f, 0.625f}, {0.625f, 0.5f}, {0.875f, 0.25f}, {0.25f, 0.875f},
};

// clang-format off
#define TRIM_ROW(low, a, b, c, d) {low, a}, {low, b}, {low, c}, {low, d}
#define TRIM_SQUARE(a, b, c, d) \
    {TRIM_ROW(a, a, b, c, d), TRIM_ROW(b, a, b, c, d), TRIM_ROW(c, a, b, c, d), TRIM_ROW(d, a, b, c, d)}
// clang-format on
static const range_trim Q6_THOROUGH[] = TRIM_SQUARE(-0.25f, 0.1f, 0.4f, 0.8f);
static const range_trim Q4_THOROUGH[] = TRIM_SQUARE(0, 0.27f, 0.55f, 0.9f);
static const range_trim Q2_THOROUGH[] = TRIM_SQUARE(0.1f, 0.4f, 0.6f, 0.8f);

size_t usable_tile_encoders(tile_encoder *encoders[TILE_ENCODERS]) {
    size_t count = 0;
    encoders[count++] = encode_tile_baseline;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        encoders[count++] = encode_tile_avx2;
    if (__builtin_cpu_supports("avx512f"))
        encoders[count++] = encode_tile_avx512;
#endif
    return count;
}

/* Packs `width` bits of every code, from bit `shift` up, into their plane of the tile at `out`. */
static inline void pack_plane(const loose_tile *tile, uint32_t width, uint32_t shift, uint8_t *out) {
    uint32_t mask = ((1u << width) - 1) * 0x01010101u, runs_per_step = 8 / width;
    uint8_t *steps = out + CODE_BYTES((size_t)shift);
    for (size_t run = 0; run < COUNT_OF(tile->lanes); run += runs_per_step) {
        uint32_t step[TILE_ROWS] = {0};
        for (uint32_t field = 0; field < runs_per_step; field++)
            for (size_t row = 0; row < TILE_ROWS; row++)
                step[row] |= (tile->lanes[run + field][row] >> shift & mask) << field * width;
        memcpy(steps, step, sizeof step);
        steps += sizeof step;
    }
}

/* Returns where the tile ends. */
static uint8_t *pack_tile(weight_type type, const loose_tile *tile, uint8_t *out) {
    const weight_format *format = &WEIGHT_FORMATS[type];
#pragma GCC unroll 4
    for (uint32_t width = 8; width; width /= 2)
        if (format->bits & width)
            pack_plane(tile, width, plane_shift(format->bits, width), out);
    memcpy(out + format->scales_offset, tile->scales, sizeof tile->scales);
    if (format->zero_steps)
        memcpy(out + format->zeros_offset, tile->zeros, sizeof tile->zeros);
    return out + format->block_bytes;
}

/* Only ratios inside a group matter, so its largest importance becomes 1. */
static void normalize_importance(const float *importance, uint32_t count, float *normalized) {
    float largest = 0;
    for (uint32_t i = 0; i < count; i++)
        largest = importance[i] > largest ? importance[i] : largest;
    for (uint32_t i = 0; i < count; i++) {
        float share = largest > 0 ? importance[i] / largest : 1;
        normalized[i] = share > MIN_IMPORTANCE ? share : MIN_IMPORTANCE;
    }
}

/* The encoder's input for one tile. It is reused along a band. */
typedef struct {
    tile_source source;
    tile_feedback feedback;
    float importance[GROUP_SIZE], gains[GROUP_SIZE];
} tile_setting;

static void set_feedback(const error_costs *costs, uint32_t column, tile_setting *setting) {
    const correlation *inputs = costs->correlation;
    tile_feedback *feedback = &setting->feedback;
    feedback->earlier = column % inputs->block;
    feedback->factors = inputs->factors + triangle_row(inputs->block, column);
    feedback->order = inputs->order + column;
    feedback->gains = setting->gains;
    const float *row_end = feedback->factors;
    for (uint32_t k = 0; k < setting->source.columns; k++) {
        float importance = costs->importance ? costs->importance[column + feedback->order[k]] : 1;
        row_end += feedback->earlier + k + 1;
        setting->gains[k] = sqrtf(importance);
        setting->importance[k] = row_end[-1] * importance;
    }
    normalize_importance(setting->importance, setting->source.columns, setting->importance);
    setting->source.feedback = feedback;
}

/* One call of quantize_rows. */
typedef struct {
    matrix shape;
    const float *values;
    error_costs costs;
    float (*errors)[TILE_ROWS]; /* room for those of a block, if the costs have a correlation */
    uint8_t *out;
} encode_job;

static bool encode_tiles(const encode_job *job, quantize_loss *loss) {
    const matrix *shape = &job->shape;
    const error_costs *costs = &job->costs;
    uint8_t *out = job->out;
    tile_encoder *encoders[TILE_ENCODERS];
    tile_encoder *encode = encoders[usable_tile_encoders(encoders) - 1];
    tile_setting setting = {.feedback.errors = job->errors};
    for (size_t i = 0; i < GROUP_SIZE; i++)
        setting.importance[i] = 1;
    tile_source *source = &setting.source;
    source->stride = shape->columns;
    source->importance = setting.importance;
    source->grid = (costs->correlation || costs->importance ? thorough_grid_of : code_grid_of)(shape->type);
    for (uint32_t row = 0; row < shape->rows; row += TILE_ROWS) {
        for (uint32_t column = 0; column < shape->columns; column += GROUP_SIZE) {
            source->values = job->values + row * source->stride + column;
            source->rows = min_u64(TILE_ROWS, shape->rows - row);
            source->columns = min_u64(GROUP_SIZE, shape->columns - column);
            if (costs->correlation)
                set_feedback(costs, column, &setting);
            else if (costs->importance)
                normalize_importance(costs->importance + column, source->columns, setting.importance);
            loose_tile tile;
            if (!encode(source, &tile))
                return false;
            out = pack_tile(shape->type, &tile, out);
            for (size_t lane = 0; lane < TILE_ROWS; lane++) {
                loss->squared_error += tile.squared_errors[lane];
                loss->squared_norm += tile.squared_norms[lane];
            }
        }
    }
    return true;
}

static bool add_float_loss(const encode_job *job, double squared_error, quantize_loss *loss) {
    double squared_norm = 0;
    for (size_t i = 0; i < (size_t)job->shape.rows * job->shape.columns; i++)
        squared_norm += (double)job->values[i] * job->values[i];
    loss->squared_error += squared_error;
    loss->squared_norm += squared_norm;
    return isfinite(squared_error + squared_norm);
}

static bool encode_f32(const encode_job *job, quantize_loss *loss) {
    memcpy(job->out, job->values, matrix_bytes(WEIGHT_F32, job->shape.rows, job->shape.columns));
    return add_float_loss(job, 0, loss);
}

static bool encode_bf16(const encode_job *job, quantize_loss *loss) {
    const float *values = job->values;
    uint8_t *out = job->out;
    size_t count = (size_t)job->shape.rows * job->shape.columns;
    double squared_error = 0;
    for (size_t i = 0; i < count; i++) {
        uint16_t stored = f32_to_bf16(values[i]);
        double miss = values[i] - bf16_to_f32(stored);
        squared_error += miss * miss;
        memcpy(out + i * sizeof stored, &stored, sizeof stored);
    }
    return add_float_loss(job, squared_error, loss);
}

#define GRID_CONSTANTS(type, name, bits, zero_steps)                                                         \
    type##_TOP_CODE = (1 << (bits)) - 1, type##_ZERO_STEPS = (zero_steps),
enum { QUANTIZED_TYPES(GRID_CONSTANTS) };
#define GRID(type, trims)                                                                                    \
    { type##_TOP_CODE, type##_ZERO_STEPS, trims, COUNT_OF(trims) }

static const struct {
    /* False if a value is not finite, or too large for the type. */
    bool (*encode)(const encode_job *job, quantize_loss *loss);
    code_grid quick, thorough; /* for a type with a zero point */
} ENCODERS[] = {
    [WEIGHT_F32] = {.encode = encode_f32},
    [WEIGHT_BF16] = {.encode = encode_bf16},
    [WEIGHT_Q8] = {.encode = encode_tiles},
    [WEIGHT_Q6] = {encode_tiles, GRID(WEIGHT_Q6, Q6_TRIMS), GRID(WEIGHT_Q6, Q6_THOROUGH)},
    [WEIGHT_Q4] = {encode_tiles, GRID(WEIGHT_Q4, Q4_TRIMS), GRID(WEIGHT_Q4, Q4_THOROUGH)},
    [WEIGHT_Q2] = {encode_tiles, GRID(WEIGHT_Q2, Q2_TRIMS), GRID(WEIGHT_Q2, Q2_THOROUGH)},
};
_Static_assert(COUNT_OF(ENCODERS) == WEIGHT_TYPES, "every weight type needs an encoder");

const code_grid *code_grid_of(weight_type type) {
    return weight_has_zeros(type) ? &ENCODERS[type].quick : NULL;
}

const code_grid *thorough_grid_of(weight_type type) {
    return weight_has_zeros(type) ? &ENCODERS[type].thorough : NULL;
}

bool type_heeds_costs(weight_type type) {
    return weight_has_zeros(type);
}

static bool fail_values(weight_type type, const float *values, size_t count, sluice_error *error) {
    float largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            return fail(error, SLUICE_E_FORMAT,
                        "a weight is not finite (NaN or infinite); the checkpoint is broken");
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    }
    return fail(error, SLUICE_E_FORMAT, "a weight of %g is too large for %s; only f32 holds any value",
                largest, weight_type_name(type));
}

bool quantize_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                   const error_costs *costs, void *encoded, quantize_loss *loss, sluice_error *error) {
    encode_job job = {
        .shape = {.type = type, .rows = rows, .columns = columns}, .values = values, .out = encoded};
    if (costs && type_heeds_costs(type))
        job.costs = *costs;
    if (job.costs.correlation) {
        job.errors = malloc(job.costs.correlation->block * sizeof *job.errors);
        if (!job.errors)
            return fail_memory(error);
    }
    bool ok = ENCODERS[type].encode(&job, loss);
    free(job.errors);
    return ok || fail_values(type, values, (size_t)rows * columns, error);
}

bool quantize_rotated_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                           const error_costs *costs, void *encoded, quantize_loss *loss,
                           sluice_error *error) {
    (void)costs;
    if (!weight_is_quantized(type))
        return quantize_rows(type, values, rows, columns, NULL, encoded, loss, error);
    uint32_t width = (uint32_t)round_up(columns, GROUP_SIZE);
    float *band = malloc((size_t)TILE_ROWS * width * sizeof *band);
    bool ok = band || fail_memory(error);
    for (uint32_t first = 0; ok && first < rows; first += TILE_ROWS) {
        uint32_t count = (uint32_t)min_u64(TILE_ROWS, rows - first);
        for (size_t row = 0; row < count; row++)
            for (uint32_t column = 0; column < columns; column += GROUP_SIZE)
                rotate_group(values + (first + row) * columns + column, columns - column,
                             band + row * width + column);
        ok = quantize_rows(type, band, count, width, NULL,
                           (uint8_t *)encoded + matrix_bytes(type, first, columns), loss, error);
    }
    free(band);
    return ok;
}

/* Fills one row of a tile from the group that starts at `column`. */
static bool repack_group(const int4_rows *source, uint32_t row, uint32_t column, loose_tile *tile,
                         sluice_error *error) {
    size_t group = row * ceil_div(source->columns, source->group_size) + column / source->group_size;
    size_t lane = row % TILE_ROWS;
    uint8_t zero = source->zeros[group], codes[GROUP_SIZE];
    if (zero > 15 || !isfinite(f16_to_f32(source->scales[group])))
        return fail(error, SLUICE_E_FORMAT, "an int4 scale is not finite, or a zero point is above 15");
    tile->scales[lane] = source->scales[group];
    tile->zeros[lane] = zero * WEIGHT_Q4_ZERO_STEPS;
    memset(codes, zero, sizeof codes);
    memcpy(codes, source->codes + (size_t)row * source->columns + column,
           min_u64(GROUP_SIZE, source->columns - column));
    for (size_t run = 0; run < COUNT_OF(tile->lanes); run++)
        memcpy(&tile->lanes[run][lane], codes + run * LANE_BYTES, LANE_BYTES);
    return true;
}

bool repack_int4(const int4_rows *source, void *encoded, sluice_error *error) {
    if (!source->group_size || (source->group_size % GROUP_SIZE && source->group_size < source->columns))
        return fail(error, SLUICE_E_ARGUMENT, "int4 groups of %u do not fit q4's groups of %d",
                    source->group_size, GROUP_SIZE);
    uint8_t *out = encoded;
    for (uint32_t band = 0; band < source->rows; band += TILE_ROWS) {
        for (uint32_t column = 0; column < source->columns; column += GROUP_SIZE) {
            loose_tile tile = {0};
            for (uint32_t row = band; row < min_u64(band + TILE_ROWS, source->rows); row++)
                if (!repack_group(source, row, column, &tile, error))
                    return false;
            out = pack_tile(WEIGHT_Q4, &tile, out);
        }
    }
    return true;
}
