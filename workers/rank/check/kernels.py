"""Checks each kernel where the model calls it, and so with this model's shapes, strides and weights.

Each call's activations are replaced with noise, and the reference gets the same noise in float32. An error therefore
does not carry from one kernel to the next, and neither a near-tie between experts nor a NaN in the checkpoint matters.
`steps.py` runs the steps that make these calls, and `layers.py` checks the layers that hold weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillover.hicache.memory.kv_memory import as_words
from spillover.kernels.recurrent import Decay, StateArray, StateBatch
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.kernels.sparse import BiasedNorm
from spillover.kernels.types import AttentionBatch, AttentionSpec, Cut, KVScales, LoraWeights, RowGroups
from spillover.workers.rank.check.compare import fill_with_noise
from spillover.workers.rank.check.layers import CheckedLayers
from spillover.workers.rank.check.recurrent import Recurrence, run_on_noise
from spillover.workers.rank.check.sparse import checked_choice
from spillover.workers.setup import Setup

_MAX_KV = 256.0  # far beyond the noise, and exact in every dtype
_KV_SCALES = KVScales(0.7, 1.6)  # They replace a layer's own, which may be 1, or may not suit the noise.
_SINKS = (7.0, 3.0)  # of the first head and the last


class CheckedKernels(CheckedLayers):
    """The kernels that the model is built with. Outside the check, each call goes straight to the backend."""

    def __init__(self, backend: TorchKernels, setup: Setup) -> None:
        super().__init__(backend, setup)
        self.can_be_graphed = backend.can_be_graphed
        self.can_be_recorded = backend.can_be_recorded
        self.expands_latents = backend.expands_latents

    # `lora.py` checks these two, when an adapter first needs them.

    def group_rows(self, groups: Tensor, num_groups: int) -> RowGroups:
        return self.backend.group_rows(groups, num_groups)

    def add_lora(self, out: Tensor, x: Tensor, rows: RowGroups, weights: LoraWeights) -> None:
        self.backend.add_lora(out, x, rows, weights)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.rms_norm(x, weight, eps)
        expected = self._reference.rms_norm(self._fill_for_norm(x), weight, eps)
        return self.compare("norm", self.backend.rms_norm(x, weight, eps), expected)

    def mean_squares(self, x: Tensor, out: Tensor, count: int) -> None:
        if self.case is None:
            return self.backend.mean_squares(x, out, count)
        self._reference.mean_squares(self._fill_for_norm(x), expected := torch.empty_like(out), count)
        self.backend.mean_squares(x, out, count)
        self.compare("mean of squares", out.unsqueeze(1), expected.unsqueeze(1))
        return None

    def rms_norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.rms_norm_by(x, mean_squares, weight, eps)
        self._reference.mean_squares(wide := self._fill_for_norm(x), mean_squares, x.shape[1] // 2 + 1)
        expected = self._reference.rms_norm_by(wide, mean_squares, weight, eps)
        return self.compare("norm across ranks", self.backend.rms_norm_by(x, mean_squares, weight, eps), expected)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.add_rms_norm(x, residual, weight, eps)
        return self._check_sum_and_norm("add_rms_norm", x, residual, weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.add_layer_norm(x, residual, weight, eps)
        return self._check_sum_and_norm("add_layer_norm", x, residual, weight, eps)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool) -> Tensor:
        if self.case is None:
            return self.backend.gated_rms_norm(x, gate, weight, eps, gates_first)
        wide = self._fill_for_norm(x), fill_with_noise(gate, self._noise, 3)
        expected = self._reference.gated_rms_norm(*wide, weight, eps, gates_first)
        return self.compare("gated norm", self.backend.gated_rms_norm(x, gate, weight, eps, gates_first), expected)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        if self.case is None:
            return self.backend.sigmoid_gate(x, gate)
        expected = self._reference.sigmoid_gate(fill_with_noise(x, self._noise), fill_with_noise(gate, self._noise))
        return self.compare("sigmoid gate", self.backend.sigmoid_gate(x, gate), expected)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        if self.case is None:
            return self.backend.silu_mul(gate_up)
        expected = self._reference.silu_mul(fill_with_noise(gate_up, self._noise, 3))
        return self.compare("SiLU", self.backend.silu_mul(gate_up), expected)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        if self.case is None:
            return self.backend.gelu_mul(gate_up)
        expected = self._reference.gelu_mul(fill_with_noise(gate_up, self._noise, 3))
        return self.compare("GELU", self.backend.gelu_mul(gate_up), expected)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        if self.case is None:
            return self.backend.soft_cap(logits, cap)
        expected = self._reference.soft_cap(fill_with_noise(logits, self._noise, cap), cap)
        return self.compare("soft cap of the logits", self.backend.soft_cap(logits, cap), expected)

    def rope(self, x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        if self.case is None:
            return self.backend.rope(x, positions, cos_sin)
        self._reference.rope(expected := fill_with_noise(x, self._noise), positions, cos_sin)
        self.backend.rope(x, positions, cos_sin)
        self.compare("RoPE", x, expected)
        return None

    def mrope(self, positions: Tensor, axes: Tensor, cos_sin: Tensor) -> Tensor:
        table = self.backend.mrope(positions, axes, cos_sin)
        if self.case is None:
            return table
        return self.compare("M-RoPE", table, self._reference.mrope(positions, axes, cos_sin))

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
        if self.case is None:
            return self.backend.rope_and_write_kv(q, k, v, positions, cos_sin, kv, slots, scales)
        scales = _stand_in(scales, is_latent=v is None)
        wide_q, wide_k, wide_kv = fill_with_noise(q, self._noise), fill_with_noise(k, self._noise), kv.clone()
        wide_v = None if v is None else fill_with_noise(v, self._noise)
        self._reference.rope_and_write_kv(wide_q, wide_k, wide_v, positions, cos_sin, wide_kv, slots, scales)
        self.backend.rope_and_write_kv(q, k, v, positions, cos_sin, kv, slots, scales)
        self.compare("RoPE", q, wide_q)
        # Unwritten slots hold NaN, which `compare` skips. Turning it into zeros makes a stray write show.
        # A state's pages hold float32, whose bytes may read as any number in the pool's dtype, so they are bounded.
        pages = _differing_pages(kv, wide_kv)
        actual, expected = (each.float().nan_to_num().clamp(-_MAX_KV, _MAX_KV) for each in pages)
        self.compare("KV write", actual.to(kv.dtype), expected)
        return None

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        if self.case is None:
            return self.backend.attention(q, kv, batch, spec)
        spec = replace(spec, kv_scales=_stand_in(spec.kv_scales, is_latent=spec.value_dim > 0))
        if spec.sinks is not None:  # The model's own may be too small to matter beside the noise.
            spec = replace(spec, sinks=torch.linspace(*_SINKS, q.shape[1], device=self.device))
        spread = max(3, spec.soft_cap / 8)  # Scores this far apart let a single key matter, and reach the soft cap.
        wide_q = fill_with_noise(q, self._noise, spread / spec.scale / q.shape[2] ** 0.5)
        expected = self._reference.attention(wide_q, kv, batch, spec)
        return self.compare("attention", self.backend.attention(q, kv, batch, spec), expected)

    def latent_attention(
        self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec, keys: Tensor, values: Tensor
    ) -> Tensor:
        if self.case is None:
            return self.backend.latent_attention(q, kv, batch, spec, keys, values)
        spec = replace(spec, kv_scales=_stand_in(spec.kv_scales, is_latent=True))
        maps = torch.empty_like(keys), torch.empty_like(values)  # The model's own would leave the scores' size unknown.
        wide_maps = [fill_with_noise(each, self._noise, spec.value_dim**-0.5) for each in maps]
        wide_q = fill_with_noise(q, self._noise, 2 / spec.scale / q.shape[2] ** 0.5)
        expected = self._reference.latent_attention(wide_q, kv, batch, spec, *wide_maps)
        return self.compare("latent attention", self.backend.latent_attention(q, kv, batch, spec, *maps), expected)

    def index_key(self, q: Tensor, k: Tensor, norm: BiasedNorm, positions: Tensor, cos_sin: Tensor) -> Tensor:
        if self.case is None:
            return self.backend.index_key(q, k, norm, positions, cos_sin)
        wide_q = fill_with_noise(q, self._noise)
        expected = self._reference.index_key(wide_q, self._fill_for_norm(k), norm, positions, cos_sin)
        key = self.backend.index_key(q, k, norm, positions, cos_sin)
        self.compare("indexer's RoPE", q, wide_q)
        return self.compare("index key", key, expected)

    def choose_tokens(self, q: Tensor, weights: Tensor, kv: Tensor, batch: AttentionBatch, top_k: int) -> Tensor:
        if self.case is None:
            return self.backend.choose_tokens(q, weights, kv, batch, top_k)
        return checked_choice(q, weights, kv, batch, top_k, self.backend, self._noise, self.case)

    def sparse_attention(self, q: Tensor, kv: Tensor, choice: Tensor, spec: AttentionSpec) -> Tensor:
        if self.case is None:
            return self.backend.sparse_attention(q, kv, choice, spec)
        spec = replace(spec, kv_scales=_stand_in(spec.kv_scales, is_latent=True))
        wide_q = fill_with_noise(q, self._noise, 3 / spec.scale / q.shape[2] ** 0.5)
        expected = self._reference.sparse_attention(wide_q, kv, choice, spec)
        return self.compare("sparse attention", self.backend.sparse_attention(q, kv, choice, spec), expected)

    def short_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: StateArray, batch: StateBatch
    ) -> Tensor:
        def run(kernels: TorchKernels, inputs: Sequence[Tensor], state: StateArray, batch: StateBatch) -> Tensor:
            return kernels.short_conv(inputs[0], weight, bias, state, batch)

        return self._check_recurrence("short convolution", run, [x], state, batch)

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
        def run(kernels: TorchKernels, inputs: Sequence[Tensor], state: StateArray, batch: StateBatch) -> Tensor:
            q, k, v, dt, beta = inputs
            return kernels.gated_delta_rule(q, k, v, dt, beta, decay, state, batch)

        return self._check_recurrence("gated delta rule", run, [q, k, v, dt, beta], state, batch)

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
        def run(kernels: TorchKernels, inputs: Sequence[Tensor], state: StateArray, batch: StateBatch) -> Tensor:
            x, dt, b, c = inputs
            return kernels.mamba2(x, dt, b, c, decay, skip, state, batch)

        return self._check_recurrence("Mamba 2 scan", run, [x, dt, b, c], state, batch)

    # `sampling.py` checks these two.

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        return self.backend.sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        return self.backend.logprobs(logits, tokens, num_top)

    def plan_attention(self, batch: AttentionBatch) -> None:
        self.backend.plan_attention(batch)

    def record(self, forward: Callable[[Cut], Tensor]) -> Callable[[], Tensor]:
        return self.backend.record(forward)

    def _check_recurrence(
        self, kernel: str, run: Recurrence, inputs: Sequence[Tensor], state: StateArray, batch: StateBatch
    ) -> Tensor:
        if self.case is None:
            return run(self.backend, inputs, state, batch)
        out, pairs = run_on_noise(run, inputs, state, batch, self.backend, self._noise)
        for what, actual, expected in pairs:
            self.compare(f"{kernel}'s {what}", actual, expected)
        return out

    def _check_sum_and_norm(self, kernel: str, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = self._fill_for_norm(residual)
        expected = getattr(self._reference, kernel)(self._fill_for_norm(x), total, weight, eps)
        out = getattr(self.backend, kernel)(x, residual, weight, eps)
        self.compare("residual sum", residual, total)
        return self.compare("norm", out, expected)

    def _fill_for_norm(self, x: Tensor) -> Tensor:
        """Fills `x` with tokens that range from large to so small that epsilon matters."""
        sizes = torch.logspace(1, -3, len(x), device=self.device)
        return fill_with_noise(x, self._noise, sizes.view(-1, *[1] * (x.ndim - 1)))


def _differing_pages(first: Tensor, second: Tensor) -> list[Tensor]:
    """Only these need comparing. With the step's states, all the pages would take gigabytes in float32."""
    pages = (as_words(first) != as_words(second)).flatten(1).any(1).nonzero().flatten()
    # Indexing would give an empty result strides that `view` can refuse.
    return [as_words(each).index_select(0, pages).view(each.dtype) for each in (first, second)]


def _stand_in(scales: KVScales | None, is_latent: bool) -> KVScales | None:
    return scales and (_KV_SCALES._replace(v=_KV_SCALES.k) if is_latent else _KV_SCALES)
