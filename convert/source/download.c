#include "convert/source/download.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/checked.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_TOKEN_CHANGES = 2,    /* for one request: to a newer token, and to none */
    MAX_FAILURES = 16,        /* in a row with no byte gained: about five minutes */
    MAX_OPENING_FAILURES = 3, /* while the hub has never answered */
    MAX_ADDRESS_FAILURES = 3, /* in a row, before the hub is asked for another address */
    MAX_WAIT_SECONDS = 330,   /* the hub counts requests over five minutes */
};

#define POLL_SECONDS 0.02

/* ---- Settings ---- */

static bool read_endpoint(downloader *self, sluice_error *error) {
    self->endpoint = os_environment("HF_ENDPOINT");
    if (!self->endpoint)
        self->endpoint = string_copy("https://huggingface.co");
    if (!self->endpoint)
        return fail_memory(error);
    for (size_t end = strlen(self->endpoint); end > 0 && strchr("/ \r\n", self->endpoint[end - 1]); end--)
        self->endpoint[end - 1] = '\0';
    self->server = http_server_of(self->endpoint);
    return self->server ||
           fail(error, SLUICE_E_IO, "HF_ENDPOINT must be an address that starts with https:// or http://");
}

bool downloader_start(downloader *self, parallel_job *parallel, sluice_error *error) {
    self->parallel = parallel;
    self->lock = os_mutex_new();
    if (!self->lock)
        return fail_memory(error);
    self->http = http_create(parallel, error);
    return self->http && read_endpoint(self, error) && token_start(&self->token, error);
}

void downloader_finish(downloader *self) {
    http_free(self->http);
    os_mutex_free(self->lock);
    token_finish(&self->token);
    free(self->server);
    free(self->endpoint);
}

void remote_file_finish(remote_file *file) {
    free(file->address);
    free(file->url);
}

/* ---- One request ---- */

typedef struct {
    http_request request;
    http_reply reply;
    char *url;       /* of the latest request, or of the next */
    char *server;    /* of the latest request */
    bool on_hub;     /* `url` is the hub's, under any name, and not the storage that it redirects to */
    uint64_t serial; /* of the file's address that `url` came from */
} attempt;

static bool at_endpoint(const downloader *self, const attempt *now) {
    return strcmp(now->server, self->server) == 0;
}

static bool delivered(const http_reply *reply) {
    return reply->status == 200 || reply->status == 206 || reply->status == 416;
}

/* Whether the same request may fare better later. */
static bool is_passing(const http_reply *reply) {
    return reply->status == 0 || reply->status == 408 || reply->status == 429 || reply->status >= 500;
}

/* The hub refuses an expired token even for a public model, so a 401 is tried again with another, or none. */
static bool send_with_token(downloader *self, attempt *now, sluice_error *error) {
    for (int changes = 0;; changes++) {
        char *token;
        if (!token_copy(&self->token, &token, error))
            return false;
        now->request.token = token;
        bool ok = http_get(self->http, &now->request, &now->reply, error);
        bool again = ok && now->reply.status == 401 && changes < MAX_TOKEN_CHANGES &&
                     token_try_another(&self->token, token);
        now->request.token = NULL;
        free(token);
        if (!again)
            return ok;
        free(now->reply.location);
        now->reply.location = NULL;
    }
}

static bool ask(downloader *self, remote_file *file, attempt *now, sluice_error *error) {
    free(now->reply.location);
    now->reply.location = NULL;
    free(now->server);
    now->server = http_server_of(now->url);
    if (!now->server ||
        !(string_starts_with(now->server, "https:") || string_starts_with(self->server, "http:")))
        return fail(error, SLUICE_E_IO, "%s: the hub redirects to an address that is not https", file->label);
    now->request.url = now->url;
    if (!(at_endpoint(self, now) ? send_with_token(self, now, error)
                                 : http_get(self->http, &now->request, &now->reply, error)))
        return false;
    if (now->reply.status)
        self->reached = true;
    if (now->on_hub && file->size == UINT64_MAX) {
        if (!*file->commit)
            memcpy(file->commit, now->reply.commit, sizeof file->commit);
        if (!file->content_tag)
            file->content_tag = now->reply.content_tag;
    }
    return true;
}

/* ---- Redirects ---- */

/* The hub redirects within itself for small files and renamed models, and a mirror redirects to the hub. */
static bool leads_to_hub(const downloader *self, const attempt *now) {
    if (!now->on_hub || now->reply.linked)
        return false;
    const char *url = now->reply.location;
    char *server = http_server_of(url);
    bool known = server && (strcmp(server, now->server) == 0 || strcmp(server, self->server) == 0);
    free(server);
    return known || bytes_find(url, strcspn(url, "?"), "/resolve/", strlen("/resolve/"));
}

/* Asks `now->url`, and then wherever it redirects to. A HEAD stops short of the storage, whose address may be
 * signed for GET alone. */
