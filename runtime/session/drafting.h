/* What a model keeps for the drafts of its generations: the costs of passes, and memory within the budget. */
#ifndef RUNTIME_SESSION_DRAFTING_H
#define RUNTIME_SESSION_DRAFTING_H

#include "base/odds.h"
#include "runtime/session/pass_costs.h"
#include "sluice/runtime.h"

/* SLUICE_DRAFT_AUTO reads as SLUICE_DRAFT_OFF while a GPU is in use. */
sluice_draft drafting_mode(const sluice_model *model);
/* Now, or after a fall-back. */
bool drafting_may_look_up(const sluice_model *model);
/* The most rows that drafts may bring a pass to; at most MAX_COSTED_ROWS. */
uint32_t drafting_row_limit(const sluice_model *model);

/* Only SLUICE_DRAFT_AUTO learns from the clock. The other modes keep what is usual in the tier. */
const pass_costs *drafting_costs(sluice_model *model);
/* For every pass, before its logits are returned. */
void drafting_time_pass(sluice_model *model, uint32_t rows, double seconds);

/* Lends room for so many rows of logits, if the budget can spare that and a rollback for each session. NULL
 * otherwise, or while they are lent already. Give them back before the sessions are fed a second time. */
float *drafting_borrow_logits(sluice_session *const *sessions, size_t count, uint32_t rows);
void drafting_return_logits(sluice_model *model);

/* Adds to what sluice_model_draft_stats gives. */
void drafting_count(sluice_model *model, sluice_draft_stats more);

/* ---- The prediction layer ---- */

/* What a model has learned of it. */
typedef struct {
    odds_terms odds;  /* weighs: 1, the log-odds that the layer gives, a later guess, and lookup agreeing */
    float usual[2];   /* how often a first guess is right, and a later one */
    uint64_t guesses; /* that those have been learned from */
    double cost;      /* of running it, as a share of a pass of as many rows */
} predictor_record;

/* NULL unless the model drafts with it at the moment. */
predictor_record *drafting_predictor(sluice_model *model);
void drafting_time_prediction(sluice_model *model, uint32_t rows, double seconds);
/* Adds what it saved in a step, in passes of one row, or lost. Under SLUICE_DRAFT_AUTO it rests after it has
 * lost a few. */
void drafting_credit_predictor(sluice_model *model, double gain);
/* Goes on without it, after a note. */
void drafting_retire_predictor(sluice_model *model, const sluice_error *cause);

typedef struct {
    sluice_session *session;
    const int32_t *ids;  /* the session's, the one just sampled, and the draft so far */
    const float *logits; /* for the token after those; valid until the model is used again */
} prediction;

/* False if the layer has nothing to go on. After true, the session needs prediction_end before any other use.
 */
bool prediction_begin(sluice_session *leader);
/* One pass of the layer, in which each looks one token further. All the logits are NULL if memory is short.
 */
bool predictions_step(prediction *steps, size_t count, sluice_error *error);
void prediction_end(sluice_session *leader);

#endif
