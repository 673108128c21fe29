"""Piecewise graphs, with a GPU's buckets and the code that captures them there.

The stand-in for a CUDA graph is a CPU recording. It too runs nothing as it is captured, keeps the addresses and
integers that it saw, and reuses the memory of tensors that have gone.
"""

import gc
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from spillover.errors import ConfigError
from spillover.hicache.memory.copier import LayerGate
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.cpu.runtime import recording
from spillover.kernels.cpu.runtime.launch import deferring_calls
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.plans import Chunk, StepPlan
from spillover.workers.rank.graphs import capture, piecewise
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from spillover.workers.rank.graphs.sizes import piecewise_buckets
from spillover.workers.rank.warmup import start_runner
from spillover.workers.scheduler.step import SchedulerLimits
from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start
from tests.models import tiny_model
from tests.workers.models.vision.cases import record_calls
from tests.workers.rank.test_warmup import model_of, resolve
from tests.workers.rank.wrong_kernels import break_kernel

OPTIONS = {"max_running_requests": 7, "chunked_prefill_size": 64, "skip_tokenizer_init": True}


class RecordedGraph:
    def capture_begin(self, pool, capture_error_mode):
        self._recorder, self._capturing = recording._Recorder(pool), ExitStack()
        self._capturing.enter_context(self._recorder)
        self._capturing.enter_context(deferring_calls(self._recorder.calls.extend))

    def capture_end(self):
        self._capturing.close()
        self._recorder.end_program()

    def replay(self):
        self._recorder.play()


@pytest.fixture
def pools(monkeypatch):
    """Makes the `cpu` backend capture as a GPU does, and lists the pools of its graphs."""
    made, stream = [], SimpleNamespace(synchronize=lambda: None)

    def capturer(device):
        made.append(recording.Pool())
        return partial(capture._capture, pool=made[-1], stream=stream)

    monkeypatch.setattr(capture, "capturer", capturer)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(CpuKernels, "can_be_graphed", True)
    return made


def runner_of(folder, **options):
    """With a pool of 8 pages of NaN, and the scratch page."""
    setup = resolve(folder, max_running_requests=4, speculative_algorithm="none", **options)
    pool = torch.full(setup.pool_shape(0, 9), torch.nan)
    return start_runner(setup, model_of(setup, CpuKernels(setup.device, setup.dtype)), pool, TPGroup()), pool


def mixed_step(num_tokens):
    return StepPlan(0, [Chunk(0, 0, [1], 0, [2], None), Chunk(1, 0, prompt("mixed", num_tokens - 1), 0, [5], None)])


def hold_loads(monkeypatch):
    """A load copies each range of layers only once a step waits at its gate, for a layer that is not yet open.

    That begins when the returned event is set, since the start-up check copies with no step.
    """
    is_awaited, wait, open_layers = threading.Event(), LayerGate.wait, LayerGate.open
    lock, is_holding, awaited = threading.Lock(), threading.Event(), []

    def announced_wait(gate, layer):
        with lock:
            awaited[:] = [gate._issued[layer]]
            if not awaited[0].is_set():
                is_awaited.set()
        wait(gate, layer)

    def held(copy, *args):
        assert not is_holding.is_set() or is_awaited.wait(30), "no step waited for the load"
        copy(*args)

    def open_and_hold(gate, *args):
        with lock:
            open_layers(gate, *args)
            if all(layer.is_set() for layer in awaited):
                is_awaited.clear()

    monkeypatch.setattr(LayerGate, "wait", announced_wait)
    monkeypatch.setattr(LayerGate, "open", open_and_hold)
    for copy in ("load_pages", "clone_pages"):
        break_kernel(monkeypatch, copy, held)
    return is_holding


def test_buckets_are_few_and_pad_little():
    sizes = piecewise_buckets(SchedulerLimits(8192, 256, 2))
    assert (len(sizes), sizes[-1]) == (26, 1024)
    assert max(larger - size for size, larger in pairwise(sizes)) == 64
    assert piecewise_buckets(SchedulerLimits(29, 256, 2)) == [1, 2, 4, 8, 16, 29]


@pytest.mark.usefixtures("pools")
def test_padded_mixed_steps_match_transformers_from_every_tier(tiny, tiny_reference, tmp_path, monkeypatch):
    runs = record_calls(monkeypatch, PiecewiseGraphs, "run")
    prompts = [prompt(index, 3 + 13 * index) for index in range(9)]
    with start(tiny, tmp_path, **OPTIONS) as engine:
        completions = engine.generate_batch(prompts, [greedy(3 + 2 * index) for index in range(9)])
        assert_every_tier_is_same(engine, tiny_reference, prompt("tiers", 5 * PAGE + 7))
    for tokens, completion in zip(prompts, completions, strict=True):
        tiny_reference.assert_same(tokens, completion)
    steps = [[len(chunk.tokens) for chunk in plan.chunks] for _, plan, _ in runs]
    assert any(1 in step and max(step) > 1 and sum(step) % 16 for step in steps)


@pytest.mark.usefixtures("pools")
@pytest.mark.parametrize("family", ["gemma2", "mixtral", "deepseek_v3", "glm_moe_dsa"])
def test_pieces_and_padding_change_no_bit_in_other_kinds_of_layer(tmp_path, monkeypatch, family):
    folder, runs = tiny_model(tmp_path, family), record_calls(monkeypatch, PiecewiseGraphs, "run")
    prompts, answers = [prompt(index, 3 + 30 * index) for index in range(3)], []
    for is_eager in (True, False):
        with start(folder, disable_cuda_graph=is_eager, **OPTIONS) as engine:
            answers.append([(each.token_ids, [*each.logprobs]) for each in engine.generate_batch(prompts, greedy(3))])
        assert bool(runs) != is_eager
    assert answers[0] == answers[1]


