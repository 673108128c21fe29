"""Recurrent layers on a rank: in graphs, behind a load, and beside the options that they rule out."""

import logging
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank import room, warmup
from spillover.workers.rank.entries import RowEntries
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from tests.engines import PAGE, ask, assert_clean, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.models.vision.cases import record_calls
from tests.workers.rank.test_piecewise import hold_loads, pools  # noqa: F401
from tests.workers.rank.test_warmup import card, model_of, resolve  # noqa: F401

OPTIONS = {"max_running_requests": 4, "chunked_prefill_size": 32, "skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a layer of each kind: recurrent, attention, and an MLP alone."""
    return tiny_model(tmp_path_factory.mktemp("states"), "nemotron_h")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.mark.usefixtures("pools")
def test_padded_graphs_advance_only_their_own_requests_states(folder, reference, monkeypatch):
    decodes, pieces = (record_calls(monkeypatch, each, "run") for each in (DecodeGraphs, PiecewiseGraphs))
    prompts = [prompt(index, 3 + 13 * index) for index in range(3)]
    with start(folder, max_total_tokens=1024 * PAGE, **OPTIONS) as engine:
        for tokens, completion in zip(prompts, engine.generate_batch(prompts, greedy(PAGE + 2)), strict=True):
            reference.assert_same(tokens, completion)
        assert_clean(engine)
    assert any(len(plan.chunks) == 3 for _, plan in decodes)
    assert any(plan.num_tokens not in graphs.sizes for graphs, plan, _ in pieces)


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "in pieces"])
def test_a_recurrent_layer_waits_for_all_of_a_late_load(tmp_path, monkeypatch, is_eager):
    kinds = ["linear_attention", "full_attention"] * 2
    large = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}  # The first layer's state then lies in both slots.
    folder = tiny_model(tmp_path, "qwen3_5_text", num_hidden_layers=len(kinds), layer_types=kinds, **large)
    is_holding, reference, tokens = hold_loads(monkeypatch), Reference(folder), prompt("gate", 2 * PAGE + 3)
    with start(folder, max_total_tokens=4 * PAGE, hicache_ratio=8, disable_cuda_graph=is_eager, **OPTIONS) as engine:
        ask(engine, reference, tokens, 1)
        engine.flush_cache("device")
        ask(engine, reference, prompt("other", 4 * PAGE - 6))
        engine.flush_cache("device")
        is_holding.set()
        assert ask(engine, reference, tokens) == {"host": 2 * PAGE}


@pytest.mark.usefixtures("pools")
def test_the_start_refuses_a_graph_that_leaves_the_state_elsewhere(folder, monkeypatch):
    """The step's output is right, so only the state shows it."""
    advance, replay, is_replaying = RowEntries.advance_states, DecodeGraphs.replay, []

    def misplaced(entries, chunks):
        sources, targets = advance(entries, chunks)
        return sources, np.zeros_like(targets) if is_replaying and is_replaying.pop() else targets

    def flagged(graphs, chunks, size):
        is_replaying.append(True)
        return replay(graphs, chunks, size)

    monkeypatch.setattr(RowEntries, "advance_states", misplaced)
    monkeypatch.setattr(DecodeGraphs, "replay", flagged)
    with pytest.raises(ConfigError, match="check failed: the state from the recording for a batch of"):
        start(folder, **OPTIONS).close()


@pytest.mark.usefixtures("card")
def test_a_gpus_rehearsal_runs_in_a_pool_too_small_for_a_state(folder):
    setup = resolve(folder, chunked_prefill_size=8, max_running_requests=2)
    assert room.measure_room(setup, [model_of(setup, TorchKernels(setup.device, setup.dtype))], TPGroup()) > 0


def test_an_fp8_cache_needs_scales_only_for_the_attention_layers(folder, tmp_path):
    scaled, answers = shutil.copytree(folder, tmp_path / "scaled"), []
    names = [f"backbone.layers.{layer}.mixer.{each}_scale" for layer in (2, 5) for each in "kv"]
    tensors = load_file(folder / "model.safetensors") | {name: torch.tensor(1e-3) for name in names}
    save_file(tensors, scaled / "model.safetensors")
    for each in (folder, scaled):
        with start(each, kv_cache_dtype="fp8_e4m3", **OPTIONS) as engine:
            answers.append(engine.generate(prompt("scales", 9), greedy(1)).logprobs[0].chosen)
    assert answers[0] != answers[1]


def test_speculation_is_off_by_default_and_the_log_says_why(folder, caplog):
    with caplog.at_level(logging.INFO, "spillover"), start(folder, **OPTIONS) as engine:
        engine.generate([1, 2, 3] * 9, greedy(9))
        assert engine.status().num_drafted_tokens == 0
    assert "speculative decoding is off" in caplog.text
    assert not any(chunk.draft for plan in warmup.rehearsal(resolve(folder)) for chunk in plan.chunks)


def test_speculation_with_a_state_is_refused_by_name(folder, tiny):
    for options in [{"speculative_algorithm": "ngram"}, {"speculative_draft_model_path": str(tiny)}]:
        with pytest.raises(ConfigError, match=r"speculative decoding .* recurrent layers, as nemotron_h does"):
            start(folder, **options)
    with pytest.raises(ConfigError, match="--speculative-draft-model-path: a nemotron_h model cannot draft"):
        start(tiny, speculative_draft_model_path=str(folder))


@pytest.mark.parametrize("options", [{"kv_cache_dtype": "fp8_e4m3"}, {"dtype": "bfloat16"}], ids=["FP8", "bfloat16"])
def test_a_state_in_a_narrow_pool_comes_back_from_the_store_to_the_bit(folder, tmp_path, options):
    tokens, answers = prompt("narrow", PAGE + 3), []
    with start(folder, tmp_path, attention_backend="torch", **OPTIONS | options) as engine:
        for _ in range(2):
            answers.append(engine.generate(tokens, greedy(3)))
            engine.flush_cache("all")
    assert [each.cached.storage for each in answers] == [0, PAGE]
    assert torch.equal(*(torch.tensor([entry.chosen for entry in each.logprobs]) for each in answers))
