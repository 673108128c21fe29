"""Gemma 3 and 4 as they are published: inside multimodal wrappers, and with configs that leave much out."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spillover.errors import ConfigError, RequestError
from spillover.hicache.groups import Entry
from spillover.plan.least_work import kv_bytes_read
from spillover.workers.models.load import read_spec
from spillover.workers.models.placement import map_cache
from spillover.workers.plans import Chunk
from spillover.workers.rank.entries import RowEntries
from tests.adapters import AdapterReference, tiny_adapter
from tests.engines import PAGE, ask, assert_clean, greedy, prompt, start
from tests.models import Reference, tiny_model
from tests.workers.models.test_published import edited
from tests.workers.quantization.published.checkpoints import tensors_of
from tests.workers.quantization.published.compress import compress, group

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


def gemma4(layers, period, hidden, mlp, heads, window, kind="Gemma4", **others):
    """`heads` are the numbers of query heads, of window layers' KV heads, and of full layers' if they differ."""
    text = {
        "num_hidden_layers": layers,
        "layer_types": (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period),
        "hidden_size": hidden,
        "intermediate_size": mlp,
        **dict(zip(["num_attention_heads", "num_key_value_heads", "num_global_key_value_heads"], heads, strict=True)),
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": window,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
        },
        "final_logit_softcapping": 30.0,
        "eos_token_id": 1,
    }
    outer = {"architectures": [f"{kind}ForConditionalGeneration"], "eos_token_id": [1, 106], "dtype": "bfloat16"}
    return outer | {"text_config": text | others, "tie_word_embeddings": True}


LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
LARGE |= {"max_position_embeddings": 262144}
A4B = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
E2B = gemma4(35, 5, 1536, 6144, (8, 1, None), 512, num_kv_shared_layers=20, use_double_wide_mlp=True)
E4B = gemma4(42, 6, 2560, 10240, (8, 2, None), 512, num_kv_shared_layers=18)
GEMMA4_12B = gemma4(48, 6, 3840, 15360, (16, 8, 1), 1024, "Gemma4Unified", **LARGE)
# The config; then billions of parameters, context length, and the pool's slots, and the parts of a window's entry.
PUBLISHED = {
    "gemma-3-1b-it": (GEMMA3_1B, (1.0, 32768, 4, 6)),
    "gemma-3-4b-it": (GEMMA3_4B, (3.88, 131072, 5, 6)),
    "gemma-3-12b-it": (gemma3(48, 3840, 15360, num_attention_heads=16, num_key_value_heads=8), (11.77, 131072, 8, 5)),
    "gemma-3-27b-it": (gemma3(62, 5376, 21504, **HEADS_27B), (27.0, 131072, 10, 6)),
    "gemma-4-E2B-it": (E2B, (4.63, 131072, 3, 2)),
    "gemma-4-E4B-it": (E4B, (7.46, 131072, 4, 3)),
    "gemma-4-12B-it": (GEMMA4_12B, (11.9, 262144, 8, 20)),
    "gemma-4-26B-A4B-it": (gemma4(30, 6, 2816, 2112, (16, 8, 2), 1024, **LARGE, **A4B), (25.2, 262144, 5, 10)),
    "gemma-4-31B-it": (gemma4(60, 6, 5376, 21504, (32, 16, 4), 1024, **LARGE), (30.7, 262144, 10, 10)),
}


def with_text(raw, **settings):
    return raw | {"text_config": raw["text_config"] | settings}


def spec_of(folder, raw, overrides=None):
    (folder / "config.json").write_text(json.dumps(raw))
    return read_spec(folder, overrides)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_as_its_decoder(tmp_path, name):
    raw, (billions, context_length, num_slots, num_parts) = PUBLISHED[name]
    spec = spec_of(tmp_path, raw)
    model = spec.architecture
    assert model.num_parameters / 1e9 == pytest.approx(billions, rel=0.005)
    layout = map_cache(model, context_length, 64, spec.dtype).layout
    assert (len(layout.full.layers), layout.bounded[0].num_parts) == (num_slots, num_parts)
    assert (model.rope["theta"], model.window_rope) == (1e6, {"type": "default", "theta": 1e4})
    assert (spec.context_length, spec.dtype, spec.image_format) == (context_length, torch.bfloat16, None)
    assert (spec.eos_token_ids, model.tied_embeddings, model.frees_windows) == ({1, 106}, True, True)


def test_a_gemma_3_that_was_saved_in_float16_computes_in_bfloat16(tmp_path):
    assert spec_of(tmp_path, GEMMA3_4B | {"torch_dtype": "float16"}).dtype == torch.bfloat16
    assert spec_of(tmp_path, E2B | {"dtype": "float16"}).dtype == torch.float16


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
        (with_text(E2B, use_bidirectional_attention="all"), "is_causal False is not supported"),
        (with_text(E2B, num_kv_shared_layers=35), "num_kv_shared_layers 35 leaves"),
        (with_text(E2B, vocab_size_per_layer_input=1000), "vocab_size_per_layer_input 1000 is not supported"),
        (with_text(E2B, per_layer_config={"4": {"intermediate_size": 8}}), "per_layer_config sets intermediate_size"),
        (with_text(GEMMA4_12B, num_global_key_value_heads=16), "a multiple of the full layers'"),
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


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("sharing"), "gemma4_text")


@pytest.fixture(scope="module")
def unified(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("unified"), "gemma4_unified_text")


def test_gemma_4s_towers_and_the_kv_matrices_of_layers_that_share_kv_are_left_out(sharing, tmp_path):
    unused = [f"model.{tower}.weight" for tower in ("embed_vision", "embed_audio", "audio_tower", "vision_tower")]
    unused += [f"model.language_model.layers.5.self_attn.{each}.weight" for each in ("k_proj", "v_proj", "k_norm")]
    folder = wrap(sharing, tmp_path / "model", "Gemma4ForConditionalGeneration", "model.language_model.", "", unused)
    adapter = tiny_adapter(tmp_path / "adapter", sharing, 1, r=2, target_modules=["k_proj"])
    adapted, path = AdapterReference(sharing, adapter), tmp_path / "adapter" / "adapter_model.safetensors"
    pairs = load_file(path)
    save_file(pairs | {name.replace(".0.", ".4."): each.clone() for name, each in pairs.items() if ".0." in name}, path)
    with start(folder, attention_backend="torch", chunked_prefill_size=29, lora_paths={"tuned": adapter}) as engine:
        assert ask(engine, Reference(sharing), TOKENS) == {}
        adapted.assert_same(TOKENS, engine.generate(TOKENS, greedy(4), lora_path="tuned"))


@pytest.mark.parametrize(("name", "tp_size"), [("sharing", 2), ("unified", 1)])
def test_an_adapter_on_every_linear_layer_matches(request, tmp_path, name, tp_size):
    folder = request.getfixturevalue(name)
    adapter = tiny_adapter(tmp_path, folder, 1, target_modules="all-linear")
    with start(folder, lora_paths={"tuned": adapter}, tp_size=tp_size) as engine:
        AdapterReference(folder, adapter).assert_same(TOKENS, engine.generate(TOKENS, greedy(4), lora_path="tuned"))


@pytest.mark.parametrize(
    ("family", "config"),
    [("gemma4_text", {}), ("gemma4_unified_text", {"num_key_value_heads": 8, "num_global_key_value_heads": 2})],
    ids=["lanes", "cut pages, and holders of one head"],
)
def test_window_pages_stored_at_one_tp_size_hit_at_another(tmp_path, family, config):
    folder = tiny_model(tmp_path / "model", family, **config)
    reference = Reference(folder)
    for tp_size, hit in [(3, {}), (1, {"storage": 3 * PAGE})]:
        with start(folder, tmp_path, tp_size=tp_size, disable_cuda_graph=True) as engine:
            assert ask(engine, reference, TOKENS) == hit
            assert_clean(engine)


def test_options_that_do_not_fit_the_window_heads_are_refused(unified, tmp_path):
    with pytest.raises(ConfigError, match="--tp-size 3 does not divide the queries"):
        start(unified, tp_size=3).close()
    model = spec_of(tmp_path, with_text(GEMMA4_12B, num_key_value_heads=16)).architecture
    with pytest.raises(ConfigError, match="--page-size must be a multiple of 8"):
        map_cache(model, 4096, 4, torch.bfloat16)


def experts_apart(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, stack = name.partition(".experts.")
        matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for expert, fused in enumerate(tensors.pop(name)):
            for matrix, weight in zip(matrices, fused.chunk(len(matrices)), strict=True):
                tensors[f"{layer}.moe.experts.{expert}.{matrix}.weight"] = weight.clone()
    return tensors


def test_experts_may_be_stored_one_by_one_as_quantisers_write_them(sharing, tmp_path):
    with start(edited(sharing, tmp_path, experts_apart)) as engine:
        assert ask(engine, Reference(sharing), TOKENS) == {}


def test_quantised_experts_answer_as_their_dequantised_model(tmp_path):
    """As 26B-A4B's 704 does in blocks of 128, their width ends within a block."""
    source = tiny_model(tmp_path / "source", "gemma4_text", moe_intermediate_size=48)
    blocks = group("FP8_BLOCK", [r"re:.*\.experts\."], block_structure=[32, 32])
    pair = compress(tmp_path, experts_apart(tensors_of(source)), [blocks], [], source)
    reference, plain = Reference(source), tensors_of(pair.plain)
    for name, stack in reference.model.state_dict().items():  # transformers reads only fused experts.
        layer, _, fused = name.partition(".experts.")
        matrices = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert, weight in enumerate(stack if fused else []):
            weight.copy_(torch.cat([plain[f"{layer}.moe.experts.{expert}.{each}.weight"] for each in matrices]))
    with start(pair.quantized, tp_size=2) as engine:
        assert ask(engine, reference, TOKENS) == {}


