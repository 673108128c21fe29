import pytest
import torch
from torch._inductor import config as inductor

from spillover import SamplingParams
from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels
from spillover.workers.models.layers.torch_compile import TorchCompiler
from tests.engines import prompt, start
from tests.models import tiny_model

OPTIONS = {"attention_backend": "torch", "skip_tokenizer_init": True}


@pytest.fixture
def graphs_run(monkeypatch):
    """Traces as usual but generates no code, which is slow. Lists how often each traced graph has run."""
    counts, compile_ = [], torch.compile

    def backend(graph, inputs):
        index = len(counts)
        counts.append(0)

        def run(*args):
            counts[index] += 1
            return graph(*args)

        return run

    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, options: compile_(function, dynamic=dynamic, backend=backend)
    )
    yield counts
    torch.compiler.reset()


def test_what_the_warm_up_compiled_serves_every_batch_and_matches_eager(tmp_path, graphs_run):
    folder = tiny_model(tmp_path, "mixtral", num_hidden_layers=2)
    prompts = [prompt(length, length) for length in (1, 6, 40)]
    params = [SamplingParams(max_tokens=3 + index, seed=index, logprobs=0, ignore_eos=True) for index in range(3)]
    with start(folder, **OPTIONS) as engine:
        expected = engine.generate_batch(prompts, params)
    with start(folder, enable_torch_compile=True, **OPTIONS) as engine:
        warm = list(graphs_run)
        found = engine.generate_batch(prompts, params)
    assert len(warm) >= 4  # norm, activation, RoPE and routing
    assert all(after > before for before, after in zip(warm, graphs_run, strict=True)), (warm, graphs_run)
    for one, other in zip(found, expected, strict=True):
        assert one.token_ids == other.token_ids
        assert [each.chosen for each in one.logprobs] == pytest.approx(
            [each.chosen for each in other.logprobs], abs=1e-4
        )


def test_nothing_is_compiled_after_the_warm_up(graphs_run):
    compiler = TorchCompiler(is_enabled=True)
    double = compiler(lambda x: x * 2)
    double(torch.ones(3))
    compiler.freeze()
    for x in (torch.ones(9), torch.ones(2, 2), torch.ones(3, dtype=torch.int64)):
        assert torch.equal(double(x), x + x)
    assert graphs_run == [2]


def test_a_rank_that_has_none_of_an_mlp_compiles_nothing_for_it(graphs_run):
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    TorchCompiler(is_enabled=True).compile_kernels(kernels)
    assert kernels.silu_mul(torch.empty(5, 0)).shape == (5, 0)
    assert graphs_run == []


def test_a_missing_compiler_is_an_error():
    with (
        inductor.patch({"cpp.cxx": ("/no/such/compiler",)}),
        pytest.raises(ConfigError, match=r"cannot work here.*compiler"),
    ):
        TorchCompiler(is_enabled=True)(lambda x: x.sin() + 7)(torch.ones(3))


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_it_is_refused_where_it_would_do_nothing(tiny, backend):
    with pytest.raises(ConfigError, match="needs --attention-backend torch"):
        start(tiny, enable_torch_compile=True, attention_backend=backend)
