"""Looks up, fetches and puts one rank's heads of pages. A fetch lands in the host pool, and is always verified.

A page counts only if all of its heads do. Results count only the leading run of pages, since a page's KV is useless
without the pages before it.
"""

import os
import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress, groupby
from operator import itemgetter

from msgspec import Struct

from spillover.hicache.config import ProtectionKind, Secret
from spillover.hicache.memory.layout import TRAILER_BYTES, HostLayout, seal, unseal
from spillover.hicache.sidecar.erasure import Eraser, Markers, can_list
from spillover.hicache.sidecar.keys import Keys, is_format_1
from spillover.hicache.sidecar.protection import Checksum, Protection
from spillover.storage_backends.interface import HoldTerms, StorageBackend

_MAX_STAGING_BYTES = 32 << 20  # for each thread; a larger batch is encrypted and put in parts


class SelfTestError(Exception):
    pass


class _Object(Struct):
    page_index: int  # the page's position in the call
    local_head: int
    key: str


def staging_bytes(layout: HostLayout, protection: ProtectionKind, batch_size: int) -> int:
    """The size of one put's staging area, which holds its encrypted objects or, without encryption, its labels."""
    if protection != "encrypt":
        return batch_size * TRAILER_BYTES
    return min(batch_size * len(layout.heads), max(1, _MAX_STAGING_BYTES // layout.object_bytes)) * layout.object_bytes


class PageStore:
    def __init__(
        self,
        backend: StorageBackend,
        layout: HostLayout,
        pool: memoryview,
        staging: Sequence[memoryview] = (),
        protection: ProtectionKind = "none",
        secret: Secret | None = None,
    ) -> None:
        """`staging` has `staging_bytes` for each concurrent put. It and `pool` must lie in the backend's memory."""
        self.backend = backend
        self._layout = layout
        self._pool = pool
        self._staging: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for area in staging:
            self._staging.put(area)
        self._protection = _protection_for(protection, secret)
        self._keys = Keys(layout.root, protection, secret)
        self._markers = Markers(backend, layout.scratch(pool))
        self.eraser = Eraser(backend, self._markers, self._keys, Keys(layout.root))

    def exists(self, names: Sequence[bytes], tenant: str = "") -> int:
        """Returns how many leading pages exist. With no names it still reads the markers, and so checks the store."""
        start, size = 0, 4  # Most lookups miss at once, so ask about little at first.
        markers = self._keys.markers(tenant)  # They go with the first batch, which saves a round trip.
        while markers or start < len(names):
            generation = self._markers.generation(markers)
            objects = self._objects(self._pages(names[start : start + size], tenant), names[start : start + size])
            found = self.backend.exists([*markers, *_keys(objects)])
            self._markers.catch_up(markers, found[: len(markers)])
            if self._markers.generation(markers) != generation:
                continue
            for each, exists in zip(objects, found[len(markers) :], strict=True):
                if not exists:
                    return start + each.page_index
            start, size, markers = start + size, min(8 * size, 256), []
        return len(names)

    def absent(self, names: Sequence[bytes], tenant: str = "") -> set[int]:
        """Returns the indexes of the names that lack any of this rank's objects."""
        markers = self._keys.markers(tenant)
        self._markers.catch_up(markers, self.backend.exists(markers))
        objects = self._objects(self._pages(names, tenant), names)
        found = self.backend.exists(_keys(objects)) if objects else []
        return {each.page_index for each, exists in zip(objects, found, strict=True) if not exists}

    def batch_get(self, names: Sequence[bytes], pages: Sequence[int], tenant: str = "") -> tuple[int, bool]:
        """Returns how many leading pages arrived intact, and whether the next one was damaged rather than missing."""
        objects = self._objects(self._pages(names, tenant), names)
        buffers = self._buffers(objects, pages)
        for buffer in buffers:
            unseal(buffer)
        for each, is_intact in zip(objects, self._protection.fetch(self.backend, _keys(objects), buffers), strict=True):
            if not is_intact:
                return each.page_index, is_intact is not None
        return len(names), False

    def batch_set(
        self, names: Sequence[bytes], pages: Sequence[int], tenants: Sequence[str] = (), *, overwrite: bool = False
    ) -> int:
        """Returns how many leading pages the store then holds. An existing key is kept unless `overwrite` is set."""
        tenants = tenants or [""] * len(names)
        markers = list({marker for tenant in set(tenants) for marker in self._keys.markers(tenant)})
        self._markers.catch_up(markers, self.backend.exists(markers))
        page_keys = self._pages_of(names, tenants)
        objects = self._objects(page_keys, names)
        stored = self._put(_keys(objects), self._buffers(objects, pages), overwrite)
        first_heads = [each for each in compress(objects, stored) if self._layout.heads[each.local_head].head == 0]
        self._label([(page_keys[each.page_index], tenants[each.page_index]) for each in first_heads])
        return objects[stored.index(False)].page_index if False in stored else len(names)

    def trim(self, name: bytes, page: int, num_tokens: int) -> None:
        """Zeroes a tail's unused slots before it is put, since they hold the KV of later tokens or of other requests.

        A load may be copying the page meanwhile, but no step reads those slots before it has written them.
        """
        for local_head, share in enumerate(self._layout.heads):
            if share.stores(name):
                self._layout.zero_after(self._layout.object(self._pool, local_head, page), num_tokens)

    def note_order(
        self, names: Sequence[bytes], parents: Sequence[bytes], tenants: Sequence[str], page_bytes: int
    ) -> None:
        """Tells the backend which page comes before each of these, and how much room a page takes in the store.

        A prompt's first page has an empty parent. `page_bytes` is the size of a page's KV alone, over all ranks.
        """
        page_keys = self._pages_of(names, tenants)
        stored_bytes = page_bytes // self._layout.payload_bytes * self._layout.object_bytes
        if any(map(self._needs_label, page_keys, tenants)):
            stored_bytes += TRAILER_BYTES
        pairs = zip(page_keys, self._pages_of(parents, tenants), parents, strict=True)
        self.backend.note_order({page: before for page, before, parent in pairs if parent}, stored_bytes)

    def hold(self, names: Sequence[bytes], tenant: str, ttl_s: float, share: float, page_bytes: int) -> HoldTerms:
        """Holds every rank's heads of these pages, and their labels, without which an erasure could not find them."""
        markers = self._keys.markers(tenant)  # Pages that another server has erased must not be kept.
        self._markers.catch_up(markers, self.backend.exists(markers))
        heads, label = range(page_bytes // self._layout.payload_bytes), self._keys.tenant(tenant)
        keys = []
        for page in self._pages(names, tenant):
            keys += [f"{page}/{head}" for head in heads]
            keys += [f"{page}/{label}"] if self._needs_label(page, tenant) else []
        return self.backend.hold(keys, ttl_s, label, share)

    def remove(self, names: Sequence[bytes]) -> None:
        self.backend.remove(_keys(self._objects(self._pages(names, ""), names)))

    def self_test(self) -> bool:
        """Writes an object, reads it back and removes it. False if the store had no room for it."""
        key, buffer = f"selftest/{os.urandom(16).hex()}", self._layout.scratch(self._pool)[:4096]
        with self._markers.lock:  # The markers use the same scratch buffer.
            buffer[:] = os.urandom(len(buffer))
            if self._put([key], [buffer], overwrite=False) != [True]:
                return False
            try:
                self._read_back(key, buffer)
            finally:
                with suppress(Exception):  # A store that forbids removal is still usable.
                    self.backend.remove([key])
        return True

    def _read_back(self, key: str, buffer: memoryview) -> None:
        buffer[:] = bytes(len(buffer))
        if self.backend.exists([key]) != [True]:
            raise SelfTestError("an object that was just written does not exist")
        if list(self._protection.fetch(self.backend, [key], [buffer])) != [True]:
            raise SelfTestError("an object that was just written did not come back intact")

    def _put(self, keys: list[str], pages: list[memoryview], overwrite: bool) -> list[bool]:
        def sealed(index: int, staging: memoryview) -> memoryview:
            return self._protection.seal(keys[index], pages[index], staging)

        if self._protection.needs_staging:
            return self._put_staged(keys, self._layout.object_bytes, sealed, overwrite)
        buffers = [sealed(index, page) for index, page in enumerate(pages)]
        return self.backend.batch_set(keys, buffers, replace=overwrite)

    def _label(self, pages: list[tuple[str, str]]) -> None:
        """Puts an empty *label* object beside each format-1 page, so that an erasure can find its tenant's pages."""

        def sealed(index: int, staging: memoryview) -> memoryview:
            seal(keys[index], staging)
            return staging

        keys = [f"{page}/{self._keys.tenant(tenant)}" for page, tenant in pages if self._needs_label(page, tenant)]
        if keys:
            self._put_staged(keys, TRAILER_BYTES, sealed, overwrite=False)

    def _needs_label(self, page: str, tenant: str) -> bool:
        return bool(tenant) and is_format_1(page) and can_list(self.backend)

    def _put_staged(
        self, keys: list[str], slot_bytes: int, fill: Callable[[int, memoryview], memoryview], overwrite: bool
    ) -> list[bool]:
        """Puts the keys in as many batches as the staging area needs. `fill(index, slot)` returns a key's object."""
        area = self._staging.get()
        try:
            slots = [area[end - slot_bytes : end] for end in range(slot_bytes, len(area) + 1, slot_bytes)]
            stored: list[bool] = []
            while len(stored) < len(keys) and all(stored):
                part = keys[len(stored) : len(stored) + len(slots)]
                buffers = [fill(len(stored) + index, slots[index]) for index in range(len(part))]
                stored += self.backend.batch_set(part, buffers, replace=overwrite)
            return stored
        finally:
            self._staging.put(area)

    def _pages(self, names: Sequence[bytes], tenant: str) -> list[str]:
        return self._keys.pages(names, tenant, self._markers.generation(self._keys.markers(tenant)))

    def _pages_of(self, names: Sequence[bytes], tenants: Sequence[str]) -> list[str]:
        runs = groupby(zip(names, tenants, strict=True), key=itemgetter(1))
        return [page for tenant, run in runs for page in self._pages([name for name, _ in run], tenant)]

    def _objects(self, page_keys: list[str], names: Sequence[bytes]) -> list[_Object]:
        """The objects of these pages that this rank is responsible for. Other holders of a head handle the rest."""
        heads = list(enumerate(self._layout.heads))
        return [
            _Object(index, local_head, f"{page_keys[index]}/{share.head}")
            for index, name in enumerate(names)
            for local_head, share in heads
            if share.stores(name)
        ]

    def _buffers(self, objects: list[_Object], pages: Sequence[int]) -> list[memoryview]:
        return [self._layout.object(self._pool, each.local_head, pages[each.page_index]) for each in objects]


def _protection_for(kind: ProtectionKind, secret: Secret | None) -> Protection:
    if kind == "none":
        return Checksum()
    from spillover.hicache.sidecar.ciphers import Encryption, Signature  # OpenSSL takes megabytes in each sidecar.

    assert secret is not None
    return Encryption(secret) if kind == "encrypt" else Signature(secret)


def _keys(objects: list[_Object]) -> list[str]:
    return [each.key for each in objects]
