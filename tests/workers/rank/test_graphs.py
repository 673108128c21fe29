"""Graphs without a GPU. The stand-in repeats a captured call on the tensors and integers that it had at capture.

`test_piecewise.py` has another, which runs the code that captures.
"""

import threading
import time
from types import SimpleNamespace

import pytest
import torch

from spillover.hicache.memory.copier import Copier
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.rank.graphs import capture as cuda_graphs
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from spillover.workers.rank.graphs.sizes import decode_buckets
from spillover.workers.rank.rank import run_rank
from spillover.workers.scheduler.step import SchedulerLimits
from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start
from tests.workers.models.vision.cases import record_calls

OPTIONS = {
    "attention_backend": "torch",
    "max_running_requests": 7,
    "chunked_prefill_size": 40,
    "speculative_algorithm": "none",
    "skip_tokenizer_init": True,
}


@pytest.fixture
def replays(monkeypatch):
    """Turns graphs on, and lists each decode's bucket and real sequences, having checked what it planned."""
    seen, planned = [], threading.local()

    def capture(forward):
        batch, output = planned.__dict__.pop("batch"), forward(lambda between: None)
        scratch_row, scratch_page = len(batch.page_table) - 1, int(batch.slots[0]) // PAGE
        if not batch.is_graphed:
            return lambda: output.copy_(forward(lambda between: between()))

        def replay():
            fresh = planned.__dict__.pop("batch")
            assert fresh.is_graphed
            assert (fresh.num_decodes, fresh.max_seq_len) == (batch.num_decodes, batch.max_seq_len)
            for name in ("query_starts", "seq_lens", "rows", "page_table"):
                assert getattr(fresh.host, name).tolist() == getattr(batch, name).tolist()
            is_padding = batch.rows == scratch_row
            assert (batch.seq_lens[is_padding] == 1).all()
            assert torch.equal(batch.slots // PAGE == scratch_page, is_padding)
            assert (batch.page_table[:scratch_row] < scratch_page).all()
            seen.append((len(output), int((~is_padding).sum())))
            return output.copy_(forward(None))

        return replay

    monkeypatch.setattr(cuda_graphs, "capturer", lambda device: capture)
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
    assert decode_buckets(SchedulerLimits(step_tokens, rows, 2)) == expected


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
def test_collectives_on_the_host_are_not_captured(tiny, replays):
    with start(tiny, tp_size=2, **OPTIONS) as engine:
        engine.generate([1, 2], greedy())
    assert not replays


@pytest.mark.usefixtures("ranks_as_threads")
def test_ranks_agree_to_run_in_pieces_while_one_of_them_still_loads(
    tiny, tiny_reference, tmp_path, monkeypatch, replays
):
    load, gate, run, gates = Copier._load, Copier.gate, PiecewiseGraphs.run, []

    def is_rank_0(copier):
        return copier._memory.layout.heads[0].head == 0

    def late_load(self, *args):
        time.sleep(0 if is_rank_0(self) else 0.3)
        load(self, *args)

    def late_gate(self, load_id):
        time.sleep(0.1 if load_id else 0)
        return gate(self, load_id)

    def watched(self, plan, gate):
        if plan.load_id and len(plan.chunks[0].tokens) == 1:
            gates.append(gate)
        return run(self, plan, gate)

    monkeypatch.setattr(Copier, "_load", late_load)
    monkeypatch.setattr(Copier, "gate", late_gate)
    monkeypatch.setattr(PiecewiseGraphs, "run", watched)
    monkeypatch.setattr(TPGroup, "can_be_graphed", property(lambda self: True, lambda self, value: None))
    with start(tiny, tmp_path, tp_size=2, **OPTIONS) as engine:
        assert_every_tier_is_same(engine, tiny_reference, prompt("gate", 2 * PAGE + 1))
    assert replays
    assert gates
    assert len(gates) % 2 == 0  # Both ranks ran each such step in pieces.


def test_a_cpu_records_a_size_once_and_when_it_is_first_needed(tiny, tiny_reference, monkeypatch):
    recordings = record_calls(monkeypatch, CpuKernels, "record")
    prompts = [prompt(index, 1) for index in range(20)]
    with start(tiny, skip_tokenizer_init=True, speculative_algorithm="none") as engine:
        assert len(recordings) == 2  # those that the start-up check tries
        for salt in "ab":
            ask(engine, tiny_reference, prompt("short", 9), cache_salt=salt)
            ask(engine, tiny_reference, prompt("long", 70), cache_salt=salt)
        assert len(recordings) == 3
        runs = record_calls(monkeypatch, DecodeGraphs, "_run")
        for tokens, completion in zip(prompts, engine.generate_batch(prompts, greedy(30)), strict=True):
            tiny_reference.assert_same(tokens, completion)
    assert 20 in {call[-1] for call in runs}


def test_a_step_that_cannot_be_recorded_runs_eagerly_and_is_tried_once(tiny, tiny_reference, monkeypatch):
    silu_mul = CpuKernels.silu_mul
    monkeypatch.setattr(
        CpuKernels, "silu_mul", lambda self, x: silu_mul(self, x) if len(x) < 5 else x.tolist() and silu_mul(self, x)
    )
    with start(tiny, skip_tokenizer_init=True, speculative_algorithm="none") as engine:
        recordings = record_calls(monkeypatch, CpuKernels, "record")
        for length in (7, 8):
            ask(engine, tiny_reference, prompt(length, length))
    assert len(recordings) == 1
