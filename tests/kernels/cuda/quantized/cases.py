"""Checks of the Triton kernels for quantised weights against the reference, for the interpreter and the GPU.

On a GPU the kernels are for that card. The interpreter plays the card that a case names.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import torch

from spillover.kernels import moe
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.card import A100, Card
from spillover.kernels.cuda.quantized.inputs import to_fp8
from spillover.kernels.fp8_inputs import Fp8InputKernels, rounded_to_fp8
from spillover.kernels.quantized import QuantizedWeight
from spillover.kernels.reference import TorchKernels
from tests.kernels.cuda.cards import H100, L40S
from tests.kernels.cuda.invariance_cases import like_a_small_gpu
from tests.kernels.cuda.layer_cases import CLAMPED, RELU2, Mixture, assert_matches, random, route, strided
from tests.kernels.quantized_cases import KINDS, random_stack, random_weight

WITH_FP8_INPUTS = " with FP8 inputs"
FP8_KINDS = [kind + WITH_FP8_INPUTS for kind in KINDS if kind.startswith("fp8")]
BY_ROW, BY_BLOCK = FP8_KINDS
SHUFFLED = "int4 in activation order"
LARGE = 66  # Under `with_a_low_limit` these tokens are a large batch, which the interpreter can afford.


@dataclass(frozen=True)
class Dense:
    kind: str
    tokens: int = 3
    width: int = 67
    inputs: int = 208  # The last group and the last step are short.
    card: Card = H100
    columns: slice | None = None  # a part of the inputs, as TP may cut one
    group_size: int = 0  # in place of the kind's


DENSE = {
    "a split depth": Dense("int4 with zeros", width=20, inputs=1680),
    "a split depth in whole steps": Dense("nvfp4", width=20, inputs=1024, card=A100),
    "middle tiles": Dense("int8 by group", tokens=17, card=A100),
    "large tiles": Dense("mxfp4", tokens=65, width=130),
    "large tiles before Hopper": Dense("int4", tokens=65, width=130, card=A100),
    "a widened matrix": Dense("int8 with zeros", tokens=LARGE, inputs=272),
    "a widened matrix in another order": Dense(SHUFFLED, tokens=LARGE, inputs=75),
    "padded groups": Dense("int4", columns=slice(9, 70)),
    "groups of 48": Dense("int4 with zeros", group_size=48),
    "groups of 256": Dense("int8 by group", inputs=528, group_size=256),
    "one output of one input": Dense("int8 by row", width=1, inputs=1),
    "no tokens": Dense(SHUFFLED, tokens=0),
    "FP8 inputs on a card without FP8": Dense(BY_BLOCK, card=A100),
    "FP8 inputs on Ada": Dense(BY_BLOCK, card=L40S),
    "FP8 inputs and a split depth": Dense(BY_BLOCK, width=20, inputs=1680),
    "FP8 inputs in large tiles": Dense(BY_BLOCK, tokens=LARGE, width=20),
    "FP8 inputs by row in a large batch": Dense(BY_ROW, tokens=LARGE, width=32),
    "FP8 inputs in halved groups": Dense(BY_BLOCK, tokens=20, columns=slice(64, 208)),
    "FP8 inputs in groups of 96": Dense(BY_BLOCK, group_size=96),
    "FP8 inputs in groups too small for them": Dense(BY_BLOCK, group_size=16),
    "FP8 inputs that are padded": Dense(BY_ROW, inputs=75),
}
MIXTURES = {  # gate and up's kind, down's, and the batch
    "gpt-oss": ("mxfp4", "mxfp4", Mixture(18, hidden=96, width=32, **CLAMPED)),
    "no gate": ("int8 by row", "int4", Mixture(3, hidden=64, width=32, **RELU2)),
    "unsorted": ("int4 with zeros", "nvfp4", Mixture(3, hidden=144, width=48)),
    "an order for each expert": (SHUFFLED, SHUFFLED, Mixture(18, experts=5, hidden=75, width=40, among=(1, 3, 4))),
    "a plain down": ("mxfp4", None, Mixture(40, hidden=48, width=37)),
    "a plain gate and up": (None, "int8 by row", Mixture(129, experts=2, k=1, hidden=40, width=32)),
    "widened stacks": (SHUFFLED, "fp8 by block", Mixture(LARGE, experts=2, hidden=48, width=16)),
}
FP8_MIXTURES = {
    "by block": (BY_BLOCK, BY_BLOCK, Mixture(2, experts=3, hidden=144, width=144)),
    "by row, padded, in a heavy batch": (BY_ROW, BY_ROW, Mixture(LARGE, experts=1, k=1, hidden=40, width=32)),
}


@contextmanager
def with_a_low_limit():
    with (
        mock.patch("spillover.kernels.cuda.quantized.linear.MAX_SMALL_BATCH", LARGE - 1),
        mock.patch("spillover.kernels.cuda.backend.MAX_SMALL_BATCH", LARGE - 1),
    ):
        yield


def backend(device, dtype, card=H100, is_batch_invariant=False):
    return TritonKernels(torch.device(device), dtype, is_batch_invariant, card if device == "cpu" else None)


def reference_for(kernels):
    return (Fp8InputKernels if kernels.multiplies_fp8 else TorchKernels)(kernels.device, torch.float32)


def weight_of(kind, *shape, group_size=0):
    """A matrix or a stack. A kind of None is plain."""
    if kind is None:
        return random("cpu", torch.float16, *shape, seed=sum(shape)) * shape[-1] ** -0.5
    name = kind.removesuffix(WITH_FP8_INPUTS)
    element, usual_size, *rest = KINDS[name]
    with mock.patch.dict(KINDS, {name: (element, group_size or usual_size, *rest)}):
        weight = (random_weight if len(shape) == 2 else random_stack)(name, *shape)
    return replace(weight, fp8_inputs=name != kind)


def uneven(device, dtype, num_tokens, size):
    """Tokens and groups differ in size, so that a scale from the wrong place shows."""
    sizes = 0.5 ** (1 + torch.arange(num_tokens)[:, None] % 3 + torch.arange(size) // 64 % 3)
    return (random("cpu", torch.float32, num_tokens, size) * sizes).to(device, dtype)


@with_a_low_limit()
def check_dense(device, dtype, case):
    weight = weight_of(case.kind, case.width, case.inputs, group_size=case.group_size)
    check_layer(device, dtype, weight.columns(case.columns) if case.columns else weight, [case.tokens], case.card)


def check_layer(device, dtype, weight, token_counts, card=H100):
    kernels, bias = backend(device, dtype, card), random(device, dtype, len(weight), seed=1)
    layer, plain = kernels.linear(weight, bias), reference_for(kernels).linear(weight, bias)
    for count in token_counts:
        x = uneven(device, dtype, count, weight.num_inputs)
        assert_matches(layer(strided(x)), plain(x.float()), dtype)


def check_exact_values(device, dtype, kind, card=H100):
    """A lookup, and a product with one-hot rows, give each value as the reference rounds it."""
    table, kernels = weight_of(kind, 19, 75 if kind == SHUFFLED else 80), backend(device, dtype, card)
    if table.scales.dtype != torch.float16:  # Float16 cannot hold these scales, but holds their products with codes.
        table.scales[:4] *= 2.0**-14
    if table.element == "fp8":
        table.codes[5, 7] = 0xFF  # NaN
    expected, (look_up, head) = table.dequantize().to(device, dtype), kernels.tied_embedding(table)
    tokens = torch.tensor([9, 18, 0, 0, *range(19)], dtype=torch.int32, device=device)[1:]
    torch.testing.assert_close(look_up(tokens), expected[tokens], atol=0, rtol=0, equal_nan=True)
    expected[expected.isnan().any(1)] = torch.nan
    one_hot = torch.eye(table.num_inputs, dtype=dtype, device=device)[-16:]
    torch.testing.assert_close(head(one_hot), expected[:, -16:].T, atol=0, rtol=0, equal_nan=True)


def check_rounding_to_fp8(device, dtype):
    """Rows range over all of the dtype's exponents, and one is zero."""
    sizes = 2.0 ** torch.linspace(*((-24, 13) if dtype == torch.float16 else (-110, 120)), 12)
    x = (random("cpu", torch.float32, 12, 8208) ** 3 / 40 * sizes[:, None]).to(device, dtype)
    x[3] = 0
    codes, scales = to_fp8(x)
    assert torch.equal(codes.float() * scales, rounded_to_fp8(x))


