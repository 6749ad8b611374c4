/* One HTTP request and its response, as the routes see them. */
#ifndef TOOLS_SERVER_HTTP_H
#define TOOLS_SERVER_HTTP_H

#include <microhttpd.h>

#include "tools/server/api/answer.h"
#include "tools/server/queue.h"

typedef struct route route;
typedef struct completion completion;

typedef struct {
    const server *owner;
    http_daemon *daemon;
    struct MHD_Connection *connection;
    os_socket socket;
    os_mutex *parsing; /* one request is parsed at a time, as its tree is many times its size */
    const route *target;
    const dialect *dialect;    /* of its body, or NULL */
    bool is_anthropic;         /* it expects their errors and their list of models */
    const char *shared_origin; /* another site that may read the response, or NULL */
    byte_buffer body;
    uint64_t received, counted; /* bytes of the body so far, and those counted in the daemon's total */
    uint64_t charged;           /* to the ledger, for the body */
    bool refused;               /* `error` says why; the rest of the body is read and dropped */
    api_error error;
    completion *completion;
} exchange;

/* All the functions that take an exchange and return bool are false if the connection must be dropped. */

/* Takes over the response, which may be NULL. */
bool http_send(exchange *call, unsigned status, const char *type, struct MHD_Response *response);
/* Takes over the contents of `body`. */
bool http_send_buffer(exchange *call, const char *type, byte_buffer *body);
bool http_send_error(exchange *call, const api_error *error);
/* In the words of the API that the client speaks. */
void http_write_error(const exchange *call, const api_error *error, byte_buffer *out);
/* Frees the request's body. */
void http_drop_body(exchange *call);
bool http_has_other_bodies(const exchange *call);

/* completions.c */
bool post_request(exchange *call);
void completion_release(exchange *call);

/* status.c */
bool get_health(exchange *call);
bool get_models(exchange *call);
bool get_model(exchange *call);
bool get_tokenizer(exchange *call);
bool get_metrics(exchange *call);
bool get_status(exchange *call);

#endif
