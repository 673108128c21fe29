"""Pages in a store: one rank's heads of them, straight from and into its host pool, and verified on every read.

A page counts only if all of its heads do, and only as part of the leading run, since KV is useless without all that
came before it.
"""

import os
from collections.abc import Iterable, Sequence

from spillover.hicache.layout import HostLayout, is_intact, seal, unseal
from spillover.hicache.names import object_key
from spillover.storage_backends.interface import StorageBackend


class SelfTestError(Exception):
    pass


class PageStore:
    def __init__(self, backend: StorageBackend, layout: HostLayout, pool: memoryview) -> None:
        self.backend = backend
        self._layout = layout
        self._pool = pool

    def exists(self, names: Sequence[bytes]) -> int:
        """How many leading pages the store says that it has."""
        num_pages, size = 0, 4
        while num_pages < len(names):  # Most lookups miss at once, so ask about little at first.
            asked = names[num_pages : num_pages + size]
            found = self._leading_pages(self.backend.exists(self._keys(asked)))
            num_pages += found
            if found < len(asked):
                break
            size = min(8 * size, 256)
        return num_pages

    def batch_get(self, names: Sequence[bytes], pages: Sequence[int]) -> tuple[int, bool]:
        """How many leading pages arrived intact, and whether the run ended at damage rather than absence."""
        keys, buffers = self._keys(names), self._buffers(pages)
        for buffer in buffers:
            unseal(buffer)
        sizes = self.backend.batch_get(keys, buffers)
        for index, (key, buffer, size) in enumerate(zip(keys, buffers, sizes, strict=True)):
            if size != len(buffer) or not is_intact(key, buffer):
                return index // len(self._layout.heads), size is not None
        return len(names), False

    def batch_set(self, names: Sequence[bytes], pages: Sequence[int], *, overwrite: bool = False) -> int:
        """How many leading pages the store now has. Keys that exist are skipped, unless `overwrite` is set."""
        keys, buffers = self._keys(names), self._buffers(pages)
        ours = [share.writes(name) for name in names for share in self._layout.heads]
        objects = {key: buffer for key, buffer, is_ours in zip(keys, buffers, ours, strict=True) if is_ours}
        for key, buffer in objects.items():
            seal(key, buffer)
        results = self.backend.batch_set(list(objects), list(objects.values()), replace=overwrite) if objects else []
        stored = dict(zip(objects, results, strict=True))
        return self._leading_pages(stored.get(key, True) for key in keys)

    def self_test(self) -> bool:
        """Writes an object and reads it back. False if the store had no room for it."""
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
        return True

    def _keys(self, names: Sequence[bytes]) -> list[str]:
        return [object_key(self._layout.root, name, share.head) for name in names for share in self._layout.heads]

    def _buffers(self, pages: Sequence[int]) -> list[memoryview]:
        local_heads = range(len(self._layout.heads))
        return [self._layout.object(self._pool, local_head, page) for page in pages for local_head in local_heads]

    def _leading_pages(self, per_key: Iterable[bool]) -> int:
        return [*per_key, False].index(False) // len(self._layout.heads)
