"""The MoE layer. Every rank runs the same router, and holds a slice of each expert."""

from torch import Tensor

from spillover.kernels.quantized import dequantized
from spillover.kernels.types import RouterSpec
from spillover.workers.adapters.layers import Target
from spillover.workers.models.layers.basic import GatedMLP, Shard
from spillover.workers.models.layers.experts import GATED, ExpertStorage, RoutedExperts


class TopKRouter:
    def __init__(self, shard: Shard, name: str, *, has_bias: bool = False) -> None:
        """`has_bias` is about the logits. A router that scores by sigmoids always has one for its choice."""
        moe, hidden_size = shard.architecture.mixture, shard.architecture.hidden_size
        assert moe is not None
        count = self._num_experts = moe.num_experts
        weight = dequantized(shard.matrices.read(name, (count, hidden_size)))
        bias = shard.float32(f"{name}.e_score_correction_bias", count) if moe.scoring == "sigmoid" else None
        logit_bias = shard.float32(f"{name}.bias", count) if has_bias else None
        spec = RouterSpec(moe.num_chosen, moe.num_groups, moe.num_chosen_groups, moe.normalises, moe.scale)
        self._route = shard.kernels.router(weight, bias, spec, logit_bias)
        self._lora = shard.lora([Target(name, (count, hidden_size))], hidden_size, [count])

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights: int32 and float32 [tokens, num chosen]."""
        shift = self._lora.add(x.new_zeros(len(x), self._num_experts), x) if self._lora.is_active else None
        return self._route(x, shift)


class MoE:
    def __init__(self, shard: Shard, name: str, matrices: tuple[str, str, str] = GATED) -> None:
        """`matrices` names an expert's gate, up and down projections, for a checkpoint that stores them apart."""
        moe = shard.architecture.mixture
        assert moe is not None
        self._experts = RoutedExperts(shard, f"{name}.experts", ExpertStorage(matrices))
        self._shared = GatedMLP(shard, f"{name}.shared_experts", width=moe.shared_width) if moe.shared_width else None
        self._router = TopKRouter(shard, f"{name}.gate")
        self._group = shard.group

    def __call__(self, x: Tensor) -> Tensor:
        out = self._experts.partial_sum(x, *self._router(x))
        return self._group.sum(out if self._shared is None else out + self._shared.partial_sum(x))


class GatedSharedMoE:
    """An MoE whose shared expert is weighted too, by a gate of its own."""

    def __init__(self, shard: Shard, name: str) -> None:
        moe = shard.architecture.mixture
        assert moe is not None
        self._router, self._experts = TopKRouter(shard, f"{name}.gate"), RoutedExperts(shard, f"{name}.experts")
        self._shared = GatedMLP(shard, f"{name}.shared_expert", width=moe.shared_width)
        self._gate = shard.split_by_output([(f"{name}.shared_expert_gate", 1, slice(0, 1))], has_bias=False)
        self._kernels, self._group = shard.kernels, shard.group

    def __call__(self, x: Tensor) -> Tensor:
        shared = self._kernels.sigmoid_gate(self._shared.partial_sum(x), self._gate(x))
        return self._group.sum(self._experts.partial_sum(x, *self._router(x)) + shared)


def mlp_of_layer(shard: Shard, layer: int) -> GatedMLP | MoE:
    moe, name = shard.architecture.mixture, f"model.layers.{layer}.mlp"
    if moe is not None and layer in moe.layers:
        return MoE(shard, name)
    return GatedMLP(shard, name)
