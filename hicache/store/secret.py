"""The store's secret: how it is read from the user, and how one is made for a user who gives none.

Only a key derived from the secret leaves this module, and no message here repeats a value.
"""

import fcntl
import os
import re
import secrets
import stat

from blake3 import blake3

from spillover.errors import ConfigError
from spillover.folders import cache_folder
from spillover.hicache.config import Secret

SECRET_VARIABLE = "SPILLOVER_STORE_SECRET"

_MIN_LENGTH = 16
_HOW_TO_MAKE = "`openssl rand -hex 32` makes a good one"


def parse_secret(value: object, source: str) -> Secret:
    """`source` names the value in error messages. A byte order mark and surrounding whitespace are stripped."""
    text = value.removeprefix("\ufeff").strip() if isinstance(value, str) else ""
    if len(text) < _MIN_LENGTH:
        raise ConfigError(f"{source} must be text of at least {_MIN_LENGTH} characters; {_HOW_TO_MAKE}")
    if re.fullmatch(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+", text):  # Used literally, such a value would be easy to guess.
        raise ConfigError(f"{source} holds a variable or a command that was not expanded; give the secret itself")
    return Secret(blake3(text.encode(errors="surrogatepass"), derive_key_context="Spillover store secret").digest())


def secret_from_environment() -> Secret | None:
    for variable in os.environ.keys() - {SECRET_VARIABLE}:  # A misspelt name would leave the pages unencrypted.
        if re.fullmatch(r"SPILLOVER_?(STOR(AG)?E_?)?SECRET(S|_?KEY)?(_FILE)?", variable, re.IGNORECASE):
            raise ConfigError(f"{variable} would set no secret; put the secret in {SECRET_VARIABLE}, and unset this")
    value = os.environ.get(SECRET_VARIABLE)
    return None if value is None else parse_secret(value, SECRET_VARIABLE)


def own_secret() -> Secret:
    """This user's secret on this machine, made on first use. Servers that start at the same moment get the same one."""
    path = cache_folder() / "store-secret"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # A copied file may be open to others.
            if (mode := stat.S_IMODE(os.fstat(file.fileno()).st_mode)) & stat.S_IRWXO:
                os.fchmod(file.fileno(), mode & ~stat.S_IRWXO)
            if not (text := file.read()):
                file.write(text := f"{secrets.token_hex(32)}\n")
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(
            f"cannot keep the store's secret in {path}: {error.strerror}; set {SECRET_VARIABLE} ({_HOW_TO_MAKE})"
        ) from None
    return parse_secret(text, str(path))
