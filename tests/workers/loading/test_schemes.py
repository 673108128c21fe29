"""What quantisation configs say, as their publishers wrote them, and which are refused before a download."""

import json
from typing import get_args

import pytest

from spillover.errors import ConfigError
from spillover.workers.config import Quantization, ReplicaConfig
from spillover.workers.loading import checkpoint
from spillover.workers.loading.checkpoint import SMALL_FILES, locate
from spillover.workers.loading.overrides import overridden
from spillover.workers.loading.schemes.methods import METHODS
from spillover.workers.quantization.published.scheme import read_scheme
from spillover.workers.quantization.scheme import LayerFormat
from spillover.workers.setup import Setup

LLAMA = {"architectures": ["LlamaForCausalLM"]}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"bits": 4, "group_size": 128, "quant_method": "awq", "version": "gemm", "zero_point": True}
GPTQ = {"bits": 4, "group_size": 128, "desc_act": False, "quant_method": "gptq", "sym": True}
AUTO_ROUND = {"bits": 4, "group_size": 128, "quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
# What transformers adds to the settings of GPTQ and AWQ when it saves them.
BY_TRANSFORMERS = {
    "batch_size": 1,
    "block_name_to_quantize": None,
    "cache_block_outputs": True,
    "damp_percent": 0.1,
    "dataset": "c4",
    "exllama_config": {"version": 1},
    "model_seqlen": 2048,
    "modules_in_block_to_quantize": None,
    "sym": True,
    "true_sequential": True,
    "use_exllama": True,
}
BY_GPTQMODEL = {"checkpoint_format": "gptq", "lm_head": False, "pack_dtype": "int32", "meta": {"mse": 0.0}}
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True, "observer": "minmax"}
F8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True, "group_size": None}

INT4, BLOCKS = LayerFormat("int4", 128), LayerFormat("fp8", 128, scale_bytes=4, fp8_inputs=True)
LAYERS = {
    "attention": "model.layers.1.self_attn.q_proj",
    "layer 10": "model.layers.10.self_attn.q_proj",
    "mlp": "model.layers.1.mlp.gate_proj",
    "expert": "model.layers.1.mlp.experts.3.up_proj",
    "router": "model.layers.1.mlp.gate",
    "head": "lm_head",
    "embedding": "model.embed_tokens",
    "tower": "visual.blocks.0.attn.qkv",
}
DECODER = "attention, layer 10, mlp, expert"


def compressed(weights=None, group=None, **settings):
    groups = {"group_0": {"targets": ["Linear"], "weights": W4 | (weights or {}), **(group or {})}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, **settings}


def scheme_of(folder, settings):
    return read_scheme({"quantization_config": settings}, folder)


@pytest.mark.parametrize(
    ("settings", "expected", "quantized"),
    [
        (FP8 | {"fmt": "float8_e4m3fn", "weight_per_tensor": False}, BLOCKS, f"{DECODER}, tower"),
        (FP8, BLOCKS, f"{DECODER}, tower"),
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate", "model.visual"]}, BLOCKS, DECODER),
        (FP8 | {"ignored_layers": ["model.language_model.layers.1", "visual"]}, BLOCKS, "layer 10"),
        (
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["self_attn"]},
            LayerFormat("fp8", scale_bytes=4, fp8_inputs=True),
            "mlp, expert, tower",
        ),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            LayerFormat("fp4", 32),
            "expert",
        ),
        (AWQ | BY_TRANSFORMERS | {"modules_to_not_convert": ["gate"]}, LayerFormat("int4", 128, True), DECODER),
        (GPTQ | BY_TRANSFORMERS, INT4, DECODER),
        (GPTQ | BY_GPTQMODEL | {"lm_head": True}, INT4, f"{DECODER}, head"),
        (GPTQ | {"bits": 8, "group_size": -1, "sym": False}, LayerFormat("int8", 0, True), DECODER),
        (GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, INT4, "mlp, expert"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, INT4, "attention, layer 10"),
        (
            AUTO_ROUND | {"extra_config": {LAYERS["mlp"]: {"bits": 16}, "lm_head": {"bits": 4}}},
            INT4,
            "attention, layer 10, expert, head",
        ),
        (compressed(), INT4, f"{DECODER}, head, tower"),
        (compressed(ignore=["lm_head", "re:model.visual.*", LAYERS["attention"]]), INT4, "layer 10, mlp, expert"),
        (compressed(group={"targets": ["Embedding", "re:.*experts"]}), INT4, "expert, embedding"),
        (
            compressed(sparsity_config={"format": "dense", "global_sparsity": 1.2}, transform_config={}),
            INT4,
            f"{DECODER}, head, tower",
        ),
        ({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": F8}, None, ""),
    ],
)
def test_a_config_says_which_layers_are_quantised_and_how(tmp_path, settings, expected, quantized):
    scheme = scheme_of(tmp_path, settings)
    formats = {kind: scheme.format_of(layer) for kind, layer in LAYERS.items()}
    assert formats == {kind: expected if kind in quantized.split(", ") else None for kind in LAYERS}
    assert scheme.method == settings["quant_method"]
    assert scheme == scheme_of(tmp_path, json.loads(json.dumps(settings)))
    assert json.loads(json.dumps(scheme.identity())) == scheme.identity()


