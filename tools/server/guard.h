/* Who may talk to the server. Each check takes a header's value, or NULL if it was not sent.
 *
 * A web page can make the user's browser call a loopback port, either across sites, which Origin shows, or
 * by pointing its own name at 127.0.0.1, which Host shows. */
#ifndef TOOLS_SERVER_GUARD_H
#define TOOLS_SERVER_GUARD_H

#include "tools/server/server.h"

bool guard_host(const server *owner, const char *host, api_error *error);
/* `shared` becomes the origin if it is another site that --allow-origin admits. */
bool guard_origin(const server *owner, const char *origin, const char *host, const char **shared,
                  api_error *error);
/* Either header may have the key. */
bool guard_key(const server *owner, const char *authorization, const char *x_api_key, api_error *error);

#endif
