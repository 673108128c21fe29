"""What the cache asks of the ranks, and the ledger of what they have yet to answer.

Every rank gets every transfer, does its own heads' share, and answers with exactly one `Done`, after which it no
longer touches the pages. A transfer is over when all ranks have answered.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain, count
from typing import Literal

from msgspec import Struct

from spillover.hicache.config import StoreConfig
from spillover.hicache.status import TRANSFER_BUCKETS_S, Counters, TransferTotals
from spillover.storage_backends.interface import HoldTerms

# `superseded` is not the store's fault: it marks a call that a new `Connect` cut short.
Failure = Literal["damaged", "full", "error", "timeout", "crashed", "superseded"]
_SEVERITY = (None, "full", "damaged", "superseded", "error", "timeout", "crashed")


class Operation(Struct, tag=True, kw_only=True):
    id: int = 0  # The ledger assigns these in rising order.


class Copy(Operation):
    """Loads and clones (device to device) finish in the order they were sent, and so do offloads."""

    kind: Literal["offload", "load", "clone"]
    sources: list[int]
    targets: list[int]
    # For an offload: which part of a state the page at each index is. Only one of a KV head's holders has that part.
    state_parts: dict[int, int] = {}


class Digest(Operation):
    """Hashes the rank's share of each of these device pages."""

    pages: list[int]
    state_parts: dict[int, int] = {}  # as in `Copy`


class Connect(Operation):
    """Replaces the rank's sidecar with one for this store, and runs its self-test. None leaves it without one."""

    store: StoreConfig | None


class Lookup(Operation):
    """Asks how many of these consecutive pages the store has. With no names, it shows whether the store answers."""

    names: list[bytes]
    tenant: str = ""
    parent: bytes = b""  # the name of the page before the first, if there is one
    page_bytes: int = 0  # over all ranks
    runs_self_test: bool = False  # With no names, it also shows whether puts and fetches work.
    is_scan: bool = False  # The names are unrelated, and `Done.absent` answers for each.


class Fetch(Operation):
    names: list[bytes]
    host_pages: list[int]
    tenant: str = ""


class Put(Operation):
    names: list[bytes]
    host_pages: list[int]
    overwrite: bool
    tenants: list[str] = []  # of each page
    parents: list[bytes] = []  # of each page; empty for a prompt's first
    page_bytes: int = 0  # over all ranks
    tail_tokens: dict[int, int] = {}  # by index, for the pages that are not whole; their other slots must be zeroed


class Keep(Operation):
    """Asks the store to hold these pages, all ranks' heads of them. With no names, it only asks for its terms."""

    names: list[bytes]
    tenant: str
    ttl_s: float
    share: float  # of the store, that all holds may take
    page_bytes: int  # over all ranks


class Clear(Operation):
    """Removes this model's objects, or one tenant's. `Done.detail` says if some could only be made unreachable."""

    tenant: str | None = None
    every_model: bool = False


class Remove(Operation):
    """Removes pages by name. Only benchmarks send it, to clean up after themselves."""

    names: list[bytes]


StoreCall = Connect | Lookup | Fetch | Put | Keep | Clear
Transfer = Copy | Digest | StoreCall


class Done(Struct, tag=True):
    id: int
    num_pages: int = 0  # how many leading pages were found, verified or stored
    failure: Failure | None = None
    detail: str = ""
    digests: list[list[int]] = []  # for a `Digest`: by page, one digest for each rank that has answered
    used_bytes: int | None = None  # how full the store is, if this call measured it
    hold_terms: HoldTerms | None = None  # for a `Keep`, unless the store cannot be steered
    absent: set[int] = set()  # for a scan: the indexes of the names that the store lacks


class Ledger:
    def __init__(self, num_ranks: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.counters = Counters()
        self._num_ranks = num_ranks
        self._ids = count(1)
        self._pending: dict[int, tuple[Callable[[Done], None], list[Done]]] = {}  # with the answers so far
        self._outbox: list[Transfer] = []

    def start(self, transfer: Transfer, on_done: Callable[[Done], None]) -> int:
        transfer.id = next(self._ids)
        self._pending[transfer.id] = on_done, []
        self._outbox.append(transfer)
        return transfer.id

    def take_outbox(self) -> list[Transfer]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def report(self, done: Done) -> None:
        """Takes one rank's answer. Once all have answered, the transfer ends with the worst of their outcomes."""
        on_done, answers = self._pending[done.id]
        answers.append(done)
        if len(answers) == self._num_ranks:
            del self._pending[done.id]
            worst = max(answers, key=lambda answer: (_SEVERITY.index(answer.failure), answer.detail))
            num_pages = min(answer.num_pages for answer in answers)
            digests = [list(chain(*page)) for page in zip(*(answer.digests for answer in answers), strict=True)]
            fills = [answer.used_bytes for answer in answers if answer.used_bytes is not None]
            terms = next((answer.hold_terms for answer in answers if answer.hold_terms is not None), None)
            absent = set(chain.from_iterable(answer.absent for answer in answers))
            used_bytes = max(fills, default=None)
            on_done(Done(done.id, num_pages, worst.failure, worst.detail, digests, used_bytes, terms, absent))

    def record(self, direction: str, num_pages: int, seconds: float) -> None:
        totals = self.counters.transfers.get(direction)
        if totals is None:
            totals = self.counters.transfers[direction] = TransferTotals(buckets=[0] * (len(TRANSFER_BUCKETS_S) + 1))
        totals.size_bytes += num_pages * self.page_bytes
        totals.seconds += seconds
        totals.buckets[bisect_left(TRANSFER_BUCKETS_S, seconds)] += 1

    def seconds_per_page(self, direction: str) -> float | None:
        totals = self.counters.transfers.get(direction)
        return totals.seconds * self.page_bytes / totals.size_bytes if totals and totals.size_bytes else None


def tally(counts: dict[str, int], reason: str, amount: int = 1) -> None:
    counts[reason] = counts.get(reason, 0) + amount
