"""Keeps web pages away from a server that has no API keys.

Any page that its user opens can reach such a server, even on loopback, in two ways. It can post across origins, and the
browser then sends an `Origin`. Or it can point its own name at the server (DNS rebinding), and the `Host` then has that
name.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from spillover.cluster.api.access import ForbiddenError
from spillover.cluster.config import AccessConfig

# Nobody can register a name under these. Containers know their host as `host.docker.internal`.
_PRIVATE_DOMAINS = ("*.localhost", "*.internal")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip", "via")


class BrowserPolicy:
    def __init__(self, config: AccessConfig, is_loopback: bool, own_name: str) -> None:
        self._origins = config.allowed_origins
        # Under TLS, a page's own name fails the certificate.
        any_name = config.certfile is not None and not config.allowed_hosts
        self._hosts = ("*",) if any_name else (*config.allowed_hosts, *_PRIVATE_DOMAINS, own_name.lower())
        # Beyond loopback, programs use names that the server cannot know. Only a browser's posts are checked there.
        self._checks_every_host = is_loopback or bool(config.allowed_hosts)

    def admit(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        is_allowed = origin in self._origins or "*" in self._origins
        if (self._checks_every_host or (origin and not is_allowed)) and not self._knows(_name(host)):
            raise ForbiddenError(
                "without an API key, this server answers only to its own names; add this Host to --allowed-hosts"
            )
        if origin is None or is_allowed:
            return
        # The status page is of the server's own origin. Behind a proxy that rewrites the host, only the browser knows.
        if origin.partition("://")[2] != host and headers.get("sec-fetch-site") != "same-origin":
            raise ForbiddenError(
                "without an API key, this server does not answer web pages; add this Origin to --allowed-origins"
            )

    def _knows(self, name: str) -> bool:
        """A site on the internet can control neither an address nor a name without a dot."""
        if name.replace("-", "").replace("_", "").isalnum() or _address(name) is not None:
            return True
        return any(name.endswith(known[1:]) if known.startswith("*") else name == known for known in self._hosts)


def check_is_local(headers: Headers) -> None:
    """The stricter rule for admin routes that no key guards. It has no exceptions."""
    if "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise ForbiddenError("without --admin-api-key, admin routes do not answer web pages")
    name = _name(headers.get("host", "localhost"))
    names_loopback = name == "localhost" or ((address := _address(name)) is not None and address.is_loopback)
    if not names_loopback or any(header in headers for header in _PROXY_HEADERS):
        raise ForbiddenError("without --admin-api-key, admin routes answer only localhost, and through no proxy")


def with_cors(app: ASGIApp, config: AccessConfig) -> ASGIApp:
    """Lets pages of the allowed origins read replies. A preflight has no key, so this goes outside the gate."""
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after", "x-spillover-replica"],
    )


def _name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
