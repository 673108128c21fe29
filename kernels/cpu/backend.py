"""The CPU backend, which delegates each kernel to its family's wrapper. What has none runs on the torch reference."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from spillover.kernels.cpu import (
    attention,
    experts,
    gates,
    lora,
    matmul,
    pages,
    quantized,
    recurrent,
    rowwise,
    sampling,
    sparse,
)
from spillover.kernels.cpu.runtime import recording
from spillover.kernels.cpu.runtime.launch import helpers_for, preload
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec
from spillover.kernels.quantized import Weight
from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.kernels.sparse import BiasedNorm
from spillover.kernels.types import (
    AttentionBatch,
    AttentionSpec,
    Cut,
    Experts,
    HeadMap,
    Linear,
    Lookup,
    LoraWeights,
    Router,
    RouterSpec,
    RowGroups,
)

# Every model needs these, and the slowest to compile is first. Any other file is loaded by the check of its kernels,
# which comes before any step that uses them.
_COMMON_FILES = ("attention", "sampling", "rowwise", "matmul", "pages")


class CpuKernels(TorchKernels):
    """Call `linear` and `experts` from one thread. After that, any thread may run any kernel at any time."""

    can_be_recorded = True
    is_batch_invariant = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        preload(_COMMON_FILES)
        self._num_threads = torch.get_num_threads()
        self._helpers = helpers_for(self._num_threads)
        self._packer = matmul.Packer(self._helpers)
        self._pool = recording.Pool()

    def record(self, forward: Callable[[Cut], Tensor]) -> Callable[[], Tensor]:
        return recording.record(forward, self._pool)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if 0 in weight.shape:
            return super().linear(weight, bias)
        return matmul.PackedLinear(self._pack(weight), bias, self._num_threads)

    def embedding(self, table: Weight) -> Lookup:
        if isinstance(table, Tensor):
            return super().embedding(table)
        return partial(self._pack(table).look_up, self._helpers)

    def tied_embedding(self, table: Weight) -> tuple[Lookup, Linear]:
        panels = self._pack(table)
        return partial(panels.look_up, self._helpers), matmul.PackedLinear(panels, None, self._num_threads)

    def _pack(self, weight: Weight) -> matmul.Panels:
        if isinstance(weight, Tensor):
            kind = matmul.Float16Panels if weight.dtype is torch.float16 else matmul.FloatPanels
            return kind(self._packer, weight)
        return quantized.QuantizedPanels(self._packer, weight)

    def _pack_stack(self, matrices: Weight) -> experts.PackedStack:
        return experts.PackedStack(self._pack(matrices), len(matrices), self._num_threads)

    def head_map(self, matrices: Tensor) -> HeadMap:
        return experts.head_map(self._pack_stack(matrices.mT), len(matrices))

    def router(self, weight: Tensor, bias: Tensor | None, spec: RouterSpec, logit_bias: Tensor | None = None) -> Router:
        return self._routing_by(self.linear(weight, logit_bias), bias, spec)

    def route(self, logits: Tensor, bias: Tensor | None, spec: RouterSpec) -> tuple[Tensor, Tensor]:
        return experts.route(self._helpers, logits, bias, spec)

    def experts(
        self, gate_up: Weight, down: Weight, spec: ExpertSpec = SWIGLU, biases: ExpertBiases | None = None
    ) -> Experts:
        if 0 in down.shape:
            return super().experts(gate_up, down, spec, biases)
        biases = biases and biases.to(self.device, self.dtype)
        return experts.experts(self._helpers, self._pack_stack(gate_up), self._pack_stack(down), spec, biases)

    def empty_weights(self, *shape: int) -> Tensor:
        return matmul.empty_weights(*shape)

    def lora_size(self, rank: int, depth: int, width: int) -> int:
        return lora.packed_size(rank, depth, width)

    def pack_lora(self, a: Tensor, b: Tensor) -> Tensor:
        return lora.pack(a, b)

    def group_rows(self, groups: Tensor, num_groups: int) -> RowGroups:
        return lora.group_rows(groups, num_groups)

    def add_lora(self, out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights) -> None:
        lora.add_lora(self._helpers, out, x, rows, weights)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(self._helpers, x, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.add_norm(self._helpers, x, residual, weight, eps, subtracts_mean=False)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.add_norm(self._helpers, x, residual, weight, eps, subtracts_mean=True)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
        return gates.gated_rms_norm(self._helpers, x, gate, weight, eps, gates_first)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return gates.sigmoid_gate(self._helpers, x, gate)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.activate(self._helpers, "silu", gate_up, is_gated=True)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.activate(self._helpers, "gelu_pytorch_tanh", gate_up, is_gated=True)

    def activation(self, name: str) -> Callable[[Tensor], Tensor]:
        if name == "relu2":
            return partial(gates.squared_relu, self._helpers)
        # torch computes the last few values of each thread's share without vectors. For the activations in this table
        # that rounds differently, so the result would depend on the batch. For the others torch's own will do.
        if name not in rowwise.SIGMOID_FACTORS:
            return super().activation(name)
        return partial(rowwise.activate, self._helpers, name)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(self._helpers, logits, cap)

    def rope(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        rowwise.rope(self._helpers, x, positions, cos_sin)

    def mrope(self, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
        return rowwise.mrope(self._helpers, positions, axes, cos_sin)

    def write_kv(self, k: Tensor, v: Tensor | None, kv: Tensor, slots: Tensor) -> None:
        pages.write_kv(k, v, kv, slots)

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        return attention.attention(self._num_threads, q, kv, batch, spec)

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch
    ) -> Tensor:
        return recurrent.short_conv(self._helpers, x, weight, bias, state, batch)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor,
        decay: Decay,
        state: StateArray,
        batch: StateBatch,
    ) -> Tensor:
        return recurrent.scan(self._helpers, q, k, v, dt, beta, decay, state, batch, is_delta_rule=True)

    def mamba2(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        decay: Decay,
        skip: Tensor,
        state: StateArray,
        batch: StateBatch,
    ) -> Tensor:
        return recurrent.scan(self._helpers, c, b, x, dt, skip, decay, state, batch, is_delta_rule=False)

    def index_key(self, q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor) -> Tensor:
        return sparse.index_key(self._helpers, q, k, norm, positions, cos_sin)

    def choose_tokens(self, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
        return sparse.choose_tokens(self._helpers, q, weights, kv, batch, top_k)

    def sparse_attention(self, q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
        return sparse.sparse_attention(self._num_threads, q, kv, choice, spec)

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        return sampling.sample(self._helpers, logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        return sampling.logprobs(self._helpers, logits, tokens, num_top)

    def offload_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        """No request waits for an offload, so it copies on one thread and leaves the helpers to the steps."""
        pages.copy(None, device_kv, device_pages, pages.in_device_order(host_kv), host_pages)

    def load_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        """A request waits for a load, so it takes the helpers if they are free."""
        pages.copy(self._helpers, pages.in_device_order(host_kv), host_pages, device_kv, device_pages)

    def clone_pages(self, device_kv: Tensor, source_pages: Tensor, target_pages: Tensor) -> None:
        if set(source_pages.tolist()).isdisjoint(target_pages.tolist()):
            pages.copy(None, device_kv, source_pages, device_kv, target_pages)
        else:  # every source must be read before any target is written
            super().clone_pages(device_kv, source_pages, target_pages)
