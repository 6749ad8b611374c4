/* One sequence of tokens: its life, what it may be fed, and reusing what it holds. */
#include <stdlib.h>
#include <string.h>

#include "runtime/session/engine.h"

sluice_session *session_open(sluice_model *model, const pipeline *layers, kv_cache *cache,
                             sluice_error *error) {
    sluice_session *session = calloc(1, sizeof *session);
    if (!session)
        return no_memory(error);
    *session = (sluice_session){.model = model, .pipeline = layers, .next = model->sessions};
    model->sessions = session;
    session->ids = malloc(model->budget.context * sizeof *session->ids);
    session->logits = malloc(model->info.vocabulary * sizeof *session->logits);
    memory_demand nothing_yet = new_session_demand(layers);
    if (((session->ids && session->logits) || fail_memory(error)) &&
        kv_sequence_open(&session->kv, cache, error) && memory_make_room(session, nothing_yet, error) &&
        memory_hold(model, nothing_yet, error))
        return session;
    sluice_session_free(session);
    return NULL;
}

sluice_session *sluice_session_new(sluice_model *model, sluice_error *error) {
    return session_open(model, &model->pipeline, &model->cache, error);
}

static void unlink_session(sluice_session *session) {
    sluice_session **link = &session->model->sessions;
    while (*link != session)
        link = &(*link)->next;
    *link = session->next;
}

void session_touch(sluice_session *session) {
    unlink_session(session);
    session->next = session->model->sessions;
    session->model->sessions = session;
}

void sluice_session_free(sluice_session *session) {
    if (!session)
        return;
    follower_free(session);
    unlink_session(session);
    kv_sequence_close(&session->kv);
    free(session->ids);
    free(session->logits);
    free(session);
}

sluice_model *sluice_session_model(const sluice_session *session) {
    return session->model;
}

const int32_t *sluice_session_ids(const sluice_session *session, size_t *count) {
    *count = session_length(session);
    return session->ids;
}

/* ---- Feeding ---- */

static bool check_ids(const sluice_session *session, uint32_t held, const int32_t *ids, size_t count,
                      sluice_error *error) {
    const sluice_model_info *info = &session->model->info;
    if (count == 0 || !ids)
        return fail(error, SLUICE_E_ARGUMENT, "there are no tokens to read; give a prompt");
    if (count > info->context - held)
        return fail(error, SLUICE_E_CONTEXT,
                    "%llu tokens do not fit in a context of %u; shorten the text or raise --ctx",
                    (unsigned long long)held + count, info->context);
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || (uint32_t)ids[i] >= info->vocabulary)
            return fail(error, SLUICE_E_ARGUMENT,
                        "token id %d is not in the model's vocabulary, which ends at %u", ids[i],
                        info->vocabulary - 1);
    return true;
}

static bool check_feed(const sluice_feed *feeds, size_t index, sluice_error *error) {
    const sluice_feed *feed = &feeds[index];
    if (!feed->session)
        return fail(error, SLUICE_E_ARGUMENT, "feed %zu has no session; give it one, or leave it out", index);
    if (feed->session->pipeline != feeds->session->pipeline)
        return fail(error, SLUICE_E_ARGUMENT,
                    "feeds 0 and %zu are for different models or prediction layers; make a call for each",
                    index);
    for (size_t i = 0; i < index; i++)
        if (feeds[i].session == feed->session)
            return fail(error, SLUICE_E_ARGUMENT, "feeds %zu and %zu are for one session; join their tokens",
                        i, index);
    if (feed->rollback > SLUICE_MAX_ROLLBACK)
        return fail(error, SLUICE_E_LIMIT, "a rollback of %u tokens is past the limit of %d", feed->rollback,
                    SLUICE_MAX_ROLLBACK);
    return check_hidden_states(feed, error) &&
           check_ids(feed->session, session_length(feed->session), feed->ids, feed->count, error);
}

static bool check_feeds(const sluice_feed *feeds, size_t count, sluice_error *error) {
    for (size_t i = 0; i < count; i++)
        if (!check_feed(feeds, i, error))
            return false;
    return true;
}

