/* A server for OpenAI's and Anthropic's APIs.
 *
 * Each connection has a thread, which checks, parses and tokenizes its request, and hands it over as a job.
 * The thread that opened the model runs the jobs together, and never waits for a client. Its side knows no
 * API: it takes a job_request, and gives events.
 *
 *     http.c         the daemon and its routes      guard.c    Host, Origin and API key
 *     deadlines.c    drops clients that stall       status.c   what GET can ask for
 *     completions.c  a request's thread             worker.h   the model's thread
 *     api/dialect.h  each API's bodies and replies  notes.c    what the log says once
 *     choice.c       from tokens to events          events.c   events in a buffer
 *     queue.c        the jobs that threads share    ledger.c   the memory that they share
 *     page/          the page at / */
#ifndef TOOLS_SERVER_SERVER_H
#define TOOLS_SERVER_SERVER_H

#include "base/error.h"
#include "base/os.h"
#include "tools/prompt.h"

/* The first is as many sequences as a pass can take. */
enum { MAX_PARALLEL = 64, MAX_QUEUE = 512 };

typedef struct {
    const char *host, *api_key, *name;
    uint32_t port, parallel, queue, timeout;
    uint32_t accepted;   /* the most requests, running or waiting */
    uint32_t max_tokens; /* of any reply; 0 for no limit */
    uint64_t max_body;
    cli_list hosts, origins;
    bool verbose;
    sampling_flags sampling;
    template_flags template;
} server_flags;

typedef struct job_queue job_queue;
typedef struct memory_ledger memory_ledger;

/* Constant while the server runs. */
typedef struct {
    const server_flags *flags;
    const char *name; /* of the model; valid UTF-8 */
    sluice_model *model;
    const sluice_model_info *info;
    sluice_text *text;           /* its limit of memory belongs to the thread that is parsing */
    const sluice_monitor *notes; /* for that thread too; may be NULL */
    os_listener listener;
    int64_t started;
    job_queue *queue;
    memory_ledger *ledger;
} server;

/* The memory that is set aside for the ledger, and for replies. Together they are 16 times --max-body more
 * than the model's budget has to spare. */
static inline uint64_t server_ledger_share(const server_flags *flags) {
    return 12 * flags->max_body + SPARE_PROGRAM_BYTES / 3 * 2;
}

static inline uint64_t server_reply_share(const server_flags *flags) {
    return 4 * flags->max_body + SPARE_PROGRAM_BYTES / 3;
}

/* What the model must reserve while the ledger and the replies hold so much. */
static inline uint64_t server_reserve(const server *owner, uint64_t ledger, uint64_t replies) {
    return sluice_text_measure(owner->text).unbudgeted +
           saturating_sub(ledger + replies, SPARE_PROGRAM_BYTES);
}

/* A failure, in the terms of OpenAI's API. */
typedef struct {
    unsigned status;  /* HTTP's; 0 for one that follows from the cause */
    const char *code; /* such as "context_length_exceeded", or NULL */
    char param[64];   /* the parameter at fault, or empty */
    sluice_error cause;
} api_error;

#define refuse(error, http_status, api_code, ...)                                                            \
    ((error)->status = (http_status), (error)->code = (api_code),                                            \
     fail(&(error)->cause, SLUICE_E_ARGUMENT, __VA_ARGS__))

/* Names the key at fault, which may be NULL. Always false. */
static inline bool blame(api_error *error, const char *key) {
    snprintf(error->param, sizeof error->param, "%s", key ? key : "");
    return false;
}

static inline bool fail_shutting_down(sluice_error *error) {
    return fail(error, SLUICE_E_CANCELLED, "the server is shutting down");
}

typedef struct http_daemon http_daemon;

/* On success it owns the listener's socket. */
http_daemon *http_start(const server *owner, sluice_error *error);
/* Gives the replies that are under way a moment to leave. */
void http_stop(http_daemon *daemon);

/* Answers jobs until Ctrl-C, and then turns away those that still wait. */
void server_work(const server *owner);

#endif
