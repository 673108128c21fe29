import pytest
import torch

from spillover.errors import ConfigError
from spillover.kernels.backends import select_kernels
from spillover.workers.logprobs import unpack_logprobs
from spillover.workers.messages import Sampling
from spillover.workers.rank.check.sampling import check_sampler
from spillover.workers.sampling.sampler import Sampler, read_logprobs
from tests.kernels import sampling_cases as cases

pytestmark = pytest.mark.quick

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15])
NUM_DRAWS = 20_000


def sampler(backend="cpu"):
    return Sampler(select_kernels(backend, torch.device("cpu"), torch.float32))


def frequencies(by_seed, **fields):
    params = [Sampling(max_tokens=1, seed=index if by_seed else 2**64 - 1, **fields) for index in range(NUM_DRAWS)]
    positions = [5] * NUM_DRAWS if by_seed else range(NUM_DRAWS)
    tokens = sampler().sample(PROBABILITIES.log().expand(NUM_DRAWS, -1), params, positions)
    return tokens.bincount(minlength=5) / NUM_DRAWS


@pytest.mark.parametrize("by_seed", [True, False])
@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.8}, [0, 40, 0, 30, 15]),
        ({"top_p": 1e-50}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),
        ({"min_p": 0.3}, [0, 40, 0, 30, 15]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 16, 0, 9, 0]),
        ({"min_p": 0.3, "top_p": 0.75}, [0, 40, 0, 30, 15]),
    ],
)
def test_draws_follow_the_distribution_asked_for(by_seed, fields, weights):
    expected = torch.as_tensor(weights) / sum(weights)
    found = frequencies(by_seed, **fields)
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.012)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_seed_draws_what_released_versions_drew(backend):
    cases.check_released_draws("cpu", backend)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_equal_logits_rank_by_token(backend):
    logits = torch.tensor([1.0, 2, 1, 2, 1, 1]).expand(300, -1)
    for fields, kept in [({"temperature": 0}, {1}), ({"top_k": 3}, {0, 1, 3}), ({"top_p": 0.7}, {0, 1, 2, 3})]:
        tokens = sampler(backend).sample(logits, [Sampling(max_tokens=1, seed=0, **fields)] * 300, range(300))
        assert set(tokens.tolist()) == kept
    assert sampler(backend).score(logits[:1], tokens[:1], 6)[0, 1::2].tolist() == [1, 3, 0, 2, 4, 5]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_row_with_nan_draws_a_token_in_the_vocabulary(backend):
    cases.check_spoilt_rows("cpu", backend, torch.float32, 300)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_logprobs_are_the_models_own_and_finite(backend):
    logits = torch.tensor([[0.0, -torch.inf, 1.0]] * 3)
    params = [Sampling(max_tokens=1, seed=0, temperature=0.1, top_k=1, logprobs=count) for count in (20, 0, None)]
    scores = sampler(backend).score(logits, sampler(backend).sample(logits, params, [0] * 3), 20)
    everything, chosen_only, nothing = map(unpack_logprobs, read_logprobs(scores, params))
    expected = logits[0].log_softmax(-1).tolist()
    assert everything.top == [(2, pytest.approx(expected[2])), (0, pytest.approx(expected[0])), (1, -9999.0)]
    assert (chosen_only.chosen, chosen_only.top) == (pytest.approx(expected[2]), [])
    assert nothing is None


@pytest.mark.parametrize("ignored", [{"top_k": 0}, {"top_p": 1}, {"min_p": 0}, {"position": 0}], ids=str)
def test_the_start_up_check_finds_a_sampler_that_ignores_a_parameter(ignored):
    kernels = select_kernels("torch", torch.device("cpu"), torch.float32)
    sample = kernels.sample
    kernels.sample = lambda logits, rows: sample(logits, [row._replace(**ignored) for row in rows])
    with pytest.raises(ConfigError, match="sampler draws"):
        check_sampler(kernels, 49152)
