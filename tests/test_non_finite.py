"""A request for which the model computes NaN or infinity fails alone, and leaves nothing wrong in any tier."""

import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover import NonFiniteError, SamplingParams
from spillover.workers.rank import runner
from tests.engines import PAGE, ask, assert_clean, greedy, prompt, start

BAD = 77
SYSTEM = [token for token in prompt("system", 4 * PAGE) if token != BAD][: 3 * PAGE]


def damaged(model, folder, tensor, value=torch.nan):
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights[tensor][BAD] = value
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return damaged(tiny, tmp_path_factory.mktemp("nan") / "model", "model.embed_tokens.weight")


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("options", [{}, {"attention_backend": "torch"}, {"tp_size": 2}], ids=["cpu", "torch", "tp2"])
def test_it_fails_alone_and_spoils_no_tier(model, tiny_reference, tmp_path, options):
    with start(model, tmp_path, **options) as engine:
        ask(engine, tiny_reference, SYSTEM[:3], 1)
        with closing(engine.stream([1, 2, 3], greedy(400))) as bystander:
            tokens = [next(bystander).token]
            with pytest.raises(NonFiniteError, match="not finite"):
                engine.generate([*SYSTEM, BAD, 5, 6], greedy())
            tokens += [next(bystander).token for _ in range(7)]
        assert tokens == tiny_reference.greedy([1, 2, 3], 8)[0]
        assert sum(ask(engine, tiny_reference, [*SYSTEM, 1], 2).values()) < PAGE
        engine.flush_cache("all")
        assert ask(engine, tiny_reference, [*SYSTEM, 1], 2) == {"storage": len(SYSTEM)}
        assert assert_clean(engine).num_non_finite == 1


def test_every_kind_of_request_fails_and_the_prefix_that_it_hit_stays(model, tiny_reference):
    with start(model) as engine:
        ask(engine, tiny_reference, [*SYSTEM, 1], 1)
        for request in (
            lambda: engine.embed([*SYSTEM, BAD]),
            lambda: engine.generate([*SYSTEM, BAD], SamplingParams(max_tokens=2, top_p=0.5, presence_penalty=1)),
            lambda: engine.generate([*SYSTEM, BAD, 1], SamplingParams(max_tokens=0, prompt_logprobs=1)),
            lambda: engine.generate([*SYSTEM, 3], SamplingParams(max_tokens=3, logit_bias={BAD: 100})),  # in a decode
        ):
            with pytest.raises(NonFiniteError):
                request()
        assert ask(engine, tiny_reference, [*SYSTEM, 2], 1) == {"device": len(SYSTEM)}
        assert assert_clean(engine).num_non_finite == 4


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_are_checked_too(tiny, tmp_path, value):
    with start(damaged(tiny, tmp_path / "model", "lm_head.weight", value)) as engine, pytest.raises(NonFiniteError):
        engine.generate([1, 2, 3], greedy())


def test_spoilt_pages_in_the_store_are_recomputed_and_replaced(model, tiny_reference, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_non_finite_chunks", lambda *_: set())
        with start(model, tmp_path, attention_backend="torch") as engine:
            engine.generate([*SYSTEM, BAD], greedy(1))
            engine.flush_cache("all")
    with start(model, tmp_path) as engine:
        assert ask(engine, tiny_reference, [*SYSTEM, 1], 2) == {}
        assert engine.status().num_healed == 1
        for flush, tier in [(None, "device"), ("device", "host"), ("all", "storage")]:
            if flush:
                engine.flush_cache(flush)
            assert ask(engine, tiny_reference, [*SYSTEM, 1], 2) == {tier: len(SYSTEM)}
        status = assert_clean(engine)
        assert (status.num_healed, status.num_non_finite) == (1, 0)
