"""Loads the server's certificate and key. An error names the option and the file that is at fault."""

import ssl
from datetime import UTC, datetime
from pathlib import Path

from spillover.cluster.config import AccessConfig
from spillover.errors import ConfigError


def tls_context(config: AccessConfig) -> ssl.SSLContext | None:
    """Returns None if TLS is off. Raises ConfigError if a file cannot be used."""
    if config.certfile is None:
        return None
    keyfile = config.keyfile or config.certfile
    for option, path in ("ssl-certfile", config.certfile), ("ssl-keyfile", keyfile):
        _check_readable(option, path)

    def refuse_password() -> str:  # Otherwise OpenSSL prompts for one at the terminal.
        raise ConfigError(f"ssl-keyfile: {keyfile} is encrypted; write it in the clear with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # `load_cert_chain` does not say which of its two files is bad, so the certificate is first loaded alone.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "ssl-certfile", config.certfile)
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
    """Checks the files, and returns the hosts that the certificate is for. Raises ConfigError if it has expired."""
    if config.certfile is None:
        return []
    from cryptography import x509  # It is slow to import, and every command imports this module.

    tls_context(config)
    try:
        certificate = x509.load_pem_x509_certificate(Path(config.certfile).read_bytes())
        is_expired = certificate.not_valid_after_utc < datetime.now(UTC)
        extensions = [each.value for each in certificate.extensions]
    except (ValueError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        return []  # OpenSSL is more lenient, and will serve it. The banner's example then skips verification.
    if is_expired:
        raise ConfigError(f"ssl-certfile: the certificate in {config.certfile} has expired")
    names = next((each for each in extensions if isinstance(each, x509.SubjectAlternativeName)), ())
    return [str(name.value) for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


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