def check_non_finite_inputs(device, dtype, kind, num_tokens=4):
    """A token that is not finite spoils all of its own outputs, and no other token's."""
    layer, x = backend(device, dtype).linear(weight_of(kind, 32, 208)), uneven(device, dtype, num_tokens, 208)
    expected = layer(x)
    x[0, 0], x[1, 207], x[2, 130] = torch.nan, torch.inf, -torch.inf
    assert not (out := layer(x))[:3].isfinite().any()
    assert torch.equal(out[3:], expected[3:])


def build_mixture(device, dtype, case):
    """Both stacks, and then the layer's arguments."""
    first, second, sizes = case
    gate_up = weight_of(first, sizes.experts, sizes.first_outputs, sizes.hidden)
    down = weight_of(second, sizes.experts, sizes.hidden, sizes.width)
    return gate_up, down, uneven(device, dtype, sizes.tokens, sizes.hidden), *route(device, sizes)


@with_a_low_limit()
def check_mixture(device, dtype, case, card=H100):
    """It also runs with adapters, whose updates must see each product and the inputs as the model has them."""
    gate_up, down, x, chosen, weights = build_mixture(device, dtype, case)
    kernels, idle = backend(device, dtype, card), sorted(set(range(len(down))) - set(chosen.flatten().tolist()))
    for stack in gate_up, down:
        (stack.scales if isinstance(stack, QuantizedWeight) else stack)[idle] = torch.nan
    arguments = gate_up, down, case[2].spec, case[2].biases(device, dtype)
    layer, plain = kernels.experts(*arguments), reference_for(kernels).experts(*arguments)
    updates = (
        lambda both, inputs: both.add_(inputs[:, -1:].repeat_interleave(chosen.shape[1], 0), alpha=0.1),
        lambda terms, activations: terms.add_(activations[:, -1:], alpha=0.1),
    )
    for each in (), updates:
        assert_matches(layer(strided(x), chosen, weights, each), plain(x.float(), chosen, weights, each), dtype)


