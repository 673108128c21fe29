"""One JSON object of a quantisation config. Each key must be asked for, or be known not to change the values."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from spillover.errors import ConfigError

Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]

_T = TypeVar("_T")
_MAX_SHOWN = 80  # characters of a value, in an error


class Settings:
    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self._path = path
        self._asked: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        """A value of type `kind`. Without a default, the key is required. Null counts as missing."""
        self._asked.add(key)
        if key not in self._values:
            if default is ...:
                raise ConfigError(f"{self._path}{key} is missing")
            return default
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise self.refusal(key, str(error)) from None

    def choose(self, key: str, choices: Collection[_T], default: Any = ...) -> _T:
        """One of `choices`, in which a string is in lower case."""
        value = self.get(key, Any, default)
        for choice in choices:
            if choice == (value.lower() if isinstance(value, str) else value):
                return choice
        raise self.refusal(key, f"supported: {', '.join(map(str, choices))}")

    def group_size(self, key: str, default: Any = ...) -> int:
        """Configs write -1 for a whole row, which becomes 0."""
        if self._values.get(key) == -1:
            self._asked.add(key)
            return 0
        return int(self.get(key, Size, default))

    def inner(self, key: str) -> "Settings | None":
        values = self.get(key, dict[str, Any], None)
        return Settings(values, f"{self._path}{key}.") if values else None

    def each_inner(self, key: str) -> dict[str, "Settings"]:
        members = self.get(key, dict[str, dict[str, Any]], {})
        return {name: Settings(values, f"{self._path}{key}.{name}.") for name, values in members.items()}

    def refuse_others(self, harmless: str = "") -> None:
        """`harmless` lists keys that say how the checkpoint was made or is to be run. Any key may be off or empty."""
        for key, value in self._values.items():
            if key not in self._asked and key not in harmless.split() and value not in (False, [], {}):
                raise self.refusal(key)

    def refusal(self, key: str, hint: str = "") -> ConfigError:
        shown = json.dumps(self._values.get(key))
        shown = shown if len(shown) <= _MAX_SHOWN else f"{shown[:_MAX_SHOWN]}..."
        return ConfigError(f"{self._path}{key} {shown} is not supported" + (f"; {hint}" if hint else ""))
