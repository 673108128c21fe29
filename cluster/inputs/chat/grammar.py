"""Grammars, in llguidance's Lark, for a turn that must call tools, or must reason before a constrained answer.

llguidance is imported on first use, so that `Engine` runs on a machine that lacks it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from spillover.cluster.inputs.chat.formats import ID, ID_PATTERN, CallFormat, ReasoningFormat
from spillover.errors import RequestError
from spillover.workers.messages import Constraint

MAX_GBNF_LENGTH = 16384  # characters; converting it takes time that grows with the square of this


class Arguments(NamedTuple):
    schema: Mapping[str, Any]
    is_strict: bool  # Otherwise a keyword that cannot be enforced is passed over, and not refused.


Schemas = Mapping[str, Arguments]  # by the tool's name

# Arguments are spaced as templates write them. If white space were free, a confused model could write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class TurnGrammar:
    """Methods add rules, and return an expression for them. `token_of` gives a mark's own token, if it has one."""

    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self._token_of = token_of
        self._rules = ["TEXT: /(?s:.*)/"]

    def finish(self, prefix: str, alternatives: Sequence[str]) -> str:
        return "\n".join([f"start: {prefix} ({' | '.join(alternatives)})", *self._rules])

    def reasoning(self, marks: ReasoningFormat, *, is_open: bool) -> str:
        rest = f"{self._text_through(marks.closing)} /\\n\\n?/?"
        return rest if is_open else f"({self._mark(marks.opening)} {rest})?"

    def answer(self, constraint: Constraint) -> str:
        match constraint.kind:
            case "json_schema":
                schema = json.loads(constraint.text)
                options = schema.get("x-guidance")
                return self._json(schema, is_strict=not (isinstance(options, dict) and options.get("lenient")))
            case "regex":
                from llguidance import regex_to_lark

                return self._rule(f"/{regex_to_lark(constraint.text, '')}/")
            case "choice":
                return self._rule(" | ".join(map(_literal, json.loads(constraint.text))))
        return self._rule(f"%lark {{\n{_as_lark(constraint.text)}\n}}")

    def calls(self, calls: CallFormat, schemas: Schemas, *, is_parallel: bool, is_marked: bool) -> str:
        """`is_marked` asks for the opening even where the format can do without it."""
        opening = self._mark(calls.opening) if is_marked or not calls.is_bare else ""
        return f"{opening} {self._after_opening(calls, schemas, is_parallel)}"

    def text_or_calls(self, calls: CallFormat, schemas: Schemas, *, is_parallel: bool) -> str:
        """Any text, but whatever begins as a call must go on as a valid one."""
        rest = self._after_opening(calls, schemas, is_parallel)
        if calls.is_bare:
            return f"{self._mark(calls.opening)}? {rest} | /[^{{<\\s](?s:.*)/"
        return f"TEXT | {self._text_through(calls.opening)} {rest}"

    def _after_opening(self, calls: CallFormat, schemas: Schemas, is_parallel: bool) -> str:
        heads = (
            f"{self._spelt(calls.head(name), calls)} {self._json({**schema, 'type': 'object'}, is_strict=is_strict)}"
            for name, (schema, is_strict) in schemas.items()
        )
        call = self._rule(f"({' | '.join(heads)}) {self._spelt(calls.tail + calls.closing, calls)}")
        more = ""
        if is_parallel and calls.separator is not None:
            opening = "" if calls.is_list else self._mark(calls.opening)
            more = f"({_literal(calls.separator)} {opening} {call})*"
        return self._rule(f'"[" {call} {more} "]"' if calls.is_list else f"{call} {more}")

    def _spelt(self, text: str, calls: CallFormat) -> str:
        """A format's text, with its marks and any id."""
        symbols = {mark: self._mark(mark) for mark in calls.marks} | {ID: f"/{ID_PATTERN}/"}
        parts = re.split(f"({'|'.join(map(re.escape, symbols))})", text)
        return " ".join(symbols.get(part) or _literal(part) for part in parts if part)

    def _text_through(self, mark: str) -> str:
        """The parser sees only text, so a mark counts even if the model spells it out."""
        spelt = self._rule(f"TEXT {_literal(mark)}", "[lazy]")
        return spelt if self._token_of(mark) is None else f"({spelt} | TEXT {self._mark(mark)})"

    def _mark(self, mark: str) -> str:
        token = self._token_of(mark)
        return _literal(mark) if token is None else f"<[{token}]>"

    def _json(self, schema: Mapping[str, Any], *, is_strict: bool) -> str:
        styled = {**schema, "x-guidance": {**_JSON_STYLE, "lenient": not is_strict}}
        return self._rule(f"%json {json.dumps(styled, ensure_ascii=False, separators=(',', ':'))}")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _as_lark(grammar: str) -> str:
    from spillover.workers.grammar.gbnf import as_lark, is_lark

    if len(grammar) > MAX_GBNF_LENGTH and not is_lark(grammar):
        raise RequestError(f"beside tools or reasoning, the limit for GBNF is {MAX_GBNF_LENGTH} characters; use Lark")
    try:
        return as_lark(grammar)
    except ValueError as error:
        raise RequestError(f"grammar cannot be compiled: {str(error)[:200]}") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
