"""Nemotron's MLP and MoE, which square a ReLU and have no gate. Each needs one all-reduce."""

from torch import Tensor

from spillover.kernels.moe import ExpertSpec
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.experts import ExpertStorage, RoutedExperts
from spillover.workers.models.layers.moe import TopKRouter


class SquaredReluMLP:
    def __init__(self, shard: Shard, name: str, width: int) -> None:
        self._down, part = shard.split_by_groups(f"{name}.down_proj", width, has_bias=False)
        self._up = shard.split_by_output([(f"{name}.up_proj", width, part)], has_bias=False)
        self._activate, self._group = shard.kernels.activation("relu2"), shard.group

    def partial_sum(self, x: Tensor) -> Tensor:
        return self._down(self._activate(self._up(x)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self.partial_sum(x))


class SquaredReluMoE:
    """In a *latent* MoE, the routed experts work in a narrower space than the hidden state.

    Every rank holds both projections of that space whole. The one back is linear, so it can take a partial sum.
    """

    def __init__(self, shard: Shard, name: str) -> None:
        moe = shard.architecture.mixture
        assert moe is not None
        latent = shard.architecture.moe_latent_size
        self._router = TopKRouter(shard, f"{name}.gate")
        storage = ExpertStorage(("up_proj", "down_proj"))
        self._experts = RoutedExperts(shard, f"{name}.experts", storage, ExpertSpec("relu2"), latent)
        self._shared = SquaredReluMLP(shard, f"{name}.shared_experts", moe.shared_width)
        self._narrow = self._widen = None
        if latent:
            self._narrow = shard.split_by_output([(f"{name}.fc1_latent_proj", latent, slice(0, latent))], False)
            self._widen = shard.split_by_input(f"{name}.fc2_latent_proj", latent, slice(0, latent), False)
        self._group = shard.group

    def __call__(self, x: Tensor) -> Tensor:
        routed = self._experts.partial_sum(self._narrow(x) if self._narrow else x, *self._router(x))
        return self._group.sum((self._widen(routed) if self._widen else routed) + self._shared.partial_sum(x))
