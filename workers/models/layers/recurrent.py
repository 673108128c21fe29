"""Gated DeltaNet and Mamba 2, sharded by *head groups*: the heads that share a query and a key.

Both project the input, run a short convolution and a scan over some of the projection, normalise the result under a
gate, and project it back. They differ in the scan, in the norm, and in the order of their published weights' rows. A
rank's projection is always

    gate | queries | keys | values | steps | Gated DeltaNet's betas

so that the convolution's channels are adjacent, and all that follows the gate is one view for `PagedState`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.workers.distributed.parallel import split_heads
from spillover.workers.models.layers.basic import Projection, Shard, StepInput


class LayerState(NamedTuple):
    conv: StateArray  # a row for each channel: the rank's queries, then its keys, then its values
    heads: StateArray
    batch: StateBatch


class PagedState:
    """Runs the part of a recurrent layer that depends on the step's sequences, as `PagedAttention` does for KV."""

    def __init__(self, layer: int, recur: Callable[[Tensor, LayerState], Tensor]) -> None:
        """`recur` maps [tokens, ...] to [tokens, ...]. It must run no adapter and no collective."""
        self._layer = layer
        self._recur = recur

    def __call__(self, x: Tensor, step: StepInput) -> Tensor:
        """`x` holds all that `recur` needs of each token, because a piecewise graph hands it nothing else."""
        step.wait_for_load(self._layer)
        if step.defer_attention is not None:
            return step.defer_attention(self._run, self._layer, x)
        return self._run(x, step)

    def _run(self, x: Tensor, step: StepInput) -> Tensor:
        assert step.state_batch is not None
        return self._recur(x, LayerState(*step.state_arrays[self._layer], step.state_batch))


def head_groups(shard: Shard) -> range:
    """This rank's groups of recurrent heads. They follow the KV heads, under which their state is stored."""
    architecture, group = shard.architecture, shard.group
    assert architecture.recurrent is not None
    return split_heads(architecture.recurrent.num_groups, architecture.num_kv_heads, group.size, group.rank)[0]


