/* The server's sockets. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "base/listener.h"

int system_sockets_start(void) {
    return 0;
}

int system_socket_code(void) {
    return errno;
}

bool system_socket_prepare(os_socket socket) {
    /* A restarted server should not have to wait for its old connections to expire. */
    int fd = (int)socket, yes = 1;
    return setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
           fcntl(fd, F_SETFD, FD_CLOEXEC) == 0 && fcntl(fd, F_SETFL, O_NONBLOCK) == 0;
}

void os_socket_close(os_socket socket) {
    close((int)socket);
}

void os_socket_shutdown(os_socket socket) {
    shutdown((int)socket, SHUT_RDWR);
}

os_peer os_peer_state(os_socket socket) {
    struct pollfd source = {.fd = (int)socket, .events = POLLIN};
    if (poll(&source, 1, 0) <= 0)
        return OS_PEER_QUIET;
    return source.revents & POLLERR ? OS_PEER_GONE : OS_PEER_MAY_HAVE_LEFT;
}
