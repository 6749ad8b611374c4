/* Ranged HTTP requests, one at a time on each of any number of threads. Redirects and retries are the
 * caller's: it alone knows who may see a token, and what is worth another try. */
#ifndef CONVERT_SOURCE_HTTP_H
#define CONVERT_SOURCE_HTTP_H

#include "base/parallel_job.h"

typedef struct http_client http_client;

typedef struct {
    const char *url;
    const char *token; /* NULL to send none */
    bool head;         /* only the headers, and for no range */
    uint64_t offset;
    size_t size; /* not 0; may reach past the end of the file */
    uint8_t *data;
    double patience; /* seconds with almost no data before giving up */
} http_request;

typedef struct {
    long status;     /* 0 if no answer came */
    size_t received; /* bytes at the start of `data` that are good, even if the transfer then broke */
    bool broken;     /* it failed, for the `reason` below */
    bool hopeless;   /* a retry would fail too */
    char reason[256];
    uint64_t file_size; /* UINT64_MAX if not told */
    char *location;     /* where a redirect leads; the caller frees it */
    bool linked;        /* the hub describes a file that is stored elsewhere */
    unsigned wait_seconds;
    char commit[65], error_code[64]; /* the hub's own headers, or empty */
    uint64_t content_tag;            /* a hash of the file's ETag, or 0 */
} http_reply;

/* Honours the usual variables for proxies and certificate authorities. */
http_client *http_create(parallel_job *parallel, sluice_error *error);
void http_free(http_client *self);

/* False only when out of memory or cancelled. What the network did is in the reply. */
bool http_get(http_client *self, const http_request *request, http_reply *reply, sluice_error *error);

/* "scheme://host:port" in lower case, to free; NULL unless the URL is a valid http or https one. */
char *http_server_of(const char *url);

#endif