static bool follow(downloader *self, remote_file *file, attempt *now, sluice_error *error) {
    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        if (!ask(self, file, now, error))
            return false;
        if (!now->reply.location)
            return true;
        now->on_hub = leads_to_hub(self, now);
        free(now->url);
        now->url = now->reply.location;
        now->reply.location = NULL;
        if (now->request.head && !now->on_hub)
            return true;
    }
    return fail(error, SLUICE_E_IO, "%s: the hub redirects more than %d times", file->label, MAX_REDIRECTS);
}

/* ---- A file's address ---- */

static bool pause_for(parallel_job *parallel, double seconds, sluice_error *error) {
    for (double end = os_seconds() + seconds; os_seconds() < end; os_sleep((uint64_t)(POLL_SECONDS * 1e9)))
        if (!parallel_job_advance(parallel, 0, error))
            return false;
    return true;
}

/* Keeps or forgets `now->url` as the file's address, unless another thread has changed that in the meantime.
 * Without memory for a copy, the next read resolves again. */
static void update_address(downloader *self, remote_file *file, attempt *now, bool keep) {
    os_mutex_lock(self->lock);
    if (file->serial == now->serial && !(keep && file->address && strcmp(file->address, now->url) == 0)) {
        free(file->address);
        file->address = keep ? string_copy(now->url) : NULL;
        file->address_on_hub = now->on_hub;
        now->serial = ++file->serial;
    }
    os_mutex_unlock(self->lock);
}

/* Points the attempt at the file's address or, if there is none, at the hub, and then this thread must
 * resolve. The others wait for it, since an expiry reaches them all at once. */
static bool take_address(downloader *self, remote_file *file, attempt *now, bool *must_resolve,
                         sluice_error *error) {
    os_mutex_lock(self->lock);
    while (file->resolving) {
        os_mutex_unlock(self->lock);
        if (!pause_for(self->parallel, POLL_SECONDS / 2, error))
            return false;
        os_mutex_lock(self->lock);
    }
    free(now->url);
    now->url = string_copy(file->address ? file->address : file->url);
    now->on_hub = !file->address || file->address_on_hub;
    now->serial = file->serial;
    *must_resolve = file->resolving = now->url && !file->address;
    os_mutex_unlock(self->lock);
    return now->url || fail_memory(error);
}

/* Asks the hub where the file is, as huggingface_hub does: with a HEAD and no range. An address that was made
 * for a range would serve that range alone. A server without HEAD is left to redirect the read. */
static bool resolve(downloader *self, remote_file *file, attempt *now, bool *found, sluice_error *error) {
    now->request.head = true;
    bool ok = follow(self, file, now, error);
    now->request.head = false;
    long status = now->reply.status;
    *found = ok && !now->reply.broken &&
             (!now->on_hub || delivered(&now->reply) || status == 405 || status == 501);
    if (*found)
        update_address(self, file, now, true);
    os_mutex_lock(self->lock);
    file->resolving = false;
    os_mutex_unlock(self->lock);
    return ok;
}

/* Leaves the reply to the read in `now`, or that of a resolve that failed. Signed addresses expire, so the
 * refusal of an old one is no failure yet. Passing trouble keeps the address, since resolves are rationed. */
static bool try_once(downloader *self, remote_file *file, attempt *now, int failures, sluice_error *error) {
    for (bool first = true;; first = false) {
        bool fresh, found = true;
        if (!take_address(self, file, now, &fresh, error) ||
            (fresh && !resolve(self, file, now, &found, error)))
            return false;
        if (!found)
            return true;
        if (!follow(self, file, now, error))
            return false;
        bool refused = !delivered(&now->reply) && !is_passing(&now->reply);
        if (now->reply.received)
            update_address(self, file, now, true);
        else if (refused || (failures + 1) % MAX_ADDRESS_FAILURES == 0)
            update_address(self, file, now, false);
        if (!refused || fresh || !first)
            return true;
    }
}

/* ---- What came of it ---- */

static void suggest_access(downloader *self, const attempt *now, char *remedy, size_t capacity) {
    token_state state = token_state_of(&self->token);
    const char *source = token_source(&self->token);
    if (!at_endpoint(self, now))
        snprintf(remedy, capacity,
                 "use a token with HF_ENDPOINT set to %s: the present endpoint redirects there, and a token "
                 "does not follow",
                 now->server);
    else if (state == TOKEN_NONE)
        snprintf(remedy, capacity,
                 "set HF_TOKEN to a token of an account with access, or run `hf auth login`");
    else if (state == TOKEN_REFUSED)
        snprintf(remedy, capacity, "renew the token in %s, which the hub refuses and which may have expired",
                 source);
    else
        snprintf(remedy, capacity, "check that %s is valid and belongs to an account with access", source);
}

