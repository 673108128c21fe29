"""Graphs without a GPU. The stand-in repeats a captured call on the tensors and integers that it had at capture."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch

from spillover.hicache.memory.copier import Copier
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank import graphs
from spillover.workers.rank.rank import run_rank
from spillover.workers.scheduler.scheduler import SchedulerLimits
from tests.engines import PAGE, assert_clean, assert_every_tier_is_same, greedy, prompt, start
from tests.models import Reference, tiny_model

OPTIONS = {"attention_backend": "torch", "max_running_requests": 7, "skip_tokenizer_init": True}


@pytest.fixture
def replays(monkeypatch):
    """Turns graphs on, and lists each replay's bucket and real sequences, having checked what it planned and wrote."""
    seen, planned = [], threading.local()

    def capture(forward):
        (step,) = forward.args
        batch, output, scratch_row = step.batch, forward(), len(step.batch.page_table) - 1

        def replay():
            fresh = planned.__dict__.pop("batch")
            assert fresh.is_graphed
            assert (fresh.num_decodes, fresh.max_seq_len) == (batch.num_decodes, batch.max_seq_len)
            for name in ("query_starts", "seq_lens", "rows", "page_table"):
                assert getattr(fresh.host, name).tolist() == getattr(batch, name).tolist()
            is_padding, before = batch.rows == scratch_row, step.kv[0].view(torch.int32).clone()
            assert (batch.seq_lens[is_padding] == 1).all()
            assert torch.equal(batch.slots // PAGE == len(before) - 1, is_padding)
            assert (batch.page_table[:scratch_row] < len(before) - 1).all()
            seen.append((len(output), int((~is_padding).sum())))
            return output.copy_(forward())

        assert planned.__dict__.pop("batch") is batch
        return replay

    monkeypatch.setattr(graphs, "capturer", lambda device: capture)
    monkeypatch.setattr(TorchKernels, "can_be_graphed", True)
    monkeypatch.setattr(TorchKernels, "plan_attention", lambda self, batch: setattr(planned, "batch", batch))
    return seen


@pytest.fixture
def ranks_as_threads(monkeypatch):
    """So that rank 1 has the stand-in too."""

    def spawn(*args, gpu):
        thread = threading.Thread(target=run_rank, args=(*args, gpu), daemon=True)
        thread.start()
        return SimpleNamespace(terminate=lambda: None, wait=thread.join)

    monkeypatch.setattr("spillover.engine.spawn_rank", spawn)


@pytest.mark.parametrize(
    ("step_tokens", "rows", "expected"), [(512, 1, [1]), (512, 20, [1, 2, 4, 8, 16, 20]), (3, 64, [1, 2, 3])]
)
def test_buckets_end_at_the_largest_decode_step(step_tokens, rows, expected):
    assert graphs.buckets(SchedulerLimits(step_tokens, rows, 2)) == expected


@pytest.mark.parametrize("one_plan", [False, True])
def test_padded_replays_match_transformers_as_a_batch_shrinks_in_a_full_pool(tiny, tiny_reference, replays, one_plan):
    prompts = [prompt(index, 3 + 4 * index) for index in range(9)]
    with start(tiny, max_total_tokens=14 * PAGE, disable_overlap_schedule=one_plan, **OPTIONS) as engine:
        completions = engine.generate_batch(prompts, [greedy(6 + 3 * index) for index in range(9)])
        assert_clean(engine)
    for tokens, completion in zip(prompts, completions, strict=True):
        tiny_reference.assert_same(tokens, completion)
    assert {(7, 5), (4, 3), (2, 2), (1, 1)} <= set(replays)


def test_graphs_can_be_turned_off(tiny, replays):
    with start(tiny, disable_cuda_graph=True, **OPTIONS) as engine:
        engine.generate([1, 2], greedy())
    assert not replays


@pytest.mark.usefixtures("ranks_as_threads")
def test_gloo_is_not_captured(tiny, replays):
    with start(tiny, tp_size=2, **OPTIONS) as engine:
        engine.generate([1, 2], greedy())
    assert not replays


@pytest.mark.usefixtures("ranks_as_threads")
def test_ranks_agree_to_run_eagerly_while_one_of_them_still_loads(tiny, tiny_reference, tmp_path, monkeypatch, replays):
    load, gate, covers, named = Copier._load, Copier.gate, graphs.DecodeGraphs.covers, []

    def is_rank_0(copier):
        return copier._memory.layout.heads[0].head == 0

    def late_load(self, *args):
        time.sleep(0 if is_rank_0(self) else 0.3)
        load(self, *args)

    def late_gate(self, load_id):
        time.sleep(0.1 if load_id else 0)
        return gate(self, load_id)

    def watched(self, plan):
        if plan.load_id and len(plan.chunks[0].tokens) == 1:
            named.append(covers(self, plan))
        return covers(self, plan)

    monkeypatch.setattr(Copier, "_load", late_load)
    monkeypatch.setattr(Copier, "gate", late_gate)
    monkeypatch.setattr(graphs.DecodeGraphs, "covers", watched)
    monkeypatch.setattr(TPGroup, "can_be_graphed", property(lambda self: True, lambda self, value: None))
    with start(tiny, tmp_path, tp_size=2, **OPTIONS) as engine:
        assert_every_tier_is_same(engine, tiny_reference, prompt("gate", 2 * PAGE + 1))
    assert replays
    assert set(named) == {False}


@pytest.mark.parametrize(
    ("family", "is_recorded"), [("llama", True), ("qwen3", True), ("mistral", False), ("mixtral", False)]
)
def test_a_cpu_replays_small_batches_unless_values_steer_the_model(tmp_path, monkeypatch, family, is_recorded):
    """A window that can slide, and a choice of experts, are worked out in Python."""
    folder, sizes, run = tiny_model(tmp_path, family), set(), graphs.DecodeGraphs.run
    monkeypatch.setattr(graphs.DecodeGraphs, "run", lambda self, plan: sizes.add(len(plan.chunks)) or run(self, plan))
    prompts = [prompt(index, 3 + index) for index in range(10)]
    with start(folder, skip_tokenizer_init=True) as engine:
        completions = engine.generate_batch(prompts, [greedy(4 + 3 * index) for index in range(10)])
    reference = Reference(folder)
    for tokens, completion in zip(prompts, completions, strict=True):
        reference.assert_same(tokens, completion)
    assert sizes == (set(range(1, 9)) if is_recorded else set())
