"""Who may ask what: API keys and their tenants, and the admin key. HTTP and gRPC both use it.

Nothing here puts a key in a message, and a key is compared only as a digest.
"""

import hashlib
import hmac

from spillover.cluster.config import AccessConfig
from spillover.errors import SpilloverError

_HOW = "send it as `Authorization: Bearer KEY`"


class UnauthenticatedError(SpilloverError):
    """The request has no key, or one that this server does not know: HTTP 401, gRPC UNAUTHENTICATED."""


class ForbiddenError(SpilloverError):
    """The caller may not do this: HTTP 403."""


class Access:
    """Each method takes the request's `authorization` header or metadata, or None if it has none."""

    def __init__(self, config: AccessConfig) -> None:
        self._tenants = {_digest(key): tenant for key, tenant in config.tenants.items()}
        self._admin = None if config.admin_key is None else _digest(config.admin_key)
        if config.tenants and config.admin_key is not None:
            self._tenants[_digest(config.admin_key)] = own_tenant(config.admin_key)

    def authenticate(self, authorization: str | None) -> str | None:
        """The tenant of the request's key. None if the server has no API keys, and so is open to all."""
        if not self._tenants:
            return None
        shown = _shown(authorization, "an API key")
        # Every key is compared, so that the time taken does not tell which one matched.
        matches = [tenant for digest, tenant in self._tenants.items() if hmac.compare_digest(digest, shown)]
        if not matches:
            raise UnauthenticatedError("the API key is not valid")
        return matches[0]

    def tenant(self, authorization: str | None, asked: str) -> str:
        """Whose cache a request uses. Its key decides; only on an open server does the request's own word count."""
        tenant = self.authenticate(authorization)
        return asked if tenant is None else tenant

    def authorize_admin(self, authorization: str | None) -> bool:
        """True for the admin key. False if the server has no key of either kind, so that keys cannot decide."""
        if self._admin is None:
            if self._tenants:  # A proxy may pass strangers to a loopback listener, so that is not enough here.
                raise ForbiddenError("admin routes are off: this server has API keys, but no --admin-api-key")
            return False
        if hmac.compare_digest(self._admin, _shown(authorization, "the admin key")):
            return True
        if self.authenticate(authorization) is None:
            raise UnauthenticatedError("the admin key is not valid")
        raise ForbiddenError("this route needs the admin key")


def own_tenant(key: str) -> str:
    """The tenant of a key that was given none. It is the same on every server, and the key cannot be read from it."""
    return "key-" + _digest(f"tenant of {key}").hex()[:32]


def _shown(authorization: str | None, wanted: str) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise UnauthenticatedError(f"this request needs {wanted}; {_HOW}")
    return _digest(key.strip())


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
