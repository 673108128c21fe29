"""Parses a backend's settings, for its `check` method. Errors never quote a string, which may hold a password."""

import difflib
import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from spillover.errors import ConfigError
from spillover.storage_backends.interface import Settings

Parser = Callable[[object, str], Any]  # takes a value and the name to call it by, as `units.parse_size` does


def read_settings(backend: str, settings: Settings, **fields: tuple[Parser, object]) -> dict[str, Any]:
    """Parses every field, each declared as `(parser, default)`. A missing or null setting takes the default."""
    for key in settings:
        if key not in fields:
            raise ConfigError(f"the {backend} store has no setting {key!r}; {suggest(str(key), fields)}")
    return {
        key: parse(default if settings.get(key) is None else settings[key], f"the {backend} store's {key}")
        for key, (parse, default) in fields.items()
    }


def parse_text(value: object, name: str) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ConfigError(f"{name} must be text, not {_describe(value)}")
    return value


def parse_count(value: object, name: str) -> int:
    digits = re.fullmatch(r"\s*([0-9]{1,12})(\.0*)?\s*", str(value))
    if digits is None:
        raise ConfigError(f"{name} must be a whole number, 0 or more, not {_describe(value)}")
    return int(digits[1])


def require_client(backend: str, module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigError(f"the {backend} store needs its client; in Spillover's folder run: pip install '.[{extra}]'")


def suggest(name: str, valid: Iterable[str]) -> str:
    names = sorted(set(valid))
    guess = "".join(f"did you mean {near!r}? " for near in difflib.get_close_matches(name, names, n=1, cutoff=0.5))
    return f"{guess}valid names: {', '.join(names)}"


def _describe(value: object) -> str:
    if isinstance(value, int | float):
        return repr(value)
    return "this text" if isinstance(value, str) else f"a {type(value).__name__}"
