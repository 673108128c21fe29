"""Adapters through `Engine`, against peft."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch

from spillover.errors import NonFiniteError
from spillover.workers.rank.graphs.decode import DecodeGraphs
from tests.adapters import AdapterReference, apply_adapter, rewrite_adapter, tiny_adapter
from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.vision_models import VisionReference, tiny_vision_model
from tests.workers.models.vision import cases as vision

pytestmark = pytest.mark.slow

KINDS = {
    "all": {},
    "attention": {"target_modules": ["q_proj", "v_proj"], "r": 20, "use_rslora": True, "lora_alpha": 3},
    "patterns": {
        "layers_to_transform": [0, 2],
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "rank_pattern": {r"layers\.2\..*_proj": 1, "up_proj": 17, "proj": 9},
        "alpha_pattern": {"^model.layers.0.mlp.down_proj": 20, "[ko]_proj": 3.5},
    },
    "embeddings": {"target_modules": ["embed_tokens", "lm_head"], "r": 5},
}


@pytest.fixture(scope="module")
def paths(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: tiny_adapter(folder / name, tiny, seed, **KINDS[name]) for seed, name in enumerate(KINDS)}


@pytest.fixture(scope="module")
def references(tiny, tiny_reference, paths):
    return {None: tiny_reference} | {name: AdapterReference(tiny, path) for name, path in paths.items()}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def engine(tiny, store, paths):
    with start(tiny, store, lora_paths=paths, chunked_prefill_size=29) as engine:
        yield engine


def assert_mixed_batch_is_same(engine, references, copies=1, **fields):
    """Each adapter gets the same prompts, so that a page from another would show. The batch shrinks as it goes."""
    prompts = [prompt(copy, 2 * PAGE + 5 - 30 * copy) for copy in range(copies) for _ in references]
    names = [*references] * copies
    params = [greedy(9 + index) for index in range(len(names))]
    completions = engine.generate_batch(prompts, params, lora_path=names, **fields)
    for tokens, name, completion in zip(prompts, names, completions, strict=True):
        references[name].assert_same(tokens, completion)
    assert len({each.logprobs[0].chosen for each in completions}) == len(names)
    assert_clean(engine)


def test_adapters_and_the_base_model_share_chunked_and_replayed_steps(engine, references, monkeypatch):
    replayed, run = set(), DecodeGraphs.run

    def watched(graphs, plan):
        replayed.add(len({chunk.adapter_slot for chunk in plan.chunks}))
        return run(graphs, plan)

    monkeypatch.setattr(DecodeGraphs, "run", watched)
    assert_mixed_batch_is_same(engine, references, copies=2)
    assert min(replayed) == 1
    assert max(replayed) >= 4


def test_an_adapter_hits_from_every_tier(engine, references):
    assert_every_tier_is_same(engine, references["all"], prompt("tiers", 3 * PAGE + 5), lora_path="all")


def test_prompts_are_scored_and_embedded_by_their_own_adapters(engine, references):
    tokens, names = prompt("scored", 20), ["embeddings", None, "all"]
    completions = engine.generate_batch([tokens] * 3, replace(greedy(1), prompt_logprobs=0), lora_path=names)
    for name, completion in zip(names, completions, strict=True):
        with torch.inference_mode():
            logprobs = references[name].model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        expected = logprobs[range(19), tokens[1:]].tolist()
        assert [entry.chosen for entry in completion.prompt_logprobs if entry] == pytest.approx(expected, abs=1e-3)
    vector = engine.embed([tokens], lora_path="all")[0].vector
    assert vector == pytest.approx(references["all"].embedding(tokens), abs=1e-3)


def test_pages_follow_the_weights_and_not_the_name(engine, references, paths, tmp_path):
    tokens, folder = prompt("renamed", 2 * PAGE + 1), shutil.copytree(paths["all"], tmp_path / "mine")
    engine.load_lora_adapter("mine", folder)
    assert ask(engine, references["all"], tokens, lora_path="all") == {}
    assert ask(engine, references["all"], tokens, lora_path="mine") == {"device": 2 * PAGE}
    engine.unload_lora_adapter("mine")
    shutil.copytree(paths["patterns"], folder, dirs_exist_ok=True)
    engine.load_lora_adapter("mine", folder)
    assert ask(engine, references["patterns"], tokens, lora_path="mine") == {}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_adapter_may_be_stored_in_16_bits(engine, tiny, paths, tmp_path, dtype):
    narrow = rewrite_adapter(paths["embeddings"], tmp_path / "narrow", lambda name, tensor: {name: tensor.to(dtype)})
    engine.load_lora_adapter(str(dtype), narrow)
    # peft would also load the rounded copies of the embeddings, over the model's own.
    folder = rewrite_adapter(narrow, tmp_path / "bare", lambda name, tensor: {name: tensor} if ".lora_" in name else {})
    ask(engine, AdapterReference(tiny, folder), prompt("narrow", 9), lora_path=str(dtype))


def test_a_model_stored_in_bfloat16_computes_its_adapters_beside_its_own_products(tiny, paths, tmp_path):
    """A CPU keeps such weights narrow, and has a kernel of its own for their small batches."""
    model = shutil.copytree(tiny, tmp_path / "model")
    Reference(tiny).model.bfloat16().save_pretrained(model)
    names = ["all", "attention", "patterns"]
    references = {None: Reference(model)} | {name: AdapterReference(model, paths[name]) for name in names}
    with start(model, lora_paths={name: paths[name] for name in names}) as engine:
        assert_mixed_batch_is_same(engine, references, copies=2)


def test_an_adapter_that_overflows_fails_only_its_own_request(engine, references, paths, tmp_path):
    folder = rewrite_adapter(paths["all"], tmp_path / "huge", lambda name, tensor: {name: tensor * 1e30})
    engine.load_lora_adapter("huge", folder)
    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(assert_mixed_batch_is_same, engine, references)
        with pytest.raises(NonFiniteError):
            engine.generate(prompt("beside", 7), greedy(), lora_path="huge")
        beside.result()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_more_adapters_than_slots_take_turns(tiny, paths, references, backend):
    with start(tiny, max_loras_per_batch=2, attention_backend=backend) as engine:
        ask(engine, references[None], prompt("before any", 5))
        for name, path in paths.items():
            engine.load_lora_adapter(name, path)
            ask(engine, references[name], prompt("as the slots grow", 5), lora_path=name)
        assert_mixed_batch_is_same(engine, references)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("tp_size", [2, 4], ids=["two ranks", "more ranks than KV heads"])
def test_any_tp_size_gives_the_same_answers_and_shares_stored_pages(engine, tiny, store, paths, references, tp_size):
    tokens = prompt(f"stored for {tp_size}", 2 * PAGE + 1)
    ask(engine, references["all"], tokens, lora_path="all")
    engine.flush_cache()
    with start(tiny, store, lora_paths=paths, tp_size=tp_size) as parallel:
        assert ask(parallel, references["all"], tokens, lora_path="all") == {"storage": 2 * PAGE}
        assert_mixed_batch_is_same(parallel, references, cache_salt=str(tp_size))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("family", "tp_size", "other"),
    [
        ("deepseek_v3", 2, {"target_modules": ["kv_b_proj"], "target_parameters": ["experts.down_proj"], "r": 3}),
        ("deepseek_v2", 1, {"target_modules": ["q_proj"], "target_parameters": ["gate.weight"]}),
        ("mixtral", 1, {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
        ("glm4", 2, {"target_modules": ["gate_up_proj", "k_proj"]}),
        ("dbrx", 2, {"target_modules": ["Wqkv"], "rank_pattern": {"blocks.1.norm_attn_norm.attn.Wqkv": 2}}),
        ("gemma2", 1, {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3", 1, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_layer_takes_adapters(model_of, tmp_path, family, tp_size, other):
    model = model_of(family)
    paths = {"all": tiny_adapter(tmp_path / "all", model), "other": tiny_adapter(tmp_path / "other", model, 1, **other)}
    references = {None: Reference(model)} | {name: AdapterReference(model, path) for name, path in paths.items()}
    with start(model, lora_paths=paths, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert_mixed_batch_is_same(engine, references)


def as_separate_experts(name, tensor):
    """As peft saved Mixtral's adapters under transformers 4, when each expert was three linear layers."""
    prefix, found, rest = name.replace(".mlp.", ".block_sparse_moe.").partition(".experts.")
    if not found:
        return {prefix: tensor}
    side, matrices = rest.removeprefix("base_layer."), ["w1", "w3"] if "base_layer" in rest else ["w2"]
    return {
        f"{prefix}.experts.{expert}.{matrix}.{side}": (
            tensor.chunk(4)[expert] if "_A" in side else tensor[:, expert::4].chunk(len(matrices))[index]
        )
        for expert in range(4)
        for index, matrix in enumerate(matrices)
    }


