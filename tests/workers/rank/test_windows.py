"""Window layers in a group of their own, with a page table for each of its parts."""

import pytest
import torch

from spillover.hicache.groups import Entry
from spillover.kernels.cpu.backend import CpuKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.plans import Chunk, StepPlan
from spillover.workers.rank.warmup import start_runner
from tests.engines import PAGE, always_draft, ask, assert_clean, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.rank.test_piecewise import hold_loads, pools  # noqa: F401
from tests.workers.rank.test_warmup import model_of, resolve

# Two slots, so the five window layers take three parts, and leave the last slot of the last part unused.
KINDS = [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "sliding", "sliding", "full")]
OPTIONS = {"max_running_requests": 4, "chunked_prefill_size": 40, "skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("windows"), "gemma3_text", num_hidden_layers=len(KINDS), layer_types=KINDS
    )


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.mark.parametrize("how", ["cpu", "torch", "padded graphs"])
def test_a_long_prompt_runs_in_a_pool_that_holds_only_its_window(folder, reference, request, how):
    if how == "padded graphs":
        request.getfixturevalue("pools")
    backend, tokens = "torch" if how == "torch" else "cpu", prompt("long", 9 * PAGE + 5)
    with start(folder, max_total_tokens=10 * PAGE, attention_backend=backend, **OPTIONS) as engine:
        assert (engine.info.context_length, engine.info.device_tokens) == (10 * PAGE, (10 + 3 * 3) * PAGE)
        assert ask(engine, reference, tokens) == {}
        prompts = [prompt(index, 3 + 13 * index) for index in range(3)]
        for each, completion in zip(prompts, engine.generate_batch(prompts, greedy(20)), strict=True):
            reference.assert_same(each, completion)
        assert_clean(engine)


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "in pieces"])
def test_each_layer_waits_for_its_slot_of_a_late_load(folder, reference, monkeypatch, is_eager):
    is_holding, tokens = hold_loads(monkeypatch), prompt("gate", 4 * PAGE + 3)
    with start(folder, max_total_tokens=6 * PAGE, hicache_ratio=8, disable_cuda_graph=is_eager, **OPTIONS) as engine:
        ask(engine, reference, tokens, 1)
        ask(engine, reference, prompt("other", 6 * PAGE - 6))
        engine.flush_cache("device")
        is_holding.set()
        assert ask(engine, reference, tokens) == {"host": 4 * PAGE}


def test_a_model_with_windows_drafts_for_itself_in_one_group(folder, reference, monkeypatch):
    always_draft(monkeypatch)
    with start(folder, speculative_draft_model_path=str(folder), **OPTIONS) as engine:
        ask(engine, reference, prompt("draft", PAGE + 5), 3 * PAGE)
        counters = engine.status()
    assert counters.num_accepted_tokens == counters.num_drafted_tokens > PAGE


@torch.inference_mode()
def test_a_new_entrys_unused_slots_are_zeroed_and_a_checkpoints_are_not_touched(folder):
    setup = resolve(folder, cuda_graphs=False)
    pool, size = torch.ones(setup.pool_shape(0, 10)), setup.kv_shape.page_size
    runner = start_runner(setup, model_of(setup, CpuKernels(setup.device, setup.dtype)), pool, TPGroup())
    entries = [Entry(0, 0, [1, 2, 3]), Entry(0, 1, [4, 5, 6])]
    runner.start(StepPlan(0, [Chunk(0, size, prompt("page", size), 0, [7, 8], None, entries=entries)]), None)()
    assert (pool == 0).flatten(2).all(2).nonzero().tolist() == [[1, 6]]
    assert (pool == 1).flatten(2).any(2).any(0).nonzero()[:, 0].tolist() == [0, 1, 2, 3, 7, 9]
