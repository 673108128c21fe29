"""A quantised checkpoint beside the plain one that its library dequantises it to, and checks of one by the other."""

import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from spillover.kernels.quantized import QuantizedWeight, dequantized
from spillover.workers.loading.weight_files import WeightFiles
from spillover.workers.loading.weights import CheckpointWeights
from spillover.workers.quantization.choice import choose_format
from spillover.workers.quantization.published.scheme import read_scheme
from tests.engines import PAGE, assert_every_tier_is_same, prompt, start
from tests.models import Reference

TOKENS = prompt("quantised", 3 * PAGE + 7)

# At TP 2 the ranks take 96 inputs of o_proj each, which cuts a group of 64, and an MLP's three groups split unevenly.
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "moe_intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "vocab_size": 288,
}


@dataclass(frozen=True)
class Pair:
    folder: Path

    @property
    def quantized(self):
        return self.folder / "quantized"

    @property
    def plain(self):
        return self.folder / "plain"

    def save(self, source, settings, tensors, plain_tensors):
        """The tokenizer and the rest of the config come from `source`, if there is one."""
        save(self.quantized, tensors, {"quantization_config": settings}, source)
        save(self.plain, plain_tensors, {}, source)
        return self


def save(folder, tensors, config, source=None):
    folder.mkdir(parents=True, exist_ok=True)
    if source is not None:
        shutil.copytree(source, folder, dirs_exist_ok=True)
        config = config_of(source) | config
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@contextmanager
def matrices_of(folder):
    """The format through which a model would read this checkpoint. At the end, no tensor may be left unread."""
    with closing(WeightFiles([folder / "model.safetensors"])) as files:
        weights = CheckpointWeights(files)
        yield choose_format(weights, read_scheme(config_of(folder), folder), torch.device("cpu"))
        weights.refuse_unread(num_layers=8)


def assert_same_matrices(pair):
    """Checks all and some rows of every matrix, and returns by layer those that are quantised."""
    quantized = {}
    with matrices_of(pair.quantized) as matrices:
        for name, expected in tensors_of(pair.plain).items():
            if expected.ndim != 2:
                matrices._weights.read(name, tuple(expected.shape))
                continue
            layer, shape = name.removesuffix(".weight"), tuple(expected.shape)
            for rows in (slice(3, len(expected) - 1), slice(2, 2), slice(None)):
                weight = matrices.read(layer, shape, rows)
                assert weight.shape == expected[rows].shape
                if len(weight):
                    torch.testing.assert_close(dequantized(weight), expected[rows], rtol=1e-6, atol=0)
            if isinstance(weight, QuantizedWeight):
                assert all(tensor.is_contiguous() for tensor in weight.tensors)
                quantized[layer] = weight
    return quantized


def assert_predicted(pair, quantized):
    """The config alone must tell which layers stay packed, and how."""
    scheme = read_scheme(config_of(pair.quantized), pair.quantized)
    for name, tensor in tensors_of(pair.plain).items():
        if tensor.ndim == 2 and not (layer := name.removesuffix(".weight")).endswith(".kv_b_proj"):
            expected, weight = scheme.format_of(layer), quantized.get(layer)
            assert (expected is None) == (weight is None), layer
            if weight is not None:
                found = weight.element, weight.zeros is not None, weight.fp8_inputs, weight.scales.shape[1]
                num_groups = -(-tensor.shape[1] // (expected.group_size or tensor.shape[1]))
                assert found == (expected.element, expected.has_zeros, expected.fp8_inputs, num_groups), layer


def assert_served_as_plain(pair, store, tp_size):
    with start(pair.quantized, store, tp_size=tp_size, chunked_prefill_size=29) as engine:
        assert_every_tier_is_same(engine, Reference(pair.plain), TOKENS, 8)
