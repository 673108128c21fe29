"""How the commands print: tables, a progress line, and text that came from a server."""

import sys
from collections.abc import Iterator, Mapping, Sequence


def printable(value: object) -> str:
    """Blanks out control characters, so that text from a server cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def table(rows: Sequence[Mapping[str, object]]) -> Iterator[str]:
    """Lays out rows that map headings to cells. A cell may be None or empty, and a column of those is left out."""
    columns = []
    for heading in rows[0] if rows else ():
        cells = ["" if row[heading] is None else printable(row[heading]) for row in rows]
        if any(cells):
            align = str.rjust if any(cell[:1].isdigit() for cell in cells) else str.ljust
            width = max(map(len, [heading, *cells]))
            columns.append([align(cell or "-", width) for cell in [heading, *cells]])
    return ("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def formatted(figures: Mapping[str, object], columns: Mapping[str, tuple[str, str]]) -> dict[str, object]:
    """Makes a row for `table`. `columns` gives each figure's heading and format."""
    return {heading: format(figures[key], form) if key in figures else None for key, (heading, form) in columns.items()}


def show_progress(text: str) -> None:
    """Overwrites the terminal's last line. An empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
