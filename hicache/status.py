"""What the cache reports about itself."""

from typing import Literal

from msgspec import Struct

TRANSFER_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)


class CachedTokens(Struct):
    """How many tokens of a prompt each tier supplied."""

    device: int = 0
    host: int = 0
    storage: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.storage

    def first(self, num_tokens: int) -> "CachedTokens":
        """Those of a shorter hit. The slower tiers usually supply a hit's end, so they are the ones to lose."""
        device = min(self.device, num_tokens)
        host = min(self.host, num_tokens - device)
        return CachedTokens(device, host, num_tokens - device - host)

    def after(self, earlier: "CachedTokens") -> "CachedTokens":
        """Credits these hits to the slower tiers from which an earlier match had already brought them."""
        storage = min(self.total, self.storage + earlier.storage)
        host = min(self.total - storage, self.host + earlier.host)
        return CachedTokens(self.total - storage - host, host, storage)


MissReason = Literal[
    "new", "changed", "evicted", "elsewhere", "store_skipped", "store_failed", "no_checkpoint", "scoring"
]


class CacheMiss(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Why a prompt did not hit all that it could have. It holds no text."""

    reason: MissReason
    at_token: int
    message: int | str | None  # where a chat changed: a message's index, or a field such as "tools"
    lost_tokens: int
    detail: str | None = None  # of the store's reasons, the label in its metric


class Unresumed(Struct, frozen=True, array_like=True):
    """What a hit went without because it must end at a checkpoint, in a model with windows or a state."""

    paged_tokens: int  # It had pages this far.
    unfetched: str | None = None  # why it went without a later checkpoint that the store may have had
    stored_tokens: int = 0  # how far that one would have reached


class Shortfall(Struct, frozen=True, array_like=True):
    """What only the replica knows of why a prompt's hit ended where it did."""

    max_cached: int  # the most tokens that the request could take from any cache
    unfetched: str | None = None  # why it went on without the store, as the metrics label it
    stored_tokens: int = 0  # The store was found to have the prompt this far.
    has_store_answered: bool = False  # It was also found to have no more.
    unresumed: Unresumed | None = None  # set if the model has windows or a state


def store_reason(unfetched: str) -> MissReason:
    is_policy = unfetched in ("below_threshold", "slower", "deadline", "host_full", "queue_full")
    return "store_skipped" if is_policy else "store_failed"


class PoolStatus(Struct, frozen=True):
    """In pages: `free + cached + in_use == total`."""

    total: int
    free: int
    cached: int
    in_use: int
    held: int = 0  # of the cached pages, those that a hold keeps
    checkpoints: int = 0  # of the published pages, cached or in use, those of windows and states


class StoreStatus(Struct, frozen=True):
    backend: str
    up: bool
    last_error: str | None
    degraded: bool = False  # It is up, but its puts or its fetches fail.
    num_errors: int = 0  # since the replica started; when this rises, `last_error` is new
    size_bytes: int | None = None  # what the store holds, if it can tell

    @property
    def health(self) -> Literal["up", "degraded", "down"]:
        return "down" if not self.up else "degraded" if self.degraded else "up"


class TransferTotals(Struct):
    size_bytes: int = 0
    seconds: float = 0.0
    buckets: list[int] = []  # transfers in each of `TRANSFER_BUCKETS_S` and beyond the last; not cumulative


class Counters(Struct):
    """Totals since the replica started."""

    evicted_tokens: dict[str, int] = {}  # by tier
    evicted_checkpoint_pages: dict[str, int] = {}  # by tier
    transfers: dict[str, TransferTotals] = {}  # by direction: offload, load, put, fetch
    storage_errors: dict[str, int] = {}  # by reason
    dropped_writes: dict[str, int] = {}  # pages, by reason
    skipped_fetches: dict[str, int] = {}  # requests, by reason
    unresumed_tokens: int = 0  # that were computed although their pages were cached, for want of a checkpoint


class CacheStatus(Struct, frozen=True, kw_only=True):
    device: PoolStatus
    host: PoolStatus
    pending_transfers: int  # under way, or queued for a store that is up
    store: StoreStatus | None
    counters: Counters
