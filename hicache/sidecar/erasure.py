"""Erases one tenant's pages, one model's or all from the store. Pages that cannot be deleted are made unreachable.

To do that, it writes a *marker* object that holds a generation number. Page keys are derived from the generation, so
every server that reads the marker switches to new keys. Nothing touches the old pages again, so a store that evicts by
age or by use drops them before the marker. A generation only rises, and a sidecar rewrites a marker that is lost.
"""

import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from spillover.hicache.memory.layout import TRAILER_BYTES, is_intact, seal, unseal
from spillover.hicache.sidecar.keys import STORE_MARKER, Keys, MarkerGenerations, is_format_1
from spillover.storage_backends.interface import StorageBackend

_MARKER = struct.Struct("<Q")
_KEYS_PER_CALL = 1000
_UNLABELLED = (
    "Some of this model's pages have no label that names their tenant, so they were kept. Those of requests with no "
    "tenant have none, nor do those that an earlier release stored, and the store may have evicted others."
)
_UNREACHABLE = (
    "The pages were not deleted, but they are unreachable, and the store will evict them in time. A marker in the "
    "store hides them: if it is lost while no server is running, they can be read again."
)


class ClearError(Exception):
    pass


def can_list(backend: StorageBackend) -> bool:
    return type(backend).list_keys is not StorageBackend.list_keys


class Markers:
    """Tracks the highest generation seen in each marker. `scratch` must be in the memory that the backend was given."""

    def __init__(self, backend: StorageBackend, scratch: memoryview) -> None:
        self._backend = backend
        self._buffer = scratch[: _MARKER.size + TRAILER_BYTES]
        self.lock = threading.Lock()
        self._seen: dict[str, int] = {}

    def generation(self, keys: Sequence[str]) -> MarkerGenerations:
        return tuple(self._seen.get(key, 0) for key in keys)

    def catch_up(self, keys: Sequence[str], exist: Sequence[bool]) -> None:
        """Reads the markers that exist, and restores any that this sidecar has seen and the store has lost."""
        for key, exists in zip(keys, exist, strict=True):
            if exists or key in self._seen:
                with self.lock:
                    stored = self._read(key) if exists else 0
                    if stored is None:  # A damaged marker may have held any generation, so start a new one.
                        self._write(key, self._next(key))
                    elif stored < self._seen.get(key, 0):
                        self._write(key, self._seen[key], replace=exists)  # Another replica may be putting one.
                    else:
                        self._seen[key] = stored

    def advance(self, key: str) -> None:
        self.catch_up([key], self._backend.exists([key]))
        cause = "it has no room"
        with self.lock:
            for _ in _tries():
                try:
                    if self._write(key, self._next(key)):
                        return
                except ConnectionError as error:
                    cause = str(error)
        raise ClearError(f"the store can neither delete the pages nor take the marker that hides them: {cause}")

    def _next(self, key: str) -> int:
        """Uses the clock, so that the generation also exceeds that of a lost marker which this sidecar never saw."""
        return max(time.time_ns(), self._seen.get(key, 0) + 1)

    def _read(self, key: str) -> int | None:
        """None if the marker is damaged."""
        for _ in _tries():
            unseal(self._buffer)
            [size] = self._backend.batch_get([key], [self._buffer])
            if size is not None:
                is_sound = size == len(self._buffer) and is_intact(key, self._buffer)
                return _MARKER.unpack_from(self._buffer)[0] if is_sound else None
        raise ConnectionError("an erasure's marker exists but cannot be read")

    def _write(self, key: str, generation: int, replace: bool = True) -> bool:
        self._seen[key] = generation
        _MARKER.pack_into(self._buffer, 0, generation)
        seal(key, self._buffer)
        return self._backend.batch_set([key], [self._buffer], replace=replace) == [True]


class Eraser:
    """Deletes pages. `plain` is the model's keys without a secret, for pages stored before the secret was set."""

    def __init__(self, backend: StorageBackend, markers: Markers, keys: Keys, plain: Keys) -> None:
        self._backend = backend
        self._markers = markers
        self._keys = keys
        self._plain = plain

    def clear(self, tenant: str | None, every_model: bool) -> str:
        """Returns a note for the user on what remains in the store. It is empty if every page was deleted."""
        if every_model and tenant is not None:
            raise ClearError("a tenant is erased from one model at a time")
        note = ""
        try:
            if tenant is not None:
                note = self._delete_tenant(self._keys, tenant)
            elif every_model:
                self._backend.clear()
            else:
                for model in {self._keys.model, self._plain.model}:
                    self._backend.remove_prefix(f"{model}/")
        except Exception as error:  # If the store is down, the marker fails too, and so does the clear.
            cause = str(error).partition("\n")[0][:300]
            note = f"The store could not delete the pages: {cause}."
        if note:
            marker = STORE_MARKER if every_model else self._keys.model_marker
            self._markers.advance(marker if tenant is None else self._keys.tenant_marker(tenant))
            note = f"{note} {_UNREACHABLE}"
        return f"{note} {self._delete_tenant_in_the_clear(tenant)}".strip()

    def _delete_tenant(self, keys: Keys, tenant: str) -> str:
        self._backend.remove_prefix(f"{keys.model}/{keys.tenant(tenant)}/")
        if keys.is_secret:
            return ""
        if not can_list(self._backend):
            return "The store cannot list its objects, so without a secret it cannot find the tenant's pages."
        return _UNLABELLED if self._delete_labelled(keys.model, keys.tenant(tenant)) else ""

    def _delete_tenant_in_the_clear(self, tenant: str | None) -> str:
        """Deletes the tenant's pages from before the secret was set.

        It writes no marker: the marker's key would reveal the tenant, and a server with a secret never reads them.
        """
        if tenant is not None and self._keys.is_secret and can_list(self._backend):
            with suppress(Exception):  # The note on the tenant's other pages has given the cause.
                if self._delete_tenant(self._plain, tenant):
                    return "The store also holds pages from before it had a secret; clearing the model deletes them."
        return ""

    def _delete_labelled(self, model: str, label: str) -> bool:
        """Deletes the tenant's pages in format 1, and returns whether any page has no label at all."""
        heads: dict[str, list[str]] = {}
        labels: dict[str, str] = {}
        for key in self._backend.list_keys(f"{model}/"):
            page, _, last = key.rpartition("/")
            if is_format_1(page) and len(last) == len(label):
                labels[page] = last
            elif is_format_1(page):
                heads.setdefault(page, []).append(key)
        own = [page for page, found in labels.items() if found == label]
        # Delete the labels last, so that an interrupted clear can be run again.
        for batch in _batches([key for page in own for key in heads.get(page, ())] + [f"{p}/{label}" for p in own]):
            self._backend.remove(batch)
        # A page can look unlabelled because another replica erased it during the listing, so check that it exists.
        unlabelled = [keys[0] for page, keys in heads.items() if page not in labels]
        return any(any(self._backend.exists(batch)) for batch in _batches(unlabelled))


def _tries() -> Iterator[None]:
    """Retries with backoff: Mooncake fails both reads and writes of a marker while another replica replaces it."""
    for number in range(8):
        yield
        time.sleep(0.002 * 2**number)


def _batches(keys: list[str]) -> list[list[str]]:
    return [keys[start : start + _KEYS_PER_CALL] for start in range(0, len(keys), _KEYS_PER_CALL)]
