"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any

from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.moe import CLAMPED_SWIGLU_ALPHA, ExpertSpec
from spillover.workers.loading.weights import respell
from spillover.workers.models.layers.attention import Attention
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import Block, PreNormBlock
from spillover.workers.models.layers.experts import ExpertStorage, RoutedExperts
from spillover.workers.models.layers.moe import TopKRouter
from spillover.workers.models.spec import Architecture, MoEConfig, describe_decoder, read_windows, require

_STORAGE = ExpertStorage(has_biases=True, is_interleaved=True)


def adapt(raw: dict[str, Any]) -> dict[str, Any]:
    """The published configs have no dtype, although all that is not quantised is in bfloat16."""
    return raw | {"dtype": raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"}


def describe(config: Any) -> Architecture:
    require(config, "hidden_act", "silu")
    require(config, "swiglu_alpha", CLAMPED_SWIGLU_ALPHA)
    require(config, "experts_per_token", config.num_experts_per_tok)  # Published configs say it twice.
    if not config.swiglu_limit > 0:
        raise ConfigError(f"the model's swiglu_limit must be above 0, not {config.swiglu_limit}")
    moe = MoEConfig(
        layers=tuple(range(config.num_hidden_layers)),
        num_experts=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
    )
    return describe_decoder(
        config,
        attention_bias=config.attention_bias,
        windows=read_windows(config),
        frees_windows=True,
        has_sinks=True,
        swiglu_limit=float(config.swiglu_limit),
        mixture=moe,
    )


def rename(name: str) -> str:
    return respell(name, {"mlp.router": "mlp.gate"})


def block(shard: Shard, layer: int) -> Block:
    name, spec = f"model.layers.{layer}.mlp", ExpertSpec("clamped_swiglu", shard.architecture.swiglu_limit)
    experts = RoutedExperts(shard, f"{name}.experts", _STORAGE, spec)
    router, group = TopKRouter(shard, f"{name}.gate", has_bias=True), shard.group

    def moe(x: Tensor) -> Tensor:
        return group.sum(experts.partial_sum(x, *router(x)))

    return PreNormBlock(shard, layer, Attention(shard, layer), moe)
