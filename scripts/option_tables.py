"""Writes the tables of docs/reference/options.md from the options themselves. `make docs` runs it.

A comment in the page names each table's first and last option, in the order of `ServeOptions`. The rest is left alone.
"""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from spillover.options.advice import dashed
from spillover.options.table import ALIASES, ServeOptions

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "options.md"

_TABLE = re.compile(r"(<!-- options from (\w+) to (\w+):.*?-->\n).*?(<!-- end -->)", re.DOTALL)
_STATED_DEFAULT = re.compile(r" \(default: (.*)\)$")
_CODE = re.compile(r"`[^`]*`|(\b[A-Za-z0-9]+(?:_[A-Za-z0-9]+)+\b|@[A-Z]+)")  # what is marked, or should be


def with_fresh_tables(page: str) -> str:
    names, listed = list(ServeOptions.model_fields), []

    def table(match: re.Match[str]) -> str:
        start, first, last, end = match.groups()
        if unknown := {first, last} - set(names):
            raise SystemExit(f"a table of {PAGE.name} is bounded by {', '.join(sorted(unknown))}, which is no option")
        listed.extend(own := names[names.index(first) : names.index(last) + 1])
        return "\n".join([start, "| Option | Default | Meaning |", "|---|---|---|", *map(_row, own), "", end])

    page = _TABLE.sub(table, page)
    if misplaced := [name for name in names if listed.count(name) != 1]:
        raise SystemExit(
            f"each option belongs in one table of {PAGE.name}; change the bounds for {', '.join(misplaced)}"
        )
    return page


def _row(name: str) -> str:
    field = ServeOptions.model_fields[name]
    spellings = [name, *(alias for alias, target in ALIASES.items() if target == name)]
    meaning = _as_code(_STATED_DEFAULT.sub("", field.description or ""))
    if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
        meaning = f"{meaning} (one of {', '.join(f'`{choice}`' for choice in choices)})"
    dashes = "" if name == "store_secret" else "--"
    cells = [", ".join(f"`{dashes}{dashed(each)}`" for each in spellings), _default(field), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _as_code(text: str) -> str:
    return _CODE.sub(lambda match: f"`{match[1]}`" if match[1] else match[0], text)


def _default(field: FieldInfo) -> str:
    if stated := _STATED_DEFAULT.search(field.description or ""):
        return _as_code(stated[1])
    if field.is_required():
        return "required"
    match field.default:
        case bool():
            return "on" if field.default else "off"
        case int() | float():
            return str(field.default).removesuffix(".0")
        case str():
            return f"`{field.default}`"
        case _:
            return "unset"


if __name__ == "__main__":
    PAGE.write_text(with_fresh_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
