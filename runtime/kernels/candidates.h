/* The best logits of a row, which a GPU sends in place of the whole row. */
#ifndef RUNTIME_KERNELS_CANDIDATES_H
#define RUNTIME_KERNELS_CANDIDATES_H

#include <stdint.h>

/* Ids come in runs of LOGIT_RUN, and a run's best logit says whether the rest need a look. */
enum { LOGIT_RUN = 256, MAX_CANDIDATES = 1024 };

typedef struct {
    float logit;
    int32_t id;
} token_logit;

typedef struct {
    uint32_t choices; /* ids from this one on are padding */
    uint32_t runs;    /* the floor is the best logit of the run with this rank; 0 asks for no list */
} candidate_request;

/* Every choice whose logit reaches the floor. That is -infinity if all the choices fit. */
typedef struct {
    uint32_t count; /* above MAX_CANDIDATES if they do not fit, and the list is then of no use */
    float floor;
    float sum;                          /* of exp(logit - the best) over all the choices */
    token_logit tokens[MAX_CANDIDATES]; /* by rising id */
} candidate_list;

#endif
