"""Sorts a schema's keywords: those that llguidance enforces are kept, annotations are dropped, the rest are refused."""

import reprlib
from collections.abc import Callable
from typing import Any

from spillover.workers.grammar.schemas.numbers import BOUNDS, is_exact_divisor, is_number, is_read_exactly
from spillover.workers.grammar.schemas.references import References
from spillover.workers.grammar.schemas.strings import names_as_properties, pattern_error, respell_classes

Node = dict[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


def _is_list_of(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(test, value))


# The keywords that are kept, each with a check that its value is well formed. `_copy` checks subschemas.
_FORMS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in TYPES or _is_list_of(value, TYPES.__contains__),
    "required": lambda value: _is_list_of(value, lambda name: isinstance(name, str)),
    "multipleOf": lambda value: is_number(value) and value > 0,
    **dict.fromkeys(["const", "items", "additionalProperties"], lambda _: True),
    **dict.fromkeys(["$ref", "format", "pattern"], lambda value: isinstance(value, str)),
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], lambda value: isinstance(value, list)),
    **dict.fromkeys(["properties", "patternProperties"], lambda value: isinstance(value, dict)),
    **dict.fromkeys(BOUNDS, is_number),
    **dict.fromkeys(_COUNTS, lambda value: is_number(value) and value >= 0 and value % 1 == 0),
}
# The keywords that llguidance lacks, each with the type that it applies to, if there is only one.
_UNENFORCED: dict[str, str | None] = {
    **dict.fromkeys(["$dynamicRef", "$recursiveRef", "if", "not"]),
    **dict.fromkeys(["contains", "uniqueItems", "unevaluatedItems"], "array"),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], "object"),
    **dict.fromkeys(["propertyNames", "unevaluatedProperties"], "object"),
}


class Document:
    """A copy of a schema in draft 2020-12, with only the kept keywords, and each `$ref` pointing into one `$defs`."""

    def __init__(self, schema: Any, *, is_lenient: bool) -> None:
        self.nodes: list[Node] = []  # every subschema of the copy, for later passes to change in place
        self.definitions: dict[str, Node | bool] = {}
        self._is_lenient = is_lenient
        self._references = References(schema)
        self._names: dict[int, str] = {}  # by the `id` of a reference's target
        self._uncopied: list[Any] = []
        root = self._copy(schema)
        self.root: Node = root if isinstance(root, dict) else {"allOf": [root]}
        while self._uncopied:
            target = self._uncopied.pop()
            self.definitions[self._names[id(target)]] = self._copy(target)

    def target(self, node: Node) -> Node | bool:
        return self.definitions[node["$ref"].removeprefix("#/$defs/")]

    def define(self, node: Node) -> Node:
        """Adds a definition, and returns a reference to it."""
        self.definitions[name := str(len(self.definitions))] = node
        return {"$ref": f"#/$defs/{name}"}

    def refuse(self, reason: str) -> None:
        """Raises ValueError. For a lenient schema it returns instead, and the caller drops the keyword."""
        if not self._is_lenient:
            raise ValueError(reason)

    def _copy(self, schema: Any) -> Node | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self.refuse(f"a schema must be an object or a boolean, not {reprlib.repr(schema)}")
            return True
        if "not" in schema and _allows_all(schema["not"]):
            return False
        node: Node = {}
        names = None
        for keyword, value in _modernised(schema).items():
            if keyword == "propertyNames" and (names := self._names_as_properties(value)) is not None:
                continue
            if reason := self._objection(keyword, value, schema):
                self.refuse(reason)
            elif keyword in _FORMS:
                node[keyword] = self._copy_value(keyword, value, schema)
        if names:
            node.setdefault("allOf", []).append(self._copy(names))
        self.nodes.append(node)
        return node

    def _names_as_properties(self, names: Any) -> Node | None:
        """Expresses `propertyNames` in keywords that llguidance has, or returns None if that cannot be done."""
        if isinstance(names, dict) and list(_assertions(names)) == ["$ref"] and isinstance(names["$ref"], str):
            names = self._references.target(names)  # pydantic writes a dict's enum keys as a `$ref`.
        if not isinstance(names, dict):
            return None
        names = _assertions(names)
        if not all(keyword in _FORMS and _FORMS[keyword](value) for keyword, value in names.items()):
            return None
        return names_as_properties(names)

    def _copy_value(self, keyword: str, value: Any, schema: Node) -> Any:
        match keyword:
            case "items" | "additionalProperties":
                return self._copy(value)
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                return [self._copy(item) for item in value]
            case "properties" | "patternProperties":
                return {name: self._copy(item) for name, item in value.items()}
            case "pattern":
                return respell_classes(value)
            case "$ref":
                if id(target := self._references.target(schema)) not in self._names:
                    self._names[id(target)] = str(len(self._names))
                    self._uncopied.append(target)
                return f"#/$defs/{self._names[id(target)]}"
        return min(int(value), 2**32 - 1) if keyword in _COUNTS else value  # llguidance counts in 32 bits.

    def _objection(self, keyword: str, value: Any, schema: Node) -> str | None:
        if keyword in _UNENFORCED and not _excludes_nothing(keyword, value, schema):
            return f"the keyword {keyword} cannot be enforced"
        if keyword in _FORMS and not _FORMS[keyword](value):
            return f"{keyword} cannot be {reprlib.repr(value)}"
        match keyword:
            case "$ref" if self._references.target(schema) is None:
                return f"$ref {reprlib.repr(value)} names no part of this schema"
            case "const" | "enum" if not is_read_exactly(value):
                return f"{keyword} cannot be enforced: it has a number with more digits than a double keeps"
            case "multipleOf" if not is_exact_divisor(value):
                return f"multipleOf {reprlib.repr(value)} cannot be enforced: it is too long or inexact as a double"
            case "format" if value == "regex" and _may_be("string", schema):
                return "the format regex cannot be enforced"
            case "pattern" if _may_be("string", schema) and (error := pattern_error(value)):
                return f"pattern {reprlib.repr(value)} cannot be enforced: {error}"
            case "minProperties" if value > _num_required(schema) + 1 and _may_be("object", schema):
                return "minProperties cannot be enforced past one more than are required, since a name could repeat"
        return None


def _modernised(schema: Node) -> Node:
    """Rewrites older drafts' tuples and boolean exclusive bounds in draft 2020-12's form."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    return schema


def _excludes_nothing(keyword: str, value: Any, schema: Node) -> bool:
    if (kind := _UNENFORCED[keyword]) and not _may_be(kind, schema):
        return True
    match keyword:
        case "not":
            return value is False
        case "if":
            return _allows_all(schema.get("then", True)) and _allows_all(schema.get("else", True))
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(item == [] or _allows_all(item) for item in value.values())
    return _allows_all(value)


def _allows_all(schema: Any) -> bool:
    return not _assertions(schema) if isinstance(schema, dict) else schema is True


def _assertions(schema: Node) -> Node:
    """The schema without its annotations."""
    return {key: value for key, value in schema.items() if key in _FORMS or key in _UNENFORCED}


def _may_be(kind: str, schema: Node) -> bool:
    types = schema.get("type", kind)
    return kind in (types if isinstance(types, list) else [types])


def _num_required(schema: Node) -> int:
    return len(set(schema["required"])) if _FORMS["required"](schema.get("required")) else 0
