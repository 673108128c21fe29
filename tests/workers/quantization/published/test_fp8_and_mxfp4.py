"""FP8 and MXFP4 as transformers and DeepSeek store them, against transformers' and compressed-tensors' values."""

from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters import FP8BlockDequantizer
from transformers import AutoModelForCausalLM, FbgemmFp8Config, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from spillover.errors import ConfigError
from tests.engines import start
from tests.models import tiny_model
from tests.workers.quantization.published.checkpoints import (
    SIZES,
    Pair,
    assert_predicted,
    assert_same_matrices,
    assert_served_as_plain,
    matrices_of,
    save,
    tensors_of,
)
from tests.workers.quantization.published.compress import ROUTERS_AND_HEAD, compress, group

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

LAYER = "model.layers.0.mlp.up_proj"
DEEPSEEK = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCK_SIZES = SIZES | {
    "intermediate_size": 384,
    "moe_intermediate_size": 384,
    "head_dim": 48,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
# As DeepSeek's 576, the 144 rows of kv_a_proj_with_mqa end in a short block. So do the experts' rows and columns.
MLA_SIZES = SIZES | {
    "num_key_value_heads": 8,
    "head_dim": 16,
    "q_lora_rank": 160,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "n_routed_experts": 4,
    "n_group": 2,
}


def is_projection(name):
    return ".layers." in name and "_proj" in name and not name.endswith(".bias")


def fp8_by_transformers(tensors, settings):
    """transformers quantises a model only on a GPU, so this calls the operation that it applies to each tensor."""
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert
    kept = {name: each for name, each in tensors.items() if not is_projection(name)}
    return kept | quantize({name: each for name, each in tensors.items() if is_projection(name)})


def write_dense(folder):
    source, settings, pair = tiny_model(folder / "source", "qwen3", **BLOCK_SIZES), FineGrainedFP8Config(), Pair(folder)
    tensors = fp8_by_transformers(tensors_of(source), settings)
    save(pair.quantized, tensors, {"quantization_config": settings.to_dict()}, source)
    reading = {"quantization_config": FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    save(pair.plain, AutoModelForCausalLM.from_pretrained(pair.quantized, **reading).state_dict(), {}, source)
    return pair


def write_fused_experts(folder):
    """When transformers dequantises a model, it drops fused experts' scales. Its operation for one tensor does not."""
    source, settings = tiny_model(folder / "source", "qwen3_moe", **BLOCK_SIZES), FineGrainedFP8Config()
    plain = AutoModelForCausalLM.from_pretrained(source).state_dict()
    tensors = fp8_by_transformers(plain, settings)
    for name in filter(is_projection, plain):
        plain[name] = Fp8Dequantize(None)._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"])
    return Pair(folder).save(source, settings.to_dict(), tensors, plain)


def write_mla(folder, family="deepseek_v3"):
    """transformers neither writes nor reads a short block. compressed-tensors writes one, and reads DeepSeek's form."""
    source = tiny_model(folder / "source", family, **MLA_SIZES)
    skipped = [*ROUTERS_AND_HEAD, "re:.*weights_proj"]  # An indexer's is published unquantised.
    blocks = compress(folder / "compressed", tensors_of(source), [group("FP8_BLOCK")], skipped).quantized
    tensors = {name + "_inv" * name.endswith("weight_scale"): each for name, each in tensors_of(blocks).items()}
    assert tensors["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"].shape == (2, 1)
    layers = [name.removesuffix(".weight_scale_inv") for name in tensors if name.endswith("_inv")]
    plain = FP8BlockDequantizer(targets=layers, dtype=torch.float32).process(dict(tensors))
    return Pair(folder).save(source, DEEPSEEK, tensors, plain)


def write_fbgemm(folder):
    """FBGEMM needs a GPU. Its tensors are those of compressed-tensors' FP8 by channel, with a bound for the inputs."""
    source = tiny_model(folder / "source", "llama", **SIZES)
    pair = compress(folder / "compressed", tensors_of(source), [group("FP8_DYNAMIC")], ["lm_head", LAYER])
    tensors = tensors_of(pair.quantized) | {"model.layers.1.mlp.up_proj.input_scale_ub": torch.tensor([1200.0])}
    settings = FbgemmFp8Config(modules_to_not_convert=[LAYER]).to_dict()
    return Pair(folder).save(source, settings, tensors, tensors_of(pair.plain))


def write_mxfp4(folder):
    """transformers writes MXFP4 only on a GPU, so compressed-tensors packs the experts for it to unpack."""
    source = tiny_model(folder / "source", "qwen3_moe", **SIZES)
    tensors = AutoModelForCausalLM.from_pretrained(source).state_dict()
    plain = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        stack = tensors.pop(name)
        packed = tensors_of(compress(folder / name, {"all.weight": stack.flatten(0, 1)}, [group("MXFP4")]).quantized)
        tensors[f"{name}_blocks"] = blocks = packed["all.weight_packed"].view(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales = packed["all.weight_scale"].view(*stack.shape[:2], -1)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT  # It transposes, for gpt-oss.
    settings = Mxfp4Config(modules_to_not_convert=["model.layers.*.self_attn", "lm_head"]).to_dict()
    return Pair(folder).save(source, settings, tensors, plain)


WRITERS = {
    "dense": write_dense,
    "fused experts": write_fused_experts,
    "mla": write_mla,
    "sparse": lambda folder: write_mla(folder, "deepseek_v32"),
    "fbgemm": write_fbgemm,
    "mxfp4": write_mxfp4,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    return lambda name: Pair(folder / name) if (folder / name).exists() else WRITERS[name](folder / name)


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_answers_as_its_dequantised_model_from_every_tier(written, tmp_path, name, tp_size):
    assert_served_as_plain(written(name), tmp_path, tp_size)


@pytest.mark.parametrize("name", ["dense", "mla", "sparse", "fbgemm"])
def test_the_config_predicts_each_layers_format(written, name):
    assert_predicted(written(name), assert_same_matrices(written(name)))


@pytest.mark.parametrize(
    ("settings", "scale_name", "change"),
    [
        ({"weight_block_size": (128, 128), "scale_fmt": "ue8m0"}, "weight_scale_inv", torch.clone),
        ({"weight_block_size": (128, 128), "scale_fmt": "ue8m0"}, "weight_scale_inv", lambda s: s.view(torch.uint8)),
        ({"weight_block_size": (32, 64)}, "weight_scale_inv", torch.Tensor.bfloat16),
        ({"weight_block_size": None, "activation_scheme": "static"}, "weight_scale_inv", torch.squeeze),
        ({"weight_block_size": None, "activation_scheme": "static"}, "weight_scale", torch.squeeze),
    ],
)
def test_fp8_scales_may_be_stored_in_other_ways(tmp_path, settings, scale_name, change):
    settings, weight = (
        FineGrainedFP8Config(**settings),
        torch.randn(256, 384, generator=torch.Generator().manual_seed(0)),
    )
    codes, scales = fp8_by_transformers({f"{LAYER}.weight": weight}, settings).values()
    parts = {"weight": codes, scale_name: change(scales), "input_scale": torch.tensor(0.5)}
    values = Fp8Dequantize(None)._dequantize_one(codes, change(scales), torch.float32)
    tensors = {f"{LAYER}.{part}": each for part, each in parts.items()}
    assert assert_same_matrices(Pair(tmp_path).save(None, settings.to_dict(), tensors, {f"{LAYER}.weight": values}))


def test_fused_experts_whose_blocks_could_lie_in_two_ways_are_refused(tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = {name: torch.zeros(2, 192, 128).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(2, 2, 1)}
    save(tmp_path, tensors, {"quantization_config": DEEPSEEK})
    with pytest.raises(ConfigError, match="_scale_inv does not show whether"), matrices_of(tmp_path) as matrices:
        matrices.read_expert(name, (2, 192, 128), 0)


def test_a_missing_scale_fails_the_start_by_name(written, tmp_path):
    tensors = tensors_of(written("mla").quantized)
    del tensors[name := "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"]
    with pytest.raises(ConfigError, match=f"no tensor {name}"):
        start(save(tmp_path, tensors, {}, written("mla").quantized)).close()
