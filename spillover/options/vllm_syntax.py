"""Rewrites the forms of a flag that only vLLM's parser takes into those that argparse does."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from spillover.errors import ConfigError
from spillover.options.advice import dashed
from spillover.options.entry_kinds import Alias
from spillover.options.other_servers import NAMES

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)
_LONG_FORMS = {
    name: f"--{dashed(entry.option)}" if isinstance(entry, Alias) else entry.names.split()[0]
    for entry in NAMES
    for name in entry.names.split()
    if re.fullmatch(r"-[a-z]+", name)
}


def standard_flags(argv: Sequence[str]) -> list[str]:
    """Takes `--tp_size`, `-tp`, and JSON that is given a key at a time, as in `--limit-mm-per-prompt.image 2`."""
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    arguments = iter(argv)
    for argument in arguments:
        if argument == "--" or not (match := _FLAG.fullmatch(argument)):
            result += [argument, *(arguments if argument == "--" else ())]
            continue
        flag, path, value = _LONG_FORMS.get(match[1], dashed(match[1])), match[2].split(".")[1:], match[3]
        if not path:
            result.append(flag if value is None else f"{flag}={value}")
            continue
        if (value := next(arguments, "--") if value is None else value).startswith("--"):
            raise ConfigError(f"{flag}{match[2]} needs a value")
        if flag not in objects:
            result.append(f"{flag}.")  # It holds the flag's place, where it ends the values of the flag before.
        _put(objects.setdefault(flag, {}), path, value, flag)
    if both := [flag for flag in objects if flag in (each.partition("=")[0] for each in result)]:
        raise ConfigError(f"{both[0]} is given both whole and by its keys; give it one way")
    places = {f"{flag}.": f"{flag}={json.dumps(keys)}" for flag, keys in objects.items()}
    return [places.get(each, each) for each in result]


def _put(target: Any, path: list[str], text: str, flag: str) -> None:
    for key in path[:-1]:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise ConfigError(f"{flag} gives {key} both a value and keys")
    target[path[-1]] = text
    with suppress(ValueError, RecursionError):
        target[path[-1]] = json.loads(text)
