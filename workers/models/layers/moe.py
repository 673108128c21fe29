"""The MoE layer. Every rank runs the same router, and holds a slice of each expert's intermediate width."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spillover.kernels.types import Router, RouterSpec, Update
from spillover.workers.adapters.layers import LoraLayer, Target
from spillover.workers.adapters.weights import FUSED_EXPERTS
from spillover.workers.models.layers.basic import GatedMLP, Shard
from spillover.workers.models.spec import MoEConfig

_Names = tuple[str, str, str]


class MoE:
    def __init__(self, shard: Shard, name: str, matrices: _Names = ("gate_proj", "up_proj", "down_proj")) -> None:
        """`matrices` names an expert's gate, up and down projections, for a checkpoint that stores them apart."""
        moe, hidden_size = shard.architecture.mixture, shard.architecture.hidden_size
        assert moe is not None
        self._experts = shard.kernels.experts(*_read_experts(shard, moe, f"{name}.experts", matrices))
        self._shared = GatedMLP(shard, f"{name}.shared_experts", width=moe.shared_width) if moe.shared_width else None
        self._router = _read_router(shard, moe, f"{name}.gate")
        router = Target(f"{name}.gate", (moe.num_experts, hidden_size))
        self._router_lora = shard.lora([router], hidden_size, [moe.num_experts])
        self._expert_loras = _expert_loras(shard, moe, f"{name}.experts", matrices)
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
    weight = shard.weights.read(f"{name}.weight", (moe.num_experts, shard.architecture.hidden_size))
    bias = shard.float32(f"{name}.e_score_correction_bias", moe.num_experts) if moe.scoring == "sigmoid" else None
    spec = RouterSpec(moe.num_chosen, moe.num_groups, moe.num_chosen_groups, moe.normalises, moe.scale)
    return shard.kernels.router(weight, bias, spec)


def _read_experts(shard: Shard, moe: MoEConfig, name: str, matrices: _Names) -> tuple[Tensor, Tensor]:
    """This rank's gate and up, [experts, 2 * width, hidden], and its down, [experts, hidden, width]."""
    weights, hidden_size, part = shard.weights, shard.architecture.hidden_size, shard.group.part(moe.width)
    if weights.has(f"{name}.gate_up_proj"):  # The experts are stored fused, as transformers holds them in memory.
        whole = weights.read(f"{name}.gate_up_proj", (moe.num_experts, 2 * moe.width, hidden_size))
        down = weights.read(f"{name}.down_proj", (moe.num_experts, hidden_size, moe.width), part, dim=2)
        return torch.cat([half[:, part] for half in whole.chunk(2, dim=1)], dim=1), down
    if weights.has(f"{name}.{matrices[0]}"):  # Each matrix holds all experts, and down's are transposed, as in DBRX.
        shape = (moe.num_experts * moe.width, hidden_size)
        gate, up, down = (weights.read(f"{name}.{each}", shape).unflatten(0, (-1, moe.width)) for each in matrices)
        return torch.cat([gate[:, part], up[:, part]], dim=1), down[:, part].mT.contiguous()

    def stacked(matrix: str, shape: tuple[int, int], dim: int) -> Tensor:
        names = (f"{name}.{expert}.{matrix}.weight" for expert in range(moe.num_experts))
        return torch.stack([weights.read(each, shape, part, dim) for each in names])

    gate_up = torch.cat([stacked(matrix, (moe.width, hidden_size), 0) for matrix in matrices[:2]], dim=1)
    return gate_up, stacked(matrices[2], (hidden_size, moe.width), 1)


def _expert_loras(shard: Shard, moe: MoEConfig, name: str, matrices: _Names) -> tuple[LoraLayer, LoraLayer]:
    """For gate and up, and for down. An adapter may have them apart or fused, however the checkpoint has them."""
    hidden_size, part = shard.architecture.hidden_size, shard.group.part(moe.width)
    fused_gate_up, fused_down = FUSED_EXPERTS

    def gate_up_targets() -> Iterator[Target]:
        for expert in range(moe.num_experts):
            for half, matrix in enumerate(matrices[:2]):
                rows = slice(half * moe.width + part.start, half * moe.width + part.stop)
                yield Target(f"{name}.{expert}.{matrix}", (moe.width, hidden_size), part, None, expert, half)
                yield Target(f"{name}.{expert}.{fused_gate_up}", (2 * moe.width, hidden_size), rows, None, expert, half)

    down_targets = (
        Target(f"{name}.{expert}.{matrix}", (hidden_size, moe.width), columns=part, member=expert)
        for expert in range(moe.num_experts)
        for matrix in {matrices[2], fused_down}
    )
    width = part.stop - part.start
    gate_up = shard.lora(gate_up_targets(), hidden_size, [width, width], "experts", moe.num_experts)
    return gate_up, shard.lora(down_targets, width, [hidden_size], "experts", moe.num_experts)


def mlp_of_layer(shard: Shard, layer: int) -> GatedMLP | MoE:
    moe, name = shard.architecture.mixture, f"model.layers.{layer}.mlp"
    if moe is not None and layer in moe.layers:
        return MoE(shard, name)
    return GatedMLP(shard, name)
