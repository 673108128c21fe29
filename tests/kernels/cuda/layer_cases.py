"""Checks of the Triton norms, activations, matmul and MoE against the reference, for the interpreter and the GPU.

Inputs are views between NaNs, and experts that no token chose hold NaN, so that a stray read shows in the result.
"""

from dataclasses import dataclass, replace

import torch

from spillover.kernels.cuda import rowwise
from spillover.kernels.cuda.backend import TritonKernels
from spillover.kernels.cuda.mrope import mrope
from spillover.kernels.moe import SWIGLU, ExpertBiases, ExpertSpec
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import RouterSpec
from tests.kernels.cuda.cards import H100

# TF32 errs by about 1e-3, so float32's bound also shows that the products are true float32.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
EPS = 1e-2  # large enough to be missed
FAR = 2**31

NORMS = {
    "hidden": (3, 4096),
    "odd hidden": (5, 577),
    "one value": (2, 1),
    "heads over several programs": (3, 11, 128),
    "odd heads": (2, 3, 6),
    "no tokens": (0, 64),
}
SUMS = {name: shape for name, shape in NORMS.items() if len(shape) == 2}
MROPES = {"one token": (1, 128), "odd sizes": (19, 22)}
GATES = {"one value": (1, 1), "odd": (5, 77), "several blocks": (2, 2051), "no tokens": (0, 64)}


@dataclass(frozen=True)
class Mixture:
    tokens: int
    experts: int = 4
    k: int = 2
    hidden: int = 40
    width: int = 24
    among: tuple = ()  # the only experts that are chosen
    loads: tuple = ()  # with k = 1, each expert's number of tokens
    spec: ExpertSpec = SWIGLU
    has_biases: bool = False

    @property
    def first_outputs(self):
        return (1 + self.spec.is_gated) * self.width

    def biases(self, device, dtype):
        sizes = self.first_outputs, self.hidden
        return (
            ExpertBiases(*(random(device, dtype, self.experts, n, seed=5) for n in sizes)) if self.has_biases else None
        )


CLAMPED = {"spec": ExpertSpec("clamped_swiglu", 1.25), "has_biases": True}
RELU2 = {"spec": ExpertSpec("relu2")}
OTHER_ACTIVATIONS = {
    "GELU": Mixture(3, spec=ExpertSpec("gelu_pytorch_tanh")),
    "clamped, with biases": Mixture(3, **CLAMPED),
    "clamped, with biases and many tokens": Mixture(70, experts=3, hidden=67, width=37, **CLAMPED),
    "no gate": Mixture(20, hidden=67, width=37, **RELU2),
}


MIXTURES = {
    "one token": Mixture(1, experts=8),
    "one pair": Mixture(1, experts=1, k=1),
    "odd sizes": Mixture(7, experts=5, k=3, hidden=67, width=37),
    "odd sizes and many tokens": Mixture(70, experts=3, hidden=67, width=37),
    "the most tokens that are not sorted": Mixture(16, k=3),
    "width of one": Mixture(3, width=1),
    "several steps deep": Mixture(2, hidden=264, width=136),
    "whole steps deep": Mixture(2, hidden=128, width=128),
    "middle tiles": Mixture(90, hidden=72, width=72),
    "large tiles": Mixture(200, experts=3, hidden=136, width=72),
    "experts with no tokens": Mixture(20, experts=9, among=(1, 4, 5)),
    "all on the first expert": Mixture(150, experts=10, k=1, among=(0,)),
    "all on the last expert": Mixture(50, k=1, among=(3,)),
    "every expert for every token": Mixture(17, k=4),
    "loads around tile edges": Mixture(113, experts=8, k=1, loads=(15, 16, 17, 0, 1, 31, 33, 0)),
    "256 experts": Mixture(2, experts=256, k=8, hidden=16, width=8),
    "more pairs than a sort block": Mixture(700, k=3, hidden=16, width=8),
    **OTHER_ACTIVATIONS,
}
ROUTERS = {  # experts, whether there is a bias, the rest
    "Mixtral": (8, False, RouterSpec(2)),
    "one expert": (1, False, RouterSpec(1)),
    "every expert, as it is": (5, False, RouterSpec(5, normalises=False)),
    "DeepSeek-V2": (160, False, RouterSpec(6, 8, 3, normalises=False, scale=16)),
    "DeepSeek-V3": (256, True, RouterSpec(8, 8, 4, scale=2.5)),
    "odd groups": (15, True, RouterSpec(4, 5, 2)),
    "more experts than the groups have": (6, False, RouterSpec(3, 3, 1)),
    "GLM-4.5": (160, True, RouterSpec(8, scale=2.5)),
}
LINEARS = {  # tokens, outputs, inputs
    "one token": (1, 72, 136),
    "odd sizes": (70, 67, 37),
    "several groups of tiles": (600, 8, 16),
    "wide tiles": (3, 8200, 8),
    "no tokens": (0, 8, 8),
}


