"""Remembers each page's parent, so that a store can evict a prompt from its tail. Without its head, no page can hit.

It is only a hint: a page that was never noted, or has been forgotten, counts as the first of its prompt.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

_MAX_PAGES = 1 << 16


def page_of(key: str) -> str:
    return key.rpartition("/")[0]


class PageOrder:
    def __init__(self) -> None:
        self.page_bytes = 0
        self._parents: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, parents: Mapping[str, str], page_bytes: int) -> None:
        with self._lock:
            self.page_bytes = page_bytes
            for page, parent in parents.items():
                self._parents[page] = parent
                self._parents.move_to_end(page)
            while len(self._parents) > _MAX_PAGES:
                self._parents.popitem(last=False)

    def parent(self, key: str) -> str | None:
        return self._parents.get(page_of(key))

    def depths(self, keys: Sequence[str]) -> dict[str, int]:
        """Maps the keys' pages and their ancestors to their depth in the prompt, from 1. Parents come first."""
        depths: dict[str, int] = {}
        for key in keys:
            unplaced = []
            page: str | None = page_of(key)
            while page is not None and page not in depths:
                unplaced.append(page)
                page = self._parents.get(page)
            for depth, each in enumerate(reversed(unplaced), 1 if page is None else depths[page] + 1):
                depths[each] = depth
        return depths

    def fit(self, keys: Sequence[str], capacity_bytes: int) -> list[bool]:
        """Whether each key's page fits in a store beside the pages before it."""
        depths = self.depths(keys)
        return [depths[page_of(key)] * self.page_bytes <= capacity_bytes for key in keys]

    def keys_to_renew(self, keys: Sequence[str]) -> list[str]:
        """The keys of the pages' ancestors, deepest first. Touching them before a put keeps LRU from evicting them.

        Renewing them at every put would be quadratic, so it is done at depths 1 to 16, then at every 2nd up to 32, at
        every 4th up to 64, and so on. At most an eighth of a prompt is then newer than its head.
        """
        depths, pages = self.depths(keys), set(map(page_of, keys))
        if not any(depths[page] % (1 << max(0, depths[page].bit_length() - 4)) == 0 for page in pages):
            return []
        heads = sorted({key.rpartition("/")[2] for key in keys})
        return [f"{page}/{head}" for page in reversed(depths) if page not in pages for head in heads]
