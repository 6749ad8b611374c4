#include "convert/job.h"

#include <inttypes.h>
#include <string.h>

#include "base/path.h"
#include "base/size.h"
#include "base/utf8.h"
#include "convert/report.h"

static const char MIXED[] = "mixed", TWO_AND_A_HALF[] = "q2.5";
static const bool ROTATE_BY_DEFAULT = false;

static bool parse_type(const char *name, const char *purpose, const char *more, weight_type *type,
                       sluice_error *error) {
    if (!name || weight_type_parse(name, type))
        return true;
    char choices[16 * WEIGHT_TYPES];
    size_t used = 0;
    for (int i = WEIGHT_TYPES - 1; i > 0; i--)
        used += (size_t)snprintf(choices + used, sizeof choices - used, "%s%s", weight_type_name(i),
                                 i > 1 ? ", " : "");
    return fail(error, SLUICE_E_ARGUMENT, "\"%s\" is no weight type for the %s; choose %s or %s%s", name,
                purpose, choices, weight_type_name(0), more);
}

/* An expert's down matrix makes nearly half of its error, so that gets the third bit. */
static bool parse_experts(const char *name, weight_type types[SLAB_MATRICES], sluice_error *error) {
    bool is_mixed = name && string_equal_ignoring_case(name, TWO_AND_A_HALF);
    weight_type type = is_mixed ? WEIGHT_Q2T : WEIGHT_Q4;
    if (!is_mixed && !parse_type(name, "experts", ", or q2.5", &type, error))
        return false;
    types[SLAB_GATE] = types[SLAB_UP] = type;
    types[SLAB_DOWN] = is_mixed ? WEIGHT_Q3 : type;
    return true;
}

static const char *name_experts(const weight_type types[SLAB_MATRICES]) {
    return types[SLAB_GATE] == WEIGHT_Q2T && types[SLAB_DOWN] == WEIGHT_Q3
               ? TWO_AND_A_HALF
               : weight_type_name(types[SLAB_GATE]);
}

/* A mixed trunk is q6, but for the large matrices where q4 costs the least for the bytes that it saves. */
weight_type job_trunk_type(void *context, uint32_t layer, tensor_role role, weight_type usual) {
    (void)layer;
    const job *self = context;
    bool tolerant = role == ROLE_QUERY || role == ROLE_LATENT_QUERY || role == ROLE_OUTPUT ||
                    role == ROLE_OUTPUT_GATE || role == ROLE_DELTA_GATE || role == ROLE_FFN_GATE ||
                    role == ROLE_FFN_UP;
    return self->mixed_trunk && tolerant ? WEIGHT_Q4 : usual;
}

/* A trellis has no room for outliers. */
static bool settle_rotation(job *self, sluice_error *error) {
    const container_types *types = &self->spec.types;
    if (!weight_is_trellis(types->trunk) && !weight_is_trellis(types->experts[SLAB_GATE]))
        return true;
    if (self->rotation == SLUICE_OFF)
        return fail(error, SLUICE_E_ARGUMENT, "q3, q2.5 and q2t need rotation; leave out --rotation off");
    self->rotation = SLUICE_ON;
    return true;
}

bool job_begin(job *self, const char *path, const sluice_converter *settings, const sluice_monitor *monitor,
               sluice_error *error) {
    *self = (job){.path = path, .options = settings->options, .rotation = settings->rotation};
    if (!path && !self->options.dry_run)
        return fail(error, SLUICE_E_ARGUMENT, "name the container to write, as in -o model.slab");
    self->mixed_trunk = self->options.trunk && string_equal_ignoring_case(self->options.trunk, MIXED);
    weight_type experts[SLAB_MATRICES], trunk = self->mixed_trunk ? WEIGHT_Q6 : WEIGHT_Q8;
    if (!parse_experts(self->options.experts, experts, error) ||
        !(self->mixed_trunk || parse_type(self->options.trunk, "trunk", ", or mixed", &trunk, error)))
        return false;
    uint64_t alignment = self->options.alignment ? self->options.alignment : DEFAULT_SLAB_ALIGNMENT;
    if (alignment < MIN_SLAB_ALIGNMENT || alignment > MAX_SLAB_ALIGNMENT || (alignment & (alignment - 1)))
        return fail(error, SLUICE_E_ARGUMENT, "the alignment must be a power of two from %s to %s",
                    size_format(MIN_SLAB_ALIGNMENT).text, size_format(MAX_SLAB_ALIGNMENT).text);
    self->spec.alignment = alignment;
    self->spec.types =
        (container_types){.trunk = trunk,
                          .source = WEIGHT_BF16,
                          .experts = {experts[SLAB_GATE], experts[SLAB_UP], experts[SLAB_DOWN]},
                          .choose = job_trunk_type,
                          .context = self};
    if (!settle_rotation(self, error))
        return false;
    self->parallel = parallel_job_create(monitor, error);
    return self->parallel != NULL;
}

