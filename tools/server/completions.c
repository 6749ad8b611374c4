/* A completion as its connection's thread sees it: parse, queue, and pass on what the model writes. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "tools/server/http.h"
#include "tools/server/ledger.h"

/* How soon a client that has left is noticed. */
#define WATCH_NS ((uint64_t)25 * 1000 * 1000)
/* Below the shortest --timeout, so that a quiet stream never counts as an idle connection. */
#define KEEP_ALIVE_SECONDS 1.0

/* The events and the text that may be on their way, in buffers that double; and a choice with its lane. */
#define JOB_BYTES (8 * MAX_BACKLOG)
#define CHOICE_BYTES (4 * KIB)

/* Enough for the usual request to be parsed at the first try. */
#define LEAST_PARSING_BYTES (2 * JOB_BYTES)
enum { PARSING_BYTES_PER_BODY_BYTE = 24 };

struct completion {
    completion_request request;
    job work;
    answer *reply;
    uint64_t charged; /* to the ledger */
    event_reader reader;
    byte_buffer unsent;
    size_t sent; /* from the start of `unsent` */
    bool work_done, all_written;
    bool doubts_client; /* it may have left, which only sending it something can show */
};

/* ---- Parsing ---- */

static void completion_clear(completion *self) {
    for (uint32_t i = 0; self->work.choices && i < self->request.job.choices; i++)
        choice_close(&self->work.choices[i]);
    free(self->work.choices);
    answer_free(self->reply);
    request_free(&self->request);
    buffer_free(&self->reader.events);
    buffer_free(&self->unsent);
    *self = (completion){.charged = self->charged};
}

static bool open_choices(const server *owner, completion *self, allowance *memory, sluice_error *error) {
    const job_request *asked = self->work.request = &self->request.job;
    sluice_chat chat = request_chat(&self->request);
    self->work.choices = calloc(asked->choices, sizeof *self->work.choices);
    bool ok = self->work.choices || fail_memory(error);
    for (uint32_t i = 0; ok && i < asked->choices; i++) {
        self->work.choices[i] = (choice){asked, i, .events = &self->work.written};
        sluice_text_limit_memory(owner->text, allowance_left(memory));
        ok = choice_open(&self->work.choices[i], owner->text, chat.messages ? &chat : NULL, error) &&
             allowance_take(memory, CHOICE_BYTES + self->request.tools_bytes, error);
    }
    return ok && (self->reply = answer_new(owner, &self->request, error));
}

/* Leaves in `memory` what the job keeps. */
static bool parse_within(exchange *call, allowance *memory) {
    completion *self = call->completion;
    sluice_error *error = &call->error.cause;
    completion_clear(self);
    call->error = (api_error){0};
    bool ok = allowance_take(memory, JOB_BYTES, error) &&
              request_parse(call->owner, call->dialect, buffer_text(&call->body), call->body.size, memory,
                            &self->request, &call->error) &&
              (!call->dialect->writer || open_choices(call->owner, self, memory, error));
    request_drop_chat(&self->request, memory);
    self->request.job.fingerprint = hash_bytes(buffer_text(&call->body), call->body.size);
    return ok;
}

static bool refuse_for_memory(exchange *call) {
    server_counters now = queue_counters(call->owner->queue);
    if (os_interrupted()) {
        call->error = (api_error){0};
        return fail_shutting_down(&call->error.cause);
    }
    if (request_blame_length(call->owner, &call->completion->request, &call->error))
        return false;
    call->error = (api_error){0};
    if (now.waiting + now.running + now.kept_bytes > 0 || http_has_other_bodies(call))
        return refuse(&call->error, MHD_HTTP_TOO_MANY_REQUESTS, "queue_full",
                      "other requests hold the memory that this one needs; try again shortly");
    return refuse(
        &call->error, 413, "request_too_large",
        "the request needs more memory than is left; start the server with a larger --ram or --max-body");
}

/* Tries again in more memory for as long as it runs short and there is more. */
static bool parse(exchange *call) {
    memory_ledger *ledger = call->owner->ledger;
    completion *self = call->completion;
    uint64_t wanted = LEAST_PARSING_BYTES + PARSING_BYTES_PER_BODY_BYTE * call->body.size;
    for (uint64_t more; (more = ledger_take(ledger, max_u64(LEAST_PARSING_BYTES, self->charged / 8), wanted));
         wanted = self->charged) {
        self->charged += more;
        allowance memory = {.limit = self->charged};
        bool ok = parse_within(call, &memory);
        if (self->charged > MIB)
            os_heap_trim();
        if (ok) {
            ledger_give(ledger, allowance_left(&memory));
            self->charged = memory.used;
        }
        if (ok || call->error.cause.status != SLUICE_E_MEMORY)
            return ok;
    }
    return refuse_for_memory(call);
}

