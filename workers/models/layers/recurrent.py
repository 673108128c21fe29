"""Gated DeltaNet and Mamba 2, sharded by groups of heads.

Both project the input, run a short convolution and a scan over some of the projection, normalise the result under a
gate, and project it back. They differ in the scan, in the norm, and in where a checkpoint keeps each row. A rank's
projection is always

    gate | queries | keys | values | steps | Gated DeltaNet's betas

so that the convolution's channels are adjacent, and all that follows the gate is one view for `PagedState`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from spillover.kernels.recurrent import Decay
from spillover.workers.models.layers.basic import Projection, Shard, StepInput
from spillover.workers.models.layers.state import LayerState, PagedState, head_groups


class _RecurrentLayer(ABC):
    _gates_first: bool  # The norm's input is gated, and not its output.
    _norm: Tensor  # [the parts that are normalised apart, their size]

    def __init__(self, shard: Shard, layer: int, name: str) -> None:
        config = shard.architecture.recurrent
        assert config is not None
        self._config, self._groups = config, head_groups(shard)
        # What one group has of each of these.
        self._num_heads = config.num_heads // config.num_groups
        self._key_size, self._value_size = config.key_dim, self._num_heads * config.value_dim

        projections, channels = self._stored_rows(name)
        self._in = shard.split_by_output(projections, has_bias=False)
        self._taps = shard.float32(f"{name}.conv1d.weight", config.num_channels, 1, config.conv_taps)[channels, 0]
        self._conv_bias: Tensor | None = None
        self._decay = Decay(self._by_head(shard, f"{name}.A_log").exp(), self._by_head(shard, f"{name}.dt_bias"))
        self._state = PagedState(shard, layer, self._recur)
        values = slice(self._groups.start * self._value_size, self._groups.stop * self._value_size)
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
        q, k, v = mixed.split([len(self._groups) * size for size in (keys, keys, values)], dim=1)
        q, k, v = q.unflatten(1, (-1, keys)), k.unflatten(1, (-1, keys)), v.unflatten(1, (-1, self._config.value_dim))
        return self._scan(q, k, v, x[:, num_channels:], state)

    @abstractmethod
    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        """Where the checkpoint has this rank's projection, and its channels of the convolution."""

    @abstractmethod
    def _scan(self, q: Tensor, k: Tensor, v: Tensor, rest: Tensor, state: LayerState) -> Tensor:
        """`rest` is what follows the values in the projection. The result is [tokens, heads, value dim]."""

    def _by_head(self, shard: Shard, name: str) -> Tensor:
        return shard.float32(name, self._config.num_heads)[self._in_runs([self._num_heads])[0]]

    def _in_runs(self, sizes: Sequence[int]) -> list[list[int]]:
        """This rank's rows of each part, where all groups have the first part, then all have the second, and so on."""
        starts = (self._config.num_groups * sum(sizes[:part]) for part in range(len(sizes)))
        ours = self._groups
        return [[*range(at + ours.start * size, at + ours.stop * size)] for at, size in zip(starts, sizes, strict=True)]

    def _in_turns(self, sizes: Sequence[int]) -> list[list[int]]:
        """The same, where the first group has all of its parts, then the second has, and so on."""
        return [
            [group * sum(sizes) + sum(sizes[:part]) + row for group in self._groups for row in range(size)]
            for part, size in enumerate(sizes)
        ]


class GatedDeltaNet(_RecurrentLayer):
    _gates_first = False

    def __init__(self, shard: Shard, layer: int, *, is_fused: bool) -> None:
        """If `is_fused`, the checkpoint has two input projections that are ordered by group, in place of four."""
        name, self._is_fused = f"model.layers.{layer}.linear_attn", is_fused
        super().__init__(shard, layer, name)
        weight = shard.float32(f"{name}.norm.weight", self._config.value_dim)  # Unlike other norms, it has no offset.
        self._norm = weight.repeat(len(self._groups) * self._num_heads, 1)

    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        keys, values, heads = self._key_size, self._value_size, self._num_heads
        q, k, v = self._in_runs([keys, keys, values])
        channels = q + k + v
        if self._is_fused:
            q, k, v, gate = self._in_turns([keys, keys, values, values])
            betas, steps = self._in_turns([heads, heads])
            parts = [("qkvz", 2 * keys + 2 * values, gate + q + k + v), ("ba", 2 * heads, steps + betas)]
        else:
            (gate,), (ours,) = self._in_runs([values]), self._in_runs([heads])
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
        num_groups, ours = self._config.num_groups, slice(self._groups.start, self._groups.stop)
        self._norm = shard.float32(f"{name}.norm.weight", self._config.value_size).view(num_groups, -1)[ours]
        self._conv_bias = shard.float32(f"{name}.conv1d.bias", self._config.num_channels)[self._stored_rows(name)[1]]
        self._skip = self._by_head(shard, f"{name}.D")

    def _stored_rows(self, name: str) -> tuple[list[Projection], list[int]]:
        sizes = [self._value_size, self._value_size, self._key_size, self._key_size, self._num_heads]
        gate, v, k, q, steps = self._in_runs(sizes)
        projection = f"{name}.in_proj", self._config.projection_size, gate + q + k + v + steps
        v, k, q = self._in_runs(sizes[1:4])
        return [projection], q + k + v

    def _scan(self, q: Tensor, k: Tensor, v: Tensor, rest: Tensor, state: LayerState) -> Tensor:
        return self._kernels.mamba2(v, rest, k, q, self._decay, self._skip, state.heads, state.batch)
