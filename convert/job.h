/* What converting and synthesizing share: from the options, through the plan, to the report. */
#ifndef CONVERT_JOB_H
#define CONVERT_JOB_H

#include "container/converter.h"
#include "convert/family/recipe.h"
#include "convert/importance.h"
#include "convert/pipeline.h"
#include "convert/survey.h"

#define MAX_CONFIG_BYTES (16 * MIB)

typedef struct {
    const char *path; /* of the output */
    const sluice_converter *settings;
    sluice_convert_options options;
    sluice_switch rotation; /* as asked for; spec.desc->rotated is the decision */
    sluice_convert_report report;
    bool mixed_trunk;
    bool experts_carried_over; /* the caller sets it if they keep their source's codes */
    parallel_job *parallel;
    origin *inputs;
    json_t *config;
    recipe *recipe;
    importance_matrix *calibration; /* NULL without */
    byte_buffer sections[SECTION_KINDS];
    journal_key key;
    container_spec spec; /* the caller may refine the types, and add spares */
} job;

/* What --experts means for gate, up and down. NULL is the default. */
bool parse_experts(const char *name, weight_type types[SLAB_MATRICES], sluice_error *error);

/* Checks the settings, which must outlive the job. Call job_end() whatever comes of it. */
bool job_begin(job *self, const char *path, const sluice_converter *settings, const sluice_monitor *monitor,
               sluice_error *error);
/* `report` may be NULL. */
void job_end(job *self, sluice_convert_report *report);

/* What the options make of a tensor: a container_types.choose whose context is the job. */
weight_type job_trunk_type(void *context, uint32_t layer, tensor_role role, weight_type usual);

/* Reads the config called `name` in a folder or on the hub, and makes the recipe. */
bool job_open(job *self, const char *source, const char *name, sluice_error *error);
/* The same, given the config itself or where it is. */
bool job_open_config(job *self, const char *config, sluice_error *error);

/* Replaces the default for experts, and the default for the trunk that follows from it. */
void job_set_experts(job *self, const weight_type types[SLAB_MATRICES]);

/* Call this if some weights could be carried over exactly. It leaves the model unrotated, so that they can
 * be, unless rotation was asked for: then it is false. */
bool job_allow_carrying_over(job *self);

/* Fills the run and is true, if the slot holds values that follow from the config. */
bool copy_computed(const job *self, const matrix_slot *slot, const row_run *run);

/* Plans the container and, unless this is a dry run, writes it. `source_name` says, with no date or local
 * path, where the weights come from, for a job that has no provenance yet. */
bool job_write(job *self, const char *source_name, weight_supplier supplier, sluice_error *error);

/* Fails if `ram` is set, and is less than what is needed. */
bool check_conversion_memory(uint64_t needed, uint64_t ram, sluice_error *error);

/* convert.c: one pass over a checkpoint or an older container. */
bool convert_source(const sluice_converter *settings, const char *source, const char *output_path,
                    const sluice_monitor *monitor, sluice_convert_report *report, sluice_error *error);

#endif
