"""The places in a model where a LoRA adapter adds to a product, and which adapter each row uses.

An adapter adds `B @ A` to a linear layer's weight. A rank that holds some rows and columns of the weight takes those
rows of B and those columns of A, so the layer's own all-reduce completes the adapter's product too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from spillover.kernels.quantized import Part
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import Linear, LoraWeights, RowGroups
from spillover.workers.plans import NO_ADAPTER

LayerKind = Literal["linear", "embedding", "heads", "experts"]

_ALL = slice(None)


@dataclass(frozen=True, slots=True)
class Target:
    """A block of a weight that an adapter may name, and the place in a `LoraLayer` that computes it."""

    name: str  # of the linear layer
    shape: tuple[int, int]  # of its whole weight, [out, in]
    rows: Part | None = None  # None is all
    columns: Part | None = None
    member: int = 0
    part: int = 0
    is_transposed: bool = False  # The layer multiplies by the block's transpose.

    def cut(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """This block's A and B, from the whole layer's."""
        a, b = a[:, _ALL if self.columns is None else self.columns], b[_ALL if self.rows is None else self.rows]
        return (b.T, a.T) if self.is_transposed else (a, b)


@dataclass(frozen=True, slots=True)
class BaseWeight:
    """An embedding or an LM head, of which peft may save a copy with the adapter."""

    shape: tuple[int, int]
    equals: Callable[[Tensor], bool]  # compares this rank's part


@dataclass(slots=True)
class _Batch:
    """The tokens that the model is computing. Layers hold this, since a cycle would keep a closed model in memory."""

    slots: Tensor | int | None = None
    row_groups: dict[tuple[int, int], RowGroups] = field(default_factory=dict)  # by the numbers of tokens and members


class LoraLayers:
    """A model's `LoraLayer`s, and the slots of the tokens that it is computing. Only one thread runs the model."""

    def __init__(self) -> None:
        self.layers: list[LoraLayer] = []
        self.base_weights: dict[str, BaseWeight] = {}
        self.batch = _Batch()

    @contextmanager
    def using(self, slots: Tensor | int | None) -> Iterator[None]:
        """Has the layers that run in this block apply one slot to all tokens, or each its own from int32 [tokens]."""
        batch = self.batch
        outer = batch.slots, batch.row_groups
        batch.slots, batch.row_groups = None if isinstance(slots, int) and slots == NO_ADAPTER else slots, {}
        try:
            yield
        finally:
            batch.slots, batch.row_groups = outer

    @cached_property
    def targets(self) -> dict[str, list[tuple["LoraLayer", Target]]]:
        """By name, which is the same on every rank. The model must have been built."""
        found: dict[str, list[tuple[LoraLayer, Target]]] = {}
        for layer in self.layers:
            for target in layer.targets:
                found.setdefault(target.name, []).append((layer, target))
        return found


class LoraLayer:
    """One product of the model. It has a *member* for each expert or head, and a *part* for each merged projection."""

    def __init__(
        self,
        adapters: LoraLayers,
        kernels: TorchKernels,
        targets: Iterable[Target],
        depth: int,
        widths: Sequence[int],
        kind: LayerKind = "linear",
        num_members: int = 1,
    ) -> None:
        """`targets` is not read until an adapter is, so a generator keeps a large MoE's start from paying for it."""
        self.targets = targets
        self.depth = depth
        self.widths = tuple(widths)  # of the parts
        self.kind = kind
        self.num_members = num_members
        self.weights: LoraWeights | None = None  # set by the slots, once some adapter has this layer
        self._batch = adapters.batch
        self._kernels = kernels
        adapters.layers.append(self)

    @property
    def is_active(self) -> bool:
        return self._batch.slots is not None and self.weights is not None

    def add(self, out: Tensor, x: Tensor, rows: RowGroups | None = None) -> Tensor:
        """Adds to `out` in place, and returns it. Without `rows`, it has a row for each token and member."""
        if self._batch.slots is not None and self.weights is not None:
            self._kernels.add_lora(out, x, rows or self._group_all(len(out) // self.num_members), self.weights)
        return out

    def around(self, base: Linear) -> Linear:
        return lambda x: self.add(base(x), x)

    def group(self, members: Tensor) -> RowGroups:
        """Groups a row for each entry of `members`, int32 [tokens, k]. A row with no adapter gets a negative group."""
        return self._group((self._slots(len(members)).unsqueeze(1) * self.num_members + members).flatten())

    def _group_all(self, num_tokens: int) -> RowGroups:
        """Groups a row for each token and member, once for all the layers that have as many."""
        known, key = self._batch.row_groups, (num_tokens, self.num_members)
        if key in known:
            return known[key]
        if self.num_members == 1:
            return known.setdefault(key, self._group(self._slots(num_tokens)))
        members = torch.arange(self.num_members, dtype=torch.int32, device=self._kernels.device)
        return known.setdefault(key, self.group(members.expand(num_tokens, -1)))

    def _group(self, groups: Tensor) -> RowGroups:
        assert self.weights is not None
        return self._kernels.group_rows(groups, len(self.weights.values) * self.num_members)

    def _slots(self, num_tokens: int) -> Tensor:
        slots = self._batch.slots
        assert slots is not None
        if isinstance(slots, int):
            return torch.full((num_tokens,), slots, dtype=torch.int32, device=self._kernels.device)
        assert len(slots) == num_tokens, "a layer ran on other rows than those of `LoraLayers.using`"
        return slots
