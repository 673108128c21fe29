"""llguidance has `anyOf` but no `oneOf`, so this turns each `oneOf` into an `anyOf` of mutually exclusive branches.

Branches that already exclude each other stay as they are. Two object branches that overlap are separated by requiring
the tag property that tells them apart, or by forbidding in one a property that the other requires. Any other overlap is
refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

from spillover.workers.grammar.schemas.keywords import TYPES, Document, Node
from spillover.workers.grammar.schemas.probe import compile_error

_DEPTH = 2  # how many levels of properties and items are compared
_NOT_OBJECT = {"type": [name for name in TYPES if name != "object"]}


def replace_one_of(document: Document) -> None:
    outlines, unions = _Outlines(document), [node for node in document.nodes if "oneOf" in node]
    additions = []
    for union in unions:
        shared = outlines.of({keyword: value for keyword, value in union.items() if keyword != "oneOf"})
        branches = [_Branch({"allOf": [shared, outlines.of(branch)]}) for branch in union["oneOf"]]
        additions.append([_separate(branch, branches, document) for branch in branches])
    for union, added in zip(unions, additions, strict=True):
        options = [_both(branch, addition, document) for branch, addition in zip(union["oneOf"], added, strict=True)]
        keywords = list(union.items())  # Their order is the order of the output's properties, so it is kept.
        union.clear()
        union.update(("anyOf" if keyword == "oneOf" else keyword, value) for keyword, value in keywords)
        union["anyOf"] = options
        if (also := dict(keywords).get("anyOf")) is not None:
            union.setdefault("allOf", []).append({"anyOf": also})


def _separate(branch: "_Branch", branches: list["_Branch"], document: Document) -> Node:
    """Returns the constraints to add to `branch`, so that a value that matches it matches no other branch."""
    addition: Node = {}
    for other in branches:
        if other is branch or branch.facts.differs(other.facts, None):
            continue
        tags = [name for name in branch.facts.values if name is not None and branch.facts.differs(other.facts, name)]
        if tags:
            if branch.facts.required.isdisjoint(tags):  # pydantic does not require a tag that has a default.
                addition["required"] = sorted({*addition.get("required", ()), *tags})
        elif _is_empty(branch.outline, other.outline):
            continue
        elif missing := sorted(other.facts.required - branch.facts.required):
            undeclared = [name for name in missing if name not in branch.facts.declared]
            addition.setdefault("properties", {})[(undeclared or missing)[0]] = False
        else:
            numbers = sorted(branches.index(each) for each in (branch, other))
            document.refuse(
                f"oneOf cannot be enforced: one value could match both its branches {numbers[0]} and {numbers[1]}; "
                "give each a property with a const of its own, or use anyOf"
            )
            return {}
        if not (branch.is_object or other.is_object or _is_empty(_NOT_OBJECT, branch.outline, other.outline)):
            addition["type"] = "object"  # Constraints on properties separate only objects.
    return addition


def _both(branch: Node | bool, addition: Node, document: Document) -> Node | bool:
    if not addition:
        return branch
    document.nodes.append(addition)
    if isinstance(branch, dict) and list(branch) == ["$ref"]:  # llguidance cannot add to a recursive reference.
        return document.define({"allOf": [document.target(branch), addition]})
    return {"allOf": [branch, addition]}


def _is_empty(*outlines: Node) -> bool:
    """Whether llguidance can prove that no value matches them all."""
    return compile_error({"allOf": outlines}).startswith("Unsatisfiable schema")


class _Outlines:
    """Builds outlines. An outline is a schema without references that allows all that the original does, or more."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._targets: dict[tuple[str, int], Node | bool] = {}

    def of(self, node: Node | bool, depth: int = _DEPTH) -> Node | bool:
        if isinstance(node, bool) or depth < 0:
            return node is not False
        outline: Node = {"allOf": [self.of(part, depth) for part in node.get("allOf", ())]}
        for keyword, value in node.items():
            match keyword:
                case "$ref":
                    outline["allOf"].append(self._of_target(node, depth))
                case "anyOf" | "oneOf":
                    outline["allOf"].append({"anyOf": [self.of(part, depth) for part in value]})
                case "properties" | "patternProperties":
                    outline[keyword] = {name: self.of(part, depth - 1) for name, part in value.items()}
                case "prefixItems":
                    outline[keyword] = [self.of(part, depth - 1) for part in value]
                case "items" | "additionalProperties":
                    outline[keyword] = self.of(value, depth - 1)
                case _ if keyword not in ("allOf", "format", "multipleOf"):  # Validators disagree on the last two.
                    outline[keyword] = value
        return outline

    def _of_target(self, node: Node, depth: int) -> Node | bool:
        if (key := (node["$ref"], depth)) not in self._targets:
            self._targets[key] = True  # A recursive reference finds this, and stops.
            self._targets[key] = self.of(self._document.target(node), depth)
        return self._targets[key]


@dataclass(frozen=True)
class _Facts:
    """Simple facts about an outline. Comparing them spares a large union one llguidance call per pair of branches."""

    values: dict[str | None, set[Any]] = field(default_factory=dict)  # allowed, by property; None is the value itself
    required: frozenset[str] = frozenset()
    declared: frozenset[str] = frozenset()

    @classmethod
    def of(cls, outline: Node | bool) -> "_Facts":
        if isinstance(outline, bool):
            return cls()
        properties = {name: cls.of(part).values for name, part in outline.get("properties", {}).items()}
        values = {name: each[None] for name, each in properties.items() if None in each}
        listed = [outline["const"]] if "const" in outline else outline.get("enum")
        if listed is not None and not any(isinstance(value, dict | list) for value in listed):
            values[None] = {(isinstance(value, bool), value) for value in listed}  # In Python, True equals 1.
        parts = [cls(values, frozenset(outline.get("required", ())), frozenset(properties))]
        parts += map(cls.of, outline.get("allOf", ()))
        if outline.get("anyOf"):
            parts.append(reduce(cls._either, map(cls.of, outline["anyOf"])))
        return reduce(cls._both, parts)

    def differs(self, other: "_Facts", name: str | None) -> bool:
        return name in self.values and name in other.values and self.values[name].isdisjoint(other.values[name])

    def _both(self, other: "_Facts") -> "_Facts":
        values = self.values | other.values | self._common(other, set.intersection)
        return _Facts(values, self.required | other.required, self.declared | other.declared)

    def _either(self, other: "_Facts") -> "_Facts":
        return _Facts(self._common(other, set.union), self.required & other.required, self.declared | other.declared)

    def _common(self, other: "_Facts", merge: Callable[[set[Any], set[Any]], set[Any]]) -> dict[str | None, set[Any]]:
        return {name: merge(values, other.values[name]) for name, values in self.values.items() if name in other.values}


class _Branch:
    def __init__(self, outline: Node) -> None:
        self.outline = outline
        self.facts = _Facts.of(outline)

    @cached_property
    def is_object(self) -> bool:
        return _is_empty(_NOT_OBJECT, self.outline)
