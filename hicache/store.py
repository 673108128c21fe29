"""Pages in a store: one rank's heads of them, straight from and into its host pool, and verified on every read.

A page counts only if all of its heads do, and only as part of the leading run, since KV is useless without all that
came before it.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from spillover.hicache.layout import HostLayout, is_intact, seal, unseal
from spillover.hicache.names import object_key
from spillover.storage_backends.interface import StorageBackend


class SelfTestError(Exception):
    pass


class _Object(NamedTuple):
    page_index: int  # among the call's
    local_head: int
    key: str


class PageStore:
    def __init__(self, backend: StorageBackend, layout: HostLayout, pool: memoryview) -> None:
        self.backend = backend
        self._layout = layout
        self._pool = pool

    def exists(self, names: Sequence[bytes]) -> int:
        """How many leading pages the store says that it has."""
        start, size = 0, 4  # Most lookups miss at once, so ask about little at first.
        while start < len(names):
            objects = self._objects(names[start : start + size])
            for each, exists in zip(objects, self.backend.exists(_keys(objects)), strict=True):
                if not exists:
                    return start + each.page_index
            start, size = start + size, min(8 * size, 256)
        return len(names)

    def batch_get(self, names: Sequence[bytes], pages: Sequence[int]) -> tuple[int, bool]:
        """How many leading pages arrived intact, and whether the run ended at damage rather than absence."""
        objects = self._objects(names)
        buffers = self._buffers(objects, pages)
        for buffer in buffers:
            unseal(buffer)
        for each, buffer, size in zip(objects, buffers, self.backend.batch_get(_keys(objects), buffers), strict=True):
            if size != len(buffer) or not is_intact(each.key, buffer):
                return each.page_index, size is not None
        return len(names), False

    def batch_set(self, names: Sequence[bytes], pages: Sequence[int], *, overwrite: bool = False) -> int:
        """How many leading pages the store now has. Keys that exist are skipped, unless `overwrite` is set."""
        objects = self._objects(names)
        buffers = self._buffers(objects, pages)
        for each, buffer in zip(objects, buffers, strict=True):
            seal(each.key, buffer)
        stored = self.backend.batch_set(_keys(objects), buffers, replace=overwrite)
        return objects[stored.index(False)].page_index if False in stored else len(names)

    def remove(self, names: Sequence[bytes]) -> None:
        self.backend.remove(_keys(self._objects(names)))

    def self_test(self) -> bool:
        """Writes an object, reads it back and removes it. False if the store had no room for it."""
        key, buffer = f"selftest/{os.urandom(16).hex()}", self._layout.scratch(self._pool)[:4096]
        buffer[:] = os.urandom(len(buffer))
        seal(key, buffer)
        if self.backend.batch_set([key], [buffer]) != [True]:
            return False
        buffer[:] = bytes(len(buffer))
        if self.backend.exists([key]) != [True]:
            raise SelfTestError("an object that was just written does not exist")
        if list(self.backend.batch_get([key], [buffer])) != [len(buffer)] or not is_intact(key, buffer):
            raise SelfTestError("an object that was just written did not come back intact")
        with suppress(Exception):  # A store that allows no removal still serves.
            self.backend.remove([key])
        return True

    def _objects(self, names: Sequence[bytes]) -> list[_Object]:
        """Those that are this rank's to move. The other holders of a head answer for the rest."""
        return [
            _Object(index, local_head, object_key(self._layout.root, name, share.head))
            for index, name in enumerate(names)
            for local_head, share in enumerate(self._layout.heads)
            if share.stores(name)
        ]

    def _buffers(self, objects: list[_Object], pages: Sequence[int]) -> list[memoryview]:
        return [self._layout.object(self._pool, each.local_head, pages[each.page_index]) for each in objects]


def _keys(objects: list[_Object]) -> list[str]:
    return [each.key for each in objects]
