"""Access over HTTP. Every request passes the gate before it is routed or its body is read.

A route needs an API key unless it is listed here as open, and the admin key if it is an `AdminRoute`.
"""

import ipaddress
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from spillover.cluster.access import Access, ForbiddenError, UnauthenticatedError
from spillover.cluster.api.bodies import JsonRoute
from spillover.cluster.api.errors import describe

# Load balancers and Prometheus poll with no key, and a browser opens the status page with none. These tell nothing of
# any prompt or tenant.
OPEN_PATHS = frozenset({"/", "/health", "/health_generate", "/ready", "/metrics"})

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip", "via")


class Gate:
    def __init__(self, app: ASGIApp, access: Access, loopback: bool) -> None:
        self._app = app
        self._access = access
        self._loopback = loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["spillover.gate"] = self
        if scope["path"] not in OPEN_PATHS:
            try:
                scope["spillover.tenant"] = self._access.authenticate(Headers(scope=scope).get("authorization"))
            except UnauthenticatedError as error:
                await describe(error).response()(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def admit_admin(self, headers: Headers) -> None:
        if self._access.authorize_admin(headers.get("authorization")):
            return
        if not self._loopback:
            raise ForbiddenError("admin routes need --admin-api-key, or a loopback listener such as --host 127.0.0.1")
        # A page in a browser can reach loopback too. Browsers name the page's origin, and no other client does.
        if "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise ForbiddenError("without --admin-api-key, admin routes do not answer web pages")
        # A page whose own name has been pointed at loopback names no origin, but its name is the host.
        if not _names_loopback(headers.get("host", "localhost")) or any(name in headers for name in _PROXY_HEADERS):
            raise ForbiddenError("without --admin-api-key, admin routes answer only localhost, and through no proxy")


class AdminRoute(JsonRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_for_admin(request: Request) -> Response:
            request.scope["spillover.gate"].admit_admin(request.headers)
            return await handle(request)

        return handle_for_admin


def tenant_of(request: Request, asked: str) -> str:
    """Whose cache a request uses: its key's tenant, or on a server with no API keys the one that it asks for."""
    tenant: str | None = request.scope["spillover.tenant"]
    return asked if tenant is None else tenant


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
