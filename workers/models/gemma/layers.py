"""Gemma 4's block, and the experts that may stand beside its MLP."""

from functools import partial

from torch import Tensor

from spillover.kernels.moe import ExpertSpec
from spillover.workers.models.gemma.attention import Gemma4Attention
from spillover.workers.models.layers.basic import GatedMLP, Shard, StepInput
from spillover.workers.models.layers.experts import RoutedExperts
from spillover.workers.models.layers.layer_inputs import LayerInputGate
from spillover.workers.models.layers.moe import TopKRouter
from spillover.workers.models.layers.norm import RMSNorm


class Gemma4Block:
    """A `SandwichBlock` that may add experts and a third sublayer, and that ends by scaling the residual stream."""

    def __init__(self, shard: Shard, layer: int, attention: Gemma4Attention) -> None:
        model, name = shard.architecture, f"model.layers.{layer}"
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = [RMSNorm(shard, f"{name}.{place}_layernorm") for place in places]
        self._attention = attention
        self._mlp = GatedMLP(shard, f"{name}.mlp", width=model.mlp_sizes[layer], gelu=True)
        self._experts = _Experts(shard, name) if model.mixture else None
        self._own_input = LayerInputGate(shard, layer) if model.layer_input_size else None
        self._scalar = shard.weights.read(f"{name}.layer_scalar", (1,)).item()

    def __call__(self, x: Tensor, residual: Tensor, cos_sin: Tensor, step: StepInput) -> Tensor:
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        x = after_attention(self._attention(before_attention.add_and_norm(x, residual), cos_sin, step))
        x = self._mlp(before_mlp.add_and_norm(x, residual))
        x = after_mlp(x) if self._experts is None else after_mlp.add_and_norm(*self._experts(x, residual))
        if self._own_input is not None:
            x = self._own_input(residual.add_(x), step)
        residual.mul_(self._scalar)
        return x.mul_(self._scalar)


class _Experts:
    def __init__(self, shard: Shard, name: str) -> None:
        model = shard.architecture
        assert model.mixture is not None
        places = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
        self._norms = [RMSNorm(shard, f"{name}.{place}") for place in places]
        weight = shard.float32(f"{name}.router.scale", model.hidden_size) * model.hidden_size**-0.5
        self._router_norm = partial(shard.kernels.rms_norm, weight=weight, eps=model.norm_eps)
        self._router = TopKRouter(shard, f"{name}.router.proj")
        self._gains = shard.float32(f"{name}.router.per_expert_scale", model.mixture.num_experts)
        self._experts = RoutedExperts(shard, f"{name}.experts", spec=ExpertSpec("gelu_pytorch_tanh"))
        self._group = shard.group

    def __call__(self, dense: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's output `dense` and the experts' own, each normalised."""
        after_mlp, before_experts, after_experts = self._norms
        chosen, weights = self._router(self._router_norm(residual))
        weights = weights * self._gains.index_select(0, chosen.flatten()).view(chosen.shape)
        routed = self._group.sum(self._experts.partial_sum(before_experts(residual), chosen, weights))
        return after_mlp(dense), after_experts(routed)