def test_a_name_comes_before_a_pattern_and_a_pattern_before_a_class(tmp_path):
    targets = {128: "Linear", 64: "re:.*q_proj", 32: LAYERS["attention"]}
    groups = {str(size): {"targets": [each], "weights": W4 | {"group_size": size}} for size, each in targets.items()}
    scheme = scheme_of(tmp_path, compressed(config_groups=groups))
    assert [scheme.format_of(LAYERS[kind]).group_size for kind in ("attention", "layer 10", "mlp")] == [32, 64, 128]


def test_settings_that_change_the_values_change_the_identity(tmp_path):
    changes = [{}, {"bits": 8}, {"group_size": 64}, {"checkpoint_format": "gptq_v2"}, {"sym": False}, {"lm_head": True}]
    assert len({json.dumps(scheme_of(tmp_path, GPTQ | each).identity()) for each in changes}) == len(changes)


def test_settings_that_say_how_a_checkpoint_was_made_change_no_layer(tmp_path):
    wordy, plain = (scheme_of(tmp_path, each).config for each in (GPTQ | BY_TRANSFORMERS | BY_GPTQMODEL, GPTQ))
    assert (wordy.rules, wordy.skipped) == (plain.rules, plain.skipped)


def test_the_settings_are_found_wherever_their_writer_put_them(tmp_path):
    assert read_scheme(LLAMA | {"quantization_config": None}, tmp_path) is None
    (tmp_path / "quant_config.json").write_text(json.dumps({"of": "another tool"}))
    assert read_scheme(LLAMA, tmp_path) is None
    expected = scheme_of(tmp_path, compressed())
    assert read_scheme({"compression_config": compressed()}, tmp_path) == expected
    assert read_scheme({"text_config": {"quantization_config": compressed()}}, tmp_path) == expected
    (tmp_path / "quantize_config.json").write_text(
        json.dumps({"bits": 4, "group_size": 128, "model_file_base_name": "m"})
    )
    assert read_scheme(LLAMA, tmp_path) == scheme_of(tmp_path, GPTQ)
    assert scheme_of(tmp_path, compressed()) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, r"\(bitsandbytes\), which is not supported; .*gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"\(modelopt\), which is not supported"),
        ({"quant_method": "quark"}, r"\(quark\), which is not supported"),
        ({"load_in_8bit": True}, "its quantization_config has no quant_method"),
        ("awq", "its quantization_config has no quant_method"),
        (FP8 | {"fmt": "e5m2"}, 'fmt "e5m2" is not supported; supported: e4m3'),
        (FP8 | {"expert_dtype": "fp4"}, 'expert_dtype "fp4" is not supported'),
        (FP8 | {"weight_block_size": [128, 0]}, r"weight_block_size \[128, 0\] is not supported"),
        (FP8 | {"store_dtype": "mxfp4"}, r"\(fp8\), but in its quantization_config, store_dtype \"mxfp4\" is not"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "modules_to_not_convert .* Expected `array`"),
        ({"quant_method": "awq"}, "bits is missing"),
        (AWQ | {"version": "GEMV"}, 'version "GEMV" is not supported; supported: gemm'),
        (AWQ | {"version": "marlin"}, 'version "marlin" is not supported'),
        (AWQ | {"backend": "llm-awq"}, 'backend "llm-awq" is not supported'),
        (AWQ | {"bits": 8}, "bits 8 is not supported; supported: 4$"),
        (GPTQ | {"bits": 3}, "bits 3 is not supported; supported: 4, 8"),
        (GPTQ | {"group_size": 0}, "group_size 0 is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin" is not supported'),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, 'format "gptq_v2" is not supported'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format true is not supported"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype "int16" is not supported'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation "hadamard" is not supported'),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"bits": 2}}}, "up_proj.bits 2 is not supported"),
        (GPTQ | {"dynamic": {".*up_proj": {"adapter": {"rank": 8}}}}, "up_proj.adapter .* is not supported"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"'\(' is not a regular expression"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, 'data_type "mx_fp" is not supported'),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format .* is not supported"),
        (compressed(format="marlin-24"), 'format "marlin-24" is not supported'),
        (compressed(format="dense"), 'format "dense" is not supported'),
        (compressed(group={"format": "mxfp8-quantized"}), 'group_0.format "mxfp8-quantized" is not supported'),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format .* is not supported"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config.*hadamard"),
        (compressed(kv_cache_scheme=F8 | {"type": "int"}), 'kv_cache_scheme.type "int" is not supported'),
        (compressed(kv_cache_scheme=F8 | {"strategy": "token"}), "kv_cache_scheme.strategy .* is not supported"),
        (compressed({"num_bits": 2}), "config_groups.group_0.weights.num_bits 2 is not supported"),
        (compressed({"type": "codebook"}), 'type "codebook" is not supported'),
        (compressed({"type": "float"}), "group_size 128 is not supported; supported: NVFP4"),
        (compressed({"strategy": "channel"}), "group_size 128 is not supported; its strategy is channel"),
        (compressed({"strategy": "tensor_group"}), 'strategy "tensor_group" is not supported'),
        (compressed({"dynamic": True}), "weights.dynamic true is not supported"),
        (compressed(F8 | {"symmetric": False}), "symmetric false is not supported"),
        (compressed(F8 | {"scale_dtype": "torch.uint8"}), 'scale_dtype "torch.uint8" is not supported'),
    ],
)
def test_what_cannot_be_read_is_refused_by_name_before_the_weights_download(tmp_path, monkeypatch, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": settings}))
    downloads = []
    monkeypatch.setattr(checkpoint, "_download", lambda model, revision, files: downloads.append(files) or tmp_path)
    with pytest.raises(ConfigError, match=message):
        locate("owner/model", weights=True)
    assert downloads == [SMALL_FILES]


def test_the_option_can_name_every_method_that_is_read():
    assert set(METHODS) <= set(get_args(Quantization))


def test_the_option_may_repeat_the_checkpoints_method_and_any_other_is_refused_before_the_weights_are_sought(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": FP8}))
    config = {"model": str(tmp_path), "device": "cpu"}
    setup = Setup.resolve(ReplicaConfig(**config, quantization="fp8", load_format="dummy"), gpu=0)
    assert setup.scheme == scheme_of(tmp_path, FP8)
    with pytest.raises(ConfigError, match=r"--quantization int4: the model is quantised already \(fp8\)"):
        Setup.resolve(ReplicaConfig(**config, quantization="int4"), gpu=0)


def test_settings_that_change_while_a_replica_starts_fail_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": GPTQ}))
    setup = Setup.resolve(ReplicaConfig(model=str(tmp_path), device="cpu", load_format="dummy"), gpu=0)
    setup.open_weights().close()
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": GPTQ | {"format": "gptq_v2"}}))
    with pytest.raises(ConfigError, match="changed while the model was loading"):
        setup.open_weights()


def test_the_settings_cannot_be_overridden_inside_the_text_config():
    with pytest.raises(ConfigError, match="leave out quantization_config"):
        overridden({"text_config": {"quantization_config": FP8}}, {"text_config": {"quantization_config": None}})
