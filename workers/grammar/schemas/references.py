"""Finds what a `$ref` points at within its own document, by JSON pointer, `$id` or anchor. Nothing is fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_DATA = {"const", "default", "enum", "examples"}  # keywords that hold data, in which `$id` means nothing
_BY_NAME = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}


class References:
    def __init__(self, root: Any) -> None:
        self._named: dict[tuple[str, str], Any] = {("", ""): root}  # by URI and anchor
        self._bases: dict[int, str] = {}  # by the `id` of a subschema
        self._id_keyword = "id" if isinstance(root, dict) and "draft-04" in str(root.get("$schema")) else "$id"
        self._index(root, "")

    def target(self, schema: dict[str, Any]) -> Any:
        """What the schema's `$ref` names, or None."""
        uri, fragment = _resolve(self._bases.get(id(schema), ""), schema["$ref"])
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        target: Any = self._named.get((uri, ""))
        try:
            for step in fragment.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    def _index(self, schema: Any, base: str) -> None:
        if isinstance(schema, list):
            for item in schema:
                self._index(item, base)
        if not isinstance(schema, dict):
            return
        if isinstance(name := schema.get(self._id_keyword), str):
            base, anchor = _resolve(base, name)
            self._named.setdefault((base, anchor), schema)
        self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in ("$anchor", "$dynamicAnchor") and isinstance(value, str):
                self._named[base, value] = schema
            elif keyword not in _DATA:
                self._index(list(value.values()) if keyword in _BY_NAME and isinstance(value, dict) else value, base)


def _resolve(base: str, reference: str) -> tuple[str, str]:
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri), unquote(fragment)