static bool explain_refusal(downloader *self, const remote_file *file, const attempt *now,
                            sluice_error *error) {
    const http_reply *reply = &now->reply;
    const char *code = reply->error_code;
    char remedy[320];
    suggest_access(self, now, remedy, sizeof remedy);
    if (strcmp(code, "GatedRepo") == 0)
        return fail(error, SLUICE_E_IO,
                    "%s: the model is gated; accept its terms on its page at the hub, and %s", file->label,
                    remedy);
    if (strcmp(code, "RevisionNotFound") == 0)
        return fail(error, SLUICE_E_IO, "%s: the model has no such revision; check what follows the @",
                    file->label);
    if (reply->status == 404 && strcmp(code, "RepoNotFound") != 0)
        return fail(error, SLUICE_E_NOT_FOUND, "%s: the hub has no such file", file->label);
    if (reply->status == 401 || reply->status == 403 || reply->status == 404)
        return fail(error, SLUICE_E_IO,
                    "%s: there is no such model, or it is private or gated (HTTP %ld); check the name, or %s",
                    file->label, reply->status, remedy);
    return fail(error, SLUICE_E_IO, "%s: the hub answers with HTTP %ld", file->label, reply->status);
}

/* Some mirrors redirect to their storage without looking. A 404 there is believed, unless the file has been
 * seen or the hub has described it. */
static bool is_absent(const remote_file *file, const http_reply *reply) {
    return reply->status == 404 && file->size == UINT64_MAX && !file->content_tag;
}

static bool assess_failure(downloader *self, const remote_file *file, attempt *now, sluice_error *error) {
    http_reply *reply = &now->reply;
    if (strcmp(reply->error_code, "EgressLimitReached") == 0)
        return fail(
            error, SLUICE_E_IO,
            "%s: your download allowance at the hub is used up; run the same command again when it is "
            "renewed, or with the token of an account that has more",
            file->label);
    if ((!is_passing(reply) && now->on_hub) || is_absent(file, reply))
        return explain_refusal(self, file, now, error);
    bool anonymous = reply->status == 429 && now->on_hub && token_state_of(&self->token) != TOKEN_IN_USE;
    if (reply->status)
        snprintf(reply->reason, sizeof reply->reason, "HTTP %ld%s", reply->status,
                 anonymous ? " (the hub allows more requests with HF_TOKEN)" : "");
    return true;
}

/* False if trying again would not help. */
static bool assess(downloader *self, remote_file *file, attempt *now, sluice_error *error) {
    http_reply *reply = &now->reply;
    if (reply->hopeless)
        return fail(error, SLUICE_E_IO, "%s: %s", file->label, reply->reason);
    if (!delivered(reply))
        return assess_failure(self, file, now, error);
    if (reply->status == 416 && now->request.offset == 0 && !reply->broken)
        reply->file_size = 0;
    if (file->size == UINT64_MAX)
        file->size = reply->file_size;
    else if (reply->file_size != UINT64_MAX && reply->file_size != file->size)
        return fail(error, SLUICE_E_DAMAGED, "%s changed on the hub while it was being read; convert again",
                    file->label);
    if (file->size == UINT64_MAX)
        reply->received = 0; /* the size is still unknown, so retry */
    if (!reply->broken)
        snprintf(reply->reason, sizeof reply->reason, "the answer is incomplete");
    return true;
}

static bool back_off(downloader *self, const remote_file *file, const http_reply *reply, int failures,
                     sluice_error *error) {
    if (failures >= (self->reached ? MAX_FAILURES : MAX_OPENING_FAILURES))
        return fail(error, SLUICE_E_IO,
                    "%s: gave up on %s after %d tries: %s; check the connection and any proxy, and run the "
                    "same command again",
                    file->label, self->server, failures, reply->reason);
    double seconds = fmax(fmin(ldexp(0.1, failures), 40), fmin(reply->wait_seconds, MAX_WAIT_SECONDS));
    if (!atomic_exchange(&self->told_of_retries, true) || seconds > 30)
        parallel_job_note(self->parallel, "%s: %s; trying again in %.1f s", file->label, reply->reason,
                          seconds);
    return pause_for(self->parallel, seconds, error);
}

static bool read_range(downloader *self, remote_file *file, attempt *now, sluice_error *error) {
    http_request *rest = &now->request;
    for (int failures = 0;;) {
        rest->patience = fmin(ldexp(5, failures), 60);
        if (!try_once(self, file, now, failures, error) || !assess(self, file, now, error))
            return false;
        rest->offset += now->reply.received;
        rest->data += now->reply.received;
        rest->size -= now->reply.received;
        if (rest->size == 0 || rest->offset >= file->size)
            return true;
        failures = now->reply.received ? 0 : failures + 1;
        if (failures && !back_off(self, file, &now->reply, failures, error))
            return false;
    }
}

bool download(downloader *self, remote_file *file, uint64_t offset, void *data, size_t size,
              sluice_error *error) {
    attempt now = {.request = {.offset = offset, .size = size, .data = data}};
    bool ok = read_range(self, file, &now, error);
    free(now.reply.location);
    free(now.server);
    free(now.url);
    if (ok && token_state_of(&self->token) == TOKEN_REFUSED && !atomic_exchange(&self->told_of_token, true))
        parallel_job_note(self->parallel,
                          "the hub refuses the token in %s, which may have expired; carrying on without it",
                          token_source(&self->token));
    return ok;
}
