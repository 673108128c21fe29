"""GPTQ, AWQ and AutoRound checkpoints that AutoRound wrote, against its own dequantisation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from spillover.errors import ConfigError
from spillover.kernels.quantized import pack_nibbles
from spillover.workers.quantization.published import readers
from tests.adapters import merged_adapter
from tests.engines import ask, start
from tests.models import Reference, tiny_model
from tests.workers.quantization.published.checkpoints import (
    SIZES,
    TOKENS,
    Pair,
    assert_predicted,
    assert_same_matrices,
    assert_served_as_plain,
    config_of,
    save,
    tensors_of,
)

pytestmark = [pytest.mark.usefixtures("forked_ranks"), pytest.mark.slow]

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto_round")
    tiny_model(folder / "dense", "qwen2", **SIZES)
    tiny_model(folder / "experts", "qwen3_moe", **SIZES, num_experts=4)
    command = [sys.executable, "-m", "tests.workers.quantization.published.auto_round_writer", str(folder)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "AR_WORK_SPACE": str(folder / "work")}
    done = subprocess.run(command, cwd=Path(__file__).parents[4], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return lambda name: Pair(folder / name)


def edited(pair, folder, settings=None, tensors=None):
    """A copy with other settings and tensors. A tensor that is None is left out."""
    settings = config_of(pair.quantized)["quantization_config"] | (settings or {})
    stored = {name: each for name, each in (tensors_of(pair.quantized) | (tensors or {})).items() if each is not None}
    return Pair(folder).save(pair.plain, settings, stored, tensors_of(pair.plain))


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", ["awq", "gptq", "desc_act", "auto_round"])
def test_a_checkpoint_answers_as_its_dequantised_model_from_every_tier(written, tmp_path, name, tp_size):
    assert_served_as_plain(written(name), tmp_path, tp_size)


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq_experts", "desc_act", "auto_round"])
def test_each_matrix_has_the_librarys_values_in_the_format_that_the_config_predicts(written, name):
    assert_predicted(written(name), assert_same_matrices(written(name)))


def test_a_large_matrix_is_sorted_a_few_rows_at_a_time(written, monkeypatch):
    monkeypatch.setattr(readers, "_CODES_AT_ONCE", 5000)
    assert assert_same_matrices(written("desc_act"))[UP].order is not None


def test_an_adapter_adds_to_weights_whose_columns_are_sorted(written, tmp_path):
    pair = written("desc_act")
    adapter = merged_adapter(tmp_path / "a", (reference := Reference(pair.plain)).model, layers="_proj")
    with start(pair.quantized, tp_size=2, lora_paths={"a": adapter}) as engine:
        assert ask(engine, reference, TOKENS, lora_path="a") == {}


def test_a_layer_has_its_own_bits_and_groups(written):
    weights = assert_same_matrices(written("gptq"))
    assert weights["model.layers.0.self_attn.o_proj"].element == "int8"
    assert [weights[f"model.layers.{layer}.mlp.down_proj"].group_size for layer in (0, 1)] == [192, 32]
    assert (weights["lm_head"].element, weights["lm_head"].zeros, weights["lm_head"].order) == ("int4", None, None)


def test_gptq_v2_stores_its_zeros_as_they_are(written, tmp_path):
    """AutoRound's own packing of asymmetric weights is GPTQ's second format."""
    pair = written("auto_round")
    settings = config_of(written("gptq").quantized)["quantization_config"]
    dynamic = {pattern: each | {"sym": False} if each else each for pattern, each in settings["dynamic"].items()}
    settings |= {"checkpoint_format": "gptq_v2", "sym": False, "dynamic": dynamic}
    assert assert_same_matrices(Pair(tmp_path).save(None, settings, tensors_of(pair.quantized), tensors_of(pair.plain)))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_zero_has_borrowed_from_the_next_row(tmp_path, bits):
    """GPTQModel makes the first format from the second by one subtraction from each whole word."""
    zeros = torch.tensor([0, 5, 0, 0, 9, 0, 15, 0, 3, 0, 1, 0, 7, 2, 0, 6], dtype=torch.uint8)
    packed = pack_nibbles(zeros) if bits == 4 else zeros
    tensors = {
        f"{UP}.qweight": torch.zeros(bits, 16, dtype=torch.int32),
        f"{UP}.qzeros": packed.view(torch.int32).view(1, -1) - (0x11111111 if bits == 4 else 0x01010101),
        f"{UP}.scales": torch.ones(1, 16),
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
    plain = {f"{UP}.weight": -zeros.float().view(16, 1).expand(16, 32)}
    assert assert_same_matrices(Pair(tmp_path).save(None, settings, tensors, plain))


def test_zeros_that_vary_count_although_the_config_says_symmetric(written, tmp_path):
    assert assert_same_matrices(edited(written("gptq_experts"), tmp_path, {"sym": True}))[UP].zeros is not None


def test_groups_out_of_order_count_although_the_config_has_no_desc_act(written, tmp_path):
    assert assert_same_matrices(edited(written("desc_act"), tmp_path, {"desc_act": False}))[UP].order is not None


def test_a_layer_is_read_as_it_is_stored_whatever_the_list_of_skipped_ones_says(written, tmp_path):
    for index, skipped in enumerate([[], ["up_proj", "gate"]]):
        assert UP in assert_same_matrices(
            edited(written("awq"), tmp_path / str(index), {"modules_to_not_convert": skipped})
        )


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq_experts", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": False, "damp_percent": 0.01}),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}),
    ],
)
def test_an_old_checkpoint_has_its_settings_in_a_file_and_zeros_for_biases(written, tmp_path, name, file, settings):
    pair = written(name)
    tensors = tensors_of(pair.quantized)
    biases = {key.replace(".scales", ".bias"): 0 * each[0] for key, each in tensors.items() if key.endswith(".scales")}
    folder = save(tmp_path, tensors | biases, {}, pair.plain)
    (folder / file).write_text(json.dumps(settings))
    with start(folder) as engine:
        assert ask(engine, Reference(pair.plain), TOKENS) == {}


def test_a_bias_that_the_model_has_no_place_for_is_refused_unless_it_is_zero(written, tmp_path):
    pair = edited(written("awq"), tmp_path, tensors={f"{UP}.bias": torch.eye(192)[7]})
    with pytest.raises(ConfigError, match=f"{UP}.bias', for which the model .* has no place"):
        assert_same_matrices(pair)


@pytest.mark.parametrize(
    ("name", "settings", "part", "change", "message"),
    [
        ("gptq", {}, "scales", None, "no tensor .*up_proj.scales"),
        ("awq", {}, "qzeros", None, "no tensor .*up_proj.qzeros"),
        ("desc_act", {}, "g_idx", None, "no tensor .*up_proj.g_idx"),
        ("desc_act", {}, "g_idx", lambda groups: groups + 1, "up_proj.g_idx names a group outside 0 to 1"),
        ("gptq", {}, "g_idx", lambda groups: groups * 0 - 1, "up_proj.g_idx names a group outside 0 to 1"),
        ("gptq", {}, "qweight", torch.Tensor.short, "up_proj.qweight is I16 in the checkpoint, but I32"),
        ("awq", {}, "scales", lambda scales: scales / 0, "up_proj.scales has a scale that is not finite"),
        ("awq", {}, "qweight", lambda words: words.T, r"up_proj.qweight is \[24, 128\] .* but \[128, 24\]"),
        ("awq", {"group_size": 32}, "scales", torch.clone, r"qzeros is \[\d, \d+\] in the checkpoint"),
        ("gptq_experts", {"bits": 8}, "scales", torch.clone, r"qweight is \[\d+, \d+\] in the checkpoint"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "scales", torch.clone, "zero point 7, but a symmetric one is 8"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused_by_name(
    written, tmp_path, name, settings, part, change, message
):
    tensor = tensors_of(written(name).quantized)[f"{UP}.{part}"]
    pair = edited(written(name), tmp_path, settings, {f"{UP}.{part}": change and change(tensor)})
    with pytest.raises(ConfigError, match=message):
        assert_same_matrices(pair)
