"""A request's schema, regex, choice or grammar, checked for type and size. The replica compiles it."""

import json
import reprlib
from collections.abc import Mapping, Sequence

from spillover.cluster.checks import check_string
from spillover.errors import RequestError
from spillover.workers.messages import Constraint

MAX_CONSTRAINT_LENGTH = 1 << 20  # characters
MAX_SCHEMA_DEPTH = 100  # of objects and arrays, as written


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
        return Constraint("grammar", _text(grammar, "grammar"))
    return None


def _text(value: object, name: str) -> str:
    return check_string(value, name, most=MAX_CONSTRAINT_LENGTH)


def _schema(schema: object) -> str:
    """As compact JSON. Keys keep their order, which is the order of the output's."""
    too_deep = RequestError(f"json_schema is nested too deeply; the limit is {MAX_SCHEMA_DEPTH} levels")
    try:
        if isinstance(schema, str):
            schema = json.loads(_text(schema, "json_schema"))
        if not isinstance(schema, Mapping):
            raise RequestError(f"json_schema must be an object, not {reprlib.repr(schema)}")
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)
    except RecursionError:
        raise too_deep from None
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema is not valid JSON: {error}") from None
    _text(text, "json_schema")
    level: list[object] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [child for node in level for child in _children(node) if isinstance(child, Mapping | list | tuple)]
    if level:
        raise too_deep
    return text


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {reprlib.repr(value)}")
    return dict(value)


def _children(node: object) -> Sequence[object]:
    return node if isinstance(node, list | tuple) else list(_as_dict(node).values())


def _choice(choice: object) -> str:
    if not isinstance(choice, Sequence) or isinstance(choice, str) or not choice:
        raise RequestError(f"choice must be a list of at least one string, not {reprlib.repr(choice)}")
    if not all(isinstance(string, str) for string in choice):
        raise RequestError(f"choice must hold only strings, not {reprlib.repr(choice)}")
    return json.dumps(list(choice), ensure_ascii=False)
