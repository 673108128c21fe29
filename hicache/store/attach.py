"""Turns a user's store settings into a checked `StoreConfig`, and runs the store's local services. Imports no torch."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

import msgspec

from spillover.errors import ConfigError
from spillover.hicache.config import ProtectionKind, Secret, StoreConfig, StoreTuning
from spillover.hicache.store.secret import SECRET_VARIABLE, own_secret
from spillover.storage_backends.registry import backend_class
from spillover.units import parse_size

_LIMITS = {
    "batch_size": (1, 1024),
    "threads": (1, 64),
    "timeout_s": (0.01, 3600),
    "max_queued_reads": (1, math.inf),
    "max_queued_writes": (1, math.inf),
}
_SECRET_KEY = re.compile(r"password|secret|token|credential|key", re.IGNORECASE)
_URL_SECRET = re.compile(r"(?<=://).*(?=@)|(?<=password=)[^&]*", re.DOTALL)


def store_config(backend: str, extra: Mapping[str, Any], secret: Secret | None = None) -> StoreConfig | None:
    """`extra` mixes the backend's own keys with those that all backends share: the tuning, and `protection`."""
    settings = {str(key).replace("-", "_"): value for key, value in extra.items()}
    if len(settings) < len(extra):
        raise ConfigError("the store's extra config has a key twice, spelt with dashes and with underscores")
    if backend == "none":
        return None
    if "store_secret" in settings:  # A plug-in might accept the key silently, and the pages would not be encrypted.
        raise ConfigError(
            f"store-secret is an option of its own, not a key of the extra config; or set {SECRET_VARIABLE}"
        )
    protection: ProtectionKind | None = settings.pop("protection", None)
    if protection not in (None, *get_args(ProtectionKind)):
        raise ConfigError("the store's protection must be encrypt, sign or none")
    given = {key: settings.pop(key) for key in StoreTuning.__struct_fields__ if key in settings}
    tuning = StoreTuning(**{key: _tuning_value(key, value) for key, value in given.items() if value is not None})
    backend_type = backend_class(backend)
    try:
        checked = backend_type.check(settings)
    except ConfigError as error:
        for key in settings:  # The backend never sees the shared keys, so it cannot suggest them.
            if close := difflib.get_close_matches(key, [*StoreTuning.__struct_fields__, "protection"], n=1, cutoff=0.8):
                raise ConfigError(f"unknown store setting {key!r}; did you mean {close[0]!r}?") from error
        raise
    # A store that we start is empty, so it is encrypted by default. Any other may hold pages, or serve other servers,
    # that a new secret would make unreadable.
    protection = protection or ("encrypt" if secret or backend_type.starts_store(checked) else "none")
    return StoreConfig(
        backend=backend,
        settings=dict(checked),
        tuning=tuning,
        capacity_bytes=backend_type.capacity_bytes(checked),
        protection=protection,
        secret=None if protection == "none" else secret or own_secret(),
    )


@contextmanager
def store_services(store: StoreConfig | None) -> Iterator[StoreConfig | None]:
    """Runs this machine's share of the store, and gives the config with which its replicas reach it."""
    if store is None:
        yield None
        return
    with backend_class(store.backend).services(store.settings) as settings:
        yield msgspec.structs.replace(store, settings=dict(settings))


def public_settings(store: StoreConfig) -> dict[str, Any]:
    """The backend's settings and the shared ones, with secrets masked."""
    shared = msgspec.structs.asdict(store.tuning) | {"protection": store.protection}
    return {key: _masked(key, value) for key, value in store.settings.items()} | shared


def _tuning_value(key: str, value: object) -> Any:
    if key == "max_write_rate":
        return parse_size(value.removesuffix("/s") if isinstance(value, str) else value, key)
    kind = StoreTuning.__annotations__[key]
    low, high = _LIMITS.get(key, (0, math.inf))
    try:
        number = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        number = math.nan
    if not low <= number <= min(high, 2**62):
        span = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise ConfigError(f"{key}: expected a {'whole ' if kind is int else ''}number {span}, not {value!r}")
    return number


def _masked(key: str, value: Any) -> Any:
    if value and _SECRET_KEY.search(key):
        return "***"
    if isinstance(value, Mapping):
        return {inner_key: _masked(inner_key, inner) for inner_key, inner in value.items()}
    if isinstance(value, list):
        return [_masked(key, item) for item in value]
    return _URL_SECRET.sub("***", value) if isinstance(value, str) else value
