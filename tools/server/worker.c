/* The model's thread. */
#include "tools/server/queue.h"
#include "tools/speed.h"

#define IDLE_NS ((uint64_t)100 * 1000 * 1000)
#define PUBLISH_SECONDS 0.2

typedef struct {
    const server *owner;
    job *running;
    byte_buffer output;
    double next_publish;
    bool stopped; /* by a failure, which is in the job's error */
} turn;

static void publish_stats(const server *owner) {
    sluice_stats stats;
    sluice_model_stats(owner->model, &stats);
    queue_publish(owner->queue, &stats, owner->info->gpu);
}

static bool still_wanted(job *running) {
    if (os_interrupted())
        return fail(&running->error.cause, SLUICE_E_CANCELLED, "the server is shutting down");
    return !running->abandoned || fail(&running->error.cause, SLUICE_E_CANCELLED, "the client left");
}

static bool on_progress(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)stage;
    job *running = context;
    running->prefill_done = done;
    running->prefill_total = total;
    return still_wanted(running);
}

static bool on_token(void *context, const sluice_token *token) {
    turn *current = context;
    job *running = current->running;
    current->stopped =
        !still_wanted(running) || !answer_add(running->reply, token, &current->output, &running->error.cause);
    if (current->stopped)
        return false;
    queue_deliver(current->owner->queue, running, &current->output);
    if (os_seconds() >= current->next_publish) {
        publish_stats(current->owner);
        current->next_publish = os_seconds() + PUBLISH_SECONDS;
    }
    return !answer_is_complete(running->reply);
}

static bool generate(turn *current, sluice_outcome *outcome) {
    job *running = current->running;
    const completion_request *asked = &running->request;
    sluice_error *error = &running->error.cause;
    sluice_request request = {
        .prompt = asked->prompt.ids,
        .prompt_count = asked->prompt.count,
        .max_tokens = asked->max_tokens,
        .sampling = &asked->sampling,
        .stop_strings = (const char *const *)asked->stop_strings,
        .stop_string_count = asked->stop_string_count,
        .ignore_stop_ids = asked->ignore_stop_ids,
        .monitor = &(sluice_monitor){cli_monitor(CLI_TOKENS)->note, on_progress, running},
        .on_token = on_token,
        .context = current,
    };
    sluice_session *session =
        sluice_model_session_for(current->owner->model, request.prompt, request.prompt_count, error);
    if (!session || !sluice_generate(current->owner->text, session, &request, outcome, error)) {
        if (error->status == SLUICE_E_CANCELLED)
            still_wanted(running); /* replaces the error with the reason for cancelling */
        return false;
    }
    return !current->stopped && answer_finish(running->reply, outcome, &current->output, error);
}

static void run_job(const server *owner, job *running) {
    turn current = {.owner = owner, .running = running};
    sluice_outcome outcome = {0};
    sluice_stats before;
    sluice_model_stats(owner->model, &before);
    running->failed = !still_wanted(running) || !generate(&current, &outcome);
    if (!running->failed)
        queue_deliver(owner->queue, running, &current.output);

    bool verbose = owner->flags->verbose || os_is_terminal(stderr);
    if (running->failed && (verbose || running->error.cause.status != SLUICE_E_CANCELLED))
        cli_note("request ended: %s", running->error.cause.message);
    if (!running->failed && verbose) {
        sluice_stats during = stats_since(owner->model, &before);
        note_speed(&outcome, &during);
    }
    publish_stats(owner);
    queue_finish(owner->queue, running, &outcome);
    sluice_outcome_free(&outcome);
    buffer_free(&current.output);
}

void server_work(const server *owner) {
    while (!os_interrupted()) {
        publish_stats(owner);
        job *next = queue_take(owner->queue, IDLE_NS);
        if (next)
            run_job(owner, next);
    }
    queue_close(owner->queue);
    for (job *next; (next = queue_take(owner->queue, 0));)
        run_job(owner, next);
}
