/* sluice_convert: a checkpoint's weights, through its family's recipe, into the pipeline. */
#include <stdlib.h>

#include "convert/sections.h"
#include "convert/upgrade.h"

typedef struct {
    job job;
    checkpoint *source;
    spare_spec *spares;
    atomic_bool told_of_requantizing;
} conversion;

/* ---- Types ---- */

static bool is_exact_q4(const source_view *view) {
    return view->source->exact_int4 && view_is_plain(view);
}

/* The type of each tensor of the trunk. `usual` is what the options say for its precision. */
static weight_type choose_type(void *context, uint32_t layer, tensor_role role, weight_type usual) {
    const job *work = context;
    tensor_shape shape;
    if (!tensor_shape_of(work->spec.desc, layer, role, &shape) || shape.precision == PRECISION_F32)
        return usual;
    source_view view = recipe_tensor(work->recipe, layer, role, 0);
    if (shape.precision == PRECISION_SOURCE)
        return view.source->storage == STORAGE_BF16 ? WEIGHT_BF16 : WEIGHT_F32;
    /* For weights that are int4 already, q4 is both smaller and closer than the default. */
    return !work->options.trunk && is_exact_q4(&view) ? WEIGHT_Q4
                                                      : job_trunk_type(context, layer, role, usual);
}

/* Routers are as sensitive in a spare layer as anywhere, and vectors are too small to matter. */
static spare_spec describe_spare(const source_tensor *tensor) {
    uint32_t rows = tensor->rank >= 2 ? (uint32_t)tensor->shape[tensor->rank - 2] : 1;
    bool is_router = string_ends_with(tensor->name, "gate.weight");
    return (spare_spec){.name = tensor->name,
                        .type = rows > 1 && !is_router ? WEIGHT_Q8 : WEIGHT_F32,
                        .count = rows ? (uint32_t)min_u64(tensor->rows / rows, UINT32_MAX) : 0,
                        .rows = rows,
                        .columns = (uint32_t)min_u64(tensor->columns, UINT32_MAX)};
}

static bool plan_types(conversion *self, sluice_error *error) {
    container_spec *spec = &self->job.spec;
    spec->types.choose = choose_type;
    spec->spare_count = recipe_spare_count(self->job.recipe);
    spec->spares = self->spares = calloc(spec->spare_count + 1, sizeof *self->spares);
    if (!self->spares)
        return fail_memory(error);
    for (size_t i = 0; i < spec->spare_count; i++)
        self->spares[i] = describe_spare(recipe_spare(self->job.recipe, i));
    return true;
}

/* ---- Weights ---- */

static source_view view_of(const conversion *self, const matrix_slot *slot) {
    const recipe *plan = self->job.recipe;
    const piece *part = slot->piece;
    if (part->kind == PIECE_TENSOR)
        return recipe_tensor(plan, part->layer, part->role, slot->index);
    if (part->kind == PIECE_SLAB)
        return (slot->bias ? recipe_expert_bias : recipe_expert)(plan, part->layer, part->expert,
                                                                 slot->index);
    return (source_view){.source = checkpoint_find(self->source, part->name),
                         .rows = {(uint64_t)slot->index * slot->rows, slot->rows, slot->rows, slot->rows},
                         .columns = {0, slot->columns, slot->columns, slot->columns}};
}

static void warn_of_requantizing(conversion *self, const source_tensor *tensor) {
    if (!atomic_exchange(&self->told_of_requantizing, true))
        parallel_job_note(
            self->job.parallel,
            "warning: int4 weights such as %s are quantized a second time, which adds error: q4 holds only "
            "groups of a multiple of 64 inputs, in order and with f16 scales; q6 or q8 would add less",
            tensor->name);
}

static bool is_int4(const source_tensor *tensor) {
    return tensor->storage == STORAGE_GPTQ || tensor->storage == STORAGE_AWQ ||
           tensor->storage == STORAGE_PACKED;
}

static bool carry_over(conversion *self, const source_view *view, const row_run *run, sluice_error *error) {
    bool requantized = false;
    q4_request request = {
        view->rows.first + run->first, run->count, run->encoded, run->values, run->loss, &requantized};
    if (!checkpoint_read_q4(self->source, view->source, &request, error))
        return false;
    if (requantized)
        warn_of_requantizing(self, view->source);
    return true;
}

static bool quantize_run(const job *work, const matrix_slot *slot, const row_run *run, sluice_error *error) {
    const importance_matrix *calibration = work->calibration;
    error_costs costs = {0};
    float *room = NULL;
    if (calibration && type_heeds_costs(slot->type)) {
        room = malloc(slot->columns * sizeof *room);
        if (!room)
            return fail_memory(error);
        costs = importance_costs(calibration, slot->piece, slot->index, room);
    }
    bool ok = encode_run(work->spec.desc, slot, run, &costs, error);
    free(room);
    return ok;
}

