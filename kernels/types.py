"""What every backend's kernels take and return. `reference.py` defines the kernels, and the layouts of the pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor


class KVScales(NamedTuple):
    """One layer of an FP8 pool holds K / k and V / v. Under MLA the two are equal, since the latent is both."""

    k: float
    v: float


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float
    window: int = 0  # a token sees this many keys, its own included; 0 is all
    soft_cap: float = 0.0  # scaled scores become `cap * tanh(score / cap)`; 0 is off
    value_dim: int = 0  # MLA only: the size of the latent, which is the leading part of a key
    kv_scales: KVScales | None = None
    # Float32 [heads]: one more scaled score in each head's softmax, whose value is zero. Layers that differ only in
    # these are equal, so they share a kernel and a plan.
    sinks: Tensor | None = field(default=None, compare=False)

    @property
    def without_kv_scales(self) -> "AttentionSpec":
        """Layers that differ only in their KV scales share a kernel and a plan, since a launch is given the scales."""
        return self if self.kv_scales is None else replace(self, kv_scales=None)


def pool_strides(kv: Tensor) -> tuple[int, int]:
    """How far apart the planes and the heads are in `kv`: a layer of the device pool, or evenly spaced heads of one."""
    _, num_planes, num_heads, page_size, dim = kv.shape
    if kv.is_contiguous():  # A dimension of size 1 may have any stride.
        return num_heads * page_size * dim, page_size * dim
    page_stride, plane_stride, head_stride = kv.stride()[:3]
    if page_stride != num_planes * plane_stride or kv.stride()[3:] != (dim, 1):
        raise ValueError(f"expected some heads of a contiguous pool; got {list(kv.shape)} with strides {kv.stride()}")
    return plane_stride, head_stride


@dataclass(frozen=True, slots=True)
class HostBatch:
    """A host copy of an `AttentionBatch`, for a backend that plans on the host. Valid until the next is planned."""

    query_starts: np.ndarray
    seq_lens: np.ndarray
    rows: np.ndarray
    page_table: np.ndarray
    window_tables: Sequence[np.ndarray] = field(default=(), kw_only=True)  # those of the step's other batches


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """A step's attention metadata. The tensors are contiguous int32 views of fixed device buffers.

    A draft is verified as adjacent one-token sequences on one row, each a token longer than the last. So there may be
    more sequences than `page_table` has rows.

    Layers that free their pages behind a window have batches of their own, which differ only in `page_table`, `slots`
    and `table`. There, a page wholly behind the window of a sequence's first token may be any page of the pool.
    """

    query_starts: Tensor  # [seqs + 1] each sequence's span of the step's tokens
    seq_lens: Tensor  # [seqs] length including this step's tokens, which are its last
    rows: Tensor  # [seqs] each sequence's row of `page_table`
    page_table: Tensor  # [max rows, max pages]; entries past a sequence's length are stale
    slots: Tensor  # [tokens] where each token's K and V go
    num_decodes: int  # this many leading sequences have one token each; later ones may have any number
    max_query_len: int
    max_seq_len: int
    host: HostBatch | None = None
    is_graphed: bool = False  # the batch is decodes padded to a bucket, for a graph to capture or replay
    table: int = 0  # which of the step's page tables this is; `plan_attention` is given only the first


@dataclass(frozen=True, slots=True)
class RouterSpec:
    num_chosen: int
    num_groups: int = 1  # of adjacent experts
    num_chosen_groups: int = 1  # experts are chosen only from the best groups
    normalises: bool = True  # whether a token's weights are divided by their sum
    scale: float = 1.0  # multiplies the weights, after any normalising


LORA_ENTRY_SIZE = 4
LORA_ALIGNMENT = 16  # A pair's size is a multiple of this many values.


@dataclass(frozen=True, slots=True)
class LoraWeights:
    """One layer's view of the adapters' slots. A *member* is an expert or a head, and a *part* is a run of outputs.

    An entry of `index` holds: the offset in its slot of a pair from `pack_lora`, the pair's rank, and the part's first
    output and width. An entry whose rank is 0 has no pair. Whatever no entry points to may hold anything.
    """

    values: Tensor  # [slots, capacity], from `empty_weights`
    index: Tensor  # int64 [slots, members, parts, LORA_ENTRY_SIZE], contiguous within a slot
    depth: int
    widths: tuple[int, ...]  # of the parts
    max_rank: int


@dataclass(frozen=True, slots=True)
class RowGroups:
    """Rows sorted by group, for the backend that sorted them. A group is `slot * members + member`."""

    order: Tensor  # int32 [rows]
    tiles: Tensor  # int32 [tiles, 3]: a group, and a start and an end in `order`; an unused tile is empty


Linear = Callable[[Tensor], Tensor]  # [tokens, in] -> [tokens, out]
HeadMap = Callable[[Tensor], Tensor]  # [tokens, heads, in] -> [tokens, heads, out]; only the last stride must be 1
Lookup = Callable[[Tensor], Tensor]  # int32 [tokens] -> [tokens, hidden]
Update = Callable[[Tensor, Tensor], object]  # (a product, its input): adds the adapters' share to the product
Cut = Callable[[Callable[[], object]], None]  # During a capture, has every replay call the function at this point.


class Router(Protocol):
    def __call__(self, x: Tensor, shift: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`route` of the logits of `x` [tokens, hidden]. `shift` [tokens, experts] is the adapters' share of them."""


class Experts(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        """The weighted sum of each token's experts, [tokens, hidden] like `x`.

        `chosen` is int32 [tokens, k], distinct within a token. `weights` is float32 [tokens, k]. With adapters there
        are two `updates`, for gate and up and for down. Their products have a row for each entry of `chosen`.
        """


class CannotRecordError(Exception):
    """The forward pass makes a torch call, named in the message, that a replay would not repeat."""