def test_the_tokens_that_its_generation_config_suppresses_are_never_drawn(sharing, tmp_path):
    """The 12B often ranks the ends of an image and of audio first, in the middle of its text."""
    (favourite,), (top_logprob,) = Reference(sharing).greedy(TOKENS, 1)
    folder = shutil.copytree(sharing, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [favourite, 258883]}))
    expected = Reference(folder).model.generate(torch.tensor([TOKENS]), max_new_tokens=6)[0, len(TOKENS) :].tolist()
    with start(folder) as engine:
        plain = engine.generate(TOKENS, greedy())
        biased = engine.generate(TOKENS, replace(greedy(), logit_bias={favourite: 100}))
        scored = engine.generate([*TOKENS, favourite], replace(greedy(0), prompt_logprobs=0))
    assert favourite not in expected
    assert plain.token_ids == biased.token_ids == expected
    assert scored.prompt_logprobs[-1].chosen == pytest.approx(top_logprob, abs=1e-3)


def test_gemma_4_cannot_draft(sharing):
    with pytest.raises(ConfigError, match="a gemma4_text model cannot draft"):
        start(sharing, speculative_draft_model_path=str(sharing)).close()


def test_a_layer_that_shares_kv_reads_it_with_its_sources_scales(sharing, tmp_path):
    """Scales that are powers of two change next to nothing, unless a layer reads with others than were written."""
    scales = {f"model.layers.{layer}.self_attn.{each}_scale": torch.tensor(0.25) for layer in range(4) for each in "kv"}
    replies = []
    for folder in (sharing, edited(sharing, tmp_path, lambda tensors: tensors | scales)):
        with start(folder, kv_cache_dtype="fp8_e4m3") as engine:
            replies.append(engine.generate(TOKENS[:3], greedy(1)).logprobs[0].chosen)
    assert replies[1] == pytest.approx(replies[0], abs=0.01)


