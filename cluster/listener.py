"""The server's listening socket, and how many connections it may accept."""

import errno
import ipaddress
import resource
import socket

from spillover.cluster.transport.wire import authority
from spillover.errors import ConfigError

MAX_CONNECTIONS = 16384
_SPARE_FILES = 256  # descriptors kept back for replicas' sockets and the model's files


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is already in use; choose another with --port") from None
        raise ConfigError(f"cannot listen on {authority(host, port)}: {error}") from None


def claim_connections() -> int:
    """Raises the limit on open files as far as is needed and allowed, and returns the connections it permits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, MAX_CONNECTIONS + _SPARE_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(MAX_CONNECTIONS, max(limit - _SPARE_FILES, limit // 2))


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket, *, tls: bool) -> str:
    """A URL at which this machine can reach the listener."""
    host, port, *_ = listener.getsockname()
    scheme = "https" if tls else "http"
    return f"{scheme}://" + authority({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