@with_a_low_limit()
def check_fp8_mixture(device, dtype, case):
    """A last bit of an activation can round it to another FP8 value, so the reference gets the kernel's own."""
    gate_up, down, x, chosen, weights = build_mixture(device, dtype, case)
    kernels, seen = backend(device, dtype), []
    layer, reference = kernels.experts(gate_up, down), reference_for(kernels)
    out = layer(
        x, chosen, weights, [lambda both, _: seen.append(both), lambda _, activations: seen.append(activations)]
    )
    with mock.patch.object(moe, "activate", lambda both, _: (assert_matches(seen[0], both, dtype), seen[1].float())[1]):
        assert_matches(out, reference.experts(gate_up, down)(x.float(), chosen, weights), dtype)
    assert torch.equal(layer(x, chosen, weights), out)


def is_invariant(device, dtype, kind, has_experts, is_batch_invariant=True, hidden=1040, num_tokens=20):
    kernels, x = backend(device, dtype, H100, is_batch_invariant), uneven(device, dtype, num_tokens, hidden)
    if has_experts:
        experts = kernels.experts(weight_of(kind, 3, 64, hidden), weight_of(kind, 3, hidden, 32))

        def layer(x):
            weights, chosen = x[:, :3].float().sort(stable=True)
            return experts(x, chosen[:, :2].int(), weights[:, :2])
    else:
        layer = kernels.linear(weight_of(kind, 32, hidden))
    with like_a_small_gpu() if device == "cpu" else nullcontext():
        whole, parts = layer(x), (slice(-1, None), *[slice(1, 19), slice(100, 400)] * (device != "cpu"))
        return all(torch.equal(layer(x[part].clone()), whole[part]) for part in parts)
