/* Prediction layers. Each has sessions of its own, which are fed hidden states along with their tokens. */
#include <stdlib.h>

#include "runtime/model/program.h"
#include "runtime/session/engine.h"

_Static_assert(SLUICE_MAX_PREDICTION_LAYERS == MAX_PREDICTION_LAYERS, "callers may size arrays by it");

bool predictors_open(sluice_model *model, sluice_error *error) {
    const model_desc *desc = model->program->desc;
    for (; model->predictor_count < desc->prediction_layers; model->predictor_count++) {
        model_program *program =
            program_new_predictor(desc, model->predictor_count, model->program->layout.type);
        if (!program)
            return fail_memory(error);
        predictor *one = &model->predictors[model->predictor_count];
        *one = (predictor){program, {.program = program}, {.layout = &program->layout}};
        pipeline_add(&one->pipeline, &CPU_EXECUTOR, &model->cpu, program->layer_count);
    }
    return true;
}

void predictors_close(sluice_model *model) {
    for (predictor *one = model->predictors; one < model->predictors + model->predictor_count; one++) {
        kv_cache_close(&one->cache);
        free(one->program);
    }
}

uint32_t sluice_model_prediction_layers(const sluice_model *model) {
    return model->predictor_count;
}

uint32_t sluice_model_hidden_size(const sluice_model *model) {
    return model->program->desc->hidden;
}

static bool check_predicts(const sluice_model *model, sluice_error *error) {
    return model->predictor_count ||
           fail(error, SLUICE_E_ARGUMENT,
                "%s is open without prediction layers; use sluice_model_open_with_prediction",
                container_path(model->file));
}

sluice_session *sluice_session_new_predictor(sluice_model *model, uint32_t layer, sluice_error *error) {
    if (!check_predicts(model, error))
        return NULL;
    if (layer < model->predictor_count)
        return session_open(model, &model->predictors[layer].pipeline, &model->predictors[layer].cache,
                            error);
    error_set(error, SLUICE_E_ARGUMENT, "%s has no prediction layer %u; its last is number %u",
              container_path(model->file), layer, model->predictor_count - 1);
    return NULL;
}

bool check_main_session(const sluice_session *session, sluice_error *error) {
    return !session_predicts(session) ||
           fail(error, SLUICE_E_ARGUMENT,
                "a prediction layer's session takes tokens only through sluice_sessions_feed, with "
                "input_hidden, and cannot be saved or loaded");
}

bool check_hidden_states(const sluice_feed *feed, sluice_error *error) {
    if (!feed->input_hidden && !check_main_session(feed->session, error))
        return false;
    if (feed->input_hidden && !session_predicts(feed->session))
        return fail(error, SLUICE_E_ARGUMENT,
                    "input_hidden is only for a session from sluice_session_new_predictor");
    return !feed->hidden || check_predicts(feed->session->model, error);
}

void apply_final_norm(const sluice_session *session, const batch_sequence *s) {
    const cpu_executor *cpu = &session->model->cpu;
    const model_program *program = session->pipeline->program;
    const float *norm = vector_in(weights_of(cpu->weights, program->head_layer), ROLE_FINAL_NORM);
    size_t hidden = program->desc->hidden;
    for (float *row = s->final_residual; row < s->final_residual + s->rows * hidden; row += hidden)
        cpu->kernels.rms_norm(row, row, norm, hidden, program->desc->norm_eps);
}
