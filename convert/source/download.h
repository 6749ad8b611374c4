/* Downloading byte ranges from one repository on the hub, with redirects and retries. */
#ifndef CONVERT_SOURCE_DOWNLOAD_H
#define CONVERT_SOURCE_DOWNLOAD_H

#include "base/os.h"
#include "convert/source/http.h"
#include "convert/source/token.h"

typedef struct {
    parallel_job *parallel;
    http_client *http;
    char *endpoint; /* with no slash at its end */
    char *server;   /* the endpoint's server; no other is sent the token */
    hub_token token;
    os_mutex *lock; /* guards each file's address */
    atomic_bool reached, told_of_retries, told_of_token;
} downloader;

typedef struct {
    const char *label; /* for messages */
    char *url;
    uint64_t size;        /* UINT64_MAX until the first download */
    char commit[65];      /* from the first download's headers, or empty */
    uint64_t content_tag; /* likewise, or 0 */

    /* Where the hub last said that the file is, or NULL. Reads go there directly: the hub's limit on requests
     * would not allow one for every read. */
    char *address;
    uint64_t serial; /* counts the changes of address */
    bool address_on_hub, resolving;
} remote_file;

/* Frees the URL and the address. */
void remote_file_finish(remote_file *file);

/* Reads HF_ENDPOINT, and HF_TOKEN or the stored token. Call downloader_finish() even after a failure. */
bool downloader_start(downloader *self, parallel_job *parallel, sluice_error *error);
void downloader_finish(downloader *self);

/* Gets the part of the range that lies inside the file. SLUICE_E_NOT_FOUND means just that the repository
 * has no such file. Thread-safe once the file's size is known. */
bool download(downloader *self, remote_file *file, uint64_t offset, void *data, size_t size,
              sluice_error *error);

#endif