class _RecurrentLayer(ABC):
    _gates_first: bool  # The norm's input is gated, and not its output.
    _norm: Tensor  # [the parts that are normalised apart, their size]

    def __init__(self, shard: Shard, layer: int, name: str) -> None:
        config = shard.architecture.recurrent
        assert config is not None
        self._config, self._head_groups = config, head_groups(shard)
        # These are the sizes of one head group.
        self._num_heads = config.num_heads // config.num_groups
        self._key_size, self._value_size = config.key_dim, self._num_heads * config.value_dim

        projections, channels = self._stored_rows(name)
        self._in = shard.split_by_output(projections, has_bias=False)
        self._taps = shard.float32(f"{name}.conv1d.weight", config.num_channels, 1, config.conv_taps)[channels, 0]
        self._conv_bias: Tensor | None = None
        self._decay = Decay(self._by_head(shard, f"{name}.A_log").exp(), self._by_head(shard, f"{name}.dt_bias"))
        self._state = PagedState(layer, self._recur)
        values = slice(self._head_groups.start * self._value_size, self._head_groups.stop * self._value_size)
        self._out = shard.split_by_input(f"{name}.out_proj", config.value_size, values, has_bias=False)
        self._kernels, self._group, self._eps = shard.kernels, shard.group, shard.architecture.norm_eps

    def __call__(self, x: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        projected, gate_size = self._in(x), self._norm.numel()
        out = self._state(projected[:, gate_size:], step).view(-1, *self._norm.shape)
        gate = projected[:, :gate_size].unflatten(1, self._norm.shape)
        out = self._kernels.gated_rms_norm(out, gate, self._norm, self._eps, self._gates_first)
        return self._group.sum(self._out(out.flatten(1)))

    def _recur(self, x: Tensor, state: LayerState) -> Tensor:
        num_channels, keys, values = len(self._taps), self._key_size, self._value_size
        mixed = self._kernels.short_conv(x[:, :num_channels], self._taps, self._conv_bias, state.conv, state.batch)
        q, k, v = mixed.split([len(self._head_groups) * size for size in (keys, keys, values)], dim=1)
        q, k, v = q.unflatten(1, (-1, keys)), k.unflatten(1, (-1, keys)), v.unflatten(1, (-1, self._config.value_dim))
        return self._scan(q, k, v, x[:, num_channels:], state)

    @abstractmethod
    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        """Where the published weights have this rank's projection, and its channels of the convolution."""

    @abstractmethod
    def _scan(self, q: Tensor, k: Tensor, v: Tensor, rest: Tensor, state: LayerState) -> Tensor:
        """`rest` is what follows the values in the projection. The result is [tokens, heads, value dim]."""

    def _by_head(self, shard: Shard, name: str) -> Tensor:
        return shard.float32(name, self._config.num_heads)[self._rows_by_field([self._num_heads])[0]]

    def _rows_by_field(self, sizes: Sequence[int]) -> list[list[int]]:
        """This rank's rows of each field, such as q and k, in a matrix that is ordered by field: q0 q1 k0 k1."""
        starts = (self._config.num_groups * sum(sizes[:field]) for field in range(len(sizes)))
        ours = self._head_groups
        return [[*range(at + ours.start * size, at + ours.stop * size)] for at, size in zip(starts, sizes, strict=True)]

    def _rows_by_group(self, sizes: Sequence[int]) -> list[list[int]]:
        """The same, in a matrix that is ordered by head group: q0 k0 q1 k1."""
        return [
            [group * sum(sizes) + sum(sizes[:field]) + row for group in self._head_groups for row in range(size)]
            for field, size in enumerate(sizes)
        ]


class GatedDeltaNet(_RecurrentLayer):
    _gates_first = False

    def __init__(self, shard: Shard, layer: int, *, is_fused: bool) -> None:
        """If `is_fused`, the weights have two input projections that are ordered by head group, in place of four."""
        name, self._is_fused = f"model.layers.{layer}.linear_attn", is_fused
        super().__init__(shard, layer, name)
        weight = shard.float32(f"{name}.norm.weight", self._config.value_dim)  # Unlike other norms, it has no offset.
        self._norm = weight.repeat(len(self._head_groups) * self._num_heads, 1)

    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        keys, values, heads = self._key_size, self._value_size, self._num_heads
        q, k, v = self._rows_by_field([keys, keys, values])
        channels = q + k + v
        if self._is_fused:
            q, k, v, gate = self._rows_by_group([keys, keys, values, values])
            betas, steps = self._rows_by_group([heads, heads])
            parts = [("qkvz", 2 * keys + 2 * values, gate + q + k + v), ("ba", 2 * heads, steps + betas)]
        else:
            (gate,), (ours,) = self._rows_by_field([values]), self._rows_by_field([heads])
            parts = [("z", values, gate), ("qkv", 2 * keys + values, channels), ("a", heads, ours), ("b", heads, ours)]
        num_groups = self._config.num_groups
        return [(f"{name}.in_proj_{part}", num_groups * size, rows) for part, size, rows in parts], channels

    def _scan(self, q: Tensor, k: Tensor, v: Tensor, rest: Tensor, state: LayerState) -> Tensor:
        steps, betas = rest.chunk(2, dim=1)
        return self._kernels.gated_delta_rule(q, k, v, steps, betas, self._decay, state.heads, state.batch)


class Mamba2(_RecurrentLayer):
    """In Mamba's words the gate is z, the queries C, the keys B and the values x."""

    _gates_first = True

    def __init__(self, shard: Shard, layer: int) -> None:
        name = f"model.layers.{layer}.mixer"
        super().__init__(shard, layer, name)
        num_groups, ours = self._config.num_groups, slice(self._head_groups.start, self._head_groups.stop)
        self._norm = shard.float32(f"{name}.norm.weight", self._config.value_size).view(num_groups, -1)[ours]
        self._conv_bias = shard.float32(f"{name}.conv1d.bias", self._config.num_channels)[self._stored_rows(name)[1]]
        self._skip = self._by_head(shard, f"{name}.D")

    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        sizes = [self._value_size, self._value_size, self._key_size, self._key_size, self._num_heads]
        gate, v, k, q, steps = self._rows_by_field(sizes)
        projection = f"{name}.in_proj", self._config.projection_size, gate + q + k + v + steps
        v, k, q = self._rows_by_field(sizes[1:4])
        return [projection], q + k + v

    def _scan(self, q: Tensor, k: Tensor, v: Tensor, rest: Tensor, state: LayerState) -> Tensor:
        return self._kernels.mamba2(v, rest, k, q, self._decay, self._skip, state.heads, state.batch)