def test_only_the_lanes_that_no_layer_writes_are_zeroed(sharing):
    cache_map = map_cache(read_spec(sharing).architecture, 2048, PAGE, torch.float32)  # Three layers take four lanes.
    pool = torch.ones(1, 4, 2, 3, PAGE, 32)
    entries = RowEntries(cache_map, pool, np.zeros((cache_map.num_tables, 2, 1), np.int32))
    entries.update_windows([Chunk(0, 0, [0], 0, [0], None, entries=[Entry(0, 0, [1, 2])])])
    expected = torch.ones(4, 2, 3, 2, PAGE, 16)
    expected[2, :, :, 1] = 0
    assert torch.equal(pool.view_as(expected), expected)


def test_a_quantised_checkpoint_answers_as_its_dequantised_model(tmp_path):
    sizes = {"intermediate_size": 64, "hidden_size_per_layer_input": 32, "enable_moe_block": False}
    source = tiny_model(tmp_path / "source", "gemma4_text", attention_k_eq_v=True, **sizes)
    groups = [group("FP8_DYNAMIC", [r"re:.*\.mlp\."]), group("W4A16", group_size=32)]
    pair = compress(tmp_path, tensors_of(source), groups, ["lm_head", "re:.*embed_tokens_per_layer"], source)
    with start(pair.quantized, tp_size=2) as engine:
        assert ask(engine, Reference(pair.plain), TOKENS) == {}


def test_a_decodes_least_bytes_count_each_layers_own_heads(tmp_path):
    model = spec_of(tmp_path, GEMMA4_12B).architecture
    assert kv_bytes_read(model, 5000, 1) == 2 * (8 * 5000 * 512 + 40 * 1024 * 8 * 256)
