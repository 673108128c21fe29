"""The cost model of a timed replay, and its estimate from a model's config and the hardware's speeds."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from msgspec import structs

from spillover.hicache.config import CacheConfig
from spillover.hicache.groups import CacheLayout, State, Window
from spillover.workers.config import DEFAULT_LIMITS, Quantization, ReplicaConfig

if TYPE_CHECKING:
    from spillover.workers.models.spec import Architecture
    from spillover.workers.setup import Setup

_REQUEST_S = 0.005
_ENDLESS_BATCH = 1 << 20  # It uses every expert.

# What a replica achieves over all its GPUs. These and the transfer speeds in `Costs` are round figures for a large GPU.
DEFAULT_TFLOPS = 400
DEFAULT_MEMORY_BYTES_PER_S = 2.5e12

Groups = tuple[Window | State, ...]


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A step takes `base_s`, and the terms from `decode_s` to `pair_s`. `--json` prints these field names."""

    request_s: float  # outside the replica, before the first token
    step_s: float
    decode_s: float  # for each request that it decodes
    context_s: float  # for each token that a decode attends to
    prefill_s: float  # for each prompt token
    pair_s: float  # for each token that a prompt token attends to
    # A calibration leaves these four at 0, since its `step_s` includes the reading of the weights.
    weights_s: float = 0.0  # to read the weights that one token needs
    experts_s: float = 0.0  # to read all the other MoE experts
    expert_share: float = 0.0  # of the experts, that one token needs
    matmul_s: float = 0.0  # the part of `decode_s` and `prefill_s` that runs while the weights are read
    # Under MLA, a chunk also expands each earlier latent to keys and values, or else attends in the absorbed form.
    expand_s: float = 0.0  # for each earlier token
    absorb_s: float = 0.0  # what that form adds to `pair_s`
    kv_bytes: int  # of a token, in the full layers
    groups: Groups = ()  # the windows and the state, in pages of the plan's size
    host_bytes_per_s: float = 25e9  # of a replica, each way
    store_bytes_per_s: float = 5e9  # likewise
    store_call_s: float = 0.001
    step_tokens: int = DEFAULT_LIMITS["cuda"][0]
    running_requests: int = DEFAULT_LIMITS["cuda"][1]

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout(bounded=self.groups)

    def base_s(self, num_tokens: float) -> float:
        """`step_s`, and the wait for weights that arithmetic does not hide. Tokens pick their experts uniformly."""
        read_s = self.weights_s + self.experts_s * (1 - math.pow(1 - self.expert_share, max(0, num_tokens - 1)))
        return self.step_s + max(0.0, read_s - num_tokens * self.matmul_s)

    def decodes_s(self, num_requests: int, length: int) -> float:
        """A step that decodes requests of `length` tokens."""
        return self.base_s(num_requests) + num_requests * (self.decode_s + self.context_s * length)

    def prompt_s(self, length: int) -> float:
        """The steps that prefill one prompt, with no hit."""
        num_steps = -(-length // self.step_tokens)
        return num_steps * self.base_s(length / num_steps) + self.chunk_s(0, length)

    def chunk_s(self, start: float, num_tokens: float) -> float:
        """The time that a prefill chunk adds to a step, if it begins at position `start`."""
        latents_s = start * min(self.expand_s, num_tokens * self.absorb_s)
        return num_tokens * (self.prefill_s + self.pair_s * (start + num_tokens / 2)) + latents_s


@dataclass(frozen=True, kw_only=True)
class ModelWork:
    """The least FLOPs and bytes that a model's steps need. The defaults are Llama 3.1 8B's in 16 bits."""

    token_flops: float = 13.96e9
    pair_flops: float = 524_288
    expand_flops: float = 0.0  # These two are MLA's, as in `Costs`.
    absorb_flops: float = 0.0
    step_bytes: float = 15.01e9  # read by every step
    expert_bytes: float = 0.0  # of the MoE experts that one token leaves out
    expert_share: float = 0.0
    context_bytes: float = 131_072  # of KV that a decode reads for a token; windows and sparse attention lower it
    state_bytes: float = 0.0  # that a decode reads and writes
    kv_bytes: int = 131_072
    groups: Groups = ()

    def costs(self, flops: float, memory_bytes_per_s: float, attention_flops: float | None = None) -> Costs:
        token_s, attention_flops = self.token_flops / flops, attention_flops or flops
        return Costs(
            request_s=_REQUEST_S,
            step_s=0.0,
            decode_s=token_s + self.state_bytes / memory_bytes_per_s,
            context_s=self.context_bytes / memory_bytes_per_s,
            prefill_s=token_s,
            pair_s=self.pair_flops / attention_flops,
            expand_s=self.expand_flops / flops,
            absorb_s=self.absorb_flops / attention_flops,
            weights_s=self.step_bytes / memory_bytes_per_s,
            experts_s=self.expert_bytes / memory_bytes_per_s,
            expert_share=self.expert_share,
            matmul_s=token_s,
            kv_bytes=self.kv_bytes,
            groups=self.groups,
        )


def groups_in_pages(layout: CacheLayout, own_page_size: int, page_size: int) -> Groups:
    """A layout's groups at another page size. A window's pages grow with the full group's, but a state does not."""
    return tuple(
        State((), -(-group.num_parts * own_page_size // page_size))
        if isinstance(group, State)
        else Window((), group.size, group.num_parts)
        for group in layout.bounded
    )


def read_model_work(
    model: str,
    length: int,
    is_fp8_kv: bool = False,
    quantization: Quantization | None = None,
    page_size: int = CacheConfig().page_size,
) -> ModelWork:
    """Needs only the model's config. It imports torch."""
    from spillover.workers.setup import Setup

    config = ReplicaConfig(model=model, device="cpu", load_format="dummy", quantization=quantization)
    setup = Setup.resolve(config, 0)
    config = structs.replace(setup.config, kv_cache_dtype="fp8_e4m3" if is_fp8_kv else "auto")
    setup = replace(setup, config=config, dtype=setup.spec.dtype)
    return model_work(setup, setup.spec.architecture, length, page_size)


def model_work(setup: "Setup", net: "Architecture", length: int, page_size: int) -> ModelWork:
    """`net` is the model, or one rank's shard of it.

    Attention is priced as in a prompt of `length` tokens, which matters under a window or sparse attention.
    """
    from spillover.plan.least_work import kv_bytes_read, prefill_flops, state_bytes_moved, weights_read
    from spillover.workers.models.sizes import WeightSizer

    length, moe = max(2, length), net.mixture
    mla = None if net.indexer else net.latent  # Sparse attention never expands a hit's latents into keys and values.
    head_flops = 2 * net.num_layers * net.num_heads
    none, one, whole = (prefill_flops(net, 1, num_tokens) for num_tokens in (0, 1, length))
    sizer, own_page_size = WeightSizer(setup.scheme, setup.dtype.itemsize), setup.kv_shape.page_size
    alone, crowded = (weights_read(net, batch, sizer) for batch in (1, _ENDLESS_BATCH))
    return ModelWork(
        token_flops=one - none,
        pair_flops=(whole - none - length * (one - none)) / (length * (length - 1) / 2),
        expand_flops=head_flops * mla.kv_rank * (mla.nope_dim + mla.value_dim) if mla else 0.0,
        absorb_flops=head_flops * max(0, 2 * mla.kv_rank - mla.nope_dim - mla.value_dim) if mla else 0.0,
        step_bytes=alone,
        expert_bytes=crowded - alone,
        expert_share=moe.num_chosen / moe.num_experts if moe else 0.0,
        context_bytes=kv_bytes_read(net, length, setup.kv_shape.dtype.itemsize) / length,
        state_bytes=state_bytes_moved(net),
        kv_bytes=setup.host_page_bytes // own_page_size,
        groups=groups_in_pages(setup.layout, own_page_size, page_size),
    )