bool sessions_decode(const sluice_feed *feeds, const candidate_request *wanted, size_t count,
                     sluice_error *error) {
    feed_request request = {feeds, count, PHASE_DECODE, .wanted = wanted};
    return check_feeds(feeds, count, error) && (!count || run_feeds(&request, error));
}

bool sluice_sessions_feed(const sluice_feed *feeds, size_t count, sluice_phase phase,
                          const sluice_monitor *monitor, sluice_error *error) {
    if (phase != SLUICE_PHASE_PREFILL && phase != SLUICE_PHASE_DECODE)
        return fail(error, SLUICE_E_ARGUMENT, "there is no phase %d; choose prefill or decode", (int)phase);
    if (!check_feeds(feeds, count, error))
        return false;
    bool is_prompt = phase == SLUICE_PHASE_PREFILL;
    feed_request request = {feeds, count, is_prompt ? PHASE_PREFILL : PHASE_DECODE, is_prompt,
                            .monitor = monitor};
    bool ok = !count || run_feeds(&request, error);
    for (size_t i = 0; is_prompt && i < count; i++)
        feeds[i].session->prompt_length = session_length(feeds[i].session);
    return ok;
}

/* For the calls that state no phase: passes of one token are decoding. */
static bool feed_alone(sluice_feed feed, feed_request request, sluice_error *error) {
    request.feeds = &feed;
    request.count = 1;
    request.phase = feed.count == 1 || feed.session->model->budget.batch == 1 ? PHASE_DECODE : PHASE_PREFILL;
    return !feed.count || run_feeds(&request, error);
}

bool sluice_session_feed(sluice_session *session, const int32_t *ids, size_t count, float *logits,
                         const sluice_monitor *monitor, sluice_error *error) {
    return check_main_session(session, error) &&
           check_ids(session, session_length(session), ids, count, error) &&
           feed_alone((sluice_feed){session, ids, count, .logits = logits},
                      (feed_request){.monitor = monitor}, error);
}

/* ---- Going back ---- */

static void forget_the_end(sluice_session *session) {
    session->stored = (uint32_t)min_u64(session->stored, session->kv.length);
    session->prompt_length = (uint32_t)min_u64(session->prompt_length, session_length(session));
    session_drop_logits(session);
    follower_cut(session);
}

void session_abort(sluice_session *session) {
    kv_abort(&session->kv);
    forget_the_end(session);
}

/* Rollback only saves time, so whatever goes wrong here is left for the next pass to meet and report. */
static void try_rollback(sluice_session *session, uint32_t length) {
    sluice_model *model = session->model;
    sluice_error ignored;
    batch_size size = {session->kv.length - session->kv.rollback_from, session->kv.length};
    memory_demand demand = {.scratch = max_u64(pass_bytes(&model->pipeline, size), model->scratch.held),
                            .cache = session->kv.cache};
    if (!memory_claim(model, demand, 0) || !memory_hold(model, demand, &ignored) ||
        !store_check_file(model->cpu.experts, &ignored))
        return;
    model_fetch_logits(model);
    if (!roll_back(&model->pipeline, &session->kv, length, model->scratch.data, &ignored) ||
        !store_check_file(model->cpu.experts, &ignored))
        kv_abort(&session->kv);
}

/* Goes back to `length`, or to the nearest point before it that can be reached. */
static void rewind_to(sluice_session *session, uint32_t length) {
    if (length >= session_length(session))
        return;
    session_drop_logits(session);
    session->lost = session->pass_end = session->mark_count = 0;
    if (kv_can_roll_back(&session->kv, length))
        try_rollback(session, length);
    kv_truncate(&session->kv, length);
    forget_the_end(session);
}

void sluice_session_clear(sluice_session *session) {
    rewind_to(session, 0);
}

bool sluice_session_truncate(sluice_session *session, size_t count, sluice_error *error) {
    if (count > session_length(session))
        return fail(error, SLUICE_E_ARGUMENT, "the session holds %u tokens, so it cannot keep %zu",
                    session_length(session), count);
    uint32_t prompt_length = session->prompt_length;
    bool keeps_logits = session->has_logits && count == session_length(session);
    rewind_to(session, (uint32_t)count);
    uint32_t kept = session_length(session);
    bool ok = feed_alone((sluice_feed){session, session->ids + kept, .count = count - kept},
                         (feed_request){.is_prompt = true}, error);
    session->prompt_length = (uint32_t)min_u64(prompt_length, session_length(session));
    session->has_logits = keeps_logits;
    return ok;
}

