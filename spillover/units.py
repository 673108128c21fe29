"""Parses sizes in bytes, and formats sizes, token counts and times."""

import math
import re

from spillover.errors import ConfigError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|(b))?", re.IGNORECASE)
_PREFIXES = "kmgt"


def parse_size(value: object, key: str, *, bare_unit_bytes: int = 1) -> int:
    """Parses `512MiB`, `40 GB` or `4g`. A bare number is in `bare_unit_bytes`. `key` names the setting in errors."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return int(value * bare_unit_bytes)
    match = _SIZE.fullmatch(value.strip()) if isinstance(value, str) and len(value) < 64 else None
    if match is None:
        raise ConfigError(f"{key}: {value!r} is not a size; write it like 512MiB or 40GB")
    number, prefix, binary, plain_bytes = match.groups()
    if prefix:
        unit_bytes = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1)
    else:
        unit_bytes = 1 if plain_bytes else bare_unit_bytes
    return int(float(number) * unit_bytes)


def format_size(size_bytes: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes >= 1024**power:
            return f"{size_bytes / 1024**power:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def format_tokens(num_tokens: float) -> str:
    for suffix, unit in ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if num_tokens >= unit:
            return f"{num_tokens / unit:.4g}{suffix}"
    return f"{num_tokens:.0f}"


def format_seconds(seconds: float) -> str:
    for name, unit, least in ("h", 3600, 2), ("min", 60, 2), ("s", 1, 0.9995):
        if seconds >= least * unit:
            return f"{seconds / unit:,.3g} {name}"
    return f"{seconds * 1000:.3g} ms"
