/* All that the connections' threads and the model's thread share, under one lock. */
#ifndef TOOLS_SERVER_QUEUE_H
#define TOOLS_SERVER_QUEUE_H

#include "tools/server/answer.h"

typedef struct job {
    completion_request request;
    answer *reply;
    _Atomic bool abandoned;
    _Atomic uint64_t prefill_done, prefill_total;
    bool failed; /* only the model's thread may touch this and `error` until the job is done */
    api_error error;
    /* Private to queue.c. */
    struct job *next;
    enum { JOB_NEW, JOB_WAITING, JOB_RUNNING, JOB_DONE } state;
    byte_buffer output;
    os_condition *changed;
} job;

/* What the server has done, for /metrics and the page. */
typedef struct {
    uint64_t answered, failed, abandoned, turned_away, waiting, running;
    uint64_t prompt_tokens, cached_tokens, completion_tokens;
    double prefill_seconds, decode_seconds;
    sluice_stats model;
    const char *gpu; /* as in the model's info */
} server_counters;

/* Lets `limit` jobs wait behind the one that runs. NULL when out of memory. */
job_queue *queue_new(uint32_t limit);
void queue_free(job_queue *queue);
server_counters queue_counters(job_queue *queue);

/* For a connection's thread. */

bool queue_submit(job_queue *queue, job *added, api_error *error);
/* Waits up to `timeout_ns` for output, and moves it to the end of `out`. True when there will be no more. */
bool queue_collect(job_queue *queue, job *mine, uint64_t timeout_ns, byte_buffer *out);
/* Stops the job if it is not done, and returns once the model's thread has let go of it. */
void queue_withdraw(job_queue *queue, job *mine);

/* For the model's thread. */

/* NULL after `timeout_ns`. */
job *queue_take(job_queue *queue, uint64_t timeout_ns);
/* Moves `output` to the job, leaving it empty. */
void queue_deliver(job_queue *queue, job *running, byte_buffer *output);
/* After this the job is no longer the caller's to touch. */
void queue_finish(job_queue *queue, job *running, const sluice_outcome *outcome);
/* Stores a copy of the model's statistics, since other threads may not call the model. */
void queue_publish(job_queue *queue, const sluice_stats *stats, const char *gpu);
/* Refuses new jobs from now on. */
void queue_close(job_queue *queue);

#endif
