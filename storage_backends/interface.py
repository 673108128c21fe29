"""What a storage backend is. A backend knows keys and bytes, never models or pages.

Keys are `/`-separated runs of lower-case letters and digits. Every buffer is a slice of the memory that the backend
was opened with, so a backend can move bytes with no copy of its own. Calls come from several threads at once, in a
process that is killed if one overstays its deadline: a backend needs no timeouts or retries, and raises when the
store cannot be reached. It need not detect damage either, since the caller verifies all that it reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Settings = Mapping[str, Any]


class StorageBackend(ABC):
    @classmethod
    def check(cls, settings: Settings) -> Settings:
        """Returns the user's settings complete, as JSON values, or raises `ConfigError`. Contacts no store.

        Checking what it returned changes nothing.
        """
        return settings

    @classmethod
    def services(cls, settings: Settings) -> AbstractContextManager[Settings]:
        """Runs whatever this machine must run for the store, and gives the settings with which ranks reach it."""
        return nullcontext(settings)

    @classmethod
    def capacity_bytes(cls, settings: Settings) -> int | None:
        """How much the store holds, if the settings say."""
        return None

    @abstractmethod
    def __init__(self, settings: Settings, memory: memoryview) -> None:
        """Connects. `memory` stays mapped for as long as the backend is open."""

    @abstractmethod
    def exists(self, keys: Sequence[str]) -> list[bool]:
        """Which keys are there. A hint: a later get may still miss."""

    @abstractmethod
    def batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> Iterable[int | None]:
        """Reads each object into its buffer, and returns its size, or None if it is missing.

        For an object that is not its buffer's size, any other number will do, and the buffer may hold anything.
        A backend that reads one object at a time can do so lazily: each is then verified while the CPU still caches it.
        """

    @abstractmethod
    def batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview], *, replace: bool = False) -> list[bool]:
        """Writes each buffer whole or not at all, skipping keys that exist unless `replace` is set.

        Returns whether the store now has each key; False means that it had no room.
        """

    @abstractmethod
    def clear(self) -> None:
        """Removes every object that Spillover wrote, and nothing else."""

    def remove(self, keys: Sequence[str]) -> None:
        """Removes these objects; a missing one is no error. Optional: the cache never removes a page.

        Without it, what the self-test and `spillover bench store` write stays until the store evicts it.
        """
        raise NotImplementedError("this backend cannot remove an object")

    def close(self) -> None:  # noqa: B027
        """Releases connections. Not called when the process is killed."""
