"""Estimates one replica's memory and speed on a card, from the model's config alone. It imports torch.

The server's own `Setup` and `size_pools` give the pages and the pools. Only what a rank measures on its card, which is
the memory that its largest step takes, is estimated here. A rank's shard is described as a narrower `Architecture`, so
whatever every rank holds whole, such as a replicated KV head or MLA's latent, counts in full.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from msgspec import structs

from spillover.errors import ConfigError
from spillover.hicache.memory.machine import HostMemory
from spillover.plan import gpus
from spillover.plan.costs import Costs, model_work
from spillover.plan.gpus import GPUS, GPUS_IN_MACHINE, Gpu
from spillover.units import format_size, format_tokens
from spillover.workers.config import DEFAULT_LIMITS, ReplicaConfig
from spillover.workers.models.sizes import WeightSizer
from spillover.workers.models.spec import Architecture
from spillover.workers.rank.room import SPARE_SHARE, page_bytes
from spillover.workers.setup import Setup
from spillover.workers.sizing import PoolSizes, size_pools

_CUDA_BYTES = 1 << 30  # CUDA's context, the kernels and the graphs
_NCCL_BYTES = 1 << 30
_LOGIT_COPIES = 3  # in float32, while a step samples
_USEFUL_TOKENS = 32768  # A layout is suggested only if its device pool holds this many, or the model's whole context.


@dataclass(frozen=True)
class GpuReplica:
    setup: Setup
    gpu: Gpu

    @classmethod
    def resolve(cls, config: ReplicaConfig, gpu: Gpu) -> "GpuReplica":
        """Resolves the config for a CPU, since there may be no GPU here, but with a GPU's limits and dtype."""
        step_tokens, running_requests = DEFAULT_LIMITS["cuda"]
        config = structs.replace(
            config,
            device="cpu",
            load_format="dummy",
            chunked_prefill_size=config.chunked_prefill_size or step_tokens,
            max_running_requests=config.max_running_requests or running_requests,
        )
        setup = Setup.resolve(config, gpu=0)
        if config.dtype == "auto":
            setup = replace(setup, dtype=setup.spec.dtype)
        if setup.dtype is torch.float32:
            raise ConfigError(f"{config.model} is in float32, and speeds are known for 16 bits; pass --dtype bfloat16")
        return cls(setup, gpu)

    @property
    def tp_size(self) -> int:
        return self.setup.config.tp_size

    @property
    def host_token_bytes(self) -> int:
        return self.setup.host_page_bytes // self.setup.config.cache.page_size

    @property
    def device_token_bytes(self) -> int:
        return self.setup.device_page_bytes // self.setup.config.cache.page_size

    def with_tp_size(self, tp_size: int) -> "GpuReplica":
        self.setup.spec.architecture.check_tp_size(tp_size)
        return replace(self, setup=replace(self.setup, config=structs.replace(self.setup.config, tp_size=tp_size)))

    @cached_property
    def _sizer(self) -> WeightSizer:
        return WeightSizer(self.setup.scheme, self.setup.dtype.itemsize)

    def shard(self, rank: int) -> Architecture:
        return self._sizer.shard(self.setup.spec.architecture, self.tp_size, rank)

    def weight_bytes(self, rank: int) -> int:
        sizes = self._sizer.sizes(self.shard(rank))
        return sum(sizes._replace(vision=sizes.vision // self.tp_size))

    def working_bytes(self, rank: int) -> int:
        """All that a rank takes beside its weights and its pool, at the peak of its largest step."""
        shard, limits = self.shard(rank), self.setup.limits
        # Of a token, inside each kind of layer.
        widths = [3 * max(shard.mlp_sizes, default=shard.mlp_size), 3 * shard.num_heads * shard.head_dim]
        if moe := shard.mixture:
            widths.append(moe.num_chosen * (3 * moe.width + shard.hidden_size))
        if recurrent := shard.recurrent:
            widths.append(2 * recurrent.projection_size)
        activations = limits.step_tokens * (4 * shard.hidden_size + max(widths)) * self.setup.dtype.itemsize
        logits = limits.max_samples * self.setup.spec.architecture.vocab_size * _LOGIT_COPIES * 4
        spare = int(SPARE_SHARE * self.gpu.memory_bytes)
        return _CUDA_BYTES + _NCCL_BYTES * (self.tp_size > 1) + activations + logits + spare

    @property
    def usable_bytes(self) -> int:
        return int(self.setup.config.mem_fraction_static * self.gpu.memory_bytes)

    @cached_property
    def fullest_rank(self) -> int:
        return min(range(self.tp_size), key=self._room_pages)

    @property
    def room_tokens(self) -> int:
        """The largest device pool that fits, beside one request's windows and state."""
        return self.setup.layout.max_tokens(self._room_pages(self.fullest_rank), self.setup.config.cache.page_size)

    def _room_pages(self, rank: int) -> int:
        free_bytes = self.usable_bytes - self.weight_bytes(rank) - self.working_bytes(rank)
        return free_bytes // page_bytes(self.setup, rank)

    def pools(self, config: ReplicaConfig, memory: HostMemory) -> PoolSizes:
        """`config` has the sizes that were asked for, and `memory` is the machine's."""
        return size_pools(
            config,
            device_page_bytes=self.setup.device_page_bytes,
            host_page_bytes=self.setup.host_page_bytes,
            weight_bytes=self.setup.weight_bytes,
            context_length=self.setup.context_length,
            gpu_pages=self._room_pages(self.fullest_rank),
            memory=memory,
            layout=self.setup.layout,
        )

    def costs(self, length: int, page_size: int | None = None) -> Costs:
        """A step takes as long as its fullest rank, and the all-reduces. Attention is priced at `length` tokens.

        `page_size` is the plan's, if that is not the server's.
        """
        setup, gpu, shard = self.setup, self.gpu, self.shard(self.fullest_rank)
        work = model_work(setup, shard, length, page_size or setup.kv_shape.page_size)
        flops, attention_flops = gpus.MATMUL_SHARE * gpu.flops, gpus.ATTENTION_SHARE * gpu.flops
        costs = work.costs(flops, gpus.BANDWIDTH_SHARE * gpu.memory_bytes_per_s, attention_flops)
        per_layer = 1 if shard.mlp_only_layers else 2  # In such a model, each layer is a mixer or an MLP.
        num_all_reduces = (per_layer * shard.num_layers + 1) * (self.tp_size > 1)
        sent_bytes = 2 * (1 - 1 / self.tp_size) * shard.hidden_size * setup.dtype.itemsize  # for a token, in a ring
        link_s = num_all_reduces * sent_bytes / (gpus.LINK_SHARE * gpu.link_bytes_per_s)
        # Each rank copies its own heads over its own link, so a head that several hold crosses once for each.
        num_links = setup.host_page_bytes / page_bytes(setup, self.fullest_rank)
        return replace(
            costs,
            step_s=shard.num_layers * gpus.LAYER_S + num_all_reduces * gpus.ALL_REDUCE_S,
            decode_s=costs.decode_s + link_s,
            prefill_s=costs.prefill_s + link_s,
            host_bytes_per_s=num_links * gpus.PCIE_SHARE * gpu.pcie_bytes_per_s,
            step_tokens=setup.limits.step_tokens,
            running_requests=setup.limits.running_requests,
        )

    def refusal(self) -> ConfigError:
        """Says why the model does not fit, and what would: more of this card, or as many of another."""
        weights, working = self.weight_bytes(self.fullest_rank), self.working_bytes(self.fullest_rank)
        limit = self.setup.spec.architecture.max_tp_size
        wider = (self.with_tp_size(2**power) for power in range(limit.bit_length()) if 2**power > self.tp_size)
        others = (replace(self, gpu=each) for each in GPUS)
        firsts = (next(filter(GpuReplica._is_useful, layouts), None) for layouts in (wider, others))
        remedy = ", or ".join(each._as_advice() for each in firsts if each)
        return ConfigError(
            f"{self.setup.config.model} does not fit on {self.gpu.name} at --tp-size {self.tp_size}: a GPU needs "
            f"{format_size(weights)} for weights and about {format_size(working)} to work in, before any KV, and "
            f"--mem-fraction-static {self.setup.config.mem_fraction_static} allows {format_size(self.usable_bytes)}; "
            + (f"use {remedy}" if remedy else "no wider split and no other card that --gpu knows would hold it")
        )

    def _is_useful(self) -> bool:
        return self.room_tokens >= min(_USEFUL_TOKENS, self.setup.context_length)

    def _as_advice(self) -> str:
        caveat = f", and needs a machine with {self.tp_size} GPUs" if self.tp_size > GPUS_IN_MACHINE else ""
        room = f"leaves room for {format_tokens(self.room_tokens)} tokens"
        return f"--gpu {self.gpu.name} --tp-size {self.tp_size}, which {room}{caveat}"