def with_roles_exchanged(name, tensor):
    """As peft lays out experts that it takes to be transposed: A spans the outputs, and B the inputs."""
    if ".experts." not in name:
        return {name: tensor}
    if "lora_A" in name:
        return {name.replace("lora_A", "lora_B"): tensor.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)}
    return {name.replace("lora_B", "lora_A"): tensor.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)}


def test_experts_may_be_saved_as_older_releases_and_models_with_no_head_save_them(model_of, tmp_path):
    model = model_of("mixtral")
    fused = tiny_adapter(tmp_path / "fused", model)
    patterns = {"rank_pattern": {"w[13]": 8}, "alpha_pattern": {"w[13]": 16}, "target_parameters": None}
    patterns["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "w1", "w2", "w3"]
    paths = {
        "separate": rewrite_adapter(fused, tmp_path / "separate", as_separate_experts, peft_version=None, **patterns),
        "exchanged": rewrite_adapter(fused, tmp_path / "exchanged", with_roles_exchanged, peft_version=None),
        "no head": rewrite_adapter(fused, tmp_path / "bare", lambda name, each: {name.replace("model.l", "l"): each}),
    }
    reference = AdapterReference(model, fused)
    with start(model, lora_paths=paths) as engine:
        for name in paths:
            ask(engine, reference, prompt("older", 9), lora_path=name)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("family", "tp_size", "tower_layers"),
    [("qwen2_5_vl", 2, ["qkv", "proj", "up_proj", "merger.mlp.2"]), ("smolvlm", 1, ["fc1", "out_proj", "proj"])],
)
def test_adapters_reach_a_vision_tower(tmp_path, family, tp_size, tower_layers):
    model = tiny_vision_model(tmp_path / "model", family)
    paths = {
        "all": tiny_adapter(tmp_path / "all", model),
        "tower": tiny_adapter(tmp_path / "tower", model, 1, target_modules=tower_layers),
    }
    references = {name: VisionReference(model) for name in (None, *paths)}
    for name, path in paths.items():
        apply_adapter(references[name].model, path)
    with start(model, lora_paths=paths, tp_size=tp_size, chunked_prefill_size=29, max_total_tokens=2048) as engine:
        completions = engine.chat_batch([vision.BATCH[-1]] * 3, greedy(), lora_path=[*references])
    for reference, completion in zip(references.values(), completions, strict=True):
        reference.assert_same(vision.BATCH[-1], completion)
    assert len({each.logprobs[0].chosen for each in completions}) == 3
