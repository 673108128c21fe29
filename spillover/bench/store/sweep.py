"""Times a store over object sizes, batches and threads, within a budget of time and bytes.

A *turn* puts new pages, looks them up, fetches them and removes them. Cases take turns in rounds, so that a slow moment
of the store is not blamed on one of them. Pages have random names under a random root, so the benchmark never touches a
server's pages.
"""

import math
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from statistics import median
from typing import TypeVar

from msgspec.structs import replace

from spillover.bench.store.rank import StoreClient, StoreFailure, random_pool
from spillover.errors import ConfigError, SpilloverError
from spillover.hicache.config import StoreConfig
from spillover.hicache.memory.layout import TRAILER_BYTES, HeadShare, HostLayout
from spillover.hicache.sidecar.keys import Keys
from spillover.hicache.store.attach import store_services
from spillover.hicache.transfers import Connect, Fetch, Lookup, Put, Remove
from spillover.storage_backends.interface import StorageBackend
from spillover.storage_backends.registry import backend_class
from spillover.terminal import show_progress
from spillover.units import format_size

_NUM_ROUNDS = 3
_DEADLINES = 4  # Calls get this many times the config's `timeout_s`, so that too short a timeout can be measured.
_TIME_SHARES = {"put": 0.4, "lookup": 0.05, "fetch": 0.4}  # of a turn; the removal takes the rest
_WAVES = 4  # If time and space allow, a turn makes at least this many calls on each thread.
_TURN_BYTES = 128 << 20  # It makes more calls if they stay within these bytes and `_TURN_OBJECTS`.
_TURN_OBJECTS = 4096
_OBJECTS_PER_REMOVAL = 256
_ADVICE: dict[str | None, str] = {
    None: "; if the store is evicting, lower --max-bytes",
    "full": "; lower --max-bytes",
    "timeout": "; raise timeout_s in the extra config, or lower --batch-size",
}

_T = TypeVar("_T")