@pytest.mark.usefixtures("pools")
def test_the_start_refuses_a_draft_models_wrong_graphs(tiny, tmp_path, monkeypatch):
    attend, draft = piecewise._Gaps._attend, tiny_model(tmp_path, num_hidden_layers=5)
    monkeypatch.setattr(piecewise._Gaps, "_attend", lambda gaps, call, layer: layer == 4 or attend(gaps, call, layer))
    start(tiny, **OPTIONS).close()
    with pytest.raises(ConfigError, match=r"check failed: the output of .* for a prefill of"):
        start(tiny, speculative_draft_model_path=str(draft), **OPTIONS).close()


@pytest.mark.parametrize("num_new", [1, 9])
@pytest.mark.parametrize("is_padded", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_each_piece_waits_for_its_layer_of_a_late_load(tiny, tiny_reference, monkeypatch, request, is_padded, num_new):
    """The hit ends within a page, so a write that did not wait would be lost. Another prompt overwrites the pool."""
    if is_padded:
        request.getfixturevalue("pools")
    is_holding = hold_loads(monkeypatch)
    cached = prompt("gate", 2 * PAGE + 3)
    with start(tiny, max_total_tokens=5 * PAGE, hicache_ratio=8, **OPTIONS) as engine:
        ask(engine, tiny_reference, cached, 1)
        ask(engine, tiny_reference, prompt("other", 5 * PAGE - 6))
        engine.flush_cache("device")
        runs = record_calls(monkeypatch, PiecewiseGraphs, "run")
        is_holding.set()
        assert ask(engine, tiny_reference, cached + prompt("new", num_new)) == {"host": len(cached)}
        assert_clean(engine)
    _, plan, _ = runs[0]
    assert plan.load_id
    assert len(plan.chunks[0].tokens) == num_new


@pytest.mark.usefixtures("pools")
@torch.inference_mode()
def test_padding_writes_only_to_the_scratch_page(tiny):
    runner, pool = runner_of(tiny, chunked_prefill_size=32)
    step, hidden = runner.graphs.run(mixed_step(19), None)
    assert len(step.tokens) == 32
    assert hidden.isfinite().all()
    written = pool.isfinite().any(dim=(0, 2, 3, 5)).nonzero().tolist()
    assert written == [[2, 0], *([5, slot] for slot in range(18)), [8, 0]]


@pytest.mark.usefixtures("pools")
@torch.inference_mode()
def test_a_mixed_step_of_32_layers_takes_99_launches(tmp_path, monkeypatch):
    """They are 33 graphs, each layer's attention and the copy of its result, and the step's inputs and padding."""
    runner, _ = runner_of(tiny_model(tmp_path, num_hidden_layers=32), chunked_prefill_size=4)
    launches = []

    class TorchLaunches(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            launches.extend([func] * (func.__name__ in ("copy_", "zero_")))
            return func(*args, **kwargs or {})

    def count():
        launches.clear()
        with TorchLaunches(), deferring_calls(launches.append):
            runner._forward(mixed_step(3), None)
        return len(launches)

    monkeypatch.setattr(recording._Recorder, "play", lambda graph: launches.append(graph))
    in_pieces, runner.graphs = count(), None
    assert in_pieces == 99
    assert count() >= 8 * 32


@torch.inference_mode()
def test_the_graphs_memory_does_not_grow_with_the_layers(tmp_path, pools):
    for num_layers in (2, 6):
        runner_of(tiny_model(tmp_path / str(num_layers), num_hidden_layers=num_layers), chunked_prefill_size=16)
    assert pools[1].size_bytes == pools[0].size_bytes > 0


@pytest.mark.usefixtures("pools")
@torch.inference_mode()
def test_graphs_go_with_their_runner_without_a_collection(tiny):
    """NCCL's abort waits until the graphs that use it have gone."""
    runner, _ = runner_of(tiny, chunked_prefill_size=4)
    runner.start(mixed_step(3), None)()
    graphs = [weakref.ref(each.captured(1)) for each in (runner.graphs.pieces, runner.graphs.decodes)]
    with capture._no_collection():
        del runner
        assert [each() for each in graphs] == [None, None]
    assert gc.isenabled()


@pytest.mark.usefixtures("pools")
def test_nothing_runs_on_the_graphs_stream_outside_a_capture(monkeypatch):
    """What a library keeps for that stream then lies in the graphs' pool, which lasts until the last has gone."""
    events = []

    @contextmanager
    def on_stream(stream):
        events.append("stream")
        yield
        events.append("back")

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    for name in ("capture_begin", "capture_end"):
        monkeypatch.setattr(RecordedGraph, name, lambda graph, *args, name=name, **options: events.append(name))
    capture.capturer(None)(lambda cut: events.append("forward"))
    assert events == ["forward", "stream", "capture_begin", "forward", "capture_end", "back"]


@pytest.mark.parametrize("is_padded", [False, True], ids=["as on a CPU", "as on a GPU"])
def test_the_start_refuses_pieces_that_skip_a_layers_attention(tiny, monkeypatch, request, is_padded):
    if is_padded:
        request.getfixturevalue("pools")
    attend = piecewise._Gaps._attend
    monkeypatch.setattr(piecewise._Gaps, "_attend", lambda gaps, call, layer: layer or attend(gaps, call, layer))
    with pytest.raises(ConfigError, match=r"check failed: the output of .* for a prefill of .*--disable-cuda-graph"):
        start(tiny, **OPTIONS).close()