static bool prepare(exchange *call) {
    call->completion = calloc(1, sizeof *call->completion);
    if (!call->completion)
        return fail_memory(&call->error.cause);
    os_mutex_lock(call->parsing);
    bool ok = parse(call);
    if (!ok)
        completion_release(call);
    http_drop_body(call);
    os_mutex_unlock(call->parsing);
    return ok;
}

/* ---- Replying ---- */

static void add_keep_alive(completion *self) {
    answer_keep_alive(self->reply, self->work.prefill_done, self->work.prefill_total, &self->unsent);
}

/* Waits a moment for events, and writes them until there is enough to send. False if the client has left. */
static bool take_events(exchange *call) {
    completion *self = call->completion;
    if (self->reader.events.size == 0 && !self->work_done)
        self->work_done = queue_collect(call->owner->queue, &self->work, WATCH_NS, &self->reader.events);
    for (reply_event event; self->unsent.size < MAX_BACKLOG && event_read(&self->reader, &event);)
        answer_add(self->reply, &event, &self->unsent);
    self->unsent.failed |= self->reader.events.failed;
    os_peer client = self->work_done ? OS_PEER_QUIET : os_peer_state(call->socket);
    if (client == OS_PEER_MAY_HAVE_LEFT && !self->doubts_client) {
        self->doubts_client = true;
        add_keep_alive(self);
    }
    return client != OS_PEER_GONE;
}

static bool has_all_events(const completion *self) {
    return self->work_done && self->reader.events.size == 0;
}

static void write_ending(exchange *call) {
    completion *self = call->completion;
    api_error error = {.cause = self->work.failure};
    self->all_written = true;
    if (!error.cause.status)
        self->all_written =
            answer_finish(self->reply, &self->work.usage, self->work.drafts, MAX_BACKLOG, &self->unsent);
    else if (self->request.job.stream)
        answer_fail(self->reply, &error, &self->unsent);
    else
        http_write_error(call, &error, &self->unsent);
}

static bool refill(exchange *call) {
    completion *self = call->completion;
    buffer_truncate(&self->unsent, self->sent = 0);
    double quiet_since = os_seconds();
    while (self->unsent.size == 0 && !self->unsent.failed && !self->all_written) {
        if (has_all_events(self))
            write_ending(call);
        else if (!take_events(call))
            return false;
        else if (!self->work_done && self->unsent.size == 0 &&
                 os_seconds() - quiet_since >= KEEP_ALIVE_SECONDS)
            add_keep_alive(self);
    }
    return !self->unsent.failed;
}

static ssize_t read_reply(void *context, uint64_t position, char *out, size_t capacity) {
    (void)position;
    exchange *call = context;
    completion *self = call->completion;
    if (self->sent == self->unsent.size && !refill(call))
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = min_u64(capacity, self->unsent.size - self->sent);
    if (size == 0)
        return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(out, self->unsent.data + self->sent, size);
    self->sent += size;
    return (ssize_t)size;
}

static bool send_in_pieces(exchange *call, const char *type) {
    return http_send(call, MHD_HTTP_OK, type,
                     MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 4 * KIB, read_reply, call, NULL));
}

static void set_idle_timeout(const exchange *call, unsigned seconds) {
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT, seconds);
}

/* Log-probabilities take ten times as much as text, so a long list of them is written as it is sent. */
static bool send_whole(exchange *call) {
    completion *self = call->completion;
    set_idle_timeout(call, 0); /* waiting for the model must not time the client out */
    while (!has_all_events(self) && (self->work_done || !self->doubts_client))
        if (!take_events(call))
            return false;
    set_idle_timeout(call, call->owner->flags->timeout);
    if (!has_all_events(self))
        return send_in_pieces(call, "application/json");
    if (self->work.failure.status)
        return http_send_error(call, &(api_error){.cause = self->work.failure});
    write_ending(call);
    return self->all_written ? http_send_buffer(call, "application/json", &self->unsent)
                             : send_in_pieces(call, "application/json");
}

bool post_request(exchange *call) {
    if (!prepare(call))
        return http_send_error(call, &call->error);
    completion *self = call->completion;
    if (!self->reply)
        return http_send_buffer(call, "application/json", &self->request.document);
    if (!queue_submit(call->owner->queue, &self->work, &call->error))
        return http_send_error(call, &call->error);
    answer_begin(self->reply, &self->unsent);
    return self->request.job.stream ? send_in_pieces(call, "text/event-stream") : send_whole(call);
}

void completion_release(exchange *call) {
    completion *self = call->completion;
    if (!self)
        return;
    queue_withdraw(call->owner->queue, &self->work);
    uint64_t kept_bytes = self->work.kept_bytes;
    completion_clear(self);
    if (self->charged + kept_bytes > MIB)
        os_heap_trim();
    queue_forget(call->owner->queue, kept_bytes);
    ledger_give(call->owner->ledger, self->charged);
    free(self);
    call->completion = NULL;
}