void job_end(job *self, sluice_convert_report *report) {
    if (report)
        *report = self->report;
    for (size_t i = 0; i < SECTION_KINDS; i++)
        buffer_free(&self->sections[i]);
    importance_free(self->calibration);
    recipe_free(self->recipe);
    json_decref(self->config);
    origin_free(self->inputs);
    parallel_job_free(self->parallel);
}

/* Beside experts of 4 bits, a trunk of 6 adds little error, and spares a token a tenth to a fifth of its
 * bytes. In a dense model, or beside wider experts, it would be most of the error. */
static weight_type default_trunk(const container_spec *spec) {
    bool has_narrow_experts = spec->desc->experts.count && WEIGHT_FORMATS[spec->types.experts[0]].bits <= 4;
    return has_narrow_experts ? WEIGHT_Q6 : WEIGHT_Q8;
}

/* A model of floats alone has nothing to rotate, and so stays in a format that older releases open. */
static bool wants_rotation(const job *self) {
    const container_types *types = &self->spec.types;
    bool quantizes = weight_is_quantized(types->trunk) ||
                     (self->spec.desc->experts.count && weight_is_quantized(types->experts[0]));
    return quantizes && (self->rotation == SLUICE_AUTO ? ROTATE_BY_DEFAULT : self->rotation == SLUICE_ON);
}

bool job_allow_carrying_over(job *self) {
    if (self->rotation == SLUICE_AUTO)
        recipe_set_rotated(self->recipe, false);
    return !self->spec.desc->rotated;
}

bool job_open(job *self, const char *source, const char *name, sluice_error *error) {
    self->inputs = origin_create(source, self->parallel, error);
    if (!self->inputs || !origin_read_json(self->inputs, name, MAX_CONFIG_BYTES,
                                           &self->sections[SECTION_SOURCE_CONFIG], &self->config, error))
        return false;
    if (!self->config)
        return fail(error, SLUICE_E_NOT_FOUND,
                    "%s has no %s; the source must be a Hugging Face checkpoint, with that file and "
                    ".safetensors files (in the hub's cache, a folder under snapshots), not GGUF",
                    self->inputs->name, name);
    self->recipe = recipe_create(self->config, self->options.layers, error);
    if (!self->recipe)
        return fail_in(error, "%s: %s", self->inputs->name, name);
    self->spec.desc = recipe_description(self->recipe);
    if (!self->options.trunk)
        self->spec.types.trunk = default_trunk(&self->spec);
    recipe_set_rotated(self->recipe, wants_rotation(self));
    return true;
}

bool job_open_config(job *self, const char *config, sluice_error *error) {
    os_kind kind = os_path_kind(config);
    bool is_file = kind != OS_FOLDER && !origin_is_hub(config);
    if (is_file && kind == OS_MISSING)
        return fail(error, SLUICE_E_NOT_FOUND, "%s: there is no such file; give a model's config.json",
                    config);
    char *folder = is_file ? path_folder(config) : string_copy(config);
    bool ok = (folder || fail_memory(error)) &&
              job_open(self, folder, is_file ? path_name(config) : "config.json", error);
    free(folder);
    return ok;
}

/* A branch on the hub may have moved on since an earlier attempt, with no change to any file that we read.
 * Then the earlier commit describes the source just as well, and naming it saves that attempt's work. */
static void identify_source(job *self, const char *name) {
    journal_key earlier;
    self->key.source = origin_fingerprint(self->inputs);
    if (self->path && output_earlier_key(self->path, &earlier) && earlier.source == self->key.source &&
        strncmp(earlier.source_name, name, strcspn(name, "@") + 1) == 0)
        name = earlier.source_name;
    snprintf(self->key.source_name, sizeof self->key.source_name, "%s", name);
    utf8_make_printable(self->key.source_name);
}

