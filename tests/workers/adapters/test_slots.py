"""What adapters cost a rank, and what it does for them only on a GPU, as far as a CPU can follow it."""

import pytest
import torch

from spillover import ReplicaError
from spillover.kernels.cpu.backend import CpuKernels
from spillover.workers.rank.adapters import RankAdapters
from spillover.workers.rank.graphs.decode import DecodeGraphs
from tests.adapters import merged_adapter
from tests.engines import ask, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.models import test_torch_compile
from tests.workers.models.vision.cases import record_calls
from tests.workers.rank import test_graphs

replays, graphs_run = test_graphs.replays, test_torch_compile.graphs_run


def merged(model, folder, **options):
    reference = Reference(model)
    return merged_adapter(folder, reference.model, **options), reference


def after_loading(monkeypatch, action):
    """Has the next rank call `action` on its adapters, where on a GPU it would reserve slots or set their budget."""
    init = RankAdapters.__init__

    def init_and_act(adapters, *args):
        init(adapters, *args)
        action(adapters)

    monkeypatch.setattr(RankAdapters, "__init__", init_and_act)


def test_a_step_calls_lora_only_if_it_has_an_adapter_and_only_in_layers_that_one_has(tiny, tmp_path, monkeypatch):
    path, _ = merged(tiny, tmp_path / "one", layers=r"[01]\.self_attn\.[qv]_proj")
    with start(tiny, lora_paths={"one": path}, disable_cuda_graph=True) as engine:
        sorts, products = (record_calls(monkeypatch, CpuKernels, name) for name in ("group_rows", "add_lora"))
        engine.generate([1, 2], greedy(1), lora_path="one")
        engine.generate([1, 2], greedy(3))
    assert (len(sorts), len(products)) == (1, 2)


def test_padded_graphs_serve_any_mix_of_adapters(tiny, tiny_reference, tmp_path, replays):
    made = {f"rank {rank}": merged(tiny, tmp_path / str(rank), rank=rank) for rank in (2, 9)}
    references = {None: tiny_reference} | {name: reference for name, (_, reference) in made.items()}
    names, prompts = [*references] * 2, [prompt(index, 3 + index) for index in range(6)]
    with start(tiny, lora_paths={name: path for name, (path, _) in made.items()}, **test_graphs.OPTIONS) as engine:
        completions = engine.generate_batch(prompts, [greedy(4 + 2 * index) for index in range(6)], lora_path=names)
    for name, tokens, completion in zip(names, prompts, completions, strict=True):
        references[name].assert_same(tokens, completion)
    assert {(7, 5), (4, 3), (1, 1)} <= set(replays)


def test_reserved_slots_take_an_adapter_with_no_more_memory_and_no_new_graphs(tiny, tmp_path, monkeypatch):
    path, reference = merged(tiny, tmp_path / "one", rank=8, layers="proj|lm_head")
    after_loading(monkeypatch, lambda adapters: adapters.reserve(8))
    with start(tiny, max_lora_rank=8) as engine:
        captures = record_calls(monkeypatch, DecodeGraphs, "with_adapters")
        allocations = record_calls(monkeypatch, CpuKernels, "empty_weights")
        runs = record_calls(monkeypatch, DecodeGraphs, "run")
        engine.load_lora_adapter("one", path)
        ask(engine, reference, prompt("reserved", 5), lora_path="one")
    assert runs
    assert not captures
    assert not allocations


def test_slots_that_would_pass_half_the_headroom_are_refused_with_advice(tiny, tmp_path, monkeypatch):
    (small, reference), (large, _) = (merged(tiny, tmp_path / str(rank), rank=rank) for rank in (1, 64))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 16 << 20))
    after_loading(monkeypatch, lambda adapters: adapters.set_budget(unused_bytes=1 << 20))
    with start(tiny, mem_fraction_static=0.5) as engine:
        with pytest.raises(ReplicaError, match=r"8 adapter slots of .* the 5(\.0)? MiB that .*--max-loras-per-batch"):
            engine.load_lora_adapter("large", large)
        engine.load_lora_adapter("small", small)
        ask(engine, reference, prompt("fits", 5), lora_path="small")


def test_torch_compile_serves_adapters_and_compiles_nothing_for_them(tmp_path, graphs_run):
    model = tiny_model(tmp_path / "model", "mixtral", num_hidden_layers=1)
    path, reference = merged(model, tmp_path / "one")
    with start(model, enable_torch_compile=True, **test_torch_compile.OPTIONS) as engine:
        num_graphs = len(graphs_run)
        engine.load_lora_adapter("one", path)
        ask(engine, reference, prompt("compiled", 7), lora_path="one")
    assert len(graphs_run) == num_graphs
