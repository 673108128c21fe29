"""Seals an object for the store and verifies it on return: with a checksum, a signature or encryption.

Every kind binds the object to its key, so a valid object under another key fails. See docs/internals/format.md.

`page` is an object in the host pool: the payload, then room for the trailer. `seal` returns the bytes to put, and never
writes to the payload, which a load may be reading. If `open` returns True, `page` holds the verified, plain payload.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from spillover.hicache.memory.layout import RunningChecksum, is_intact, seal
from spillover.storage_backends.interface import StorageBackend

_WHOLE_BYTES = 3 << 19  # An object of up to this size is still in the CPU's caches once all of it has been read.


class Protection(ABC):
    needs_staging = False  # whether `seal` writes the object to `staging`

    @abstractmethod
    def seal(self, key: str, page: memoryview, staging: memoryview) -> memoryview: ...

    @abstractmethod
    def open(self, key: str, page: memoryview) -> bool: ...

    def fetch(self, backend: StorageBackend, keys: list[str], pages: list[memoryview]) -> Iterator[bool | None]:
        """Reads and opens each object. Yields whether it is intact, or None if it is missing."""
        for key, page, size in zip(keys, pages, backend.batch_get(keys, pages), strict=True):
            yield None if size is None else size == len(page) and self.open(key, page)


class Checksum(Protection):
    def seal(self, key: str, page: memoryview, staging: memoryview) -> memoryview:
        seal(key, page)
        return page

    def open(self, key: str, page: memoryview) -> bool:
        return is_intact(key, page)

    def fetch(self, backend: StorageBackend, keys: list[str], pages: list[memoryview]) -> Iterator[bool | None]:
        is_small = not pages or len(pages[0]) <= _WHOLE_BYTES  # All have one size.
        return (super().fetch if is_small else self._fetch_by_blocks)(backend, keys, pages)

    def _fetch_by_blocks(
        self, backend: StorageBackend, keys: list[str], pages: list[memoryview]
    ) -> Iterator[bool | None]:
        checksums = list(map(RunningChecksum, keys, pages))
        sizes = backend.batch_get_by_blocks(keys, pages, [checksum.advance for checksum in checksums])
        for checksum, page, size in zip(checksums, pages, sizes, strict=True):
            yield None if size is None else size == len(page) and checksum.is_intact()
