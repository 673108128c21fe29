"""What a rank does only on a GPU, as far as a CPU can follow it."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import RowGroups
from spillover.workers.adapters.slots import AdapterSlots
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.loading.weights import RandomWeights
from spillover.workers.messages import Sampling
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.load import build_model
from spillover.workers.plans import LAST_SAMPLED, Chunk, LogitsProcessing, StepMasks, StepPlan
from spillover.workers.rank import room, warmup
from spillover.workers.rank.drafts import split_drafts
from spillover.workers.rank.metadata import StepMetadata
from spillover.workers.rank.runner import Runner
from spillover.workers.setup import Setup
from tests.models import tiny_model


def resolve(folder, gpu=0, **options):
    return Setup.resolve(ReplicaConfig(**{"model": str(folder), "device": "cpu"} | options), gpu)


def model_of(setup, kernels):
    shard = Shard(setup.spec.architecture, RandomWeights(0, setup.device), kernels, TPGroup())
    return build_model(shard, setup.context_length)


@pytest.mark.parametrize(
    ("budget", "rows", "context", "lengths"),
    [(100, 4, 2048, [1, 1, 1, 97]), (100, 4, 40, [1, 19, 40, 40]), (100, 2, 40, [40, 40]), (3, 9, 40, [1, 1, 1])],
)
def test_the_rehearsal_opens_with_the_largest_step_and_keeps_to_the_limits(tiny, budget, rows, context, lengths):
    setup = resolve(tiny, chunked_prefill_size=budget, max_running_requests=rows, context_length=context)
    largest, *others = warmup.rehearsal(setup)
    assert [len(chunk.tokens) for chunk in largest.chunks] == lengths
    assert all(chunk.sampling.top_p < 1 and chunk.sampling.logprobs for chunk in largest.chunks)
    assert all(chunk.processing.is_biased and chunk.sampling.is_penalised for chunk in largest.chunks)
    assert [len(chunk.scoring.targets) for chunk in largest.chunks] == lengths
    for plan in others:
        assert len(plan.chunks) <= rows
        assert plan.num_tokens <= budget


@pytest.mark.parametrize(("rows", "context"), [(2, 2048), (20, 2048), (300, 2048), (20, 5)])
def test_the_rehearsal_verifies_drafts_with_the_most_samples(tiny, rows, context):
    setup = resolve(tiny, max_running_requests=rows, context_length=context)
    (plan,) = (plan for plan in warmup.largest_steps(setup) if any(chunk.draft for chunk in plan.chunks))
    chunks = split_drafts(plan).chunks
    assert len(chunks) == min(setup.limits.max_samples, rows * context)
    assert all(chunk.processing and chunk.sampling.logprobs for chunk in chunks)
    assert all(chunk.row < rows and chunk.start < context for chunk in chunks)


@pytest.fixture
def card(tiny, monkeypatch):
    """A card of 1,000 pages, of which `held` are taken. As in torch, each model's largest step keeps what it took."""
    page, start = resolve(tiny).device_page_bytes, Runner.start
    card = SimpleNamespace(held=0, cached={})

    def taking_a_page_a_token(self, plan, gate):
        card.cached[self.model] = max(card.cached.get(self.model, 0), plan.num_tokens)
        return start(self, plan, gate)

    def mem_get_info(device):
        return (1000 - card.held - sum(card.cached.values())) * page, 1000 * page

    def take_one_block(size_bytes, **options):
        card.cached["one block"] = size_bytes // page

    cuda = SimpleNamespace(empty_cache=card.cached.clear, mem_get_info=mem_get_info, device=nullcontext)
    cuda.memory_reserved = lambda device: sum(card.cached.values()) * page
    monkeypatch.setattr(room, "torch", SimpleNamespace(cuda=cuda, empty=take_one_block, zeros=torch.zeros, uint8=None))
    monkeypatch.setattr(Runner, "start", taking_a_page_a_token)
    return card


