/* Preloaded on the test hosts: `connect` refuses every address beyond loopback and NETWORK, a text prefix.
 *
 * Ray learns its own address by connecting a UDP socket to a public resolver, and has no switch for that on a
 * cluster of several hosts. Refused, it looks its hostname up instead.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_home_v4(const void *address) {
    char text[INET_ADDRSTRLEN];
    inet_ntop(AF_INET, address, text, sizeof text);
    return !strncmp(text, "127.", 4) || !strcmp(text, "0.0.0.0") || !strncmp(text, NETWORK, strlen(NETWORK));
}

static bool is_home(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return is_home_v4(&((const struct sockaddr_in *)address)->sin_addr);
    if (address->sa_family != AF_INET6)
        return true;
    const struct in6_addr *v6 = &((const struct sockaddr_in6 *)address)->sin6_addr;
    return IN6_IS_ADDR_V4MAPPED(v6) ? is_home_v4(v6->s6_addr + 12) : IN6_IS_ADDR_LOOPBACK(v6);
}

int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t length) {
    if (is_home(address.__sockaddr__))
        return syscall(SYS_connect, socket, address.__sockaddr__, length);
    errno = ENETUNREACH;
    return -1;
}
