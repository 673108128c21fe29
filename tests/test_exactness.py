"""One seed, one answer, to the bit: on the `cpu` backend nothing but the request decides what it gets.

Each model runs in two engines. The plain one computes a request alone, in one chunk, on one thread, with no cache, no
drafts and no recordings. The busy one does everything that the plain one does not.
"""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover import Engine, SamplingParams
from spillover.kernels.cpu.runtime import recording
from tests.adapters import merged_adapter
from tests.engines import PAGE, always_draft, assert_clean, prompt, start, tiers
from tests.exactness import PLAIN, SAMPLINGS, answer, through_the_tiers
from tests.forked_ranks import ForkedRank, start_fork_server
from tests.models import Reference, tiny_model
from tests.pictures import picture
from tests.test_embeddings import POOLINGS, pooled_folder
from tests.vision_models import PLACEHOLDER_ID, VISION_FAMILIES, tiny_vision_model
from tests.workers.models.vision.cases import record_calls

pytestmark = pytest.mark.slow

BUSY = {"chunked_prefill_size": 23, "max_total_tokens": 16 * PAGE, "hicache_ratio": 4}


@dataclass(frozen=True)
class Case:
    family: str
    tp_size: int = 1
    is_bfloat16: bool = False  # the checkpoint
    has_adapter: bool = False

    def __str__(self):
        return f"{self.family}-tp{self.tp_size}" + "-bfloat16" * self.is_bfloat16 + "-adapter" * self.has_adapter


CASES = [
    Case("llama"),
    Case("qwen3", is_bfloat16=True, has_adapter=True),
    Case("gemma2"),
    Case("qwen3_moe", is_bfloat16=True),
    Case("deepseek_v3", has_adapter=True),
    Case("glm_moe_dsa"),
    Case("dbrx"),
    Case("qwen3_vl"),
    Case("idefics3", is_bfloat16=True),
    Case("gemma2", tp_size=2),
    Case("llama", tp_size=3, has_adapter=True),
    Case("deepseek_v2", tp_size=3, is_bfloat16=True),
    Case("qwen2_5_vl", tp_size=3),
]


@dataclass(frozen=True)
class Request:
    tokens: list[int]
    params: SamplingParams
    images: list[bytes]
    adapter: str | None


