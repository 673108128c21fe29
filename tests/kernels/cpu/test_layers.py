"""The CPU's kernels for norms, activations, the embedding, routing, experts and heads, against the reference."""

import math
from contextlib import contextmanager

import pytest
import torch

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.cpu.rowwise import SIGMOID_FACTORS
from spillover.kernels.cpu.runtime.launch import deferring_calls
from spillover.kernels.moe import ExpertBiases, ExpertSpec
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import RouterSpec
from tests.kernels import gate_cases

CPU = torch.device("cpu")
REFERENCE = TorchKernels(CPU, torch.float32)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROUTERS = {
    "softmax": (False, RouterSpec(3)),
    "softmax in groups": (False, RouterSpec(3, 4, 2, normalises=False, scale=1.5)),
    "sigmoid": (True, RouterSpec(1, normalises=False)),
    "sigmoid in groups": (True, RouterSpec(4, 4, 2, scale=2.5)),
}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def teams():
    with threads(1):
        alone = CpuKernels(CPU, torch.float32)
    with threads(3):
        return CpuKernels(CPU, torch.float32), alone


@pytest.fixture
def kernels(teams):
    return teams[0]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_right_in_any_batch(teams, build, *inputs):
    """`build(kernels)` is a function of `inputs`, each of which has a row for each token."""
    whole = build(teams[0])(*inputs)
    torch.testing.assert_close(whole, build(REFERENCE)(*inputs), atol=2e-5, rtol=2e-5)
    alone = build(teams[1])
    for rows in (slice(None), slice(0, 1), slice(1, 2), slice(3, 10), slice(-1, None), slice(0)):
        assert torch.equal(alone(*(each[rows] for each in inputs)), whole[rows])


@pytest.mark.parametrize("dim", [5, 64, 75])
def test_norms(teams, dim):
    x, weight = noise(37, 7, dim) * torch.logspace(1, -3, 37).view(-1, 1, 1), noise(dim, seed=1)
    for part in (x[:, 2:5], x[:, 1]):
        assert_right_in_any_batch(teams, lambda k: lambda x: k.rms_norm(x, weight, 1e-6), part)
    assert_right_in_any_batch(teams, lambda k: lambda x: k.add_rms_norm(x, x.flip(1), weight, 1e-6), x[:, 0])
    assert_right_in_any_batch(teams, lambda k: lambda x: k.add_layer_norm(x, x.flip(1), weight, 1e-6), x[:, 0])


@pytest.mark.parametrize("width", [3, 131, 1000])
def test_activations_and_the_soft_cap(teams, width):
    x = 4 * noise(37, 2 * width)
    x[:, 0] = torch.linspace(-200, 200, 37)
    assert_right_in_any_batch(teams, lambda k: k.silu_mul, x)
    assert_right_in_any_batch(teams, lambda k: k.gelu_mul, x)
    for name in SIGMOID_FACTORS:
        assert_right_in_any_batch(teams, lambda k, name=name: lambda x: k.activation(name)(x.clone()), x)
    assert_right_in_any_batch(teams, lambda k: lambda x: k.soft_cap(x, 30.0), 10 * x)


@pytest.mark.parametrize("name", gate_cases.SHAPES)
def test_the_gates_of_hybrid_models(name):
    with threads(3):
        gate_cases.check("cpu", "cpu", torch.float32, gate_cases.SHAPES[name])


