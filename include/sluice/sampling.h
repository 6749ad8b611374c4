/* How the next token is chosen from a model's logits.
 *
 * The steps run in this order: token mask, logit bias, penalties, temperature, top-k, top-p, min-p, and a
 * draw. Each filter sees the probabilities of the tokens that the one before it kept, as in transformers. Of
 * tokens with equal logits, the one with the lower id ranks first. */
#ifndef SLUICE_SAMPLING_H
#define SLUICE_SAMPLING_H

#include "sluice/common.h"

#define SLUICE_MAX_TOP_LOGPROBS 20

typedef struct {
    int32_t token;
    float bias; /* added to the logit; -INFINITY forbids the token */
} sluice_logit_bias;

/* A zeroed struct is valid, and means greedy decoding with no penalties. */
typedef struct {
    float temperature; /* 0 always takes the most likely token */
    uint32_t top_k;    /* keeps the k most likely tokens; 0 keeps all */
    float top_p;       /* keeps the fewest tokens whose probabilities reach this sum; 0 and 1 keep all */
    float min_p;       /* drops tokens less likely than this fraction of the best; 0 keeps all */

    /* For each token of the prompt or the answer: divides its logit if positive, and multiplies it if
     * negative, as transformers does. 0 and 1 change nothing. */
    float repetition_penalty;
    /* For each token of the answer: taken from its logit once, and once per use, as OpenAI's API does. */
    float presence_penalty, frequency_penalty;

    const sluice_logit_bias *biases; /* copied when sampling starts */
    size_t bias_count;

    uint64_t seed; /* the same seed and logits give the same tokens; 0 is a seed like any other */

    bool logprobs;         /* report the log-probability of each chosen token... */
    uint32_t top_logprobs; /* ...and of this many most likely ones, up to SLUICE_MAX_TOP_LOGPROBS */
} sluice_sampling;

typedef struct {
    int32_t token;
    float logprob;
} sluice_token_logprob;

/* Natural logarithms of the model's own probabilities, before mask, bias, penalties and temperature. */
typedef struct {
    float chosen;
    uint32_t top_count;
    sluice_token_logprob top[SLUICE_MAX_TOP_LOGPROBS]; /* most likely first */
} sluice_logprobs;

#ifdef __cplusplus
extern "C" {
#endif

/* Fails with SLUICE_E_ARGUMENT, naming the setting, if one is out of range for a vocabulary of this size. */
SLUICE_API bool sluice_sampling_check(const sluice_sampling *sampling, uint32_t vocabulary,
                                      sluice_error *error);

/* What sampling would report had it chosen `token` from these logits, with the `top_count` likeliest. It
 * takes 28 bytes for each id while it runs. */
SLUICE_API bool sluice_logprobs_of(const float *logits, uint32_t vocabulary, int32_t token,
                                   uint32_t top_count, sluice_logprobs *logprobs, sluice_error *error);

#ifdef __cplusplus
}
#endif

#endif
