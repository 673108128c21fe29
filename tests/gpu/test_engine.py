"""The engine on CUDA, with random weights and no network."""

import json
import re
import time
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch

from spillover import SamplingParams
from spillover.hicache.memory import kv_memory, pinning
from spillover.workers.rank import rank
from spillover.workers.rank.draft_model import DraftRunner
from spillover.workers.rank.graphs.decode import DecodeGraphs
from spillover.workers.rank.graphs.piecewise import PiecewiseGraphs
from tests.engines import PAGE, always_draft, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, tiers
from tests.gpu.cards import make_room_for_ranks
from tests.models import FAMILIES
from tests.workers.models.vision.cases import record_calls
from tests.workers.quantization.kv_scaled import add_kv_scales

TOKENS = prompt("families", 5 * PAGE + 7)
BATCH = [prompt(length, length) for length in (1, 19, 70)]
GROUPED = ["gemma3_text", "qwen3_next"]  # with windows, and with a state
STEERED = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}, "min_p": 0.05}
SAMPLINGS = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.7}, STEERED, {"prompt_logprobs": 2}]
LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def replayed(monkeypatch):
    """The size of each batch that rank 0 has run as a graph."""
    sizes, run = [], DecodeGraphs.run

    def counting(self, plan):
        sizes.append(len(plan.chunks))
        return run(self, plan)

    monkeypatch.setattr(DecodeGraphs, "run", counting)
    return sizes


@pytest.fixture
def cheap_drafts(monkeypatch):
    always_draft(monkeypatch)


@pytest.fixture
def late_copies(device, monkeypatch):
    """Holds a copy's stream for some 5 ms before each launch, so that a step that does not wait reads stale pages."""
    select = rank.select_kernels

    def delayed(copy):
        def launch(*args):
            hold_stream(device, 5)
            copy(*args)

        return launch

    def select_with_delays(*args):
        kernels = select(*args)
        for name in ("load_pages", "offload_pages", "clone_pages"):
            setattr(kernels, name, delayed(getattr(kernels, name)))
        return kernels

    monkeypatch.setattr(rank, "select_kernels", select_with_delays)


def hold_stream(device, milliseconds):
    torch.cuda._sleep(milliseconds * 2_000_000) if device == "cuda" else time.sleep(milliseconds / 1000)


def shrinking_batch(engine):
    """Sampled in every way, and of every size from 11 down, so that most steps are padded."""
    params = [
        SamplingParams(max_tokens=4 + 2 * index, seed=index, logprobs=2, ignore_eos=True, **SAMPLINGS[index % 6])
        for index in range(11)
    ]
    return engine.generate_batch([prompt(index, 1 + 2 * index) for index in range(11)], params)


def assert_alike(completions, others):
    for one, other in zip(completions, others, strict=True):
        assert one.token_ids == other.token_ids
        chosen = [each.chosen for each in other.logprobs]
        assert [each.chosen for each in one.logprobs] == pytest.approx(chosen, abs=1e-3)


def assert_serves(engine, reference):
    assert_every_tier_is_same(engine, reference, TOKENS, 12)
    for tokens, completion in zip(BATCH, engine.generate_batch(BATCH, greedy(12)), strict=True):
        reference.assert_same(tokens, completion)
    assert engine.embed([TOKENS])[0].vector == pytest.approx(reference.embedding(TOKENS), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_chunked_batched_and_from_every_tier(start, tiny_of, tmp_path, family):
    folder, reference = tiny_of(family)
    with start(folder, tmp_path, chunked_prefill_size=29) as engine:
        assert_serves(engine, reference)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_short_and_long_prompts_match_from_every_tier(start, tiny_of, tmp_path, backend):
    folder, reference = tiny_of("llama")
    with start(folder, tmp_path, attention_backend=backend) as engine:
        for length in (1, PAGE, 20 * PAGE + 3):
            assert_every_tier_is_same(engine, reference, prompt(length, length), 1, cache_salt=str(length))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "glm_moe_dsa", *GROUPED])
