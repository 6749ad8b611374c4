/* What a model keeps for the drafts of its generations: the costs of passes, and memory within the budget. */
#ifndef RUNTIME_SESSION_DRAFTING_H
#define RUNTIME_SESSION_DRAFTING_H

#include "runtime/session/pass_costs.h"
#include "sluice/runtime.h"

sluice_draft drafting_mode(const sluice_model *model);
/* The most rows that drafts may bring a pass to; at most MAX_COSTED_ROWS. */
uint32_t drafting_row_limit(const sluice_model *model);

/* Only SLUICE_DRAFT_AUTO learns from the clock. The other modes keep what is usual in the tier. */
const pass_costs *drafting_costs(sluice_model *model);
void drafting_time_pass(sluice_model *model, uint32_t rows, double seconds);

/* Lends room for so many rows of logits, if the budget can spare that and a rollback for each session. NULL
 * otherwise, or while they are lent already. Give them back before the sessions are fed a second time. */
float *drafting_borrow_logits(sluice_session *const *sessions, size_t count, uint32_t rows);
void drafting_return_logits(sluice_model *model);
/* Frees them unless they are lent, so that a prompt has all the room. False if nothing was freed. */
bool drafting_free_logits(sluice_model *model);

/* Adds to what sluice_model_draft_stats gives. */
void drafting_count(sluice_model *model, sluice_draft_stats more);

#endif
