"""Checks the layers that a backend prepares. It may repack their weights, so each is checked as it is built.

That happens once for each shape and kind of weight, on noise, in batches that reach each of a GPU's tilings.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from spillover.hicache.memory.kv_memory import as_words
from spillover.kernels.fp8_inputs import Fp8InputKernels, takes_fp8_inputs
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec, activate
from spillover.kernels.quantized import QuantizedWeight, Weight
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import (
    Experts,
    HeadMap,
    Linear,
    Lookup,
    Router,
    RouterSpec,
    Update,
)
from spillover.workers.rank.check.compare import OTHER_BACKEND, TOLERANCES, check_failed, compare, fill_with_noise
from spillover.workers.setup import Setup

PREFILL_TOKENS = {"cpu": 19, "cuda": 300}  # A GPU's kernels choose their tiles by size, so it gets more.
_OUTPUTS_COMPARED = 1024  # of a linear layer, whose whole matrix may take gigabytes in float32
_NUDGE, _NUM_NUDGES = 1e-3, 4  # of a router's logits
PACKED_BATCHES = (1, 40, 300, 513)  # on a GPU: one for each tiling of a quantised matrix, and one that has it widened
_OPEN_GATE = 32.0  # Its sigmoid is 1 in float32.

_Bound = Callable[[Sequence[Update]], Tensor]  # experts that have all their arguments but the adapters' updates


class CheckedLayers(TorchKernels):
    def __init__(self, backend: TorchKernels, setup: Setup) -> None:
        super().__init__(backend.device, backend.dtype)
        self.is_batch_invariant = backend.is_batch_invariant
        self.multiplies_fp8 = backend.multiplies_fp8
        self.case: str | None = None  # the kind of step that is being checked
        self.backend = backend
        self._reference = (Fp8InputKernels if self.multiplies_fp8 else TorchKernels)(backend.device, torch.float32)
        self._noise = torch.Generator(backend.device).manual_seed(0)
        self._moe = setup.spec.architecture.mixture
        self._step_tokens = setup.limits.step_tokens
        self._remedy = "leave out --enable-torch-compile or " * setup.config.torch_compile + OTHER_BACKEND
        self._prepared: set[object] = set()
        self._unchecked_experts: list[tuple[Experts, ExpertSpec, int, int]] = []  # with their count and input size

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

    def router(self, weight: Tensor, bias: Tensor | None, spec: RouterSpec, logit_bias: Tensor | None = None) -> Router:
        layer = self.backend.router(weight, bias, spec, logit_bias)
        if self._is_new("router", weight.shape, weight.dtype):
            plain = self._reference.router(weight, bias, spec, logit_bias)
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
            plain = self._reference.linear(self._held(weight[some]), None if bias is None else self._round(bias[some]))
            is_packed = isinstance(weight, QuantizedWeight) and self.device.type == "cuda"
            for num_tokens in PACKED_BATCHES if is_packed else (1, PREFILL_TOKENS[self.device.type]):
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

    def experts(
        self, gate_up: Weight, down: Weight, spec: ExpertSpec = SWIGLU, biases: ExpertBiases | None = None
    ) -> Experts:
        layer = self.backend.experts(gate_up, down, spec, biases)
        if self._moe and self._is_new(_kind(gate_up), _kind(down), spec, biases is None):
            num_experts, k = len(down), self._moe.num_chosen
            some = torch.linspace(0, num_experts - 1, min(num_experts, k + 1)).round().long()
            some_biases = biases and ExpertBiases(*(self._round(each[some]) for each in biases))
            plain = self._reference.experts(self._held(gate_up[some]), self._held(down[some]), spec, some_biases)
            self._unchecked_experts.append((layer, spec, num_experts, down.shape[1]))
            is_packed = isinstance(gate_up, QuantizedWeight) or isinstance(down, QuantizedWeight)
            for num_tokens in self._expert_batches(num_experts, k, is_packed):
                x = torch.empty(num_tokens, down.shape[1], dtype=self.dtype, device=self.device)
                weights, chosen = torch.rand(num_tokens, len(some), generator=self._noise, device=self.device).topk(k)
                theirs = partial(plain, fill_with_noise(x, self._noise), chosen.int(), weights)
                ours = partial(layer, x, some.to(self.device)[chosen].int(), weights)
                if self.multiplies_fp8 and takes_fp8_inputs(down):
                    self._check_fp8_experts(ours, theirs, spec, chosen.numel(), down.shape[2])
                else:
                    self.compare("mixture of experts", ours(), theirs())
        return layer

    def check_adapted_experts(self) -> None:
        """Checks the experts' path for adapters against their plain one, which was checked when they were built."""
        assert self._moe is not None
        k, noise = self._moe.num_chosen, torch.Generator(self.device).manual_seed(0)
        while self._unchecked_experts:
            layer, spec, num_experts, hidden_size = self._unchecked_experts[-1]
            for num_tokens in self._expert_batches(num_experts, k):
                fill_with_noise(x := torch.empty(num_tokens, hidden_size, dtype=self.dtype, device=self.device), noise)
                weights, chosen = torch.rand(num_tokens, num_experts, generator=noise, device=self.device).topk(k)
                self._check_updates(partial(layer, x, chosen.int(), weights), spec, noise)
            self._unchecked_experts.pop()

    def _check_updates(self, experts: _Bound, spec: ExpertSpec, noise: torch.Generator) -> None:
        """The second update must reach the result, and the first the activations."""
        what, products, spread = "mixture of experts with adapters", [], spec.limit or 3
        self.compare(what, experts((lambda *_: None, lambda terms, _: terms.mul_(2))), 2 * experts(()).float())
        experts(
            (
                lambda first, _: products.append(fill_with_noise(first, noise, spread)),
                lambda _, activations: self.compare(what, activations, activate(products[0], spec)),
            )
        )

    def _check_fp8_experts(self, ours: _Bound, plain: _Bound, spec: ExpertSpec, num_pairs: int, width: int) -> None:
        """One bit of an activation can round it to another FP8 value, so the whole layer can only be checked loosely.

        Each product is checked closely through the adapters' path, where an update records the first product, and
        replaces it with one whose activations are exact.
        """
        slack = TOLERANCES[torch.float8_e4m3fn] / TOLERANCES[self.dtype]
        self.compare("mixture of experts", ours(()), plain(()), slack)
        shape, products = (num_pairs, (1 + spec.is_gated) * width), []
        exact = torch.full(shape, _OPEN_GATE, dtype=self.dtype, device=self.device)
        fill_with_noise(up := exact[:, -width:], self._noise, 1 / _OPEN_GATE)
        if spec.activation in ("clamped_swiglu", "relu2"):  # They do more than scale up, which would round it.
            up.sign_()

        def swap(both: Tensor, _: Tensor) -> None:
            products.append(both.clone())
            both.copy_(exact)

        actual, expected = (each((swap, lambda *_: None)) for each in (ours, plain))
        self.compare("FP8 product of the experts' gate and up", products[0], products[1])
        self.compare("FP8 product of the experts' down", actual, expected)

    def _expert_batches(self, num_experts: int, k: int, is_packed: bool = False) -> list[int]:
        """A GPU picks its tiles by the tokens for each expert, and widens packed ones that a step can load heavily."""
        loads = [40, 80] if self.device.type == "cuda" else []
        sizes = [1, PREFILL_TOKENS["cpu"], *(load * num_experts // k for load in loads)]
        heavy = (PACKED_BATCHES[-1] - 1) * num_experts // k + 1
        return sizes + [heavy] * (bool(loads) and is_packed and heavy <= self._step_tokens)

    def _is_new(self, *kind: object) -> bool:
        is_new = kind not in self._prepared
        self._prepared.add(kind)
        return is_new

    def _held(self, weight: Weight) -> Weight:
        """What the reference is given. It must see that a weight takes FP8 inputs."""
        return weight if self.multiplies_fp8 and takes_fp8_inputs(weight) else self._round(weight)

    def _round(self, weight: Weight) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return weight.to(self.device).dequantize()
        return weight.to(self.device, self.dtype)

    def compare(self, kernel: str, actual: Tensor, expected: Tensor, slack: float = 1) -> Tensor:
        backend = type(self.backend).__name__.removesuffix("Kernels").lower()
        what = f"the {backend} backend's {kernel}" + (f", in {self.case}," if self.case else "")
        compare(what, actual, expected, self._remedy, slack)
        return actual


def _depends_on_batch(layer: Linear, x: Tensor) -> bool:
    """A wide layer may take other tiles for all of `x` than for an eighth of it."""
    few = x[: len(x) // 8]
    return not torch.equal(as_words(layer(x)[: len(few)]), as_words(layer(few)))


def _kind(weight: Weight) -> tuple[object, ...]:
    return weight.shape, weight.kind if isinstance(weight, QuantizedWeight) else weight.dtype


def _some_rows(weight: Weight) -> slice:
    step = len(weight) // _OUTPUTS_COMPARED | 1  # An odd stride reaches every SIMD lane.
    return slice((len(weight) - 1) % step, None, step)