def test_graphs_and_a_second_plan_in_flight_change_no_answer(start, tiny_of, replayed, family):
    room = {"max_total_tokens": 1024 * PAGE} if family in GROUPED else {}  # Each request has a window or a state.
    folder, start = tiny_of(family)[0], partial(start, speculative_algorithm="none", **room)
    with start(folder, disable_cuda_graph=True, disable_overlap_schedule=True) as plain:
        expected = shrinking_batch(plain)
        assert not replayed
        # The first engine stays open, so these capture beside its threads.
        for options in ({"disable_cuda_graph": True}, {"disable_overlap_schedule": True}, {}):
            with start(folder, **options) as engine:
                assert_alike(shrinking_batch(engine), expected)
    assert {1, 3, 5} <= set(replayed)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_prefills_among_decodes_run_in_pieces_and_match_transformers(device, start, tiny_of, monkeypatch, family):
    """Their sizes lie on both sides of several buckets, and of the last."""
    (folder, reference), runs = tiny_of(family), record_calls(monkeypatch, PiecewiseGraphs, "run")
    lengths = (2, 15, 17, 31, 64, 65, 300, 1023, 1025)
    with start(folder, max_total_tokens=100 * PAGE) as engine:
        beside = engine.stream(BATCH[0], greedy(400))
        next(beside)
        for length in lengths:
            ask(engine, reference, prompt(length, length), 1, cache_salt=str(length))
        beside.close()
    longest = {max(len(chunk.tokens) for chunk in plan.chunks) for _, plan, _ in runs}
    assert longest & {*lengths} == {length for length in lengths if length <= (1024 if device == "cuda" else 32)}


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_speculation_changes_no_answer(start, tiny_of, family, drafter):
    """The bias makes the model repeat itself. A step then has more samples than the page table has rows."""
    folder, repeating = tiny_of(family)[0], {"logit_bias": dict.fromkeys([7, 8, 9], 20), "logprobs": 2}
    options = {"speculative_draft_model_path": str(tiny_of("qwen2")[0])} if drafter == "model" else {}
    kinds = [{"temperature": 0}, {"temperature": 5, "top_p": 0.9}, {"temperature": 5, "frequency_penalty": 0.1}]
    params = [SamplingParams(max_tokens=40, seed=0, **repeating, **kind) for kind in kinds]
    with (
        start(folder, speculative_algorithm="none") as plain,
        start(folder, max_running_requests=3, **options) as engine,
    ):
        assert_alike(engine.generate_batch(BATCH, params), plain.generate_batch(BATCH, params))
        assert assert_clean(engine).num_drafted_tokens


@pytest.mark.usefixtures("cheap_drafts")
def test_a_model_accepts_its_own_drafts_although_the_device_lags_behind_their_steps(
    device, start, tiny_of, monkeypatch
):
    """A step that overwrote a buffer which an earlier one had yet to read would spoil only the drafts."""
    (folder, reference), draft, plans_by_step = tiny_of("llama"), DraftRunner.start, Counter()

    def lagging(self, plan):
        plans_by_step[plan.id] += 1
        hold_stream(device, 30)
        return draft(self, plan)

    monkeypatch.setattr(DraftRunner, "start", lagging)
    with start(folder, speculative_draft_model_path=str(folder)) as engine:
        for tokens, completion in zip(BATCH, engine.generate_batch(BATCH, greedy(80)), strict=True):
            reference.assert_same(tokens, completion)
        status = assert_clean(engine)
    assert max(plans_by_step.values()) > 3
    assert status.num_accepted_tokens == status.num_drafted_tokens


def test_copies_cross_the_pieces_in_which_the_host_pool_is_pinned(device, start, tiny_of, tmp_path, monkeypatch):
    (folder, reference), unpins = tiny_of("llama"), record_calls(monkeypatch, kv_memory, "unpin")
    monkeypatch.setattr(pinning, "_PIECE_BYTES", 1)  # A piece then holds at most 64 objects.
    with start(folder, tmp_path, max_total_tokens=100 * PAGE) as engine:
        assert_every_tier_is_same(engine, reference, prompt("pieces", 90 * PAGE + 3), 1)
    if device == "cuda" and pinning._uses_host_addresses(torch.device("cuda", 0)):
        assert len(unpins[0][0]) >= 4


def test_torch_compile_changes_no_answer(device, start, tiny_of):
    folder, _ = tiny_of("deepseek_v3")
    options = {"attention_backend": "triton" if device == "cuda" else "torch"}
    with start(folder, **options) as eager, start(folder, enable_torch_compile=True, **options) as compiled:
        assert_alike(shrinking_batch(compiled), shrinking_batch(eager))


@pytest.mark.usefixtures("late_copies")
@pytest.mark.parametrize("one_plan", [False, True])
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_late_copies_under_constant_eviction_change_no_answer(start, tiny_of, tmp_path, policy, one_plan):
    folder, reference = tiny_of("llama")
    prompts = [prompt(index % 6, 6 * PAGE) + prompt(index, 1 + index) for index in range(24)]
    options = {"hicache_write_policy": policy, "disable_overlap_schedule": one_plan, "chunked_prefill_size": 50}
    with start(folder, tmp_path, hicache_ratio=1, **options) as engine:
        for _ in range(2):
            for tokens, completion in zip(prompts, engine.generate_batch(prompts, greedy(24)), strict=True):
                reference.assert_same(tokens, completion)
        assert assert_clean(engine).cache.counters.transfers["load"].size_bytes


