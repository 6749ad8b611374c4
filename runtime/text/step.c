/* One decode pass for many generations.
 *
 * A generation feeds its last token and its drafts, and samples from their logits row by row for as long as
 * each sampled token is the next draft. The sampler therefore sees exactly the rows that it would see without
 * drafts, and only the session has to go back. */
#include "base/os.h"
#include "runtime/text/draft.h"

enum { NO_DRAFT = -1 };

static bool check_list(sluice_generation *const *generations, size_t count, sluice_error *error) {
    const sluice_model *model = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!generations[i])
            return fail(error, SLUICE_E_ARGUMENT, "generation %zu is NULL; leave it out of the list", i);
        if (sluice_generation_is_done(generations[i]))
            continue;
        const sluice_session *session = generations[i]->session;
        if (model && sluice_session_model(session) != model)
            return fail(error, SLUICE_E_ARGUMENT, "generation %zu is on another model; step it separately",
                        i);
        model = sluice_session_model(session);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (generations[earlier]->session == session && !sluice_generation_is_done(generations[earlier]))
                return fail(error, SLUICE_E_ARGUMENT,
                            "generations %zu and %zu share a session; give each its own, or fork it", earlier,
                            i);
    }
    return true;
}

/* The session holds every id but the last one sampled. Before the first, it has the prompt's logits. */
static bool check_session(sluice_generation *self) {
    bool is_new = generation_reply_length(self) == 0;
    size_t held;
    const int32_t *ids = sluice_session_ids(self->session, &held);
    if (held == (is_new ? self->given_length : self->length - 1) &&
        memcmp(ids, self->ids, held * sizeof *ids) == 0 && (!is_new || sluice_session_logits(self->session)))
        return true;
    return fail(&self->failure, SLUICE_E_ARGUMENT,
                "the session was changed during a generation; end the generation before using it again");
}

/* Leaves the drafts after the generation's ids. */
static bool ask_for_drafts(sluice_generation *self, size_t *count) {
    size_t capacity = generation_draft_room(self, self->max_drafts);
    int32_t *drafts = self->ids + self->length;
    *count = capacity ? self->draft(self->draft_context, self->ids, self->length, drafts, capacity) : 0;
    if (*count > capacity)
        return fail(&self->failure, SLUICE_E_ARGUMENT, "the draft hook gave %zu tokens, but had room for %zu",
                    *count, capacity);
    for (size_t i = 0; i < *count; i++)
        if ((uint32_t)drafts[i] >= self->vocabulary)
            return fail(&self->failure, SLUICE_E_ARGUMENT,
                        "the draft hook gave token %d; this model's ids are 0 to %u", drafts[i],
                        self->vocabulary - 1);
    *count = generation_allowed_drafts(self, (uint32_t)*count);
    return true;
}

static void join_pass(decode_pass *pass, sluice_generation *self) {
    size_t drafts;
    if (!ask_for_drafts(self, &drafts))
        return;
    pass->model = sluice_session_model(self->session);
    pass->generations[pass->count] = self;
    pass->wanted[pass->count] = sampler_wants(self->sampler);
    pass->feeds[pass->count++] = (sluice_feed){.session = self->session,
                                               .ids = self->ids + self->length - 1,
                                               .count = 1 + drafts,
                                               .logits = drafts ? self->draft_logits : NULL,
                                               .rollback = (uint32_t)drafts};
}

static size_t tokens_held(const sluice_generation *self) {
    size_t held;
    sluice_session_ids(self->session, &held);
    return held;
}

static void count_pass(sluice_generation *self, size_t drafted, size_t accepted) {
    self->draft_stats.passes++;
    self->draft_stats.drafted += drafted;
    self->draft_stats.accepted += accepted;
    drafting_count(sluice_session_model(self->session), (sluice_draft_stats){1, drafted, accepted});
}

/* A reply that has ended leaves the logits that it would without drafts, so that a prompt can go on from
 * them. Returns the seconds that it took. */
