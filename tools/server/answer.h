/* Writing a job's events as OpenAI's replies: one JSON document, or server-sent events that add up to the
 * same. */
#ifndef TOOLS_SERVER_ANSWER_H
#define TOOLS_SERVER_ANSWER_H

#include "tools/server/request.h"

typedef struct answer answer;

/* Borrows both. */
answer *answer_new(const server *owner, const completion_request *request, sluice_error *error);
void answer_free(answer *reply);

/* Appends to `out` what is ready to be sent, which without streaming is nothing. Running out of memory marks
 * `out` as failed. */
void answer_add(answer *reply, const reply_event *event, byte_buffer *out);
/* After the last event. It stops once `out` has `enough` bytes, and is called until it returns true. */
bool answer_finish(answer *reply, const sluice_outcome *usage, sluice_draft_stats drafts, size_t enough,
                   byte_buffer *out);

unsigned api_error_status(const api_error *error);
void api_error_write(const api_error *error, byte_buffer *out);

#endif
