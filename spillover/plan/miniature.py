"""A deployment to replay, and its *miniature*: the same pages, each with fewer tokens.

The cache deals in pages, so it behaves alike at any scale, and a large trace need not be replayed token by token. One
token of the miniature stands for `scale` real ones. A small trace has a scale of 1.

A tier's size is its room, in tokens of the full layers' KV. Windows and states share that room.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

from msgspec.structs import replace

from spillover.cluster.config import RouterPolicy
from spillover.cluster.router.routing import Routing
from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig, EvictionPolicy, StoreConfig, WritePolicy
from spillover.hicache.groups import CacheLayout, State, Window
from spillover.hicache.memory.machine import HostMemory
from spillover.hicache.status import CachedTokens
from spillover.hicache.transfers import Copy, Done, Fetch, Lookup, Put, Transfer
from spillover.plan.trace import Trace, TraceRequest
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Generate, ReplicaInfo, Sampling
from spillover.workers.sizing import size_pools

MAX_PAGES = 100_000_000  # in all pools, at about 40 bytes each
AMPLE_BYTES = 1 << 100  # of a machine whose memory sets no limit

_TOKENS_TO_SCALE = 10_000_000  # A trace is scaled down towards this many.
_LEAST_PAGE_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One configuration of a sweep. Each field has the name of its flag, and `--json` prints those names."""

    tp_size: int = 1  # A replay sees it only through the pools and the costs.
    replicas: int = 1
    device_tokens: int  # of each replica
    host_tokens: int = 0  # of each replica
    store_tokens: int = 0  # shared by all replicas
    page_size: int
    checkpoint_interval: int = CacheConfig().checkpoint_interval
    radix_eviction_policy: EvictionPolicy
    hicache_write_policy: WritePolicy
    router_policy: RouterPolicy = "cache_aware"

    @property
    def capacity_tokens(self) -> int:
        return self.replicas * (self.device_tokens + self.host_tokens) + self.store_tokens


@dataclass
class Outcome:
    """What a replay found, in real tokens and seconds."""

    cached: CachedTokens = field(default_factory=CachedTokens)
    num_refused: int = 0  # requests longer than the device pool, whose tokens count as missed
    first_token_s: list[float] = field(default_factory=list)  # if timed

    def count(self, cached: CachedTokens, scale: int) -> None:
        self.cached.device += cached.device * scale
        self.cached.host += cached.host * scale
        self.cached.storage += cached.storage * scale


