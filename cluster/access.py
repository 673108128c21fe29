"""Who may ask what: API keys and their tenants, the admin key, and TLS. HTTP and gRPC both use it.

Nothing here puts a key in a message, and a key is compared only as a digest.
"""

import hashlib
import hmac
import ssl

from spillover.cluster.config import AccessConfig
from spillover.errors import ConfigError, SpilloverError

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


def tls_context(config: AccessConfig) -> ssl.SSLContext | None:
    """None without TLS. Raises ConfigError, which names the option, if a file cannot be used."""
    if config.certfile is None:
        return None
    keyfile = config.keyfile or config.certfile
    for option, path in ("ssl-certfile", config.certfile), ("ssl-keyfile", keyfile):
        _check_readable(option, path)

    def refuse_password() -> str:  # Left alone, OpenSSL would wait for one at the terminal.
        raise ConfigError(f"ssl-keyfile: {keyfile} is encrypted; write it in the clear with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "ssl-certfile", config.certfile)  # to tell which file is bad
    try:
        context.load_cert_chain(config.certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"ssl-keyfile: {keyfile} is not the key of the certificate {config.certfile}") from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise ConfigError(f"ssl-certfile: {config.certfile} is too weak for OpenSSL: {error.reason}") from None
        raise ConfigError(f"{keyfile} holds no private key in PEM form; give one as ssl-keyfile") from None
    if config.client_ca_file is not None:
        _check_readable("ssl-ca-certs", config.client_ca_file)
        _trust(context, "ssl-ca-certs", config.client_ca_file)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _check_readable(option: str, path: str) -> None:
    try:
        open(path, "rb").close()
    except OSError as error:
        raise ConfigError(f"{option}: cannot read {path}: {error.strerror}") from None


def _trust(context: ssl.SSLContext, option: str, path: str) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"{option}: {path} holds no certificate in PEM form") from None


def _shown(authorization: str | None, wanted: str) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise UnauthenticatedError(f"this request needs {wanted}; {_HOW}")
    return _digest(key.strip())


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
