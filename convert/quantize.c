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
    float rotated[TILE_ROWS][GROUP_SIZE];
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
    bool rotated;
    error_costs costs;
    float (*errors)[TILE_ROWS]; /* room for those of a block, if the costs have a correlation */
    uint8_t *out;
} encode_job;

/* Points the setting at the part of a tile that starts at `row` and `column`, which may be all padding. */
static void set_part(const encode_job *job, uint32_t row, uint32_t column, tile_setting *setting) {
    const matrix *shape = &job->shape;
    tile_source *source = &setting->source;
    source->values = job->values + (size_t)row * shape->columns + min_u64(column, shape->columns);
    source->stride = shape->columns;
    source->rows = min_u64(TILE_ROWS, shape->rows - row);
    source->columns =
        min_u64(GROUP_SIZE / WEIGHT_FORMATS[shape->type].parts, saturating_sub(shape->columns, column));
    if (job->rotated) {
        uint32_t group = column / GROUP_SIZE * GROUP_SIZE;
        for (size_t i = 0; column == group && i < source->rows; i++)
            rotate_group(source->values + i * shape->columns, shape->columns - column, setting->rotated[i]);
        source->values = &setting->rotated[0][column - group];
        source->stride = GROUP_SIZE;
        source->columns = GROUP_SIZE / WEIGHT_FORMATS[shape->type].parts;
    }
    if (job->costs.correlation)
        set_feedback(&job->costs, column, setting);
    else if (job->costs.importance)
        normalize_importance(job->costs.importance + column, source->columns, setting->importance);
}

static bool encode_tiles(const encode_job *job, quantize_loss *loss) {
    const matrix *shape = &job->shape;
    const quantize_kernels *kernels = best_quantize_kernels();
    code_grid grid = code_grid_of(shape->type, job->costs.correlation || job->costs.importance);
    tile_setting setting = {.source.grid = shape->type == WEIGHT_Q8 ? NULL : &grid,
                            .feedback.errors = job->errors};
    for (size_t i = 0; i < GROUP_SIZE; i++)
        setting.importance[i] = 1;
    setting.source.importance = setting.importance;
    uint8_t *out = job->out;
    for (uint32_t row = 0; row < shape->rows; row += TILE_ROWS)
        for (uint32_t column = 0; column < shape->columns; column += GROUP_SIZE) {
            loose_tile parts[QUARTERS];
            for (uint32_t part = 0; part < WEIGHT_FORMATS[shape->type].parts; part++) {
                set_part(job, row, column + part * grid.part_size, &setting);
                if (!kernels->encode_tile(&setting.source, &parts[part]))
                    return false;
                for (size_t lane = 0; lane < TILE_ROWS; lane++) {
                    loss->squared_error += parts[part].squared_errors[lane];
                    loss->squared_norm += parts[part].squared_norms[lane];
                }
            }
            out = pack_tile(shape->type, parts, out);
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

bool type_heeds_costs(weight_type type) {
    return (weight_has_zeros(type) && WEIGHT_FORMATS[type].parts == 1) || weight_is_trellis(type);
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

static bool encode(encode_job job, const error_costs *costs, quantize_loss *loss, sluice_error *error) {
    weight_type type = job.shape.type;
    if (costs && type_heeds_costs(type))
        job.costs = *costs;
    if (job.costs.correlation) {
        job.errors = malloc(job.costs.correlation->block * sizeof *job.errors);
        if (!job.errors)
            return fail_memory(error);
    }
    bool ok = (type == WEIGHT_F32    ? encode_f32
               : type == WEIGHT_BF16 ? encode_bf16
                                     : encode_tiles)(&job, loss);
    free(job.errors);
    return ok || fail_values(type, job.values, (size_t)job.shape.rows * job.shape.columns, error);
}

bool quantize_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                   const error_costs *costs, void *encoded, quantize_loss *loss, sluice_error *error) {
    encode_job job = {.shape = {NULL, type, rows, columns}, .values = values, .out = encoded};
    return encode(job, weight_is_trellis(type) ? NULL : costs, loss, error);
}

bool quantize_rotated_rows(weight_type type, const float *values, uint32_t rows, uint32_t columns,
                           const correlation *inputs, void *encoded, quantize_loss *loss,
                           sluice_error *error) {
    encode_job job = {
        .shape = {NULL, type, rows, columns}, .values = values, .rotated = true, .out = encoded};
    return encode(job, &(error_costs){.correlation = inputs}, loss, error);
}
