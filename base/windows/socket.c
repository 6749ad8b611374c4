/* The server's sockets, where Winsock differs. */
#include "base/listener.h"

int system_sockets_start(void) {
    WSADATA details;
    return WSAStartup(MAKEWORD(2, 2), &details);
}

int system_socket_code(void) {
    return WSAGetLastError();
}

bool system_socket_prepare(os_socket socket) {
    /* SO_REUSEADDR would let another program take over the port. */
    BOOL yes = TRUE;
    u_long non_blocking = 1;
    return setsockopt(socket, SOL_SOCKET, SO_EXCLUSIVEADDRUSE, (const char *)&yes, sizeof yes) == 0 &&
           ioctlsocket(socket, FIONBIO, &non_blocking) == 0;
}

void os_socket_close(os_socket socket) {
    closesocket(socket);
}

void os_socket_shutdown(os_socket socket) {
    shutdown(socket, SD_BOTH);
}

os_peer os_peer_state(os_socket socket) {
    WSAPOLLFD source = {.fd = socket, .events = POLLRDNORM};
    if (WSAPoll(&source, 1, 0) <= 0)
        return OS_PEER_QUIET;
    return source.revents & POLLERR ? OS_PEER_GONE : OS_PEER_MAY_HAVE_LEFT;
}
