/* An OpenAI-compatible server.
 *
 * Each connection has a thread, which checks, parses and tokenizes its request and then waits in a queue.
 * The thread that opened the model takes the jobs one at a time, and never waits for a client.
 *
 *     http.c         the daemon and its routes      guard.c    Host, Origin and API key
 *     deadlines.c    drops clients that stall       status.c   what GET can ask for
 *     completions.c  a request's thread             worker.c   the model's thread
 *     request.c      OpenAI's parameters            answer.c   OpenAI's replies and errors
 *     queue.c        all that the threads share     page/      the page at / */
#ifndef TOOLS_SERVER_SERVER_H
#define TOOLS_SERVER_SERVER_H

#include "base/os.h"
#include "tools/prompt.h"

typedef struct {
    const char *host, *api_key, *name;
    uint32_t port, queue, timeout;
    uint64_t max_body;
    cli_list hosts, origins;
    bool verbose;
    sampling_flags sampling;
    template_flags template;
} server_flags;

typedef struct job_queue job_queue;

/* Constant while the server runs. */
typedef struct {
    const server_flags *flags;
    const char *name; /* of the model; valid UTF-8 */
    sluice_model *model;
    const sluice_model_info *info;
    const sluice_text *text;
    os_listener listener;
    int64_t started;
    job_queue *queue;
} server;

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

typedef struct http_daemon http_daemon;

/* On success it owns the listener's socket. */
http_daemon *http_start(const server *owner, sluice_error *error);
/* Gives the replies that are under way a moment to leave. */
void http_stop(http_daemon *daemon);

/* Answers jobs until Ctrl-C, and then turns away those that still wait. */
void server_work(const server *owner);

#endif
