"""A tiny random model of each family, saved and loaded as a real checkpoint, against transformers in float32."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from spillover.errors import ConfigError
from spillover.workers.models.load import read_spec
from spillover.workers.rank.check.kernels import CheckedKernels
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import PAGE, ask, assert_clean, assert_every_tier_is_same, greedy, prompt, start
from tests.hicache.families import cases
from tests.kernels.cuda.interpreter import patch_once_a_launch
from tests.models import FAMILIES, YARN, Reference, tiny_model
from tests.workers.models.families.test_chatglm import TINY, save_as_chatglm

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

TOKENS = prompt("families", 5 * PAGE + 7)
BATCH = [prompt(length, length) for length in (1, 19, 70)]
TESTED_FURTHER = {each.model_type for each in cases.FAMILIES.values() if not each.config}  # in tests/hicache/families


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp(request.param), request.param, max_shard_size="300KB")
    return folder, Reference(folder)


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("model", [family for family in FAMILIES if family not in TESTED_FURTHER], indirect=True)
def test_a_family_matches_chunked_batched_and_from_every_tier(model, tmp_path, tp_size):
    folder, reference = model
    with start(folder, tmp_path, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert_every_tier_is_same(engine, reference, TOKENS, 12)
        for tokens, completion in zip(BATCH, engine.generate_batch(BATCH, greedy(12)), strict=True):
            reference.assert_same(tokens, completion)


def test_the_weights_estimate_is_close(model):
    folder, reference = model
    assert read_spec(folder).architecture.num_parameters == pytest.approx(reference.model.num_parameters(), rel=0.03)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 16, "attention_bias": True}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v2", {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}),
        ("qwen3_moe", {"decoder_sparse_step": 3, "norm_topk_prob": False, "attention_bias": True}),
        ("mixtral", {"sliding_window": 9}),
        ("glm", {"partial_rotary_factor": 1.0, "rope_parameters": YARN}),
        ("glm4", {"partial_rotary_factor": 0.25, "attention_bias": True}),
        ("dbrx", {"ffn_config": FAMILIES["dbrx"]["ffn_config"] | {"moe_normalize_expert_weights": None}}),
        ("gemma2", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.2, "beta_fast": 4.0, "truncate": False}}),
    ],
)
def test_a_familys_other_settings_match(tmp_path, family, config):
    folder = tiny_model(tmp_path, family, **config)
    with start(folder) as engine:
        assert ask(engine, Reference(folder), TOKENS) == {}


def test_an_mla_page_is_stored_once_and_held_once_at_any_tp_size(tmp_path):
    folder = tiny_model(tmp_path / "model", "deepseek_v3")
    reference, stored, hosts = Reference(folder), [], []
    for tp_size in (1, 2):
        store = tmp_path / str(tp_size)
        with start(folder, store, tp_size=tp_size) as engine:
            assert ask(engine, reference, TOKENS) == {}
            assert_clean(engine)
            assert engine.info.bytes_per_token == 3 * (32 + 16) * 4  # layers x (latent + RoPE part) x float32
            hosts.append(engine.info.host_bytes)
            pools = [host_pools(pid) for pid in engine.info.pids]
        stored.append({path.name: path.stat().st_size for path in store.rglob("*.kv") if "selftest" not in path.name})
    assert len(stored[0]) == 5
    assert stored[0] == stored[1]
    assert hosts[0] == hosts[1]
    assert len(pools[1]) == 1
    assert pools[1] <= pools[0]
    with start(folder, store) as engine:
        assert ask(engine, reference, TOKENS) == {"storage": 5 * PAGE}


def host_pools(pid):
    """The inodes of those that a process maps."""
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "spillover-host-pool" in line}


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_rank_holds_only_its_slice_of_the_checkpoint(tmp_path, monkeypatch, family):
    sizes = []

    def counting(prepare):
        def counted(kernels, *weights):
            sizes.extend(each.numel() for each in weights if isinstance(each, torch.Tensor))
            return prepare(kernels, *weights)

        return counted

    for name in ("linear", "embedding", "head_map", "experts"):
        monkeypatch.setattr(CheckedKernels, name, counting(getattr(CheckedKernels, name)))
    folder = tiny_model(tmp_path, family, max_shard_size="300KB", num_key_value_heads=6)
    start(folder, tp_size=2).close()
    assert 0.5 < sum(sizes) / read_spec(folder).architecture.num_parameters < 0.56


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache_is_close_takes_a_quarter_of_the_space_and_has_its_own_names(tmp_path, family):
    folder = tiny_model(tmp_path / "model", family, initializer_range=0.08)
    tokens, params = TOKENS[: 5 * PAGE + 1], greedy(1)
    with start(folder, tmp_path) as wide:
        exact = wide.generate(tokens, params)
    with start(folder, tmp_path, kv_cache_dtype="fp8_e4m3") as engine:
        replies = []
        for flush in ("all", "device", "all"):
            engine.flush_cache(flush)
            replies.append(engine.generate(tokens, params))
    cold, host, storage = replies
    assert 4 * engine.info.bytes_per_token == wide.info.bytes_per_token
    assert (cold.cached.total, host.cached.host, storage.cached.storage) == (0, 5 * PAGE, 5 * PAGE)
    assert host.logprobs == storage.logprobs
    assert 0 < abs(host.logprobs[0].chosen - exact.logprobs[0].chosen) < 0.15


@pytest.fixture(scope="module")
def interpreter():
    """A child process, because TRITON_INTERPRET takes effect, for good, when Triton is imported."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            child.submit(patch_once_a_launch).result()  # the first call starts the process
        yield child