@dataclass(eq=False)
class StoreCase:
    payload_bytes: int
    num_heads: int
    batch_size: int
    threads: int
    speeds: dict[str, list[float]] = field(default_factory=dict)  # by kind of call: each turn's bytes a second
    calls_s: dict[str, list[float]] = field(default_factory=dict)
    skipped: str | None = None  # the flag or setting that ruled it out

    def __str__(self) -> str:
        return f"objects of {format_size(self.payload_bytes)}, batch {self.batch_size}, threads {self.threads}"

    @property
    def page_bytes(self) -> int:
        return self.num_heads * (self.payload_bytes + TRAILER_BYTES)

    @property
    def wave_bytes(self) -> int:
        """The bytes of one call on each thread, which is the least that can measure this case."""
        return self.threads * self.batch_size * self.page_bytes

    @property
    def round_trip_s_per_byte(self) -> float:
        return 1 / self.bytes_per_s("put") + 1 / self.bytes_per_s("fetch")

    def bytes_per_s(self, kind: str) -> float:
        return median(self.speeds[kind])

    def latency_s(self, kind: str, share: float) -> float:
        times = sorted(self.calls_s[kind])
        return times[math.ceil(share * len(times)) - 1]

    def num_turn_pages(self, max_bytes: int) -> int:
        enough = min(_TURN_BYTES // self.page_bytes, _TURN_OBJECTS // self.num_heads) // self.batch_size
        affordable = max_bytes // self.page_bytes // self.batch_size
        return self.batch_size * min(affordable, max(enough, _WAVES * self.threads))


def can_remove(store: StoreConfig) -> bool:
    return backend_class(store.backend).remove is not StorageBackend.remove


def is_private(store: StoreConfig) -> bool:
    """Whether the sweep runs on a store of its own, which is deleted when the sweep ends."""
    return store.backend == "file" or (store.backend == "mooncake" and not store.settings["master_server_address"])


@contextmanager
def _kept_apart(store: StoreConfig, max_bytes: int) -> Iterator[StoreConfig]:
    """Yields the store's config, changed so that the benchmark cannot cost a running server its pages."""
    with ExitStack() as stack:
        settings = store.settings
        if store.backend == "file":  # In the servers' folder, these writes would evict the servers' pages.
            settings = {"path": stack.enter_context(_own_folder(settings["path"], max_bytes)), "max_size": 2**62}
        elif store.backend == "mooncake" and not is_private(store):
            settings = settings | {"global_segment_size": 0}  # Pages put in our segment would vanish with it.
        reachable = stack.enter_context(store_services(replace(store, settings=settings)))
        assert reachable is not None
        yield reachable


def _own_folder(parent: str, max_bytes: int) -> tempfile.TemporaryDirectory[str]:
    try:
        os.makedirs(parent, 0o700, exist_ok=True)
        if 2 * max_bytes > (free_bytes := shutil.disk_usage(parent).free):
            raise ConfigError(f"{parent!r} has {format_size(free_bytes)} free; lower --max-bytes to half of that")
        return tempfile.TemporaryDirectory(prefix="spillover-bench-", dir=parent)
    except OSError as error:
        raise ConfigError(f"cannot write to {parent!r}: {error.strerror}") from None


class StoreSweep:
    """Measures the cases, and stores the results in them. Its byte counts stay correct even if `run` fails."""

    def __init__(self, store: StoreConfig, cases: Sequence[StoreCase], max_bytes: int, duration_s: float) -> None:
        self.root = os.urandom(32)
        self.key_prefix = Keys(self.root, store.protection, store.secret).model
        self.written_bytes = self.left_bytes = self.peak_bytes = 0
        self.stop_signal = 0  # Once set, `run` lets the calls under way end, removes their pages and returns.
        self._store = self._reachable = store
        self._duration_s = duration_s
        self._removes = can_remove(store)
        # If the backend cannot remove pages they pile up, so each case gets one turn and a share of `max_bytes`.
        self._turn_bytes = max_bytes if self._removes else max_bytes // len(cases)
        self._num_rounds = _NUM_ROUNDS if self._removes else 1
        for case in cases:
            if case.wave_bytes > self._turn_bytes:
                case.skipped = "--max-bytes"
        self._cases = sorted((case for case in cases if not case.skipped), key=lambda case: case.wave_bytes)
        if not self._cases:
            least = min(case.wave_bytes for case in cases) * (1 if self._removes else len(cases))
            raise ConfigError(f"no case fits --max-bytes; the smallest needs {least:,} bytes")

    @property
    def pool_bytes(self) -> int:
        return max(self._layout(cases).size_bytes for cases in self._by_size())

    def run(self) -> None:
        tuning, most_threads = self._store.tuning, max(case.threads for case in self._cases)
        largest_batch = max(case.batch_size for case in self._cases)
        timeout_s = _DEADLINES * tuning.timeout_s
        tuning = replace(tuning, threads=most_threads, batch_size=largest_batch, timeout_s=timeout_s)
        with _kept_apart(self._store, self.pool_bytes) as store, random_pool(self.pool_bytes) as (pool_fd, _):
            self._reachable = replace(store, tuning=tuning)
            for cases in self._until_stopped(self._by_size()):
                with closing(StoreClient(self._layout(cases), pool_fd)) as rank:
                    rank.run([Connect(self._reachable)])
                    self._run_rounds(rank, cases, self._duration_s * len(cases) / len(self._cases))

    def _by_size(self) -> list[list[StoreCase]]:
        sizes = sorted({case.payload_bytes for case in self._cases})
        return [[case for case in self._cases if case.payload_bytes == size] for size in sizes]

    def _layout(self, cases: list[StoreCase]) -> HostLayout:
        return HostLayout(
            root=self.root,
            heads=[HeadShare(head) for head in range(cases[0].num_heads)],
            num_pages=max(case.num_turn_pages(self._turn_bytes) for case in cases),
            payload_bytes=cases[0].payload_bytes,
        )

    def _run_rounds(self, rank: StoreClient, cases: list[StoreCase], budget_s: float) -> None:
        """Runs the small cases first. Their speed predicts whether a larger case would end in time."""
        ends_at, deadline_s = time.monotonic() + budget_s, _DEADLINES * self._store.tuning.timeout_s
        for number in range(1, self._num_rounds + 1):
            for case in self._until_stopped(cases):
                costs = [each.round_trip_s_per_byte for each in cases if each.speeds]
                needed_s = case.wave_bytes * min(costs, default=0)
                if not costs or needed_s < min(ends_at - time.monotonic(), deadline_s):
                    show_progress(f"round {number} of {self._num_rounds}: {case}")
                    try:
                        self._take_turn(rank, case, budget_s / len(cases) / self._num_rounds)
                    finally:
                        show_progress("")
                    case.skipped = None
                elif not case.speeds:
                    case.skipped = "--duration" if needed_s < deadline_s else "timeout_s"

    def _take_turn(self, rank: StoreClient, case: StoreCase, turn_s: float) -> None:
        names: list[bytes] = []

        def measure(kind: str, calls: Iterable[Put | Lookup | Fetch]) -> None:
            in_time = _in_time(self._until_stopped(calls), case.threads, _TIME_SHARES[kind] * turn_s)
            if (timing := rank.run(in_time, case.threads)).calls_s:
                size_bytes = len(timing.calls_s) * case.batch_size * case.page_bytes
                case.speeds.setdefault(kind, []).append(size_bytes / timing.elapsed_s)
                case.calls_s.setdefault(kind, []).extend(timing.calls_s)

        def puts() -> Iterator[Put]:
            for start in range(0, case.num_turn_pages(self._turn_bytes), case.batch_size):
                names.extend(os.urandom(32) for _ in range(case.batch_size))
                self.written_bytes += case.batch_size * case.page_bytes
                self.left_bytes += case.batch_size * case.page_bytes
                self.peak_bytes = max(self.peak_bytes, self.left_bytes)
                yield Put(names[start:], list(range(start, len(names))), overwrite=False)

        try:
            measure("put", puts())
            # Fetch each page into another's slot, so that a byte which the store leaves unwritten fails the check.
            shift = random.randrange(1, max(2, len(names)))
            slots = [*range(shift, len(names)), *range(shift)]
            batches = [slice(start, start + case.batch_size) for start in range(0, len(names), case.batch_size)]
            measure("lookup", (Lookup(names[batch]) for batch in batches))
            measure("fetch", (Fetch(names[batch], slots[batch]) for batch in batches))
        except StoreFailure as error:
            if error.failure in ("timeout", "crashed"):
                with suppress(StoreFailure):  # A store too full for the self-test can still remove.
                    rank.run([Connect(self._reachable)])
            with suppress(StoreFailure):  # `left_bytes` reports what could not be removed.
                self._remove(rank, case, names)
            raise SpilloverError(f"{case}: {error}{_ADVICE.get(error.failure, '')}") from None
        self._remove(rank, case, names)

    def _remove(self, rank: StoreClient, case: StoreCase, names: list[bytes]) -> None:
        step = max(1, _OBJECTS_PER_REMOVAL // case.num_heads)
        for start in range(0, len(names) if self._removes else 0, step):
            rank.run([Remove(batch := names[start : start + step])])
            self.left_bytes -= len(batch) * case.page_bytes

    def _until_stopped(self, items: Iterable[_T]) -> Iterator[_T]:
        return takewhile(lambda _: not self.stop_signal, items)


def _in_time(items: Iterator[_T], least: int, seconds: float) -> Iterator[_T]:
    """Yields the first `least` items, and then more until time is up. It never consumes an item without yielding it."""
    ends_at = time.monotonic() + seconds
    yield from islice(items, least)
    while time.monotonic() < ends_at and (item := next(items, None)) is not None:
        yield item
