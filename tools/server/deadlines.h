/* Hangs up on clients that take too long over a request. libmicrohttpd's own time-out starts anew with
 * each byte, so by itself it lets a client that trickles them hold a connection for ever. Idle
 * connections must not keep new ones out either, so only so many may wait for a request. */
#ifndef TOOLS_SERVER_DEADLINES_H
#define TOOLS_SERVER_DEADLINES_H

#include "base/os.h"

typedef struct deadlines deadlines;
typedef struct deadline deadline;

deadlines *deadlines_start(double seconds, size_t most_waiting, sluice_error *error);
/* Once every deadline has been removed. */
void deadlines_stop(deadlines *all);

/* The clock starts at once. If too many are waiting, it hangs up on the one that has been silent longest.
 * NULL when out of memory. Remove it before the socket is closed. */
deadline *deadline_add(deadlines *all, os_socket socket);
void deadline_remove(deadline *one);
/* The client has sent something. */
void deadline_note_data(deadline *one);
/* For the time between a request's last byte and the end of its response. */
void deadline_pause(deadline *one);
void deadline_restart(deadline *one);

#endif