@pytest.mark.parametrize("num_models", [1, 2], ids=["alone", "with a draft model"])
def test_the_pools_get_what_the_peak_leaves_of_the_fraction(tiny, card, num_models):
    drafted = (
        {"speculative_algorithm": "standalone", "speculative_draft_model_path": str(tiny)} if num_models > 1 else {}
    )
    setup = resolve(tiny, mem_fraction_static=0.75, chunked_prefill_size=40, max_running_requests=4, **drafted)
    models = [model_of(setup, TorchKernels(setup.device, setup.dtype)) for _ in range(num_models)]
    card.held = 300 + 2 * num_models  # the weights, and the rehearsal's pools
    num_pages = room.measure_room(setup, models, TPGroup())
    # One percent of the card is kept spare, and each pool has a scratch page.
    assert num_pages == (750 - 10 - 300 - 40 * num_models) // num_models - 1


def test_a_peak_beyond_the_fraction_with_the_pool_in_place_is_refused(tiny, card):
    setup = resolve(tiny, mem_fraction_static=0.75, chunked_prefill_size=40, max_running_requests=4)
    pool = torch.zeros(setup.pool_shape(0, 2))
    runner = warmup.start_runner(setup, model_of(setup, TorchKernels(setup.device, setup.dtype)), pool, TPGroup())
    card.held = 750 - 40
    room.verify_room(setup, [runner], 0, 400)
    assert card.cached == {"one block": 40}
    card.held += 3
    with pytest.raises(
        ConfigError, match=rf"passes --mem-fraction-static 0\.75 by .*below {397 * setup.kv_shape.page_size:,}"
    ):
        room.verify_room(setup, [runner], 0, 400)


class ShapesOnly(TorchKernels):
    """Stands in for the kernels whose reference reads values, as the CUDA ones do not."""

    def attention(self, q, kv, batch, spec):
        return q.new_empty(*q.shape[:2], spec.value_dim or q.shape[2])

    def group_rows(self, groups, num_groups):
        return RowGroups(groups, groups)

    def add_lora(self, out, x, rows, weights):
        assert out.shape == (len(rows.order), sum(weights.widths))

    def experts(self, gate_up, down, spec, biases):
        return lambda x, chosen, weights, updates=(): torch.empty_like(x)


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "deepseek_v2", "deepseek_v3"])
def test_issuing_a_step_reads_no_value_from_the_device(tmp_path, monkeypatch, family):
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises."""
    setup, meta, copies = resolve(tiny_model(tmp_path, family), chunked_prefill_size=16), torch.device("meta"), []
    to = torch.Tensor.to

    def to_without_waiting(tensor, *args, **kwargs):
        if args == ("cpu",) and kwargs.get("non_blocking"):
            copies.append(tensor)
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        return to(tensor, *args, **kwargs)

    pool = torch.empty(setup.pool_shape(0, 1), device=meta)
    kernels = ShapesOnly(meta, setup.dtype)
    metadata = StepMetadata(setup.limits, setup.context_length, kernels, pool, setup.cache_map, setup.kv_heads(0))
    model = model_of(setup, kernels)
    slots, ranks = AdapterSlots(model.adapters, kernels, 2), dict.fromkeys(model.adapters.layers, 4)
    slots.make_room(ranks)
    slots.enable(ranks)
    runner = Runner(model, metadata, TPGroup())
    monkeypatch.setattr(torch.Tensor, "to", to_without_waiting)
    plans = [*warmup.rehearsal(setup), StepPlan(0, [Chunk(0, 1, [LAST_SAMPLED], 0, [], None)])]
    plans.append(StepPlan(0, [replace(chunk, adapter_slot=1) for chunk in plans[0].chunks]))
    masked = Chunk(0, 2, [0], 0, [], Sampling(max_tokens=1, seed=0), LogitsProcessing(is_masked=True))
    runner.masks.put(StepMasks(0, {0: [bytes(64)]}))
    for plan in [*plans, StepPlan(0, [masked])]:
        runner.start(plan, None)
    assert len(copies) >= len(plans)


def test_ranks_share_a_card_only_by_the_tests_switch(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert resolve(tiny, device="cuda").uses_nccl
    with pytest.raises(ConfigError, match="ask for 2 GPUs, but torch sees 1"):
        resolve(tiny, device="cuda", tp_size=2)
    monkeypatch.setenv("_SPILLOVER_RANKS_SHARE_GPU", "shared memory")
    setup = resolve(tiny, gpu=1, device="cuda", tp_size=2)
    assert (setup.device, setup.uses_nccl) == (torch.device("cuda", 0), False)