def cold_and_from_the_host(folder, tokens):
    results = []
    with start(folder, attention_backend="triton", skip_tokenizer_init=True) as engine:
        for _ in range(2):
            reply = engine.generate(tokens, greedy(3))
            results.append([reply.cached.host, reply.token_ids, [each.chosen for each in reply.logprobs]])
            engine.flush_cache("device")
    return results


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3", "glm_moe_dsa", "glm", "glm4", "dbrx"])
def test_the_engine_runs_through_the_triton_kernels_in_the_interpreter(interpreter, tmp_path, family):
    folder, tokens = tiny_model(tmp_path, family, num_hidden_layers=2), TOKENS[: PAGE + 9]
    results = interpreter.submit(cold_and_from_the_host, folder, tokens).result()
    expected, logprobs = Reference(folder).greedy(tokens, 3)
    assert results == [[hits, expected, pytest.approx(logprobs, abs=1e-3)] for hits in (0, len(tokens) - 1)]


def test_unequal_heads_and_shared_kv_run_through_the_triton_kernels_in_the_interpreter(interpreter, tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    folder, tokens = tiny_model(tmp_path, "gemma4_text", enable_moe_block=False, **layers), TOKENS[: PAGE + 9]
    results = interpreter.submit(cold_and_from_the_host, folder, tokens).result()
    expected, logprobs = Reference(folder).greedy(tokens, 3)
    assert results == [[hits, expected, pytest.approx(logprobs, abs=1e-3)] for hits in (0, PAGE)]


def mixed_batch(folder, paths, tokens):
    with start(folder, attention_backend="triton", skip_tokenizer_init=True, lora_paths=paths) as engine:
        return engine.generate_batch([tokens] * (1 + len(paths)), greedy(3), lora_path=[None, *paths])


def test_adapters_run_through_the_triton_kernels_in_the_interpreter(interpreter, tmp_path):
    folder, tokens = tiny_model(tmp_path / "model", num_hidden_layers=1), TOKENS[:7]
    paths = {f"rank-{rank}": tiny_adapter(tmp_path / str(rank), folder, rank, r=rank) for rank in (3, 20)}
    references = [Reference(folder), *(AdapterReference(folder, path) for path in paths.values())]
    completions = interpreter.submit(mixed_batch, folder, paths, tokens).result()
    for reference, completion in zip(references, completions, strict=True):
        reference.assert_same(tokens, completion)


def test_chatglm_runs_through_the_triton_kernels_in_the_interpreter(interpreter, tmp_path):
    glm, tokens = tiny_model(tmp_path / "glm", "glm", num_hidden_layers=1), TOKENS[: PAGE + 1]
    reference = Reference(glm)
    folder = save_as_chatglm(tmp_path / "chatglm", glm, reference.model, TINY | {"num_layers": 1, "rope_ratio": 1})
    results = interpreter.submit(cold_and_from_the_host, folder, tokens).result()
    expected, logprobs = reference.greedy(tokens, 3)
    assert results == [[hits, expected, pytest.approx(logprobs, abs=1e-3)] for hits in (0, PAGE)]


def spec_of(folder, **config):
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]} | config))
    return read_spec(folder)


@pytest.mark.parametrize(
    ("max_positions", "scaling", "context_length"),
    [
        (4096, {"type": "linear", "factor": 4}, 16384),
        (32768, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (163840, {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}, 163840),
        (
            131072,
            {
                "type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
            131072,
        ),
    ],
)
def test_rope_scaling_reads_alike_in_every_spelling(tmp_path, max_positions, scaling, context_length):
    renamed = {"rope_type" if key == "type" else key: value for key, value in scaling.items()}
    spellings = [
        {"rope_theta": 500000, "rope_scaling": scaling},
        {"rope_theta": 500000.0, "rope_scaling": renamed},
        {"rope_parameters": renamed | {"rope_theta": 500000.0}},
    ]
    first, *others = (spec_of(tmp_path, max_position_embeddings=max_positions, **each) for each in spellings)
    assert others == [first, first]
    assert (first.architecture.rope["type"], first.architecture.rope["theta"]) == (scaling["type"], 500000)
    assert (first.context_length, first.dtype) == (context_length, torch.float32)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM, which is not supported; .*Gemma2ForCausalLM"),
        ({"architectures": None, "model_type": "mamba"}, "of type 'mamba', which is not supported"),
        ({"architectures": ["DeepseekV2ForCausalLM"], "moe_layer_freq": 2}, "moe_layer_freq 2 is not supported"),
        ({"architectures": ["DeepseekV3ForCausalLM"], "scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "not a valid llama config"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, **config)
