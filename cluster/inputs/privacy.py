"""Refuses a privacy field that would have no effect, because it is misspelt or in the wrong place.

Other unknown fields are ignored. Ignoring one of these would store or share a prompt that its sender meant to protect.
"""

import re
import string
from collections.abc import Container, Iterable, Iterator

from spillover.errors import RequestError

FIELDS = ("no_store", "cache_salt", "extra_key", "tenant")

_LONGEST = 32  # characters in a name that could still be a near spelling
_SIGNS = re.compile(r"[\W_]+")


def check_names(names: Iterable[str], place: str = "", harmless: Container[str] = ()) -> None:
    """`names` are all about to be ignored. `harmless` are the fields whose name may mean something else there."""
    for name in names:
        field = _SPELLINGS.get(_SIGNS.sub("", name).lower()) if len(name) <= _LONGEST else None
        if field is not None and field not in harmless:
            raise RequestError(f"sets {place}{name}, which would have no effect; set {field} at the top of the body")


def _one_slip_from(word: str) -> Iterator[str]:
    """With a letter dropped, swapped with the next, replaced or added."""
    for index in range(len(word) + 1):
        head, tail = word[:index], word[index:]
        yield head + tail[1:]
        yield head + tail[1:2] + tail[:1] + tail[2:]
        for letter in string.ascii_lowercase:
            yield head + letter + tail[1:]
            yield head + letter + tail


_SPELLINGS = {spelling: field for field in FIELDS for spelling in _one_slip_from(field.replace("_", ""))}