static bool encode_rows(void *context, const matrix_slot *slot, const row_run *run, sluice_error *error) {
    conversion *self = context;
    if (copy_computed(&self->job, slot, run))
        return true;
    source_view view = view_of(self, slot);
    if (slot->type == WEIGHT_Q4 && is_exact_q4(&view))
        return carry_over(self, &view, run, error);
    if (slot->type == WEIGHT_Q4 && is_int4(view.source))
        warn_of_requantizing(self, view.source);
    if (!view_read(self->source, &view, run->first, run->count, run->values, error))
        return false;
    return quantize_run(&self->job, slot, run, error) ||
           fail_in(error, "%s: tensor %s", self->job.inputs->name, view.source->name);
}

/* ---- The whole ---- */

/* The errors are those of Gaussian weights rounded to MXFP4. Each of its values is exact in bf16. */
static void warn_of_mxfp4(const job *work) {
    static const char *const ADDED_ERROR[WEIGHT_TYPES] = {
        [WEIGHT_Q2] = "32%", [WEIGHT_Q4] = "7%", [WEIGHT_Q6] = "2%", [WEIGHT_Q8] = "0.7%"};
    weight_type type = work->spec.types.experts[0];
    if (ADDED_ERROR[type])
        parallel_job_note(
            work->parallel,
            "warning: the experts are MXFP4, which %s cannot hold: rounding them again adds about %s "
            "error to their weights; %s--experts bf16 adds none, at 3.8 times their published size",
            weight_type_name(type), ADDED_ERROR[type],
            type == WEIGHT_Q8 ? "" : "--experts q8 adds 0.7%, at twice their published size, and ");
}

static void measure_source(conversion *self) {
    sluice_convert_report *report = &self->job.report;
    bool has_mxfp4 = false;
    report->source_tensors = checkpoint_tensor_count(self->source);
    for (size_t i = 0; i < report->source_tensors; i++) {
        const source_tensor *tensor = checkpoint_tensor(self->source, i);
        report->source_bytes += tensor->stored_bytes;
        if (is_int4(tensor) && !tensor->exact_int4 && self->job.spec.desc->experts.count &&
            self->job.spec.types.experts[0] == WEIGHT_Q4)
            warn_of_requantizing(self, tensor);
        has_mxfp4 |= tensor->storage == STORAGE_MXFP4;
    }
    if (has_mxfp4)
        warn_of_mxfp4(&self->job);
}

static bool open_calibration(job *work, sluice_error *error) {
    const char *path = work->options.calibration;
    os_info input, target;
    if (!path)
        return true;
    if (work->path && os_path_info(path, &input) && os_path_info(work->path, &target) &&
        os_same_file(&input, &target))
        return fail(error, SLUICE_E_ARGUMENT, "%s is an input; choose another name", work->path);
    work->calibration = importance_open(path, work->spec.desc, error);
    if (work->calibration)
        work->spec.heat = importance_heat(work->calibration);
    return work->calibration != NULL;
}

static bool convert(conversion *self, const char *source, const sluice_monitor *monitor,
                    sluice_error *error) {
    job *work = &self->job;
    if (work->options.layers)
        return fail(error, SLUICE_E_ARGUMENT, "only a synthesized model can be cut to fewer layers");
    bool is_container;
    if (!detect_container(source, &is_container, error))
        return false;
    if (is_container)
        return upgrade_container(work, source, monitor, error);
    if (!job_open(work, source, "config.json", error))
        return false;
    origin *inputs = work->inputs;
    self->source = checkpoint_open(inputs, work->config, error);
    if (!self->source)
        return false;
    if (!recipe_bind(work->recipe, inputs, self->source, monitor, error))
        return fail_in(error, "%s", inputs->name);
    measure_source(self);
    return open_calibration(work, error) && sections_gather(work, monitor, error) &&
           plan_types(self, error) &&
           job_write(work, inputs->hub ? inputs->name : "folder",
                     (weight_supplier){encode_rows, self, .remote = inputs->hub != NULL}, error);
}

bool convert_source(const sluice_converter *settings, const char *source, const char *output_path,
                    const sluice_monitor *monitor, sluice_convert_report *report, sluice_error *error) {
    conversion self = {0};
    bool ok =
        job_begin(&self.job, output_path, settings, monitor, error) && convert(&self, source, monitor, error);
    free(self.spares);
    checkpoint_close(self.source);
    job_end(&self.job, report);
    return ok;
}
