"""The server's certificate and key: loading them, and saying which file is at fault when that fails."""

import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

from spillover.cluster.config import AccessConfig
from spillover.errors import ConfigError

_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED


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


def certified_names(config: AccessConfig) -> list[str]:
    """The hosts that the certificate is for, if a client would accept it. Raises ConfigError if it has expired.

    Only a handshake makes Python's `ssl` tell this, so one is run in memory.
    """
    context = tls_context(config)
    if context is None or config.certfile is None:
        return []
    context.verify_mode = ssl.CERT_NONE
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    pem = Path(config.certfile).read_text("ascii", errors="ignore")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        for leaf in re.findall(r"-+BEGIN CERTIFICATE-+[^-]*-+END CERTIFICATE-+", pem)[:1]:
            trusting.load_verify_locations(cadata=leaf)
        client, server = trusting.wrap_bio(down, up), context.wrap_bio(up, down, server_side=True)
        for side in client, server, client, server, client:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
    except ssl.SSLError as error:
        if getattr(error, "verify_code", None) == _EXPIRED:
            raise ConfigError(f"ssl-certfile: the certificate in {config.certfile} has expired") from None
        return []
    certificate: dict[str, Any] = client.getpeercert() or {}
    return [name for kind, name in certificate.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]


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