static double drop_drafts(sluice_generation *self, const sluice_feed *feed, size_t accepted, size_t kept) {
    double start = os_seconds();
    bool has_rejected = accepted + 1 < feed->count;
    bool restores =
        has_rejected && self->finished && tokens_held(self) > kept && session_fetch_logits(self->session);
    session_keep_last_logits(self->session);
    sluice_error problem;
    if (has_rejected && !sluice_session_truncate(self->session, kept, &problem)) {
        if (!self->failure.status)
            self->failure = problem;
    } else if (restores) {
        session_restore_logits(self->session, feed->logits + accepted * self->vocabulary);
    }
    return os_seconds() - start;
}

/* Samples from the rows of a feed, and takes the drafts that were not used out of the session. Returns the
 * seconds that taking them out took. */
static double accept_tokens(sluice_generation *self, const sluice_feed *feed) {
    size_t first = self->length, last = first + feed->count - 1, kept;
    bool draft_was_right;
    do {
        kept = self->length;
        int32_t draft = kept < last ? self->ids[kept] : NO_DRAFT;
        const float *logits = feed->logits ? feed->logits + (kept - first) * self->vocabulary : NULL;
        draft_was_right = generation_add_token(self, logits) && self->ids[kept] == draft;
    } while (draft_was_right && !self->finished && tokens_held(self) > kept);
    count_pass(self, feed->count - 1, kept - first);
    return drop_drafts(self, feed, kept - first, kept);
}

/* A failed pass does not say which generation caused it, and may have cut any of its sessions back. So each
 * computes what its session lacks, alone and without drafts, and only one that fails then is at fault. */
static void step_alone(sluice_generation *self) {
    count_pass(self, 0, 0);
    sluice_error problem;
    if (sluice_session_prefill(self->session, self->ids, self->length, NULL, NULL, &problem))
        generation_add_token(self, NULL);
    else
        self->failure = problem;
}

/* Sampling and callbacks take the same time with drafts as without, so they are no part of a pass's cost. */
static bool decode_and_accept(decode_pass *pass, sluice_error *error) {
    double start = os_seconds();
    if (!sessions_decode(pass->feeds, pass->wanted, pass->count, error)) {
        /* An earlier part of a split pass may have left rows on a GPU, bound for buffers that now go back. */
        for (size_t i = 0; i < pass->count; i++)
            session_keep_last_logits(pass->feeds[i].session);
        return false;
    }
    double seconds = os_seconds() - start;
    for (size_t i = 0; i < pass->count; i++)
        seconds += accept_tokens(pass->generations[i], &pass->feeds[i]);
    drafting_time_pass(pass->model, pass_rows(pass), seconds);
    return true;
}

static void run_pass(decode_pass *pass) {
    double start = os_seconds();
    sluice_error problem;
    bool has_borrowed = add_drafts(pass), ok = !pass->count || decode_and_accept(pass, &problem);
    if (has_borrowed)
        drafting_return_logits(pass->model);
    if (!ok && pass_rows(pass) == 1)
        pass->generations[0]->failure = problem;
    else
        for (size_t i = 0; !ok && i < pass->count; i++)
            step_alone(pass->generations[i]);
    double seconds = os_seconds() - start;
    for (size_t i = 0; i < pass->count; i++)
        pass->generations[i]->outcome.decode_seconds += seconds;
    pass->count = 0;
}

bool sluice_generations_step(sluice_generation *const *generations, size_t count, sluice_error *error) {
    if (!check_list(generations, count, error))
        return false;
    decode_pass pass;
    pass.count = 0;
    for (size_t i = 0; i < count; i++) {
        sluice_generation *self = generations[i];
        if (sluice_generation_is_done(self) || !check_session(self))
            continue;
        double start = os_seconds();
        if (generation_reply_length(self) == 0)
            generation_add_first_tokens(self);
        else
            join_pass(&pass, self);
        self->outcome.decode_seconds += os_seconds() - start;
        if (pass.count == MAX_PASS_GENERATIONS)
            run_pass(&pass);
    }
    if (pass.count)
        run_pass(&pass);
    return true;
}
