/* Chooses tokens from logits, as include/sluice/sampling.h describes. One sampler serves one answer. */
#ifndef RUNTIME_TEXT_SAMPLER_H
#define RUNTIME_TEXT_SAMPLER_H

#include "runtime/kernels/candidates.h"
#include "sluice/sampling.h"

typedef struct sampler sampler;

/* Only ids below `vocabulary` are ever read or chosen: pass the tokenizer's size where the model's
 * embedding has padding rows. Checks the settings, and makes every allocation that sampling needs. */
sampler *sampler_create(const sluice_sampling *settings, uint32_t vocabulary, sluice_error *error);
void sampler_destroy(sampler *self);

/* Makes the prompt's tokens subject to the repetition penalty. */
void sampler_add_prompt(sampler *self, const int32_t *ids, size_t count);

/* From now on only ids whose bit is set may be chosen: bit id % 32 of word id / 32. The words are borrowed,
 * and read anew for each token. NULL allows all. */
void sampler_set_mask(sampler *self, const uint32_t *allowed);

/* Chooses a token, and counts it for the penalties. `logprobs` may be NULL, and is filled only if the
 * settings ask for it. Fails if a logit is NaN or +infinity, or if every token is forbidden. */
bool sampler_next(sampler *self, const float *logits, int32_t *token, sluice_logprobs *logprobs,
                  sluice_error *error);

/* Leaves it as if sampler_next had chosen that token. */
void sampler_skip(sampler *self, int32_t token);

/* The likeliest token of logits that only approximate the model's, and the chance that sampling would choose
 * it if they were exact; roughly, since the mask and the filters are left out. Later tokens are not affected.
 */
float sampler_guess(sampler *self, const float *logits, int32_t *token);

/* The list that is likely to settle the next token; of no runs if only the whole row can. */
candidate_request sampler_wants(const sampler *self);

/* Chooses the very token that sampler_next would, if a list of the row's best logits proves which that is.
 * Otherwise it returns false, and the sampler is as it was. The list is for this sampler's vocabulary, and
 * all its tokens fit. Log-probabilities take its sum, so they differ by rounding. */
bool sampler_next_among(sampler *self, const candidate_list *list, int32_t *token, sluice_logprobs *logprobs);

#endif
