/* A session's logits, which may still be on the GPU. */
#include <string.h>

#include "runtime/session/engine.h"

void sluice_session_defer_logits(sluice_session *session, bool defer) {
    session->defers_logits = defer;
}

const candidate_list *session_candidates(const sluice_session *session, size_t length) {
    size_t later = session_length(session) - length;
    if (!session->model->gpu || later >= session->deferred.rows)
        return NULL;
    return &session->deferred.lists[session->deferred.rows - 1 - later];
}

/* After a failure the rows stay deferred, so that whoever needs them learns of it too. */
bool session_fetch_logits(sluice_session *session) {
    sluice_model *model = session->model;
    size_t rows = session->deferred.rows, vocabulary = model->info.vocabulary;
    if (!rows)
        return true;
    if (!model->gpu || !gpu_fetch_logits(model->gpu, session->deferred, session->deferred_to, NULL))
        return false;
    if (session->deferred_to != session->logits)
        memcpy(session->logits, session->deferred_to + (rows - 1) * vocabulary, vocabulary * sizeof(float));
    session->deferred.rows = 0;
    return true;
}

void session_keep_last_logits(sluice_session *session) {
    deferred_logits all = session->deferred;
    if (!all.rows)
        return;
    size_t last = all.rows - 1;
    session->deferred =
        (deferred_logits){1, all.on_device + last * session->model->info.vocabulary, all.lists + last};
    session->deferred_to = session->logits;
}

void session_restore_logits(sluice_session *session, const float *row) {
    memcpy(session->logits, row, session->model->info.vocabulary * sizeof *row);
    session->has_logits = true;
}

void session_drop_logits(sluice_session *session) {
    session->has_logits = false;
    session->deferred.rows = 0;
}

void model_fetch_logits(sluice_model *model) {
    for (sluice_session *session = model->sessions; session; session = session->next)
        session_fetch_logits(session);
}

bool session_settle_logits(sluice_session *session, sluice_error *error) {
    if (session_fetch_logits(session))
        return true;
    uint32_t prompt_length = session->prompt_length;
    bool ok = sluice_session_prefill(session, session->ids, session_length(session), NULL, NULL, error);
    session->prompt_length = (uint32_t)min_u64(prompt_length, session_length(session));
    return ok;
}

/* The session is const to the caller, for whom it has had these logits all along. */
const float *sluice_session_logits(const sluice_session *session) {
    sluice_error ignored;
    bool has_them = session->has_logits && session_settle_logits((sluice_session *)session, &ignored);
    return has_them ? session->logits : NULL;
}
