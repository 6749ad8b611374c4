/* The user's token for the hub, which may expire or be renewed while a conversion runs. */
#ifndef CONVERT_SOURCE_TOKEN_H
#define CONVERT_SOURCE_TOKEN_H

#include "base/os.h"

typedef struct {
    char *file;     /* where it was sought, if not in HF_TOKEN */
    os_mutex *lock; /* guards all below */
    char *current;  /* NULL without */
    char *refused;  /* the last that the hub refused, or NULL */
} hub_token;

/* Reads HF_TOKEN, or else what `hf auth login` stored. Call token_finish() even after a failure. */
bool token_start(hub_token *self, sluice_error *error);
void token_finish(hub_token *self);

/* The rest is thread-safe. */

/* "HF_TOKEN", or the file's path. */
const char *token_source(const hub_token *self);
/* The token to send, to free; NULL if there is none. */
bool token_copy(hub_token *self, char **copy, sluice_error *error);
/* Call when the hub answers 401 to `sent`, which may be NULL. True if there is something else to try: a token
 * that has been stored since, or none at all. */
bool token_try_another(hub_token *self, const char *sent);

typedef enum { TOKEN_NONE, TOKEN_IN_USE, TOKEN_REFUSED } token_state;
token_state token_state_of(hub_token *self);

#endif