@pytest.mark.usefixtures("late_copies")
@pytest.mark.parametrize("family", ["llama", *GROUPED])
def test_a_one_token_step_waits_for_its_load(start, tiny_of, family):
    """It has a whole graph's shape. Other prompts overwrite the pool first, or stale pages would still be right."""
    folder, reference = tiny_of(family)
    tokens = TOKENS[: 2 * PAGE + 1]
    with start(folder, max_total_tokens=4 * PAGE, hicache_ratio=8) as engine:
        assert ask(engine, reference, tokens) == {}
        assert ask(engine, reference, prompt("other", 4 * PAGE - 6)) == {}
        engine.flush_cache("device")
        assert ask(engine, reference, tokens) == {"host": 2 * PAGE}


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *product(["llama", "deepseek_v3", "gemma3_text"], ["graphs", "eager", "a draft model"]),
        *product(["qwen3_next"], ["graphs", "eager"]),
    ],
)
@pytest.mark.usefixtures("cheap_drafts")
def test_nothing_waits_for_the_device_while_serving(device, start, tiny_of, family, mode):
    """A wait raises on the rank's thread, which stops the replica. A step's or a copy's event may be awaited."""
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda _: None
    folder = tiny_of(family)[0]
    draft = str(folder) if mode == "a draft model" else None
    with start(folder, disable_cuda_graph=mode == "eager", speculative_draft_model_path=draft) as engine:
        set_mode("error")
        try:
            shrinking_batch(engine)
            engine.embed([TOKENS])
            engine.flush_cache("device")
            assert engine.generate(TOKENS, greedy()).cached.host
        finally:
            set_mode("default")


def test_a_grammars_masks_reach_the_steps_in_flight(start, tiny_of):
    pattern = "[a-f]{6}-[0-9]{6}"
    params = [SamplingParams(max_tokens=20, seed=seed, regex=pattern) for seed in range(len(BATCH))]
    with start(tiny_of("llama")[0], skip_tokenizer_init=False) as engine:
        texts = [completion.text for completion in engine.generate_batch(BATCH, params)]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_two_ranks_match_transformers_with_nccl_in_their_graphs(
    device, start, tiny_of, tmp_path, monkeypatch, replayed, family
):
    folder, reference = tiny_of(family)
    make_room_for_ranks(monkeypatch, 2, "nccl")
    with start(folder, tmp_path, tp_size=2, chunked_prefill_size=29) as engine:
        assert_serves(engine, reference)
    assert bool(replayed) == (device == "cuda")


@pytest.mark.parametrize("is_scaled", [False, True], ids=["plain", "scaled"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache_agrees_with_the_reference_kernels(start, tiny_of, tmp_path, family, is_scaled):
    """A rounding error can move a cached value by a whole FP8 step, so only the first token is compared, loosely."""
    folder, chosen = add_kv_scales(tiny_of(family)[0], tmp_path / "model") if is_scaled else tiny_of(family)[0], []
    for backend in ("auto", "torch"):
        with start(folder, kv_cache_dtype="fp8_e4m3", attention_backend=backend) as engine:
            chosen.append([each.logprobs[0].chosen for each in engine.generate_batch(BATCH, greedy())])
    assert chosen[0] == pytest.approx(chosen[1], abs=0.1)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3"])
def test_bfloat16_answers_are_the_same_from_every_tier_at_llama_3s_layer_shape(device, start, tmp_path, kv_cache_dtype):
    small = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 256, "num_hidden_layers": 1}
    config, length = (LLAMA_3_8B | {"num_hidden_layers": 4}, 4096) if device == "cuda" else (LLAMA_3_8B | small, 128)
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"load_format": "dummy", "page_size": 64, "max_total_tokens": 16384, "kv_cache_dtype": kv_cache_dtype}
    tokens, replies = prompt("long", length + 1, config["vocab_size"]), []
    with start(tmp_path, tmp_path / "store", **options) as engine:
        engine.generate(tokens, greedy(1))
        for flush, tier in [(None, "device"), ("device", "host"), ("all", "storage")]:
            if flush:
                engine.flush_cache(flush)
            replies.append(engine.generate(tokens, greedy(16)))
            assert tiers(replies[-1]) == {tier: length}
    # The three ran steps of the same shapes, so even 16-bit results must be equal.
    assert replies[0].logprobs == replies[1].logprobs == replies[2].logprobs
