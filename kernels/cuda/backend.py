"""The Triton backend: the page copies, and every kernel of a step. Dense matmuls are cuBLAS's, unless deterministic."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from spillover.errors import ConfigError
from spillover.kernels.cuda import gates, lora, page_copy, routing, rowwise
from spillover.kernels.cuda.attention.kv_write import rope, rope_and_write_kv
from spillover.kernels.cuda.attention.latent import LatentAttention, LatentShape
from spillover.kernels.cuda.attention.paged import TritonAttention
from spillover.kernels.cuda.card import Card, read_card
from spillover.kernels.cuda.experts import Stack, pick_tiling, run_experts
from spillover.kernels.cuda.matmul import invariant_tiling, matmul
from spillover.kernels.cuda.mrope import mrope
from spillover.kernels.cuda.page_copy import copy_pages, in_host_order
from spillover.kernels.cuda.quantized.linear import PackedLinear
from spillover.kernels.cuda.quantized.tiles import Packed
from spillover.kernels.cuda.quantized.widen import MAX_SMALL_BATCH, look_up
from spillover.kernels.cuda.recurrent.chunked import MAX_WIDTH, scan_prefills
from spillover.kernels.cuda.recurrent.conv import short_conv
from spillover.kernels.cuda.recurrent.scan import ScanInputs, scan_tokens
from spillover.kernels.cuda.sampling.draw import sample
from spillover.kernels.cuda.sampling.logprobs import logprobs
from spillover.kernels.cuda.sparse.attention import sparse_attention
from spillover.kernels.cuda.sparse.indexer import Indexer
from spillover.kernels.cuda.sparse.keys import index_key
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec
from spillover.kernels.quantized import QuantizedWeight, Weight
from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.kernels.sparse import BiasedNorm
from spillover.kernels.types import (
    AttentionBatch,
    AttentionSpec,
    Experts,
    HeadMap,
    KVScales,
    Linear,
    Lookup,
    LoraWeights,
    Router,
    RouterSpec,
    RowGroups,
    Update,
)

# Triton's interpreter keeps the running program's index in a global, and page copies come from other threads.
_INTERPRETER_LOCK = threading.RLock()


class TritonKernels(TorchKernels):
    """Launches on the calling thread's current stream. With TRITON_INTERPRET=1 it also runs, slowly, on the CPU."""

    can_be_graphed = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, is_batch_invariant: bool = False, card: Card | None = None
    ) -> None:
        if device.type == "cpu" and dtype == torch.bfloat16:
            raise ConfigError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32 or float16")
        super().__init__(device, dtype)
        self.is_batch_invariant = is_batch_invariant
        self.expands_latents = not is_batch_invariant  # The two forms round differently.
        self.card = card or read_card(device)
        self.multiplies_fp8 = self.card.multiplies_fp8(dtype)
        self._attention = TritonAttention(device, dtype, self.card, is_batch_invariant)
        self._indexer = Indexer(self.card, self._attention.scratch, is_batch_invariant)
        self._latent_attentions: dict[tuple[LatentShape, AttentionSpec], LatentAttention] = {}

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, QuantizedWeight):
            bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)  # A copy is aligned.
            return self._launched(PackedLinear(self._packed(weight), bias, self.is_batch_invariant))
        if not self.is_batch_invariant:
            return super().linear(weight, bias)
        one_head = self._invariant_matmul(weight.unsqueeze(0), bias)
        return lambda x: one_head(x.unsqueeze(1)).squeeze(1)

    def embedding(self, table: Weight) -> Lookup:
        if isinstance(table, QuantizedWeight):
            return self._launched(partial(look_up, self._packed(table)))
        return super().embedding(table)

    def _packed(self, weight: QuantizedWeight) -> Packed:
        return Packed(weight.to(self.device), self.card, self.dtype)

    def head_map(self, matrices: Tensor) -> HeadMap:
        return self._invariant_matmul(matrices.mT, None) if self.is_batch_invariant else super().head_map(matrices)

    def _invariant_matmul(self, weights: Tensor, bias: Tensor | None) -> HeadMap:
        weights = weights.to(self.device, self.dtype).contiguous()
        bias = None if bias is None else bias.to(self.device, self.dtype).contiguous()

        def forward(x: Tensor) -> Tensor:
            with self._launching():
                return matmul(x, weights, bias, invariant_tiling(weights, len(x), self.card), self.dtype)

        return forward

    def router(self, weight: Tensor, bias: Tensor | None, spec: RouterSpec, logit_bias: Tensor | None = None) -> Router:
        weight = weight.to(self.device, self.dtype if weight.dtype == self.dtype else torch.float32).contiguous()
        bias, logit_bias = (
            None if each is None else each.to(self.device, torch.float32).contiguous() for each in (bias, logit_bias)
        )

        def forward(x: Tensor, shift: Tensor | None = None) -> tuple[Tensor, Tensor]:
            with self._launching():
                logits = routing.router_logits(x, weight, logit_bias, self.is_batch_invariant)
            return self.route(logits if shift is None else logits + shift, bias, spec)

        return forward

    def route(self, logits: Tensor, bias: Tensor | None, spec: RouterSpec) -> tuple[Tensor, Tensor]:
        with self._launching():
            return routing.route(logits, bias, spec)

    def experts(
        self, gate_up: Weight, down: Weight, spec: ExpertSpec = SWIGLU, biases: ExpertBiases | None = None
    ) -> Experts:
        first, second = self._stack(gate_up), self._stack(down)
        biases = biases and biases.to(self.device, self.dtype)

        def forward(x: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[Update] = ()) -> Tensor:
            tiling = pick_tiling(first, second, chosen.numel(), self.card, self.is_batch_invariant)
            widens = chosen.numel() > MAX_SMALL_BATCH * len(first) and not self.is_batch_invariant
            with self._launching():
                return run_experts(x, first, second, spec, biases, chosen, weights, tiling, updates, widens)

        return forward

    def _stack(self, weight: Weight) -> Stack:
        return weight.to(self.device, self.dtype).contiguous() if isinstance(weight, Tensor) else self._packed(weight)

    def group_rows(self, groups: Tensor, num_groups: int) -> RowGroups:
        with self._launching():
            return lora.group_rows(groups, num_groups, self.is_batch_invariant)

    def add_lora(self, out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights) -> None:
        with self._launching():
            lora.add_lora(out, x, rows, weights, self.is_batch_invariant)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._launching():
            return rowwise.rms_norm(x, weight, eps)

    def mean_squares(self, x: Tensor, out: Tensor, count: int) -> None:
        with self._launching():
            rowwise.mean_squares(x, out, count)

    def rms_norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._launching():
            return rowwise.rms_norm_by(x, mean_squares, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._launching():
            return rowwise.add_rms_norm(x, residual, weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        with self._launching():
            return rowwise.add_layer_norm(x, residual, weight, eps)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
        with self._launching():
            return gates.gated_rms_norm(x, gate, weight, eps, gates_first)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        with self._launching():
            return gates.sigmoid_gate(x, gate)

    def activation(self, name: str) -> Callable[[Tensor], Tensor]:
        return self._launched(gates.squared_relu) if name == "relu2" else super().activation(name)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        with self._launching():
            return rowwise.silu_mul(gate_up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        with self._launching():
            return rowwise.gelu_mul(gate_up)

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        with self._launching():
            return sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        with self._launching():
            return logprobs(logits, tokens, num_top)

    def rope(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        with self._launching():
            rope(x, positions, cos_sin)

    def mrope(self, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
        with self._launching():
            return mrope(positions, axes, cos_sin)

    def write_kv(self, k: Tensor, v: Tensor | None, kv: Tensor, slots: Tensor) -> None:
        with self._launching():
            rope_and_write_kv(None, k, v, None, None, kv, slots)

    def rope_and_write_kv(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        positions: Tensor,
        cos_sin: Tensor,
        kv: Tensor,
        slots: Tensor,
        scales: KVScales | None = None,
    ) -> None:
        with self._launching():
            rope_and_write_kv(q, k, v, positions, cos_sin, kv, slots, scales)

    def plan_attention(self, batch: AttentionBatch) -> None:
        with self._launching():
            self._attention.plan(batch)

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        with self._launching():
            return self._attention.attend(q, kv, batch, spec, self._attention.runs)

    def latent_attention(
        self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec, keys: Tensor, values: Tensor
    ) -> Tensor:
        shape = LatentShape.of(q, values, kv)
        if not (self.expands_latents and shape.can_expand):
            return super().latent_attention(q, kv, batch, spec, keys, values)
        if (key := (shape, spec.without_kv_scales)) not in self._latent_attentions:
            self._latent_attentions[key] = LatentAttention(self._attention, *key, q)
        with self._launching():
            return self._latent_attentions[key](q, kv, batch, spec, keys, values)

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch
    ) -> Tensor:
        with self._launching():
            return short_conv(x, weight, bias, state, batch)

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
        return self._scan(ScanInputs(q, k, v, dt, beta, None, decay), state, batch)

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
        return self._scan(ScanInputs(c, b, x, dt, None, skip, decay), state, batch)

    def _scan(self, inputs: ScanInputs, state: StateArray, batch: StateBatch) -> Tensor:
        """A tile's sums depend on where its chunk began, and float32 cannot use tensor cores."""
        has_tiles = not self.is_batch_invariant and self.dtype.itemsize == 2 and state.width <= MAX_WIDTH
        out, num_seqs = inputs.v.new_empty(inputs.v.shape), len(batch.sources)
        with self._launching():
            if num_by_token := batch.num_decodes if has_tiles else num_seqs:
                scan_tokens(inputs, out, state, batch, num_by_token)
            if num_by_token < num_seqs:
                scan_prefills(inputs, out, state, batch, self.card)
        return out

    def index_key(self, q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor) -> Tensor:
        with self._launching():
            return index_key(q, k, norm, positions, cos_sin)

    def choose_tokens(self, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
        with self._launching():
            return self._indexer.choose_tokens(q, weights, self._attention.readable(kv), batch, top_k)

    def sparse_attention(self, q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
        with self._launching():
            return sparse_attention(q, self._attention.readable(kv), choice, spec, self.card, self.is_batch_invariant)

    def offload_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        with self._launching():
            copy_pages(in_host_order(device_kv), host_kv, device_pages, host_pages, page_copy.NUM_OFFLOAD_PROGRAMS)

    def load_pages(self, device_kv: Tensor, host_kv: Tensor, device_pages: Tensor, host_pages: Tensor) -> None:
        with self._launching():
            copy_pages(host_kv, in_host_order(device_kv), host_pages, device_pages, page_copy.NUM_LOAD_PROGRAMS)

    def clone_pages(self, device_kv: Tensor, source_pages: Tensor, target_pages: Tensor) -> None:
        """Pages are copied in no order, so none may be both a source and a target."""
        pool = in_host_order(device_kv)
        with self._launching():
            copy_pages(pool, pool, source_pages, target_pages, self.card.num_sms)

    def _launched(self, layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            with self._launching():
                return layer(x)

        return forward

    def _launching(self) -> AbstractContextManager[object]:
        # Triton launches on the thread's current device, wherever the tensors lie, and a new thread starts on device 0.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else _INTERPRETER_LOCK