@dataclass(frozen=True)
class Engines:
    case: Case
    plain: Engine
    busy: Engine

    def request(self, name, length, index=0, max_tokens=12, **fields):
        """`index` decides its sampling, and whether it has an image or the adapter."""
        tokens, images = prompt((name, index), length), []
        if self.case.family in VISION_FAMILIES and index in (0, 11):
            tokens[length // 2], images = PLACEHOLDER_ID, [picture(45, 28, seed=length)]
        fields = SAMPLINGS[index % len(SAMPLINGS)] | fields
        fields["logit_bias"] = fields.get("logit_bias", {}) | {PLACEHOLDER_ID: -100}
        params = SamplingParams(max_tokens=max_tokens, seed=index, logprobs=1 + index % 3, ignore_eos=True, **fields)
        return Request(tokens, params, images, "tuned" if self.case.has_adapter and index % 3 != 1 else None)

    def assert_same(self, *requests):
        """Runs them together in the busy engine, and returns what it gave."""
        found = generate(self.busy, requests)
        for request, completion in zip(requests, found, strict=True):
            assert answer(completion) == answer(generate(self.plain, [request])[0])
        return found


def generate(engine, requests):
    tokens, params, images, adapters = zip(*(vars(each).values() for each in requests), strict=True)
    return engine.generate_batch(list(tokens), list(params), images=list(images), lora_path=list(adapters))


def embed(engine, requests):
    tokens, _, images, adapters = zip(*(vars(each).values() for each in requests), strict=True)
    return engine.embed(list(tokens), images=list(images), lora_path=list(adapters))


@pytest.fixture(scope="module", autouse=True)
def cheap_drafts():
    with pytest.MonkeyPatch.context() as patch:
        always_draft(patch)
        yield


@pytest.fixture(scope="module", params=CASES, ids=str)
def engines(request, tmp_path_factory):
    case, folder = request.param, tmp_path_factory.mktemp("exact")
    model = (tiny_vision_model if case.family in VISION_FAMILIES else tiny_model)(folder / "model", case.family)
    options = {"tp_size": case.tp_size}
    if case.has_adapter:
        options["lora_paths"] = {"tuned": merged_adapter(folder / "adapter", Reference(model).model)}
    if case.is_bfloat16:
        weights = model / "model.safetensors"
        save_file({name: each.bfloat16() for name, each in load_file(weights).items()}, weights)
    start_fork_server()
    num_threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr("spillover.engine.spawn_rank", ForkedRank)
        patch.setenv("OMP_NUM_THREADS", "1")
        plain = stack.enter_context(start(model, **options, **PLAIN))
        patch.setenv("OMP_NUM_THREADS", "3" if case.tp_size == 1 else "1")
        yield Engines(case, plain, stack.enter_context(start(model, folder / "store", **options, **BUSY)))
    torch.set_num_threads(num_threads)


def test_cold_and_from_every_tier(engines):
    request = engines.request("tiers", 2 * PAGE + 5)
    (cold,) = engines.assert_same(request)
    assert tiers(cold) == {}
    for tier in through_the_tiers(engines.busy):
        (warm,) = generate(engines.busy, [request])
        assert (answer(warm), list(tiers(warm))) == (answer(cold), [tier])


def test_from_pages_that_decodes_and_drafts_wrote(engines, monkeypatch):
    replays = record_calls(monkeypatch, recording._Recorder, "play")
    first = engines.request("turns", 5, max_tokens=2 * PAGE)
    before, (said,) = engines.busy.status(), engines.assert_same(first)
    assert engines.busy.status().num_accepted_tokens > before.num_accepted_tokens
    assert replays or engines.case.tp_size > 1  # Steps with collectives are not recorded.
    second = replace(first, tokens=[*first.tokens, *said.token_ids, 1, 2], params=replace(first.params, max_tokens=3))
    (warm,) = engines.assert_same(second)
    assert tiers(warm)["device"] >= said.prompt_tokens + 2 * PAGE - 1


def test_in_a_mixed_batch_with_preemption(engines):
    lengths = [3 * PAGE, 1, PAGE + 1, 15, 14, 2 * PAGE - 1, 13, PAGE, 12, 15, 14, 2]  # They fill the pool, and grow.
    before = engines.busy.status()
    engines.assert_same(*(engines.request("batch", n, index, 20 - index) for index, n in enumerate(lengths)))
    assert assert_clean(engines.busy).num_preemptions > before.num_preemptions


def test_a_prompts_logprobs_are_those_with_which_it_was_generated(engines):
    first = engines.request("scored", 9, index=1, max_tokens=PAGE + 3)
    (said,) = generate(engines.busy, [first])
    scored = replace(first.params, max_tokens=1, prompt_logprobs=first.params.logprobs)
    others = [engines.request("beside", 20 + index, index, 2, prompt_logprobs=1) for index in (0, 2)]
    *_, found = engines.assert_same(*others, replace(first, tokens=first.tokens + said.token_ids, params=scored))
    assert found.prompt_logprobs[len(first.tokens) :] == said.logprobs


def test_embeddings_in_a_batch_and_from_every_tier(engines):
    requests = [engines.request("embedded", length, index) for index, length in enumerate([PAGE + 9, 1, 2 * PAGE + 1])]
    expected = [embed(engines.plain, [each])[0].vector for each in requests]
    assert [each.vector for each in embed(engines.busy, requests)] == expected
    for tier in through_the_tiers(engines.busy):
        (warm,) = embed(engines.busy, requests[-1:])
        assert (warm.vector, list(tiers(warm))) == (expected[-1], [tier])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_long_context_in_any_chunks_and_pages(tmp_path, family):
    model, tokens = tiny_model(tmp_path, family, num_hidden_layers=2), prompt("long", 1100)
    params = SamplingParams(max_tokens=5, seed=0, logprobs=1, prompt_logprobs=0, ignore_eos=True)
    answers = []
    for page_size, chunk_size in [(64, 2048), (8, 333)]:
        with start(model, page_size=page_size, chunked_prefill_size=chunk_size, max_total_tokens=2048) as engine:
            answers.append(answer(engine.generate(tokens, params)))
            warm = engine.generate(tokens, replace(params, prompt_logprobs=None))
            assert (warm.logprobs, tiers(warm)) == (answers[0][1], {"device": len(tokens) - 1})
    assert answers[0] == answers[1]


@pytest.mark.parametrize("mode", POOLINGS)
def test_a_pooling_does_not_depend_on_where_chunks_end(tiny, tmp_path, monkeypatch, mode):
    monkeypatch.setattr("spillover.workers.rank.pooling._SUMMED_AT_ONCE", 10)
    folder = pooled_folder(shutil.copytree(tiny, tmp_path / "model"), {"pooling_mode": mode})
    tokens = prompt(mode, 70)
    with start(folder, chunked_prefill_size=29) as engine:
        batches = [[prompt(length, length), tokens] for length in (1, 12, 29)]
        vectors = [engine.embed(batch)[1].vector for batch in batches]
    assert vectors[0] == vectors[1] == vectors[2]
