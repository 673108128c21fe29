"""DeepSeek V3.2 and GLM-5: their published configs, and what `test_families.py` leaves out of sparse attention."""

import json
import logging
import shutil

import pytest
import torch

from spillover import RequestError
from spillover.errors import ConfigError
from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.reference import TorchKernels
from spillover.workers.rank.graphs.step_graphs import StepGraphs
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import PAGE, ask, greedy, prompt, start
from tests.models import CHAT_TEMPLATE, DEEPSEEK, FAMILIES, SPARSE, Reference, tiny_model
from tests.workers.models.test_published import V3, config, spec_of
from tests.workers.quantization.kv_scaled import add_kv_scales

TOKENS = prompt("sparse", 3 * PAGE + 7)
INDEXER = {"index_head_dim": 128, "index_topk": 2048, "num_nextn_predict_layers": 1}
V32 = V3 | INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 64, "routed_scaling_factor": 2.5}
GLM_51 = config("GlmMoeDsa", (78, 6144, 12288, 64, 64), 154880, 202752, **INDEXER) | json.loads("""{
    "index_n_heads": 32, "indexer_rope_interleave": true, "rope_interleave": true, "head_dim": 64, "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_head_dim": 256, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
    "v_head_dim": 256, "rope_parameters": {"rope_theta": 1000000, "rope_type": "default"}, "ep_size": 1,
    "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": true,
    "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc"
}""")
GLM_53_LAYERS = (0, 1, *range(2, 78, 4))
GLM_53 = GLM_51 | json.loads("""{
    "index_topk_freq": 4, "index_skip_topk_offset": 3, "index_topk_pattern": null, "head_dim": 192,
    "index_share_for_mtp_iteration": true, "max_position_embeddings": 1048576, "moe_router_dtype": "float32",
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"}
}""")
GLM_53["indexer_types"] = ["full" if layer in GLM_53_LAYERS else "shared" for layer in range(78)]
GLM_53["mlp_layer_types"] = ["dense"] * 3 + ["sparse"] * 75


@pytest.mark.parametrize(
    ("raw", "billions", "context_length", "layers", "is_interleaved", "inverse_scale"),
    [
        (V32, 671.8, 163840, range(61), False, 7.395),
        (GLM_51, 743.8, 202752, range(78), True, 16),
        (GLM_53, 743.3, 1048576, GLM_53_LAYERS, True, 16),
    ],
    ids=["DeepSeek-V3.2", "GLM-5.1", "GLM-5.3"],
)
def test_a_published_config_is_read_as_its_model(
    tmp_path, raw, billions, context_length, layers, is_interleaved, inverse_scale
):
    spec = spec_of(tmp_path, raw)
    model = spec.architecture
    assert model.num_parameters / 1e9 == pytest.approx(billions, abs=0.05)
    assert (spec.context_length, model.head_dim, model.mixture.layers[0]) == (context_length, 128 + 512 + 64, 3)
    assert (model.indexer.layers, model.indexer.is_interleaved) == (tuple(layers), is_interleaved)
    assert 1 / model.attention_scale == pytest.approx(inverse_scale, rel=1e-3)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (V32 | {"index_topk_freq": 4}, "index_topk_freq 4 is not supported"),
        (V32 | {"index_topk": 0}, "index_topk.* must be above 0"),
        (V32 | {"index_head_dim": 32}, "index_head_dim at least"),
        (V32 | {"rope_interleave": False}, "rope_interleave False is not supported"),
        (V32 | {"layer_types": ["full_attention"] * 61}, "layer_types must all be"),
        (GLM_51 | {"index_topk_pattern": "SF" * 39}, "must begin with 'full'"),
        (GLM_51 | {"index_topk_pattern": "FS"}, "indexer_types must be .* for each of its layers"),
    ],
)
def test_a_setting_that_would_not_be_applied_is_refused(tmp_path, raw, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, raw)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_reference_kernels_match_transformers(tiny_of, family):
    folder, reference = tiny_of(family)
    with start(folder, attention_backend="torch", chunked_prefill_size=29) as engine:
        assert ask(engine, reference, TOKENS) == {}


@pytest.mark.parametrize(
    "mistake", [{"index_topk": 2048}, {"indexer_rope_interleave": True}], ids=["dense", "the other RoPE"]
)
def test_the_tiny_model_tells_the_right_tokens_from_others(tiny_of, mistake):
    folder, reference = tiny_of("deepseek_v32")
    with start(folder, json_model_override_args=mistake) as engine, pytest.raises(AssertionError):
        ask(engine, reference, TOKENS)