class Store:
    """The names of the pages in a store. Like a real store it evicts by LRU, and the last pages of a call first."""

    def __init__(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self._names: OrderedDict[bytes, None] = OrderedDict()

    def answer(self, transfer: Transfer) -> Done:
        """Carries out the transfer, and returns the ranks' answer."""
        match transfer:
            case Copy():
                return Done(transfer.id, len(transfer.sources))
            case Lookup(is_scan=True):
                absent = {index for index, name in enumerate(transfer.names) if name not in self._names}
                return Done(transfer.id, absent=absent)
            case Lookup():
                return Done(transfer.id, len(self._leading(transfer.names)))
            case Fetch():
                return Done(transfer.id, self._use(self._leading(transfer.names)))
            case Put():
                return Done(transfer.id, self._use(transfer.names[: self._num_pages]))
        return Done(transfer.id)

    def _leading(self, names: list[bytes]) -> list[bytes]:
        return list(takewhile(self._names.__contains__, names))

    def _use(self, names: list[bytes]) -> int:
        for name in reversed(names):
            self._names[name] = None
            self._names.move_to_end(name)
        while len(self._names) > self._num_pages:
            self._names.popitem(last=False)
        return len(names)


class Miniature:
    def __init__(self, trace: Trace, deployment: Deployment, kv_bytes: int, layout: CacheLayout, scale: int) -> None:
        """`kv_bytes` is the KV size of one real token. `scale` must divide the page size and the trace's block size."""
        page_size = deployment.page_size
        self.scale = scale
        self._trace = trace
        self._longest_request = layout.max_tokens(deployment.device_tokens // page_size, page_size)
        ample = _ample_tokens(trace, page_size, layout, scale)
        longest = min(self._longest_request, ample)
        store = StoreConfig(backend="simulated", capacity_bytes=deployment.store_tokens * kv_bytes)
        cache = CacheConfig(
            page_size=page_size,
            eviction_policy=deployment.radix_eviction_policy,
            write_policy=deployment.hicache_write_policy,
            host_size_bytes=min(deployment.host_tokens, ample) * kv_bytes,
            store=store if deployment.store_tokens else None,
        )
        page_bytes = page_size * kv_bytes
        pools = size_pools(
            ReplicaConfig(model="", max_total_tokens=longest, cache=cache),
            device_page_bytes=page_bytes,
            host_page_bytes=page_bytes,
            weight_bytes=0,
            context_length=0,
            gpu_pages=None,
            memory=HostMemory.idle(AMPLE_BYTES),
            layout=layout,
        )
        interval = deployment.checkpoint_interval // scale
        self.cache = replace(cache, page_size=page_size // scale, checkpoint_interval=interval)
        self._most_computed = longest // page_size * self.cache.page_size  # of a request's tokens
        self.info = ReplicaInfo(
            root=bytes(32),
            pids=[0],
            device="none",
            dtype="none",
            vocab_size=1 << 31,
            context_length=self._most_computed + 2,  # Roomy, since `fits` applies the real limit.
            page_size=self.cache.page_size,
            bytes_per_token=kv_bytes * self.scale,
            device_tokens=pools.device_pages * self.cache.page_size,
            device_bytes=pools.device_pages * page_bytes,
            host_tokens=pools.host_pages * self.cache.page_size,
            host_bytes=pools.host_pages * page_bytes,
            host_is_staging=cache.host_is_staging,
            layout=CacheLayout(bounded=tuple(_scaled(group, scale) for group in layout.bounded)),
        )
        self.store = Store(deployment.store_tokens // page_size)
        self.replica_ids = list(range(deployment.replicas))
        self.routing = Routing(deployment.router_policy if deployment.replicas > 1 else "round_robin")
        for replica_id in self.replica_ids:
            self.routing.join(replica_id, self.info, f"node {replica_id}")

    def fits(self, request: TraceRequest) -> bool:
        """A server refuses a request that is longer than its device pool."""
        return request.input_length + request.output_length <= self._longest_request

    def max_output(self, num_prompt: int) -> int:
        return self._most_computed + 1 - num_prompt

    def command(self, index: int) -> Generate:
        request = self._trace.requests[index]
        num_prompt = -(-request.input_length // self.scale)
        num_output = min(-(-request.output_length // self.scale), self.max_output(num_prompt))
        return Generate(
            request_id=str(index),
            prompt=self.tokens(index, num_prompt),
            sampling=Sampling(max_tokens=num_output, seed=index),
            no_store=request.no_store,
        )

    def tokens(self, index: int, length: int) -> list[int]:
        """The first `length` tokens of a request's prompt and output."""
        size = self._trace.block_size // self.scale
        tokens: list[int] = []
        for block in self._trace.requests[index].blocks[: -(-length // size)]:
            tokens += [block] * min(size, length - len(tokens))
        return tokens + [self._trace.num_blocks + index] * (length - len(tokens))

    def token(self, index: int, position: int) -> int:
        """Each token of a block is the block's number. Past the trace's blocks, a request has a token of its own."""
        blocks, block = self._trace.requests[index].blocks, position * self.scale // self._trace.block_size
        return blocks[block] if block < len(blocks) else self._trace.num_blocks + index


def _scaled(group: Window | State, scale: int) -> Window | State:
    """A window reaches back over as many pages as before."""
    return replace(group, size=-(-(group.size - 1) // scale) + 1) if isinstance(group, Window) else group


def check_size(trace: Trace, deployment: Deployment, layout: CacheLayout) -> None:
    page_size = deployment.page_size
    if layout.bounded and page_size < trace.block_size:
        raise ConfigError(
            f"with windows or a state, --page-size must be at least the trace's block size of {trace.block_size}: "
            "a turn's checkpoint would lie in its last block, which the trace does not show the next turn to share"
        )
    ample = _ample_tokens(trace, page_size, layout, pick_scale(trace, deployment))
    num_tokens = deployment.replicas * (min(deployment.device_tokens, ample) + min(deployment.host_tokens, ample))
    if num_tokens // page_size > MAX_PAGES:
        raise ConfigError(
            f"the pools have {num_tokens // page_size:,} pages in all, and the limit is {MAX_PAGES:,}; "
            "raise --page-size, or lower --replicas or the pools' sizes"
        )


def _ample_tokens(trace: Trace, page_size: int, layout: CacheLayout, scale: int) -> int:
    """The largest pool worth simulating: twice what the trace could fill. Even a free page takes memory."""
    num_tokens = trace.prompt_tokens + trace.output_tokens * scale + len(trace.requests) * page_size
    return 2 * num_tokens * (1 + sum(group.num_parts for group in layout.bounded))


def pick_scale(trace: Trace, deployment: Deployment, most: float = math.inf) -> int:
    scale, page_size = 1, deployment.page_size
    most = min(most, page_size / _LEAST_PAGE_SIZE, 2 * (trace.prompt_tokens + trace.output_tokens) / _TOKENS_TO_SCALE)
    while 2 * scale <= most and trace.block_size % (2 * scale) == 0 and page_size % (2 * scale) == 0:
        scale *= 2
    return scale
