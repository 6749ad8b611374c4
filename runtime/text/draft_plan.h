/* Chooses how many of each generation's guesses a pass checks, for the most tokens in its time. */
#ifndef RUNTIME_TEXT_DRAFT_PLAN_H
#define RUNTIME_TEXT_DRAFT_PLAN_H

#include "runtime/session/drafting.h"

typedef struct {
    uint32_t count;
    float chances[SLUICE_MAX_ROLLBACK]; /* that each guess is right, if those before it are */
    uint32_t least;                     /* how many to check whether they pay or not, if there is room */
    uint32_t chosen;
} draft_offer;

typedef struct {
    const pass_costs *costs;
    uint32_t rows;      /* that the pass has without these drafts; 1 to MAX_COSTED_ROWS */
    uint32_t row_limit; /* at most MAX_COSTED_ROWS */
    double overhead;    /* what making the guesses costs, in passes of one row */
} draft_setting;

/* Fills `chosen` in each offer. Returns the tokens that it expects in the time of a pass of one row. */
double plan_drafts(draft_offer *offers, size_t count, draft_setting setting);

#endif
