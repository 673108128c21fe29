"""Checkpoints in ChatGLM's own format. Each is a tiny GLM, renamed and fused, so transformers' GLM is the judge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from spillover.errors import ConfigError
from spillover.workers.loading.checkpoint import locate
from spillover.workers.rank.graphs.decode import DecodeGraphs
from tests.engines import PAGE, ask, assert_every_tier_is_same, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.models.test_published import CHATGLM3, GLM4, spec_of

pytestmark = pytest.mark.usefixtures("forked_ranks")

TOKENS = prompt("chatglm", 3 * PAGE + 7)
TINY = GLM4 | {
    "num_layers": 3,
    "hidden_size": 96,
    "ffn_hidden_size": 131,
    "num_attention_heads": 6,
    "multi_query_group_num": 3,
    "kv_channels": 32,
    "padded_vocab_size": 259,
    "seq_length": 2048,
    "eos_token_id": [257],
    "torch_dtype": "float32",
}
MODULES = {
    "input_layernorm": "input_layernorm",
    "self_attention.dense": "self_attn.o_proj",
    "post_attention_layernorm": "post_attention_layernorm",
    "mlp.dense_h_to_4h": "mlp.gate_up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}


def save_as_chatglm(folder, glm_folder, model, config):
    """Saves transformers' `model` as ChatGLM's code would, with the tokenizer in `glm_folder`."""
    tensors = {
        "embedding.word_embeddings.weight": model.model.embed_tokens.weight,
        "encoder.final_layernorm.weight": model.model.norm.weight,
        "output_layer.weight": model.lm_head.weight,
        "rotary_pos_emb.inv_freq": 1 / 10000 ** (torch.arange(0, 16, 2) / 16),  # It ignores `rope_ratio`.
    }
    for index, layer in enumerate(model.model.layers):
        for published, module in MODULES.items():
            for kind, tensor in layer.get_submodule(module).named_parameters():
                tensors[f"encoder.layers.{index}.{published}.{kind}"] = tensor
        for kind in ("weight", "bias"):
            parts = [layer.self_attn.get_parameter(f"{each}_proj.{kind}") for each in "qkv"]
            tensors[f"encoder.layers.{index}.self_attention.query_key_value.{kind}"] = fuse(parts, config)
    shutil.copytree(glm_folder, folder, ignore=shutil.ignore_patterns("generation_config.json"))
    save_file({f"transformer.{name}": each.detach() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fuse(parts, config):
    if config["multi_query_attention"]:
        return torch.cat(parts)
    return torch.stack([part.unflatten(0, (6, 32)) for part in parts], dim=1).flatten(0, 2)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("glm"), "glm", rope_theta=500 * 10000.0)


@pytest.fixture(scope="module")
def model(glm, tmp_path_factory):
    reference = Reference(glm)
    return save_as_chatglm(tmp_path_factory.mktemp("chatglm") / "model", glm, reference.model, TINY), reference


@pytest.mark.parametrize("tp_size", [1, 2])
def test_chatglm_gives_glms_answers_chunked_and_from_every_tier(model, tmp_path, tp_size, caplog):
    folder, reference = model
    with start(folder, tmp_path, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert_every_tier_is_same(engine, reference, TOKENS)
    assert "leaves out" not in caplog.text


def test_a_cpu_replays_its_decodes(model, monkeypatch):
    (folder, reference), plans, run = model, [], DecodeGraphs.run
    monkeypatch.setattr(DecodeGraphs, "run", lambda self, plan: plans.append(plan) or run(self, plan))
    with start(folder) as engine:
        assert ask(engine, reference, TOKENS) == {}
    assert plans


def test_an_adapter_on_the_fused_layers_answers_as_if_it_were_merged(glm, model, tmp_path):
    merged, noise, tensors = Reference(glm), torch.Generator().manual_seed(0), {}
    for index, layer in enumerate(merged.model.model.layers):
        qkv = [layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj]
        for name, parts in [("self_attention.query_key_value", qkv), ("mlp.dense_h_to_4h", [layer.mlp.gate_up_proj])]:
            widths = [part.out_features for part in parts]
            a, b = (torch.randn(shape, generator=noise) / 5 for shape in [(4, 96), (sum(widths), 4)])
            module = f"base_model.model.transformer.encoder.layers.{index}.{name}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            for part, change in zip(parts, (b @ a).split(widths), strict=True):
                part.weight.data += change
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["query_key_value", "dense_h_to_4h"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert merged.greedy(TOKENS, 6)[0] != model[1].greedy(TOKENS, 6)[0]
    with start(model[0], tp_size=2) as engine:
        engine.load_lora_adapter("tuned", tmp_path)
        assert ask(engine, merged, TOKENS, lora_path="tuned") == {}


def test_chatglm2s_rope_ratio_divides_positions(tmp_path):
    glm = tiny_model(tmp_path / "glm", "glm", rope_parameters={"rope_type": "linear", "factor": 16.0})
    reference = Reference(glm)
    with start(save_as_chatglm(tmp_path / "chatglm", glm, reference.model, TINY | {"rope_ratio": 16})) as engine:
        assert ask(engine, reference, TOKENS) == {}


def test_a_qkv_that_is_fused_by_head_and_biases_on_every_layer_match(tmp_path):
    glm = tiny_model(tmp_path / "glm", "glm", num_key_value_heads=6)
    reference, noise = Reference(glm), torch.Generator().manual_seed(0)
    for layer in reference.model.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj):
            linear.bias = torch.nn.Parameter(torch.randn(linear.out_features, generator=noise))
    config = TINY | {"multi_query_attention": False, "add_bias_linear": True, "add_qkv_bias": False, "rope_ratio": 1}
    with start(save_as_chatglm(tmp_path / "chatglm", glm, reference.model, config), tp_size=2) as engine:
        assert ask(engine, reference, TOKENS) == {}


@pytest.mark.parametrize(
    ("config", "rope", "context_length"),
    [
        (CHATGLM3, {"type": "default", "theta": 1e4}, 8192),
        (CHATGLM3 | {"rope_ratio": 16, "seq_length": 32768}, {"type": "linear", "theta": 1e4, "factor": 16}, 32768),
        (CHATGLM3 | {"rope_ratio": 50, "seq_length": 32768}, {"type": "default", "theta": 5e5}, 32768),
        (CHATGLM3 | {"rope_ratio": 500, "seq_length": 131072}, {"type": "default", "theta": 5e6}, 131072),
        (GLM4 | {"rope_ratio": 10000, "seq_length": 1048576}, {"type": "default", "theta": 1e8}, 1048576),
        (GLM4 | {"rope_ratio": 16}, {"type": "default", "theta": 1.6e5}, 131072),
        (CHATGLM3 | {"rope_theta": 8e4}, {"type": "default", "theta": 8e4}, 8192),
        (
            CHATGLM3 | {"rope_scaling": {"type": "linear", "factor": 8}},
            {"type": "linear", "theta": 1e4, "factor": 8},
            8192,
        ),
    ],
)
def test_rope_ratio_means_what_it_did_in_each_release(tmp_path, config, rope, context_length):
    spec = spec_of(tmp_path, config)
    assert (spec.architecture.rope, spec.context_length) == (rope, context_length)


def test_the_end_tokens_are_the_configs_own(tmp_path):
    assert spec_of(tmp_path, CHATGLM3).eos_token_ids == {2}
    assert spec_of(tmp_path, CHATGLM3 | {"eos_token_id": None}).eos_token_ids == set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_ratio": 8}, 'rope_ratio 8 means one thing in ChatGLM2.*"factor": 8.*"rope_theta": 80000'),
        ({"rmsnorm": False}, "rmsnorm False"),
        ({"post_layer_norm": False}, "post_layer_norm False"),
        ({"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm True"),
        ({"original_rope": False}, "original_rope False"),
        ({"pre_seq_len": 128}, "pre_seq_len 128"),
        ({"kv_channels": None}, "not a valid chatglm config: it has no kv_channels"),
    ],
)
def test_a_setting_that_we_do_not_compute_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, CHATGLM3 | settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position_encoding_2d": True, "inner_hidden_size": 16384}, "is the first ChatGLM-6B"),
        ({"vision_config": {"image_size": 1120}}, "is GLM-4V"),
        ({"quantization_bit": 4}, r"is quantised \(by ChatGLM, see its quantization_bit\)"),
    ],
)
def test_another_model_of_the_same_name_is_refused_before_its_weights_are_sought(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(GLM4 | settings))
    with pytest.raises(ConfigError, match=message):
        locate(str(tmp_path), weights=True)
