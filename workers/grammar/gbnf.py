"""Converts GBNF to llguidance's Lark. Its converter misreads some characters, so those are escaped first."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

# llguidance's own check for Lark takes hours on a megabyte of newlines, and holds the GIL.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE)
_PART = re.compile(r'#[^\r\n]*|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\.', re.DOTALL)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\]]"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ANY = "[\\x00-\U0010ffff]"  # The converter's dot would not match a newline.


def is_lark(grammar: str) -> bool:
    return _LARK.search(grammar) is not None


def as_lark(grammar: str) -> str:
    """Takes Lark or GBNF, and raises ValueError for neither. Converting GBNF takes time quadratic in its length."""
    if is_lark(grammar):
        return grammar
    try:
        return gbnf_to_lark(_PART.sub(_escape_part, grammar))
    except MemoryError:
        raise
    except Exception as error:  # The converter raises a bare Exception.
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None


def _escape_part(match: re.Match[str]) -> str:
    part = match[0]
    if part.startswith('"'):
        return re.sub(_CHARACTER, lambda each: each[0] if each[0] == '"' else _escape_character(each[0]), part)
    if part.startswith("["):
        opening = "[^" if part.startswith("[^") else "["
        ranges = part.removeprefix(opening)
        return opening + _RANGE.sub(lambda ends: "-".join(map(_escape_character, filter(None, ends.groups()))), ranges)
    return _ANY if part == "." else part


def _escape_character(character: str) -> str:
    r"""The converter reads "\u00e9ab" as U+E9AB, and leaves `&&`, `--` and `~~` to act as operators in a class."""
    if len(character) > 2:
        character = chr(int(character[2:], 16))
    elif len(character) == 2:
        return character
    return f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character