@pytest.mark.parametrize(("family", "eps"), [("deepseek_v32", 1e-6), ("glm_moe_dsa", 0.3), ("glm4_moe_lite", 0.3)])
def test_only_glm_normalises_its_latents_with_the_configs_epsilon(tmp_path, monkeypatch, family, eps):
    monkeypatch.setitem(FAMILIES, "glm4_moe_lite", DEEPSEEK | {"q_lora_rank": 24})
    reference = Reference(folder := tiny_model(tmp_path, family, rms_norm_eps=0.3))
    for name, module in reference.model.named_modules():
        if name.endswith("_a_layernorm"):  # transformers gives every family DeepSeek's.
            module.variance_epsilon = eps
    with start(folder) as engine:
        ask(engine, reference, TOKENS)


def test_a_hit_depends_on_the_index_keys_that_came_with_its_pages(tiny_of, monkeypatch):
    def load_other_keys(kernels, device_kv, host_kv, device_pages, host_pages):
        TorchKernels.load_pages(kernels, device_kv, host_kv, device_pages, host_pages)
        device_kv[:, device_pages, ..., : SPARSE["index_head_dim"]] *= -1 if is_wrong else 1

    (folder, reference), is_wrong = tiny_of("deepseek_v32"), False
    monkeypatch.setattr(CpuKernels, "load_pages", load_other_keys)
    with start(folder) as engine:
        assert ask(engine, reference, TOKENS) == {}
        engine.flush_cache("device")
        assert ask(engine, reference, TOKENS) == {"host": len(TOKENS) - 1}
        engine.flush_cache("device")
        is_wrong = True
        with pytest.raises(AssertionError):
            ask(engine, reference, TOKENS)


def test_every_small_step_is_replayed_with_or_without_an_adapter_on_the_indexer(tiny_of, tmp_path, monkeypatch, caplog):
    def counted(graphs, plan, gate):
        replays.append(run(graphs, plan, gate))
        return replays[-1]

    (folder, reference), run, replays = tiny_of("glm_moe_dsa"), StepGraphs.run, []
    adapter = tiny_adapter(tmp_path, folder, target_modules=["wq_b", "wk", "weights_proj"])
    monkeypatch.setattr(StepGraphs, "run", counted)
    with (
        caplog.at_level(logging.INFO, "spillover"),
        start(folder, lora_paths={"tuned": adapter}, chunked_prefill_size=29) as engine,
    ):
        assert ask(engine, reference, TOKENS) == {}
        assert len(replays) > 2
        assert None not in replays
        tuned = AdapterReference(folder, adapter)
        assert tuned.greedy(TOKENS, 6)[0] != reference.greedy(TOKENS, 6)[0]
        assert ask(engine, tuned, TOKENS, lora_path="tuned") == {}
    assert not [message for message in caplog.messages if "eagerly" in message]


def test_a_config_may_switch_off_indexers_that_the_checkpoint_has(tmp_path):
    folder = tiny_model(tmp_path, "glm_moe_dsa", index_topk_freq=1)
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | {"indexer_types": ["full", "shared", "shared"]}))
    with start(folder) as engine:
        assert ask(engine, Reference(folder), TOKENS) == {}


def test_the_latents_kv_scale_does_not_reach_the_index_key(tiny_of, tmp_path, monkeypatch):
    def first_layers_keys(folder):
        with start(folder, kv_cache_dtype="fp8_e4m3") as engine, monkeypatch.context() as patch:
            patch.setattr(TorchKernels, "choose_tokens", lambda *args: (pools.append(args[3]), choose(*args))[1])
            pools.clear()
            engine.generate(TOKENS[:PAGE], greedy(1))
            return pools[0][..., : SPARSE["index_head_dim"]].float()

    (folder, _), choose, pools = tiny_of("deepseek_v32"), TorchKernels.choose_tokens, []
    unscaled = first_layers_keys(folder)
    assert unscaled.abs().max() > 1
    assert torch.equal(first_layers_keys(add_kv_scales(folder, tmp_path / "scaled", 2**-10, 2**-10)), unscaled)


def test_a_chat_without_a_template_names_the_option_that_gives_one(tiny_of, tmp_path):
    folder = shutil.copytree(tiny_of("deepseek_v32")[0], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    messages = [{"role": "user", "content": "Hello"}]
    with start(folder) as engine, pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        engine.chat(messages, greedy(1))
    with start(folder, chat_template=CHAT_TEMPLATE) as engine:
        assert len(engine.chat(messages, greedy(1)).token_ids) == 1
