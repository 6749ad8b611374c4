/* Decoding that leaves whole rows of logits on a GPU until they are needed. */
#ifndef RUNTIME_SESSION_LOGITS_H
#define RUNTIME_SESSION_LOGITS_H

#include "runtime/kernels/candidates.h"
#include "sluice/runtime.h"

/* As sluice_sessions_feed for decoding, with a request for each feed. One that asks for lists may get them in
 * place of its logits. Its `logits` buffer must then last until session_keep_last_logits, or until the
 * session is cut or fed again. */
bool sessions_decode(const sluice_feed *feeds, const candidate_request *wanted, size_t count,
                     sluice_error *error);

/* The best logits after the first `length` tokens, or NULL. Valid until the model is used again. */
const candidate_list *session_candidates(const sluice_session *session, size_t length);

/* Brings any rows that a GPU still holds to where the feed would have put them. False if it was lost. */
bool session_fetch_logits(sluice_session *session);

/* For a session that was just cut: the row of an earlier feed that followed what is now its last token. */
void session_restore_logits(sluice_session *session, const float *row);

/* Gives up the feed's `logits` buffer, and all rows but the last. */
void session_keep_last_logits(sluice_session *session);

#endif