def reference(device):
    """In float32 whatever the dtype under test, so that the tolerance is spent on one side's rounding."""
    return TorchKernels(torch.device(device), torch.float32)


def backend(device, dtype, is_batch_invariant=False):
    return TritonKernels(torch.device(device), dtype, is_batch_invariant)


def run_experts(x, gate_up, down, chosen, weights, *options):
    return backend(x.device, x.dtype).experts(gate_up, down, *options)(x, chosen, weights)


def random(device, dtype, *shape, seed=0):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed)).to(dtype)


def strided(values, stride=None):
    """A copy that is a slice of wider rows, as `q` is of `qkv`."""
    size = values.shape[1:].numel()
    rows = values.new_empty(len(values), stride or size + 32)[:, : size + 32].fill_(torch.nan)
    return rows[:, 16:-16].unflatten(1, values.shape[1:]).copy_(values)


def assert_matches(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.float(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def check_norm(device, dtype, shape, stride=None):
    x, weight = random(device, dtype, *shape), random(device, torch.float32, shape[-1], seed=1)
    x[:1] *= 300  # its squares overflow float16
    view = strided(x, stride)
    assert_matches(rowwise.rms_norm(view, weight, EPS), reference(device).rms_norm(x.float(), weight, EPS), dtype)
    assert torch.equal(view, x)


def check_norm_in_two_steps(device, dtype, shape):
    """Two ranks' halves of a row are normalised as the whole row is."""
    x, weight = random(device, dtype, shape[0], 2 * shape[1]), random(device, torch.float32, 2 * shape[1], seed=1)
    x[:1] *= 300  # its squares overflow float16
    kernels, means = backend(device, dtype), torch.full((2, len(x)), torch.nan, device=device)
    halves = [strided(half) for half in x.chunk(2, dim=1)]
    for half, mean in zip(halves, means, strict=True):
        kernels.mean_squares(half, mean, x.shape[1])
    out = [kernels.rms_norm_by(half, means.sum(0), w, EPS) for half, w in zip(halves, weight.chunk(2), strict=True)]
    assert_matches(torch.cat(out, dim=1), reference(device).rms_norm(x.float(), weight, EPS), dtype)


def check_sum(device, dtype, shape, stride=None):
    x, before = random(device, dtype, *shape), random(device, dtype, *shape, seed=1)
    weight, residual = random(device, torch.float32, shape[-1], seed=2), strided(before, stride)
    out = rowwise.add_rms_norm(x, residual, weight, EPS)
    assert torch.equal(residual, before + x)
    assert_matches(out, reference(device).rms_norm(residual.float(), weight, EPS), dtype)


def check_layer_norm(device, dtype, shape):
    x, before = random(device, dtype, *shape) + 3, random(device, dtype, *shape, seed=1)
    weight, residual = random(device, torch.float32, shape[-1], seed=2), strided(before)
    out = rowwise.add_layer_norm(x, residual, weight, EPS)
    assert torch.equal(residual, before + x)
    assert_matches(out, torch.nn.functional.layer_norm(residual.float(), shape[1:], weight, eps=EPS), dtype)


def check_mrope(device, num_tokens, dim):
    generator = torch.Generator().manual_seed(0)
    positions = torch.randint(50, (3, num_tokens), generator=generator).int().to(device)
    axes = torch.randint(3, (dim // 2,), generator=generator).int().to(device)
    cos_sin = random(device, torch.float32, 50, dim)
    assert torch.equal(mrope(positions, axes, cos_sin), reference(device).mrope(positions, axes, cos_sin))


def check_gate(device, dtype, name, shape, stride=None):
    gate_up = 2 * random(device, dtype, shape[0], 2 * shape[1])
    gate_up[1:2, :2] = torch.tensor([-500, 500])  # exp overflows
    out = getattr(rowwise, name)(strided(gate_up, stride))
    assert_matches(out, getattr(reference(device), name)(gate_up.float()), dtype)


def check_far_rows(device):
    """The third token lies past element 2**31. The memory between tokens is never touched."""
    shape, stride = (3, 64), FAR // 2
    check_norm(device, torch.float16, shape, stride)
    check_sum(device, torch.float16, shape, stride)
    check_gate(device, torch.float16, "silu_mul", shape, stride)


def route(device, case, seed=0):
    """`chosen` and `weights`."""
    scores = random("cpu", torch.float32, case.tokens, case.experts, seed=seed)
    scores[:, list(case.among)] += 100
    chosen = scores.topk(case.k).indices
    if case.loads:
        chosen = torch.repeat_interleave(torch.tensor(case.loads))[scores[:, :1].argsort(0)]
    return chosen.int().to(device), random(device, torch.float32, *chosen.shape, seed=seed + 1).softmax(1) * 1.5


def build_mixture(device, dtype, case):
    """The arguments of `run_experts`."""
    gate_up = random(device, dtype, case.experts, case.first_outputs, case.hidden, seed=2) * case.hidden**-0.5
    down = random(device, dtype, case.experts, case.hidden, case.width, seed=3) * case.width**-0.5
    return random(device, dtype, case.tokens, case.hidden, seed=4), gate_up, down, *route(device, case)


def check_mixture(device, dtype, case):
    x, gate_up, down, chosen, weights = build_mixture(device, dtype, case)
    idle = sorted(set(range(case.experts)) - set(chosen.flatten().tolist()))
    gate_up[idle] = down[idle] = torch.nan
    options = case.spec, case.biases(device, dtype)
    out = run_experts(strided(x), gate_up, down, chosen.T.contiguous().T, strided(weights), *options)
    assert_matches(out, reference(device).experts(gate_up, down, *options)(x.float(), chosen, weights), dtype)


def check_activation_keeps_nan(device, case):
    """Only a row of gate or only one of up is spoilt, so that the other cannot bring the NaN back."""
    for row in (0, -1):
        x, gate_up, *rest = build_mixture(device, torch.float16, replace(case, tokens=2))
        gate_up[:, row] = torch.nan
        assert run_experts(x, gate_up, *rest, case.spec).isnan().all()


def check_hopper_tiles(device, case):
    kernels = TritonKernels(torch.device(device), torch.float16, card=H100)
    x, gate_up, down, chosen, weights = build_mixture(device, torch.float16, case)
    expected = reference(device).experts(gate_up, down)(x.float(), chosen, weights)
    assert_matches(kernels.experts(gate_up, down)(x, chosen, weights), expected, torch.float16)


def check_padding_stays_apart(device, dtype):
    """The rows that pad a graph's bucket may hold anything, and share tiles with real tokens."""
    x, *rest = build_mixture(device, dtype, Mixture(8))
    expected = run_experts(x, *rest)
    x[::2] = torch.nan
    assert torch.equal(run_experts(x, *rest)[1::2], expected[1::2])


def check_far_expert(device):
    """The last of 256 experts, whose gate and up lie past element 2**31. The others' memory is never touched."""
    case = Mixture(2, experts=1, k=1, hidden=2048, width=2064)
    x, gate_up, down, chosen, weights = build_mixture(device, torch.float16, case)
    expected = reference(device).experts(gate_up, down)(x.float(), chosen, weights)
    last = FAR // gate_up.numel() + 1
    far = [each.new_empty(last + 1, *each.shape[1:]) for each in (gate_up, down)]
    far[0][last], far[1][last] = gate_up[0], down[0]
    assert_matches(run_experts(x, *far, chosen + last, weights), expected, torch.float16)


def check_router(device, dtype, case, num_tokens=5, hidden=72):
    """The logits are exact, and many are equal, so every choice and its place must be the reference's."""
    num_experts, has_bias, spec = case
    x = random(device, dtype, num_tokens, hidden).round()
    weight = random(device, dtype, num_experts, hidden, seed=1).round() / 8
    bias = random(device, torch.float32, num_experts, seed=2).round() / 64 if has_bias else None
    shift = random(device, dtype, num_tokens, num_experts, seed=3).round()
    x[0] = 0
    for matrix, added, logit_bias in [(weight, None, None), (weight.float(), shift, shift[-1])]:
        chosen, weights = backend(device, dtype).router(matrix, bias, spec, logit_bias)(strided(x), added)
        expected = reference(device).router(matrix, bias, spec, logit_bias)(x, added)
        assert torch.equal(chosen, expected[0])
        assert_matches(weights, expected[1], torch.float32)


def check_spoilt_routes(device, case):
    """The rows that pad a graph's bucket may hold anything, and the experts' kernels index with what they choose."""
    num_experts, has_bias, spec = case
    logits = random(device, torch.float32, 5, num_experts)
    logits[0], logits[1, -1], logits[2], logits[3, ::2] = torch.nan, torch.nan, -torch.inf, torch.inf
    bias = random(device, torch.float32, num_experts) if has_bias else None
    chosen, weights = backend(device, torch.float32).route(logits, bias, spec)
    assert all(len(set(row) & set(range(num_experts))) == spec.num_chosen for row in chosen.tolist())
    assert torch.equal(weights.isnan().any(1), reference(device).route(logits, bias, spec)[1].isnan().any(1))


def check_linear(device, dtype, shape):
    num_tokens, width, depth = shape
    x, bias = random(device, dtype, num_tokens, depth), random(device, dtype, width, seed=1)
    weight = random(device, dtype, width, depth, seed=2) * depth**-0.5
    out = backend(device, dtype, is_batch_invariant=True).linear(weight, bias)(strided(x))
    assert_matches(out, reference(device).linear(weight, bias)(x.float()), dtype)


def check_head_map(device, dtype):
    x, matrices = random(device, dtype, 70, 3, 32), random(device, dtype, 3, 24, 72, seed=1) / 5
    out = backend(device, dtype, is_batch_invariant=True).head_map(matrices)(strided(x)[..., :24])
    assert_matches(out, reference(device).head_map(matrices)(x[..., :24].float()), dtype)
