/* For bench --draft: what a pass with drafts costs, and how often they must be right to pay for it. */
#ifndef TOOLS_DRAFT_COSTS_H
#define TOOLS_DRAFT_COSTS_H

#include "sluice/runtime.h"
#include "tools/cli.h"

enum { DRAFT_SIZES = 7, LONGEST_TIMED_DRAFT = 15 };

/* Mean seconds. */
typedef struct {
    double passes[DRAFT_SIZES]; /* the first has no drafts; 0 if nothing was timed */
    double guess;               /* a run of the prediction layer; 0 if the model is open without one */
} draft_costs;

/* After `depth` random tokens, takes turns at passes of each size until it has run at least `passes`. Every
 * draft is rejected, so the context needs room for `depth`, the passes and one draft. */
bool time_drafts(sluice_model *model, uint32_t depth, uint32_t passes, uint64_t seed, draft_costs *costs,
                 sluice_error *error);
uint64_t time_drafts_context(uint32_t depth, uint32_t passes);

void print_draft_costs(const draft_costs *costs);
/* JSON's null if nothing was timed. */
json_t *draft_costs_to_json(const draft_costs *costs);

#endif
