"""A request's schema, regex, choice or grammar, checked for type and size.

The work here is bounded by the limits, however large the input. Keywords and references are left to the replica, which
reads them in a process that the kernel limits.
"""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from spillover.cluster.inputs.validation import STRICT, validate
from spillover.errors import RequestError
from spillover.workers.messages import Constraint

MAX_CONSTRAINT_LENGTH = 1 << 20  # characters
MAX_SCHEMA_DEPTH = 100  # of objects and arrays, as written

_TEXT: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(max_length=MAX_CONSTRAINT_LENGTH)], config=STRICT)
_BOM = "\ufeff"  # with which some editors begin a file
_SCALARS = (int, float, type(None))
_CONTAINERS = (dict, list, tuple, Mapping)  # The test for a dict is much quicker than that for any Mapping.
_TOO_DEEP = f"json_schema is nested too deeply; the limit is {MAX_SCHEMA_DEPTH} levels"


def check_constraint(json_schema: object, regex: object, choice: object, grammar: object) -> Constraint | None:
    values = {"json_schema": json_schema, "regex": regex, "choice": choice, "grammar": grammar}
    if len(given := [name for name, value in values.items() if value is not None]) > 1:
        raise RequestError(f"a request can have one constraint, but this has {' and '.join(given)}")
    if json_schema is not None:
        return Constraint("json_schema", _text(_schema(json_schema), "json_schema"))
    if regex is not None:
        return Constraint("regex", _text(regex, "regex"))
    if choice is not None:
        return Constraint("choice", _text(_choice(choice), "choice"))
    if grammar is not None:
        return Constraint("grammar", _text(grammar, "grammar").removeprefix(_BOM))
    return None


def _text(value: object, name: str) -> str:
    return validate(_TEXT, value, name)


def _schema(schema: object) -> str:
    """As compact JSON. Keys keep their order, which is the order of the output's."""
    try:
        if isinstance(schema, str):
            schema = json.loads(_text(schema, "json_schema").removeprefix(_BOM))
        if not isinstance(schema, Mapping):
            raise RequestError(f"json_schema must be an object, not {reprlib.repr(schema)}")
        _check_size(schema, "json_schema")
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=dict)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema is not valid JSON: {error}") from None


def _check_size(value: object, name: str) -> None:
    """Stops once the value's JSON is sure to pass a limit. The encoder would hold the GIL until it had written all."""
    length = -1  # Each item is counted with the comma, colon or bracket that follows it.
    level: list[Any] = [[value]]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        items, level = chain.from_iterable(map(_keys_and_values, level)), []
        for item in items:
            if isinstance(item, str):
                length += len(item) + 3
            elif isinstance(item, _SCALARS):
                length += len(str(item)) + 1
            elif isinstance(item, _CONTAINERS):
                length += 2
                level.append(item)
            else:
                raise TypeError(f"it holds {reprlib.repr(item)}")
            if length > MAX_CONSTRAINT_LENGTH:
                raise RequestError(f"{name} is too long; the limit is {MAX_CONSTRAINT_LENGTH} characters")
    if level:
        raise RequestError(_TOO_DEEP)


def _keys_and_values(container: list[object] | tuple[object, ...] | Mapping[object, object]) -> Iterable[object]:
    return container if isinstance(container, list | tuple) else chain(container, container.values())


def _choice(choice: object) -> str:
    if not isinstance(choice, Sequence) or isinstance(choice, str) or not choice:
        raise RequestError(f"choice must be a list of at least one string, not {reprlib.repr(choice)}")
    strings = list(choice[:MAX_CONSTRAINT_LENGTH])  # That many are too long already.
    if not all(isinstance(string, str) for string in strings):
        raise RequestError(f"choice must hold only strings, not {reprlib.repr(choice)}")
    _check_size(strings, "choice")
    return json.dumps(strings, ensure_ascii=False)
