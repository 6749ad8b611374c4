/* The drafts that a model makes for the generations of a pass. */
#ifndef RUNTIME_TEXT_DRAFT_H
#define RUNTIME_TEXT_DRAFT_H

#include "runtime/text/draft_plan.h"
#include "runtime/text/generation.h"

/* Adds them to the feeds of the generations that have no draft hook. True if it added any: their logits are
 * borrowed, until drafting_return_logits. A generation whose prediction layer fails under SLUICE_DRAFT_MTP
 * leaves the pass. */
bool add_drafts(decode_pass *pass);

/* Improves planned offers, one for each generation, with the prediction layer's guesses, and plans again.
 * `rate_without` is what the first plan expects. */
void offer_predictions(decode_pass *pass, draft_offer *offers, draft_setting setting, double rate_without);

#endif
