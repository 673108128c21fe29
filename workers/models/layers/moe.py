"""The MoE layer. Every rank runs the same router, and holds a slice of each expert's intermediate width."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.quantized import (
    Part,
    Weight,
    are_alike,
    can_concatenate,
    columns_of,
    concatenate,
    dequantized,
    shifted,
    stack,
)
from spillover.kernels.types import Router, RouterSpec, Update
from spillover.process import heap
from spillover.workers.adapters.layers import LoraLayer, Target
from spillover.workers.adapters.weights import FUSED_EXPERTS
from spillover.workers.models.layers.basic import GatedMLP, Shard
from spillover.workers.models.spec import MoEConfig

_Names = tuple[str, str, str]
_ReadRows = Callable[[Part], list[Weight]]


class MoE:
    def __init__(self, shard: Shard, name: str, matrices: _Names = ("gate_proj", "up_proj", "down_proj")) -> None:
        """`matrices` names an expert's gate, up and down projections, for a checkpoint that stores them apart."""
        moe, hidden_size = shard.architecture.mixture, shard.architecture.hidden_size
        assert moe is not None
        gate_up, down, parts = _read_experts(shard, moe, f"{name}.experts", matrices)
        if shard.scheme is not None:
            heap.trim()  # Or the experts' separate matrices stay resident beside their stacks and the backend's copy.
        self._experts = shard.kernels.experts(gate_up, down)
        self._shared = GatedMLP(shard, f"{name}.shared_experts", width=moe.shared_width) if moe.shared_width else None
        self._router = _read_router(shard, moe, f"{name}.gate")
        router = Target(f"{name}.gate", (moe.num_experts, hidden_size))
        self._router_lora = shard.lora([router], hidden_size, [moe.num_experts])
        self._expert_loras = _expert_loras(shard, moe, f"{name}.experts", matrices, parts)
        self._num_experts = moe.num_experts
        self._group = shard.group

    def __call__(self, x: Tensor) -> Tensor:
        lora = self._router_lora
        shift = lora.add(x.new_zeros(len(x), self._num_experts), x) if lora.is_active else None
        chosen, weights = self._router(x, shift)
        out = self._experts(x, chosen, weights, self._updates(chosen))
        return self._group.sum(out if self._shared is None else out + self._shared.partial_sum(x))

    def _updates(self, chosen: Tensor) -> list[Update]:
        if not (active := [lora for lora in self._expert_loras if lora.is_active]):
            return []
        rows = active[0].group(chosen)
        return [partial(lora.add, rows=rows) for lora in self._expert_loras]


def _read_router(shard: Shard, moe: MoEConfig, name: str) -> Router:
    weight = dequantized(shard.matrices.read(name, (moe.num_experts, shard.architecture.hidden_size)))
    bias = shard.float32(f"{name}.e_score_correction_bias", moe.num_experts) if moe.scoring == "sigmoid" else None
    spec = RouterSpec(moe.num_chosen, moe.num_groups, moe.num_chosen_groups, moe.normalises, moe.scale)
    return shard.kernels.router(weight, bias, spec)


def _read_experts(shard: Shard, moe: MoEConfig, name: str, matrices: _Names) -> tuple[Weight, Weight, list[Part]]:
    """This rank's gate and up [experts, 2 * width, hidden], its down [experts, hidden, width], and each one's part."""
    gate_ups, downs, parts = [], [], []
    for expert, (down, read_gate_and_up) in enumerate(_stored_experts(shard, moe, name, matrices)):
        parts.append(part := shard.inputs_of(down))
        downs.append(columns_of(down, part))
        if not can_concatenate(halves := read_gate_and_up(part)):
            raise ConfigError(
                f"{name}.{expert} has its gate and up quantised in different ways, which is not supported"
            )
        gate_ups.append(concatenate(halves))
    if not (are_alike(gate_ups) and are_alike(downs)):
        raise ConfigError(f"{name} are not all quantised in the same way, which is not supported")
    return stack(gate_ups), stack(downs), parts


def _stored_experts(shard: Shard, moe: MoEConfig, name: str, matrices: _Names) -> Iterator[tuple[Weight, _ReadRows]]:
    """Each expert's whole down, and a function that reads some rows of its gate and of its up."""
    stored, count, width, hidden_size = shard.matrices, moe.num_experts, moe.width, shard.architecture.hidden_size

    def apart(expert: int) -> tuple[Weight, _ReadRows]:
        gate, up, down = (f"{name}.{expert}.{matrix}" for matrix in matrices)
        whole = stored.read(down, (hidden_size, width))
        return whole, lambda rows: [shard.read_rows(layer, (width, hidden_size), rows) for layer in (gate, up)]

    def fused(expert: int) -> tuple[Weight, _ReadRows]:
        """As transformers holds them in memory."""
        both = stored.read_expert(f"{name}.gate_up_proj", (count, 2 * width, hidden_size), expert)
        down = stored.read_expert(f"{name}.down_proj", (count, hidden_size, width), expert)
        return down, lambda rows: [both[rows], both[shifted(rows, width)]]

    def end_to_end(expert: int) -> tuple[Weight, _ReadRows]:
        """As in DBRX: each matrix holds all experts, and down's are transposed."""
        layers, ours = [f"{name}.{matrix}" for matrix in matrices], slice(expert * width, (expert + 1) * width)
        gate, up, down = (shard.weights.read(layer, (count * width, hidden_size), ours) for layer in layers)
        whole = stored.convert(layers[2], down.T)
        return whole, lambda rows: [stored.convert(layers[0], gate[rows]), stored.convert(layers[1], up[rows])]

    read = fused if stored.has(f"{name}.gate_up_proj") else end_to_end if stored.has(f"{name}.{matrices[0]}") else apart
    return map(read, range(count))


def _expert_loras(
    shard: Shard, moe: MoEConfig, name: str, matrices: _Names, parts: list[Part]
) -> tuple[LoraLayer, LoraLayer]:
    """For gate and up, and for down. An adapter may have them apart or fused, however the checkpoint has them."""
    hidden_size = shard.architecture.hidden_size
    fused_gate_up, fused_down = FUSED_EXPERTS

    def gate_up_targets() -> Iterator[Target]:
        for expert, part in enumerate(parts):
            for half, matrix in enumerate(matrices[:2]):
                rows = shifted(part, half * moe.width)
                yield Target(f"{name}.{expert}.{matrix}", (moe.width, hidden_size), part, None, expert, half)
                yield Target(f"{name}.{expert}.{fused_gate_up}", (2 * moe.width, hidden_size), rows, None, expert, half)

    down_targets = (
        Target(f"{name}.{expert}.{matrix}", (hidden_size, moe.width), columns=part, member=expert)
        for expert, part in enumerate(parts)
        for matrix in {matrices[2], fused_down}
    )
    width = len(torch.arange(moe.width)[parts[0]])
    gate_up = shard.lora(gate_up_targets(), hidden_size, [width, width], "experts", moe.num_experts)
    return gate_up, shard.lora(down_targets, width, [hidden_size], "experts", moe.num_experts)


def mlp_of_layer(shard: Shard, layer: int) -> GatedMLP | MoE:
    moe, name = shard.architecture.mixture, f"model.layers.{layer}.mlp"
    if moe is not None and layer in moe.layers:
        return MoE(shard, name)
    return GatedMLP(shard, name)
