"""The cache's settings, as checked values that can cross a process boundary."""

from typing import Any, Literal

from msgspec import Struct

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
EvictionPolicy = Literal["learned", "lru"]
Ending = Literal["tool_calls", "stop"]  # of a turn that was not cut short by a length limit or an abort
PrefetchPolicy = Literal["auto", "best_effort", "wait_complete", "timeout"]
ProtectionKind = Literal["encrypt", "sign", "none"]

MAX_HOLD_S = 86400


class Secret(Struct, frozen=True):
    """The key that is derived from the store's secret."""

    key: bytes

    def __repr__(self) -> str:
        return "Secret(***)"


class StoreTuning(Struct, frozen=True, kw_only=True):
    """The keys of the extra config that every backend shares."""

    batch_size: int = 16  # pages in one fetch or put
    threads: int = 2  # lookups, fetches and puts that a rank runs at once, of each kind
    timeout_s: float = 5.0  # a call that takes longer has its sidecar killed
    max_queued_reads: int = 1024  # lookups and fetches waiting for a thread; further requests skip the store
    max_queued_writes: int = 65536  # pages waiting to be put; further ones are dropped
    max_write_rate: int = 0  # bytes a second that a replica puts; 0 is no cap
    prefetch_threshold: int = 0  # tokens; a shorter prefix in the store is computed, not fetched
    prefetch_timeout_base: float = 1.0  # the `timeout` policy waits this many seconds...
    prefetch_timeout_per_ki_token: float = 0.25  # ...and this many more for each 1,024 tokens


class StoreConfig(Struct, frozen=True, kw_only=True):
    backend: str
    settings: dict[str, Any] = {}  # the backend's own; may hold secrets
    tuning: StoreTuning = StoreTuning()
    capacity_bytes: int | None = None  # if the backend's settings give it
    protection: ProtectionKind = "none"
    secret: Secret | None = None  # set unless `protection` is "none"

    @property
    def is_local(self) -> bool:
        """Whether other machines may be unable to see this store. A folder counts as local even on a network mount."""
        return self.backend == "file"

    @property
    def max_fetches(self) -> int:
        """The most that a rank is given at once. Files read so fast that each thread needs its next fetch queued."""
        return self.tuning.threads * (2 if self.backend == "file" else 1)


class Hold(Struct, frozen=True):
    """Asks the cache to keep a request's first tokens for a time. It is a preference within a budget, never a lock."""

    num_tokens: int | None  # None for the whole prompt and its output
    ttl_s: float


class Allowance(Struct, frozen=True):
    """A tenant's weight and limits, as each of its requests brings them. The latest counts. None is no limit."""

    weight: float = 1.0
    max_running: int | None = None
    max_held_tokens: int | None = None


class CacheConfig(Struct, frozen=True, kw_only=True):
    enabled: bool = True  # False turns every tier off
    page_size: int = 64
    checkpoint_interval: int = 4096  # tokens; windows and states are kept at least this often
    host_ratio: float = 2.0  # the host pool's size over the device pool's; 0 keeps only a staging area for the store
    host_size_bytes: int | None = None  # for the whole replica; overrides the ratio
    eviction_policy: EvictionPolicy = "learned"
    write_policy: WritePolicy = "write_through"
    prefetch_policy: PrefetchPolicy = "auto"
    max_held_share: float = 0.25  # of each pool and of the store, that holds may take
    max_replicas: int = 1  # the most that this server runs, which divide the store's share among them
    store: StoreConfig | None = None
    store_secret: Secret | None = None  # the user's secret, kept for a store that is attached later

    @property
    def host_is_staging(self) -> bool:
        return (self.host_ratio if self.host_size_bytes is None else self.host_size_bytes) == 0