/* The provenance is part of the plan's fingerprint, so another calibration starts the work over. */
static json_t *describe_calibration(const calibration_facts *facts) {
    char checksum[17];
    snprintf(checksum, sizeof checksum, "%016" PRIx64, facts->checksum);
    return json_pack("{ss sI si}", "checksum", checksum, "tokens", (json_int_t)facts->tokens, "block",
                     (int)facts->layout.block);
}

static bool add_provenance(job *self, sluice_error *error) {
    const container_types *types = &self->spec.types;
    json_t *facts = json_pack(
        "{ss ss ss ss}", "converter", "sluice " SLUICE_VERSION, "source", self->key.source_name, "trunk",
        self->mixed_trunk ? MIXED : weight_type_name(types->trunk), "experts", name_experts(types->experts));
    if (self->calibration && json_object_set_new(facts, "calibration",
                                                 describe_calibration(importance_facts(self->calibration)))) {
        json_decref(facts);
        return fail_memory(error);
    }
    json_append(&self->sections[SECTION_PROVENANCE], facts, JSON_SORT_KEYS);
    json_decref(facts);
    return !self->sections[SECTION_PROVENANCE].failed || fail_memory(error);
}

bool copy_computed(const job *self, const matrix_slot *slot, const row_run *run) {
    const piece *part = slot->piece;
    const float *values = part->kind == PIECE_TENSOR ? recipe_computed(self->recipe, part->role) : NULL;
    if (values)
        memcpy(run->encoded, values, slot->columns * sizeof *values);
    return values != NULL;
}

/* A dry run may be asking about another machine's drive, so a bad destination does not fail it. */
static void note_if_refused(const job *self, const output *destination) {
    sluice_error obstacle;
    if (!output_check(destination, self->inputs, self->options.force, &obstacle))
        parallel_job_note(self->parallel, "the conversion would be refused: %s", obstacle.message);
}

static bool prepare_calibration(const job *self, const container_writer *writer, sluice_error *error) {
    size_t count;
    const piece *pieces = writer_pieces(writer, &count);
    uint64_t threads =
        min_u64(self->options.threads ? self->options.threads : os_usable_cores(), MAX_WORKERS);
    return !self->calibration ||
           importance_prepare(self->calibration, pieces, count, self->spec.types.experts[SLAB_GATE],
                              self->parallel, (unsigned)threads, error);
}

static bool fill(job *self, const pipeline *plan, output *destination, sluice_error *error) {
    self->key.plan = writer_fingerprint(plan->writer);
    if (!output_check(destination, self->inputs, self->options.force, error) ||
        !output_begin(destination, &self->key, error))
        return false;
    report_resumed(&self->report, plan->writer, destination);
    const weight_supplier *supplier = &plan->supplier;
    if ((supplier->prepare && !supplier->prepare(supplier->context, error)) ||
        !prepare_calibration(self, plan->writer, error) || !pipeline_run(plan, destination, error) ||
        !origin_check_unchanged(self->inputs, error))
        return false;
    report_losses(&self->report, plan->writer, destination);
    return output_finish(destination, self->options.force, error);
}

static bool write_planned(job *self, const pipeline *plan, sluice_error *error) {
    if (!pipeline_check(plan, error))
        return fail_in(error, "%s", self->inputs->name);
    report_plan(&self->report, &self->spec, plan->writer);
    if (!self->path)
        return true;
    output *destination = output_create(self->path, plan->writer, self->parallel, error);
    if (!destination)
        return false;
    if (self->options.dry_run)
        note_if_refused(self, destination);
    bool ok = self->options.dry_run || fill(self, plan, destination, error);
    if (!ok && error->status == SLUICE_E_FORMAT)
        output_abandon(destination);
    output_close(destination);
    return ok;
}

bool job_write(job *self, const char *source_name, weight_supplier supplier, sluice_error *error) {
    identify_source(self, source_name);
    if (!self->sections[SECTION_PROVENANCE].data && !add_provenance(self, error))
        return false;
    for (size_t i = 0; i < SECTION_KINDS; i++)
        self->spec.sections[i] = (section_text){self->sections[i].data, self->sections[i].size};
    pipeline plan = {.desc = self->spec.desc,
                     .writer = writer_plan(&self->spec, error),
                     .parallel = self->parallel,
                     .supplier = supplier,
                     .threads = self->options.threads};
    bool ok = plan.writer ? write_planned(self, &plan, error) : fail_in(error, "%s", self->inputs->name);
    writer_close(plan.writer);
    return ok;
}
