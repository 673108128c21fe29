"""Checks each kernel where the model calls it, and so with this model's shapes, strides and weights.

Each call's activations are replaced with noise, and the reference gets the same noise in float32. An error therefore
does not carry from one kernel to the next, and neither a near-tie between experts nor a NaN in the checkpoint matters.
`steps.py` runs the steps that make these calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillover.kernels.quantized import QuantizedWeight, Weight
from spillover.kernels.reference import TorchKernels
from spillover.kernels.sampling import RowSampling
from spillover.kernels.types import (
    AttentionBatch,
    AttentionSpec,
    Cut,
    Experts,
    HeadMap,
    KVScales,
    Linear,
    Lookup,
    LoraWeights,
    Router,
    RouterSpec,
    RowGroups,
)
from spillover.workers.rank.check.compare import OTHER_BACKEND, check_failed, compare, fill_with_noise
from spillover.workers.rank.check.transfers import as_words
from spillover.workers.setup import Setup

PREFILL_TOKENS = {"cpu": 19, "cuda": 300}  # A GPU's kernels choose their tiles by size, so it gets more.
_OUTPUTS_COMPARED = 1024  # of a linear layer, whose whole matrix may take gigabytes in float32
_NUDGE, _NUM_NUDGES = 1e-3, 4  # of a router's logits
_KV_SCALES = KVScales(0.7, 1.6)  # They replace a layer's own, which may be 1, or may not suit the noise.


class CheckedKernels(TorchKernels):
    """The kernels that the model is built with. Outside the check, each call goes straight to the backend."""

    def __init__(self, backend: TorchKernels, setup: Setup) -> None:
        super().__init__(backend.device, backend.dtype)
        self.can_be_graphed = backend.can_be_graphed
        self.can_be_recorded = backend.can_be_recorded
        self.expands_latents = backend.expands_latents
        self.is_batch_invariant = backend.is_batch_invariant
        self.case: str | None = None  # the kind of step that is being checked
        self.backend = backend
        self._reference = TorchKernels(backend.device, torch.float32)
        self._noise = torch.Generator(backend.device).manual_seed(0)
        self._moe = setup.spec.architecture.mixture
        self._remedy = "leave out --enable-torch-compile or " * setup.config.torch_compile + OTHER_BACKEND
        self._prepared: set[object] = set()
        self._unchecked_experts: list[tuple[Experts, int, int]] = []  # a layer, its experts and its input size

    # A backend may repack its weights, so what it prepares is checked as it is built, once for each shape.

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._check_linear(self.backend.linear(weight, bias), weight, bias)

    def embedding(self, table: Weight) -> Lookup:
        return self._check_lookup(self.backend.embedding(table), table)

    def tied_embedding(self, table: Weight) -> tuple[Lookup, Linear]:
        look_up, head = self.backend.tied_embedding(table)
        return self._check_lookup(look_up, table), self._check_linear(head, table, None)

    def head_map(self, matrices: Tensor) -> HeadMap:
        layer = self.backend.head_map(matrices)
        if self._is_new("head map", matrices.shape, matrices.dtype):
            plain, (num_heads, depth, _) = self._reference.head_map(self._round(matrices)), matrices.shape
            for num_tokens in (1, PREFILL_TOKENS[self.device.type]):
                # The model's input is a part of each head too.
                x = torch.empty(num_tokens, num_heads, 2 * depth, dtype=self.dtype, device=self.device)[..., :depth]
                expected = plain(fill_with_noise(x, self._noise))
                self.compare("product by head", layer(x), expected)
        return layer

    def router(self, weight: Tensor, bias: Tensor | None, spec: RouterSpec) -> Router:
        layer = self.backend.router(weight, bias, spec)
        if self._is_new("router", weight.shape, weight.dtype):
            plain = self._reference.router(weight, bias, spec)
            for num_tokens in (1, PREFILL_TOKENS[self.device.type]):
                x = torch.empty(num_tokens, weight.shape[1], dtype=self.dtype, device=self.device)
                self._check_choices(layer, plain, x, len(weight))
        return layer

    def activation(self, name: str) -> Callable[[Tensor], Tensor]:
        layer = self.backend.activation(name)
        if self._is_new("activation", name):
            x = torch.empty(PREFILL_TOKENS[self.device.type], _OUTPUTS_COMPARED, dtype=self.dtype, device=self.device)
            expected = self._reference.activation(name)(fill_with_noise(x, self._noise, 3))
            self.compare(f"activation {name}", layer(x), expected)
        return layer

    def _check_linear(self, layer: Linear, weight: Weight, bias: Tensor | None) -> Linear:
        if self._is_new(_kind(weight), bias is None):
            some = _some_rows(weight)
            plain = self._reference.linear(self._round(weight[some]), None if bias is None else self._round(bias[some]))
            for num_tokens in (1, PREFILL_TOKENS[self.device.type]):
                x = torch.empty(num_tokens, weight.shape[1], dtype=self.dtype, device=self.device)
                expected = plain(fill_with_noise(x, self._noise))
                self.compare(f"linear layer of {list(weight.shape)}", layer(x)[:, some], expected)
            if self.is_batch_invariant and x.is_cuda and _depends_on_batch(layer, x):
                finding = f"a linear layer of {list(weight.shape)} gives a token other bits in a larger batch"
                raise check_failed(finding, "leave out --enable-deterministic-inference")
        return layer

    def _check_lookup(self, look_up: Lookup, table: Weight) -> Lookup:
        some = _some_rows(table)
        tokens = torch.arange(some.start, len(table), some.step, dtype=torch.int32, device=self.device)
        self.compare("embedding", look_up(tokens), self._round(table[some]))
        return look_up

    def _check_choices(self, layer: Router, plain: Router, x: Tensor, num_experts: int) -> None:
        """Rounding may settle a near-tie either way, so a token counts only if nudges leave its experts the same."""

        def by_expert(chosen: Tensor, weights: Tensor) -> Tensor:
            return weights.new_zeros(len(x), num_experts).scatter_(1, chosen.long(), weights)

        wide = fill_with_noise(x, self._noise)
        nudges = _NUDGE * torch.randn(_NUM_NUDGES, len(x), num_experts, generator=self._noise, device=self.device)
        chosen, weights = plain(wide)
        nudged = plain(wide.repeat(2 * _NUM_NUDGES, 1), torch.cat([nudges, -nudges]).flatten(0, 1))[0]
        is_clear = (nudged.view(-1, *chosen.shape).sort().values == chosen.sort().values).all(2).all(0)
        is_clear &= weights.isfinite().all(1)
        self.compare("choice of experts", by_expert(*layer(x))[is_clear], by_expert(chosen, weights)[is_clear])

    def experts(self, gate_up: Weight, down: Weight) -> Experts:
        layer = self.backend.experts(gate_up, down)
        if self._moe and self._is_new(_kind(gate_up), _kind(down)):
            num_experts, k = len(down), self._moe.num_chosen
            some = torch.linspace(0, num_experts - 1, min(num_experts, k + 1)).round().long()
            plain = self._reference.experts(self._round(gate_up[some]), self._round(down[some]))
            self._unchecked_experts.append((layer, num_experts, down.shape[1]))
            for num_tokens in self._expert_batches(num_experts, k):
                x = torch.empty(num_tokens, down.shape[1], dtype=self.dtype, device=self.device)
                weights, chosen = torch.rand(num_tokens, len(some), generator=self._noise, device=self.device).topk(k)
                expected = plain(fill_with_noise(x, self._noise), chosen.int(), weights)
                self.compare("mixture of experts", layer(x, some.to(self.device)[chosen].int(), weights), expected)
        return layer

    def check_adapted_experts(self) -> None:
        """Checks the experts' path for adapters against their plain one, which was checked when they were built."""
        assert self._moe is not None
        k, noise = self._moe.num_chosen, torch.Generator(self.device).manual_seed(0)
        while self._unchecked_experts:
            layer, num_experts, hidden_size = self._unchecked_experts[-1]
            for num_tokens in self._expert_batches(num_experts, k):
                fill_with_noise(x := torch.empty(num_tokens, hidden_size, dtype=self.dtype, device=self.device), noise)
                weights, chosen = torch.rand(num_tokens, num_experts, generator=noise, device=self.device).topk(k)
                # Doubling up's products and then down's makes the result four times as large.
                updates = (lambda both, _: both.chunk(2, dim=1)[1].mul_(2), lambda terms, _: terms.mul_(2))
                expected = 4 * layer(x, chosen.int(), weights).float()
                self.compare("mixture of experts with adapters", layer(x, chosen.int(), weights, updates), expected)
            self._unchecked_experts.pop()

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

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.add_rms_norm(x, residual, weight, eps)
        return self._check_sum_and_norm("add_rms_norm", x, residual, weight, eps)

    def add_layer_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.case is None:
            return self.backend.add_layer_norm(x, residual, weight, eps)
        return self._check_sum_and_norm("add_layer_norm", x, residual, weight, eps)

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
        self.compare("KV write", kv.float().nan_to_num().to(kv.dtype), wide_kv.float().nan_to_num())
        return None

    def attention(self, q: Tensor, kv: Tensor, batch: AttentionBatch, spec: AttentionSpec) -> Tensor:
        if self.case is None:
            return self.backend.attention(q, kv, batch, spec)
        spec = replace(spec, kv_scales=_stand_in(spec.kv_scales, is_latent=spec.value_dim > 0))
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

    # `sampling.py` checks these two.

    def sample(self, logits: Tensor, rows: Sequence[RowSampling]) -> Tensor:
        return self.backend.sample(logits, rows)

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: int) -> Tensor:
        return self.backend.logprobs(logits, tokens, num_top)

    def plan_attention(self, batch: AttentionBatch) -> None:
        self.backend.plan_attention(batch)

    def record(self, forward: Callable[[Cut], Tensor]) -> Callable[[], Tensor]:
        return self.backend.record(forward)

    def _check_sum_and_norm(self, kernel: str, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = self._fill_for_norm(residual)
        expected = getattr(self._reference, kernel)(self._fill_for_norm(x), total, weight, eps)
        out = getattr(self.backend, kernel)(x, residual, weight, eps)
        self.compare("residual sum", residual, total)
        return self.compare("norm", out, expected)

    def _expert_batches(self, num_experts: int, k: int) -> list[int]:
        """A GPU picks its tiles by the tokens for each expert."""
        loads = [40, 80] if self.device.type == "cuda" else []
        return [1, PREFILL_TOKENS["cpu"], *(load * num_experts // k for load in loads)]

    def _is_new(self, *kind: object) -> bool:
        is_new = kind not in self._prepared
        self._prepared.add(kind)
        return is_new

    def _round(self, weight: Weight) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return weight.to(self.device).dequantize()
        return weight.to(self.device, self.dtype)

    def _fill_for_norm(self, x: Tensor) -> Tensor:
        """Fills `x` with tokens that range from large to so small that epsilon matters."""
        sizes = torch.logspace(1, -3, len(x), device=self.device)
        return fill_with_noise(x, self._noise, sizes.view(-1, *[1] * (x.ndim - 1)))

    def compare(self, kernel: str, actual: Tensor, expected: Tensor) -> Tensor:
        backend = type(self.backend).__name__.removesuffix("Kernels").lower()
        what = f"the {backend} backend's {kernel}" + (f", in {self.case}," if self.case else "")
        compare(what, actual, expected, self._remedy)
        return actual


def _stand_in(scales: KVScales | None, is_latent: bool) -> KVScales | None:
    return scales and (_KV_SCALES._replace(v=_KV_SCALES.k) if is_latent else _KV_SCALES)


def _depends_on_batch(layer: Linear, x: Tensor) -> bool:
    """A wide layer may take other tiles for all of `x` than for an eighth of it."""
    few = x[: len(x) // 8]
    return not torch.equal(as_words(layer(x)[: len(few)]), as_words(layer(few)))


def _kind(weight: Weight) -> tuple[object, ...]:
    return weight.shape, weight.kind if isinstance(weight, QuantizedWeight) else weight.dtype


def _some_rows(weight: Weight) -> slice:
    step = len(weight) // _OUTPUTS_COMPARED | 1  # An odd stride reaches every SIMD lane.
    return slice((len(weight) - 1) % step, None, step)
