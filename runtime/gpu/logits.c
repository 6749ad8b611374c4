/* What the host gets of a graph's logits: lists of the best where a sequence asks for them, and otherwise
 * whole rows. */
#include <math.h>
#include <string.h>

#include "runtime/gpu/state.h"

/* One step lists every row, as far down as any sequence asks. */
static candidate_request request_of(const batch *tokens) {
    candidate_request all = {0};
    for (const batch_sequence *s = tokens->sequences; s < tokens->sequences + tokens->count; s++)
        if (s->wanted.runs > all.runs)
            all = s->wanted;
    return all;
}

static bool is_listed(const batch_sequence *s, candidate_request all) {
    return s->wanted.runs && s->wanted.choices == all.choices;
}

static deferred_logits rows_of(const graph *run, const batch_sequence *s) {
    const candidates_step *step = &run->candidates.candidates;
    size_t first = s->first_row + s->rows - s->logit_rows;
    return (deferred_logits){s->logit_rows, step->logits + first * step->vocab, step->lists + first};
}

static uint64_t bytes_of(const gpu_tier *gpu, deferred_logits logits) {
    return (uint64_t)logits.rows * gpu->desc->vocab * sizeof(float);
}

/* Each row has its own place in the page-locked buffer, as its list has. */
static float *staged(const gpu_tier *gpu, deferred_logits logits) {
    return gpu->shared.logits + (size_t)(logits.lists - gpu->shared.lists) * gpu->desc->vocab;
}

static void queue_download(const gpu_tier *gpu, deferred_logits logits) {
    queue_copy(gpu, staged(gpu, logits), logits.on_device, bytes_of(gpu, logits));
}

void logits_queue(gpu_tier *gpu, const graph *run, const batch *tokens) {
    gpu_step step = run->candidates;
    step.candidates.wanted = request_of(tokens);
    for (const batch_sequence *s = tokens->sequences; s < tokens->sequences + tokens->count; s++)
        if (!is_listed(s, step.candidates.wanted))
            queue_download(gpu, rows_of(run, s));
    if (!step.candidates.wanted.runs)
        return;
    for (uint32_t row = 0; row < tokens->rows; row++)
        gpu->shared.lists[row].count = 0; /* so that an old list is never taken for a new one */
    gpu->api->run(first_device(gpu), &step);
}

/* A device that has gone wrong must not steer the sampler out of bounds. */
static bool is_usable(const candidate_list *list, uint32_t choices) {
    if (!list->count || list->count > MAX_CANDIDATES || !isfinite(list->sum))
        return false;
    int32_t previous = -1;
    for (const token_logit *token = list->tokens; token < list->tokens + list->count; previous = token++->id)
        if (token->id <= previous || !(token->logit >= list->floor))
            return false;
    return (uint32_t)previous < choices;
}

static bool can_defer(deferred_logits logits, uint32_t choices) {
    for (uint32_t row = 0; row < logits.rows; row++)
        if (!is_usable(&logits.lists[row], choices))
            return false;
    return true;
}

/* Logits that are not finite have no usable list, so they reach the host, which checks every row it gets. */
bool logits_deliver(gpu_tier *gpu, const graph *run, const batch *tokens, sluice_error *error) {
    candidate_request all = request_of(tokens);
    for (const batch_sequence *s = tokens->sequences; s < tokens->sequences + tokens->count; s++) {
        deferred_logits logits = rows_of(run, s);
        if (!is_listed(s, all))
            memcpy(s->logits, staged(gpu, logits), bytes_of(gpu, logits));
        else if (can_defer(logits, all.choices))
            *s->deferred = logits;
        else if (!gpu_fetch_logits(gpu, logits, s->logits, error))
            return false;
    }
    return true;
}

bool gpu_fetch_logits(gpu_tier *gpu, deferred_logits logits, float *to, sluice_error *error) {
    queue_download(gpu, logits);
    if (!finish_queue(gpu, first_device(gpu), QUEUE_COMPUTE, error))
        return false;
    memcpy(to, staged(gpu, logits), bytes_of(gpu, logits));
    return true;
}
