"""Checkpoints that compressed-tensors wrote, against its own dequantisation."""

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from spillover.errors import ConfigError
from tests.engines import ask, greedy, start, tiers
from tests.models import Reference, tiny_model
from tests.vision_models import VisionReference, tiny_vision_model
from tests.workers.models.vision.cases import CHAT
from tests.workers.quantization.published.checkpoints import (
    SIZES,
    TOKENS,
    Pair,
    assert_predicted,
    assert_same_matrices,
    assert_served_as_plain,
    config_of,
    matrices_of,
    save,
    tensors_of,
)
from tests.workers.quantization.published.compress import compress, group

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

LAYER = "model.layers.0.mlp.up_proj"
ATTENTION, EXPERTS = [r"re:.*\.self_attn\."], [r"re:.*\.experts\."]
MODELS = {
    "fp8": ("llama", [group("FP8", ATTENTION), group("FP8_DYNAMIC")]),
    "int8": ("qwen3", [group("W8A8"), group("W8A16", ["Embedding"], group_size=64)]),
    "int4": ("mixtral", [group("W4A16", ATTENTION, group_size=64), group("W4A16_ASYM", EXPERTS, group_size=64)]),
    "nvfp4": ("qwen3_moe", [group("NVFP4")]),
    "mxfp4": ("glm4", [group("MXFP4A16")]),
}
GROUPS = {
    "FP8 by tensor": group("FP8"),
    "FP8 by channel": group("FP8_DYNAMIC"),
    "FP8 by block": group("FP8_BLOCK"),
    "FP8 weights only": group("FP8_DYNAMIC") | {"input_activations": None},
    "W8A8": group("W8A8"),
    "W8A8 with zeros": group("W8A8", symmetric=False),
    "W8A8 by tensor with zeros": group("W8A8", symmetric=False, strategy="tensor"),
    "W8A16 by channel": group("W8A16", strategy="channel", group_size=None),
    "W8A16 with zeros": group("W8A16", symmetric=False, group_size=32),
    "W4A16": group("W4A16", group_size=32, actorder="weight"),
    "W4A16 with zeros": group("W4A16_ASYM", group_size=32),
    "W4A16 by channel with zeros": group("W4A16_ASYM", strategy="channel", group_size=None),
    "W4A16 in groups of 8": group("W4A16", group_size=8),
    "W4A8 in bytes": group("W4A8", group_size=32) | {"format": "int-quantized"},
    "NVFP4": group("NVFP4"),
    "MXFP4": group("MXFP4"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")

    def write(name):
        if not (folder / name).exists():
            family, groups = MODELS[name]
            source = tiny_model(folder / f"{name}_source", family, **SIZES)
            compress(folder / name, tensors_of(source), groups, source=source)
        return Pair(folder / name)

    return write


def one_matrix(folder, scheme, shape=(141, 160)):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + torch.linspace(-1, 1, shape[1])
    return compress(folder, {f"{LAYER}.weight": weight}, [scheme])


def edited(pair, folder, tensors=None, **settings):
    """A copy with other settings and tensors. A tensor that is None is left out."""
    settings = config_of(pair.quantized)["quantization_config"] | settings
    stored = {name: each for name, each in (tensors_of(pair.quantized) | (tensors or {})).items() if each is not None}
    return Pair(folder).save(pair.plain, settings, stored, tensors_of(pair.plain))


def with_weights(pair, **weights):
    (scheme,) = config_of(pair.quantized)["quantization_config"]["config_groups"].values()
    return {"group_0": scheme | {"weights": scheme["weights"] | weights}}


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_answers_as_its_dequantised_model_from_every_tier(written, tmp_path, name, tp_size):
    assert_served_as_plain(written(name), tmp_path, tp_size)


@pytest.mark.parametrize("name", MODELS)
def test_the_config_predicts_each_layers_format(written, name):
    assert_predicted(written(name), assert_same_matrices(written(name)))


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_transformers_dequantises_the_written_checkpoint_to_the_same_reference(written):
    pair, settings = written("fp8"), CompressedTensorsConfig(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(pair.quantized, quantization_config=settings).state_dict()
    assert all(torch.equal(theirs[name], tensor) for name, tensor in tensors_of(pair.plain).items())


@pytest.mark.parametrize("name", GROUPS)
def test_a_matrix_has_the_librarys_values(tmp_path, name):
    pair = one_matrix(tmp_path, GROUPS[name])
    weights = assert_same_matrices(pair)
    assert weights[LAYER].fp8_inputs == (name.startswith("FP8 by"))
    if "groups of 8" not in name:
        assert_predicted(pair, weights)


def test_scales_of_one_byte_take_two(tmp_path):
    for name in ("NVFP4", "MXFP4"):
        assert assert_same_matrices(one_matrix(tmp_path / name, GROUPS[name]))[LAYER].scales.dtype is torch.bfloat16


@pytest.mark.parametrize("preset", ["W8A8", "W8A16"])
def test_a_width_that_fills_no_whole_word_is_padded(tmp_path, preset):
    scheme = group(preset, strategy="channel", group_size=None)
    assert assert_same_matrices(one_matrix(tmp_path, scheme, (9, 37)))[LAYER].depth == 48


@pytest.mark.parametrize("actorder", ["group", True])
def test_actorder_gives_each_column_its_group(tmp_path, actorder):
    """The library no longer writes `weight_g_idx`. Its codes and its values are shuffled alike, as it did then."""
    pair = one_matrix(tmp_path / "in order", GROUPS["W8A16 with zeros"])
    order = torch.randperm(160, generator=torch.Generator().manual_seed(1))
    codes = tensors_of(pair.quantized)[f"{LAYER}.weight_packed"].view(torch.uint8)[:, order].contiguous()
    tensors = {f"{LAYER}.weight_packed": codes.view(torch.int32), f"{LAYER}.weight_g_idx": order.int() // 32}
    shuffled = edited(pair, tmp_path, tensors, config_groups=with_weights(pair, actorder=actorder))
    save(shuffled.plain, {name: each[:, order] for name, each in tensors_of(pair.plain).items()}, {})
    assert assert_same_matrices(shuffled)[LAYER].order is not None


def test_an_early_version_saved_zeros_and_groups_that_mean_nothing(tmp_path):
    pair = one_matrix(tmp_path / "new", GROUPS["W4A16"])
    idle = {"weight_zero_point": torch.zeros(141, 5, dtype=torch.int8), "weight_g_idx": torch.full((160,), -1).int()}
    old = edited(pair, tmp_path, {f"{LAYER}.{part}": each for part, each in idle.items()})
    weight = assert_same_matrices(old)[LAYER]
    assert (weight.zeros, weight.order) == (None, None)


def test_experts_that_the_library_stacked_answer_the_same(written, tmp_path):
    pair = written("nvfp4")
    stacked = MoEExpertPacker.from_pretrained(pair.quantized).process(tensors_of(pair.quantized))
    assert stacked["model.layers.0.mlp.experts.gate_up_proj.weight_global_scale"].shape == (6, 2)
    with start(save(tmp_path, stacked, {}, pair.quantized), tp_size=2) as engine:
        assert ask(engine, Reference(pair.plain), TOKENS) == {}


@pytest.mark.parametrize(("family", "ignore"), [("qwen3_vl", []), ("idefics3", ["re:.*vision_model"])])
def test_a_vision_model_is_read_under_its_other_names_with_its_tower_quantised_or_not(tmp_path, family, ignore):
    source = tiny_vision_model(tmp_path / "source", family)
    groups = [group("FP8_DYNAMIC", [r"re:model\.(language|text)_model\..*mlp"]), group("W8A8")]
    pair = compress(tmp_path, tensors_of(source), groups, ["lm_head", "re:.*(pos_embed|_embedding)", *ignore], source)
    with start(pair.quantized, tp_size=2) as engine:
        VisionReference(pair.plain).assert_same(CHAT, engine.chat(CHAT, greedy()))


def test_dummy_weights_take_the_checkpoints_formats_and_other_settings_share_no_pages(written, tmp_path):
    pair, hits = written("int4"), []
    other = edited(pair, tmp_path / "other", ignore=["lm_head", "re:.*gate$", "re:.*o_proj$"])
    for folder in (pair.quantized, other.quantized, pair.quantized):
        with start(folder, tmp_path / "store", load_format="dummy") as engine:
            hits.append(tiers(engine.generate(TOKENS, greedy())))
            engine.flush_cache("all")
    assert hits == [{}, {}, {"storage": 48}]


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("FP8 by tensor", "weight_scale", None, "no tensor .*up_proj.weight_scale$"),
        ("FP8 by channel", "weight_scale", lambda scales: scales[:2], r"weight_scale is \[2, 1\] .* but \[141, 1\]"),
        ("FP8 by block", "weight_scale", lambda scales: scales[:1], r"weight_scale is \[1, 2\] .* but \[2, 2\]"),
        ("FP8 by block", "weight_scale", lambda scales: scales * torch.nan, "has a scale that is not finite"),
        ("FP8 by tensor", "weight", lambda codes: codes.to(torch.float8_e5m2), "weight is F8_E5M2 .* but F8_E4M3"),
        ("FP8 by tensor", "weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype), "a value that is NaN"),
        ("FP8 by tensor", "weight", torch.Tensor.bfloat16, None),
        ("W8A8", "weight", lambda codes: codes.view(torch.uint8), "weight is U8 in the checkpoint, but I8"),
        ("W4A8 in bytes", "weight", lambda codes: codes * 2, "weight has a value that does not fit in 4 bits"),
        ("W4A16 with zeros", "weight_zero_point", None, "no tensor .*up_proj.weight_zero_point"),
        ("NVFP4", "weight_global_scale", None, "no tensor .*up_proj.weight_global_scale"),
        ("NVFP4", "weight_global_scale", torch.zeros_like, "weight_global_scale is zero"),
        ("MXFP4", "weight_scale", lambda scales: scales | 255, "weight_scale has a scale that is not finite"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_by_name(tmp_path, name, part, change, message):
    pair = one_matrix(tmp_path / "whole", GROUPS[name])
    damaged = edited(
        pair, tmp_path, {f"{LAYER}.{part}": change and change(tensors_of(pair.quantized)[f"{LAYER}.{part}"])}
    )
    with (
        pytest.raises(ConfigError, match=message or "up_proj.weight_scale', for which"),
        matrices_of(damaged.quantized) as matrices,
    ):
        matrices.read(LAYER, (141, 160))


def test_zeros_beside_a_config_that_says_symmetric_are_refused(tmp_path):
    pair = one_matrix(tmp_path / "whole", GROUPS["W4A16 with zeros"])
    wrong = edited(pair, tmp_path, config_groups=with_weights(pair, symmetric=True))
    with pytest.raises(ConfigError, match="weight_zero_point', for which"), matrices_of(wrong.quantized) as matrices:
        matrices.read(LAYER, (141, 160))


def test_a_quantised_layer_that_no_group_targets_is_read_only_if_the_config_has_one_layout(tmp_path):
    pair = one_matrix(tmp_path / "whole", GROUPS["W8A8"])
    groups = {"group_0": group("W8A8", ["re:.*o_proj"])}
    assert assert_same_matrices(edited(pair, tmp_path / "one", config_groups=groups, ignore=[LAYER]))
    groups["group_1"] = group("W4A8", ["re:.*q_proj"])
    with pytest.raises(ConfigError, match=r"up_proj\.weight is quantised, but no group"):
        assert_same_matrices(edited(pair, tmp_path / "two", config_groups=groups))
