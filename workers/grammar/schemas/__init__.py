"""Rewrites a JSON schema into one that llguidance enforces exactly, or refuses it and names the keyword at fault.

The invariant: any value that the result allows, the original allows too. The exception is a lenient schema, which loses
the keywords that would be refused. This code has no limit on its time or memory, so it runs only in a grammar process.
"""

import contextlib
from typing import Any

from spillover.workers.grammar.schemas.keywords import Document, Node
from spillover.workers.grammar.schemas.numbers import tighten_bounds
from spillover.workers.grammar.schemas.one_of import replace_one_of
from spillover.workers.grammar.schemas.probe import compile_error
from spillover.workers.grammar.schemas.strings import escape_options, tighten_strings

_WHITESPACE = r"[ \t\r\n]{1,32}"  # between two JSON tokens; left unbounded, a model can pad for ever


def rewrite_schema(schema: Any) -> Node:
    """Raises ValueError. `x-guidance` holds llguidance's options, of which `lenient` is one."""
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    if options.get("whitespace_flexible", True):
        options = {"whitespace_pattern": _WHITESPACE} | options
    if not options.get("lenient"):
        return _rewrite(Document(schema, is_lenient=False), options)

    with contextlib.suppress(ValueError, RecursionError):
        rewritten = _rewrite(Document(schema, is_lenient=True), options)
        if not compile_error(rewritten):
            return rewritten
    # Keywords can pass one by one, yet contradict each other or be too complex together. Keep only the outer type.
    return {"x-guidance": options} | ({"type": "object"} if schema.get("type") == "object" else {})


def _rewrite(document: Document, options: Node) -> Node:
    replace_one_of(document)  # This comes first, because it must compare the branches as they were written.
    for node in document.nodes:
        tighten_bounds(node)
        tighten_strings(node)
    options = options | escape_options(document.nodes, document.refuse)
    return document.root | {"$defs": document.definitions, "x-guidance": options}