/* ---- Reusing a prefix ---- */

uint32_t session_common_prefix(const sluice_session *session, const int32_t *ids, size_t count) {
    uint32_t common = 0;
    while (common < session_length(session) && common < count && session->ids[common] == ids[common])
        common++;
    /* Logits come only from computing a token, unless they are those that the session has. */
    bool has_them = common == session_length(session) && session->has_logits;
    return common && common == count && !has_them ? common - 1 : common;
}

/* Prompts that part where the session could not go back to, as after a system prompt, are likely to part
 * there again. So a pass ends just before that place and takes a checkpoint. Returns 0 if that would save
 * little. */
static uint32_t checkpoint_for_opening(const sluice_session *session, uint32_t opening) {
    uint32_t length = (uint32_t)saturating_sub(opening, REWRITTEN_TOKENS);
    uint64_t bytes = kv_checkpoint_bytes(session->kv.cache->layout);
    uint32_t nearest = session->kv.length;
    for (uint32_t i = 0; i < session->mark_count && session->marks[i] <= opening; i++)
        nearest = session->marks[i];
    bool is_worth_a_pass =
        length >= nearest + KV_PAGE && memory_can_spare(session->model, (memory_demand){0}, bytes);
    return is_worth_a_pass ? length : 0;
}

static bool rewind_for(sluice_session *session, const int32_t *ids, size_t count,
                       const sluice_monitor *monitor, sluice_error *error) {
    if (!check_main_session(session, error) || !check_ids(session, 0, ids, count, error))
        return false;
    if (count == session_length(session) && !session_fetch_logits(session))
        session_drop_logits(session);
    uint32_t common = session_common_prefix(session, ids, count);
    uint32_t opening = (uint32_t)max_u64(min_u64(common, session->prompt_length), session->known_opening);
    session->known_opening = 0;
    rewind_to(session, common);
    session->prompt_end = (uint32_t)count;
    session_pin_turns(session, ids, (uint32_t)count);
    if (!prompt_cache_restore(session, ids, (uint32_t)count, monitor, error))
        return false;
    session_mark_messages(session, ids, (uint32_t)count);
    session->pass_end = checkpoint_for_opening(session, opening);
    return true;
}

bool sluice_session_rewind(sluice_session *session, const int32_t *ids, size_t count, sluice_error *error) {
    return rewind_for(session, ids, count, NULL, error);
}

bool sluice_session_prefill(sluice_session *session, const int32_t *ids, size_t count, size_t *reused,
                            const sluice_monitor *monitor, sluice_error *error) {
    if (!rewind_for(session, ids, count, monitor, error))
        return false;
    uint32_t kept = session_length(session);
    if (reused)
        *reused = session->kv.length;
    feed_request request = {.is_prompt = true, .monitor = monitor};
    bool ok = feed_alone((sluice_feed){session, ids + kept, .count = count - kept}, request, error);
    session->prompt_length = session_length(session);
    return ok;
}

void session_share_prefix(sluice_session *to, sluice_session *from, uint32_t length) {
    kv_fork(&to->kv, &from->kv, length);
    to->lost = length == session_length(from) ? from->lost : 0;
    memcpy(to->ids, from->ids, session_length(to) * sizeof *to->ids);
    to->prompt_length = (uint32_t)min_u64(from->prompt_length, session_length(to));
    to->stored = (uint32_t)min_u64(from->stored, to->kv.length);
    to->routing = from->routing;
    session_drop_logits(to);
    to->has_logits =
        from->has_logits && session_length(to) == session_length(from) && session_fetch_logits(from);
    if (to->has_logits)
        memcpy(to->logits, from->logits, to->model->info.vocabulary * sizeof *to->logits);
    follower_share(to, from);
}

sluice_session *sluice_session_fork(sluice_session *session, sluice_error *error) {
    if (!session_settle_logits(session, error))
        return NULL;
    session->in_use = true;
    sluice_session *fork = session_open(session->model, session->pipeline, session->kv.cache, error);
    session->in_use = false;
    if (fork)
        session_share_prefix(fork, session, session_length(session));
    return fork;
}
