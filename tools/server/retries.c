/* Carrying on with a reply whose client gave up, when the same request comes again.
 *
 * The retry takes the reply so far as given, with its seed, and so writes what the first attempt would have.
 * A seed that the server drew is passed on only if no client has seen the text: whoever stops a stream and
 * asks again wants another answer. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "tools/server/worker.h"

/* Of all attempts together, which makes them one of the program's small buffers. */
enum { MAX_ATTEMPT_TOKENS = 1 << 16 };
/* Clients retry within a minute or so. Whoever asks later wants a reply of their own. */
#define ATTEMPT_SECONDS 300

/* A body can give another prompt later, since a template may print the date. */
uint64_t retries_key(const choice *reply) {
    return hash_seeded(reply->prompt->ids, reply->prompt->count * sizeof *reply->prompt->ids,
                       reply->request->fingerprint + reply->index);
}

/* Tokens that are taken as given have no log-probabilities. */
static bool can_resume(const lane *self) {
    const job_request *request = self->reply->request;
    return !request->sampling.logprobs && !request->scores_prompt;
}

static bool samples_alike(const lane *self, uint64_t seed) {
    return self->seed == seed || self->reply->request->sampling.temperature == 0;
}

/* ---- Keeping ---- */

static void forget(worker *self, size_t index) {
    free(self->attempts[index].ids);
    self->attempt_count--;
    for (size_t i = index; i < self->attempt_count; i++)
        self->attempts[i] = self->attempts[i + 1];
    self->attempts[self->attempt_count] = (attempt){0};
}

static size_t tokens_kept(const worker *self) {
    size_t count = 0;
    for (size_t i = 0; i < self->attempt_count; i++)
        count += self->attempts[i].count;
    return count;
}

void retries_keep(worker *self, const lane *left) {
    size_t count;
    const int32_t *reply = lane_reply_so_far(left, &count);
    bool may_have_ended = left->generation && sluice_generation_is_done(left->generation) && count;
    count = min_u64(count - may_have_ended, MAX_ATTEMPT_TOKENS);
    int32_t *ids = count && can_resume(left) ? malloc(count * sizeof *ids) : NULL;
    if (!ids)
        return;
    while (self->attempt_count == MAX_ATTEMPTS || tokens_kept(self) + count > MAX_ATTEMPT_TOKENS)
        forget(self, 0);
    self->attempts[self->attempt_count++] = (attempt){
        left->key,   left->seed, memcpy(ids, reply, count * sizeof *ids), count, lane_writing_seconds(left),
        os_seconds()};
}

void retries_forget_all(worker *self) {
    while (self->attempt_count)
        forget(self, 0);
}

/* ---- Picking up ---- */

/* As much of it as there is memory for. */
static bool give(const worker *self, lane *retry, const int32_t *reply, size_t count) {
    while (count > retry->given_count &&
           !room_could_spare(self, retry,
                             (count - retry->given_count) * (BYTES_PER_GIVEN_TOKEN + sizeof *reply)))
        count /= 2;
    return count > retry->given_count && lane_give(retry, reply, count, NULL);
}

/* Each serves once, so that requests that only look alike get replies of their own. */
static void take_attempt(worker *self, lane *retry) {
    bool is_unseen = !retry->reply->request->stream;
    for (size_t i = self->attempt_count; i-- > 0;) {
        const attempt *earlier = &self->attempts[i];
        if (earlier->key == retry->key && (is_unseen || samples_alike(retry, earlier->seed)) &&
            give(self, retry, earlier->ids, earlier->count)) {
            retry->seed = earlier->seed;
            retry->earlier_seconds = earlier->seconds;
            forget(self, i);
            return;
        }
    }
}

/* A proxy may keep the first attempt open after its own client has given up. */
static void copy_running(const worker *self, lane *retry) {
    for (size_t i = 0; i < self->started_count; i++) {
        const lane *other = self->started[i];
        size_t count;
        const int32_t *reply = lane_reply_so_far(other, &count);
        if (other->key == retry->key && samples_alike(retry, other->seed) && give(self, retry, reply, count))
            retry->earlier_seconds = lane_writing_seconds(other);
    }
}

void retries_pick_up(worker *self) {
    while (self->attempt_count && os_seconds() - self->attempts->left_at > ATTEMPT_SECONDS)
        forget(self, 0);
    for (task *work = self->tasks; work; work = work->next) {
        bool may_pick_up = !work->has_started && can_resume(work->lanes) && task_is_wanted(work);
        for (lane *one = work->lanes; may_pick_up && one < work->lanes + work->lane_count; one++) {
            if (!one->given)
                take_attempt(self, one);
            copy_running(self, one);
        }
    }
}