def test_nan_passes_through_gelu_and_the_soft_cap_where_it_is(kernels):
    x = noise(3, 80)
    x[1, 7] = math.nan
    assert kernels.gelu_mul(x).isnan().nonzero().tolist() == [[1, 7]]
    assert kernels.soft_cap(x, 30.0).isnan().nonzero().tolist() == [[1, 7]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tied_embedding_is_read_from_the_packed_head(kernels, dtype):
    table = noise(75, 13).to(dtype)
    expected, (look_up, head) = table.float().clone(), kernels.tied_embedding(table)
    table.zero_()  # Nothing may still refer to it.
    tokens = torch.arange(75, dtype=torch.int32).flip(0)
    assert torch.equal(look_up(tokens), expected.flip(0))
    assert torch.equal(head(torch.eye(13)), expected.T)
    for token in (-1, 75):
        with pytest.raises(IndexError):
            look_up(torch.tensor([token], dtype=torch.int32))


@pytest.mark.parametrize("name", ROUTERS)
def test_routing(teams, name):
    has_bias, spec = ROUTERS[name]
    weight, bias, x = noise(12, 40) / 4, noise(12, seed=1) / 4 if has_bias else None, noise(37, 40, seed=2)
    options = weight, bias, spec, None if has_bias else noise(12, seed=4)
    for result in (0, 1):
        assert_right_in_any_batch(
            teams, lambda k, i=result: lambda *args: k.router(*options)(*args)[i], x, noise(37, 12, seed=3)
        )


@pytest.mark.parametrize("name", ROUTERS)
def test_the_lower_index_wins_a_tie_and_nan_reaches_only_its_tokens_weights(kernels, name):
    has_bias, spec = ROUTERS[name]
    logits, bias = noise(20, 12).round().clamp(0, 1), torch.zeros(12) if has_bias else None
    logits[0], logits[1, 10], logits[2] = 0, math.nan, math.nan
    chosen, weights = kernels.route(logits, bias, spec)
    assert chosen[0].tolist() == list(range(spec.num_chosen))
    assert torch.equal(chosen[3:], REFERENCE.route(logits, bias, spec)[0][3:])
    assert weights.isnan().any(1).nonzero().flatten().tolist() == [1, 2]
    assert all(len(set(row) & set(range(12))) == spec.num_chosen for row in chosen.tolist())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(37, 40, 25), (350, 300, 144)])
def test_experts_with_and_without_adapters(teams, dtype, tokens, hidden, width):
    gate_up, down = noise(5, 2 * width, hidden) / hidden**0.5, noise(5, hidden, width, seed=1) / width**0.5
    weights, chosen = noise(tokens, 5, seed=2).softmax(1).topk(2)
    by_pair = (lambda out, x: out.add_(x[:, :1].repeat_interleave(2, 0)), lambda out, x: out.add_(x[:, :1]))
    for updates in ((), by_pair):

        def build(kernels, updates=updates):
            layer = kernels.experts(gate_up.to(dtype), down.to(dtype))
            return lambda *args: layer(*args, updates)

        assert_right_in_any_batch(teams, build, noise(tokens, hidden, seed=3), chosen.int(), weights)


@pytest.mark.parametrize(
    "spec", [ExpertSpec("gelu_pytorch_tanh"), ExpertSpec("clamped_swiglu", 1.25), ExpertSpec("relu2")], ids=str
)
def test_experts_with_biases_and_other_activations_match_and_keep_nan(teams, kernels, spec):
    outputs = 25 * (1 + spec.is_gated)
    gate_up, down = noise(5, outputs, 40) / 6, noise(5, 40, 25, seed=1) / 5
    arguments = gate_up, down, spec, ExpertBiases(noise(5, outputs, seed=4), noise(5, 40, seed=5))
    x, (weights, chosen) = noise(37, 40, seed=3), noise(37, 5, seed=2).softmax(1).topk(2)
    assert_right_in_any_batch(teams, lambda k: k.experts(*arguments), x, chosen.int(), weights)
    for column in (0, -1):
        updates = (lambda products, _, column=column: products[0, column].fill_(math.nan), lambda *_: None)
        out = kernels.experts(*arguments)(x, chosen.int(), weights, updates)
        assert out.isnan().any(1).nonzero().tolist() == [[0]]


@pytest.mark.parametrize("chosen", [[0, 3], [-1, 0], [1, 1]])
def test_an_expert_that_is_missing_or_chosen_twice_is_rejected(kernels, chosen):
    layer = kernels.experts(noise(3, 8, 6), noise(3, 6, 4))
    with pytest.raises(IndexError):
        layer(noise(1, 6), torch.tensor([chosen], dtype=torch.int32), torch.ones(1, 2))


def test_a_mixture_of_any_number_of_experts_is_six_calls(kernels):
    router, layer = kernels.router(noise(64, 6), None, RouterSpec(8)), kernels.experts(noise(64, 8, 6), noise(64, 6, 4))
    x, calls = noise(100, 6), []
    with deferring_calls(calls.append):
        layer(x, *router(x))
    assert len(calls) == 6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "depth", "width"), [(1, 12, 32), (6, 32, 20), (3, 9, 200)])
def test_the_product_by_head(teams, dtype, heads, depth, width):
    matrices, x = (noise(heads, depth, width) / 4).to(dtype), noise(120, heads, depth + 7, seed=1)[..., :depth]
    assert_right_in_any_batch(teams, lambda k: k.head_map(matrices), x)
