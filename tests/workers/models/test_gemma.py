"""Gemma 3 and 4 as they are published: inside multimodal wrappers, and with configs that leave much out."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError, RequestError
from spillover.workers.models.load import read_spec
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import ask, greedy, prompt, start
from tests.models import Reference, tiny_model

pytestmark = pytest.mark.usefixtures("forked_ranks")

TOKENS = prompt("gemma", 50)
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA3_1B = json.loads("""{
    "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "torch_dtype": "bfloat16",
    "num_hidden_layers": 26, "hidden_size": 1152, "intermediate_size": 6912, "vocab_size": 262144,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": null, "final_logit_softcapping": null, "cache_implementation": "hybrid",
    "rope_local_base_freq": 10000, "rope_scaling": null, "rope_theta": 1000000, "max_position_embeddings": 32768,
    "sliding_window": 512, "sliding_window_pattern": 6, "eos_token_id": [1, 106]
}""")


def gemma3(layers, hidden, mlp, **others):
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "torch_dtype": "bfloat16",
        "text_config": shape | {"model_type": "gemma3_text", "rope_scaling": LINEAR, "sliding_window": 1024} | others,
        "vision_config": {"model_type": "siglip_vision_model", "hidden_size": 1152},
    }


GEMMA3_4B = gemma3(34, 2560, 10240)
HEADS_27B = {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
# The config; then billions of parameters, context length, and the numbers of full layers and of window layers.
PUBLISHED = {
    "gemma-3-1b-it": (GEMMA3_1B, (1.0, 32768, 4, 22)),
    "gemma-3-4b-it": (GEMMA3_4B, (3.88, 131072, 5, 29)),
    "gemma-3-12b-it": (gemma3(48, 3840, 15360, num_attention_heads=16, num_key_value_heads=8), (11.77, 131072, 8, 40)),
    "gemma-3-27b-it": (gemma3(62, 5376, 21504, **HEADS_27B), (27.0, 131072, 10, 52)),
}


def spec_of(folder, raw, overrides=None):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_spec(folder, overrides)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_as_its_decoder(tmp_path, name):
    raw, (billions, context_length, num_full, num_windows) = PUBLISHED[name]
    spec = spec_of(tmp_path, raw)
    model = spec.architecture
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.005)
    assert (model.windows.count(0), sum(map(bool, model.windows))) == (num_full, num_windows)
    assert (model.rope["theta"], model.window_rope) == (1e6, {"type": "default", "theta": 1e4})
    assert (spec.context_length, spec.dtype, spec.image_format) == (context_length, torch.bfloat16, None)
    assert (spec.eos_token_ids, model.tied_embeddings, model.frees_windows) == ({1, 106}, True, True)


def test_rope_is_read_and_overridden_alike_in_both_spellings(tmp_path):
    by_kind = {"full_attention": LINEAR | {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 500.0}}
    older = gemma3(34, 2560, 10240, rope_theta=5e5, rope_local_base_freq=500)
    newer = gemma3(34, 2560, 10240, rope_scaling=None, rope_parameters=by_kind)
    for overrides, factor in [(None, 8), ({"rope_scaling": LINEAR | {"factor": 16}}, 16)]:
        for raw in (older, newer):
            model = spec_of(tmp_path, raw, overrides).architecture
            assert model.rope == {"type": "linear", "theta": 5e5, "factor": factor}
            assert model.window_rope == {"type": "default", "theta": 500}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (GEMMA3_1B | {"use_bidirectional_attention": True}, "use_bidirectional_attention True is not supported"),
        (GEMMA3_4B | {"text_config": None}, "it has no text_config"),
        (GEMMA3_4B | {"logit_scale": 0.5}, "logit_scale"),
    ],
)
def test_a_variant_that_we_would_compute_wrongly_is_refused(tmp_path, raw, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(tmp_path, raw)


def wrap(source, folder, architecture, decoder, head, towers):
    """Saves a text model as the decoder of a multimodal one."""
    shutil.copytree(source, folder)
    text = json.loads((source / "config.json").read_text())
    outer = {"architectures": [architecture], "text_config": text, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(outer))
    tensors = {
        decoder + name.removeprefix("model.") if name.startswith("model.") else head + name: tensor
        for name, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(tensors | {name: torch.ones(2) for name in towers}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gemma3"), "gemma3_text")


def test_a_wrapper_is_served_as_text_with_an_adapter_that_also_trained_its_tower(text_model, tmp_path):
    towers = ["vision_tower.vision_model.post_layernorm.bias", "multi_modal_projector.mm_input_projection_weight"]
    names = "language_model.model.", "language_model."
    folder = wrap(text_model, tmp_path / "model", "Gemma3ForConditionalGeneration", *names, towers)
    adapter = tiny_adapter(tmp_path / "adapter", text_model, 1)
    adapted, path = AdapterReference(text_model, adapter), tmp_path / "adapter" / "adapter_model.safetensors"
    pairs = {name.replace(".layers.", ".language_model.layers."): each for name, each in load_file(path).items()}
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    save_file(pairs | {f"{tower}.lora_{each}.weight": torch.ones(2, 2) for each in "AB"}, path)
    with start(folder, lora_paths={"tuned": adapter}) as engine:
        assert ask(engine, Reference(text_model), TOKENS) == {}
        adapted.assert_same(TOKENS, engine.generate(TOKENS, greedy(4), lora_path="tuned"))
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        with pytest.raises(RequestError, match="takes no images"):
            engine.chat([{"role": "user", "content": [image]}], greedy(1))
