"""The size that a config predicts for a model's weights, against the matrices that its kernels are given."""

import gc
import zlib
from contextlib import closing
from types import FunctionType, ModuleType

import pytest
import torch

from spillover.kernels.backends import select_kernels
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.loading.weight_files import WeightFiles
from spillover.workers.loading.weights import CheckpointWeights
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.load import build_model, read_spec, renamer
from spillover.workers.models.sizes import WeightSizer
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.quantization.scheme import LayerFormat
from spillover.workers.setup import Setup
from tests.kernels.counting import CountingKernels
from tests.models import FAMILIES, tiny_model
from tests.vision_models import tiny_vision_model

CPU = torch.device("cpu")
# Every width is whole groups, since the estimate leaves out the padding of a short one.
WIDTHS = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2, "head_dim": 64, "vocab_size": 320}
GATED_DELTA = {"num_hidden_layers": 4, "linear_value_head_dim": 32}
PARTICULARS = {
    "qwen3_moe": {"moe_intermediate_size": 192},
    "qwen3_next": GATED_DELTA | {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 192},
    "qwen3_5_text": GATED_DELTA | {"head_dim": 32},
    "nemotron_h": {
        "num_hidden_layers": 6,
        "mamba_head_dim": 32,
        "moe_intermediate_size": 192,
        "moe_shared_expert_intermediate_size": 192,
        "moe_latent_size": 64,
    },
    "gemma4_text": {
        "num_hidden_layers": 6,
        "moe_intermediate_size": 192,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 320,
    },
    "gemma4_unified_text": {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 6},
    "glm4_moe": {"moe_intermediate_size": 192},
    "deepseek_v2": {"moe_intermediate_size": 192, "v_head_dim": 64, "head_dim": 16},
    "deepseek_v3": {"moe_intermediate_size": 192, "v_head_dim": 64, "head_dim": 16, "q_lora_rank": 64},
    "deepseek_v32": {"moe_intermediate_size": 192, "v_head_dim": 64, "q_lora_rank": 64},
    "glm_moe_dsa": {"moe_intermediate_size": 192, "v_head_dim": 64, "q_lora_rank": 64},
    "dbrx": {
        "d_model": 384,
        "hidden_size": 384,
        "ffn_config": FAMILIES["dbrx"]["ffn_config"] | {"ffn_hidden_size": 192},
    },
    "qwen2": {"max_window_layers": 1},
}


class ByName:
    """A scheme in which a layer's size depends on its exact name, as far as layers that are merged may differ."""

    FORMATS = (LayerFormat("int4", 32, has_zeros=True), LayerFormat("fp8", scale_bytes=4), LayerFormat("int8", 64))

    def __init__(self):
        self.asked = set()

    def format_of(self, layer):
        self.asked.add(layer)
        if ".experts." in layer:
            return self.FORMATS[int(layer.split(".")[2]) % 2]
        return (*self.FORMATS, None)[zlib.crc32(layer.encode()) % 4]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    family = request.param
    return tiny_model(tmp_path_factory.mktemp(family), family, **WIDTHS | PARTICULARS.get(family, {}))


def build(folder, kernels, scheme, rank=0, num_ranks=1):
    spec = read_spec(folder)
    with closing(WeightFiles([folder / "model.safetensors"])) as files:
        weights = CheckpointWeights(files, renamer(spec.architecture.family))
        shard = Shard(spec.architecture, weights, kernels, TPGroup(rank, num_ranks), scheme)
        return build_model(shard, 16, spec.image_format)


def given_bytes(folder, *arguments):
    build(folder, kernels := CountingKernels(CPU, torch.float32), *arguments)
    return kernels.size_bytes


def test_unquantised_it_is_the_parameters_times_their_size(folder):
    model = read_spec(folder).architecture
    assert sum(WeightSizer(None, 2).sizes(model)) == 2 * model.num_parameters


@pytest.mark.parametrize(("method", "num_ranks"), [("int8", 1), ("int4", 2), ("fp8", 3)])
def test_each_ranks_kernels_are_given_the_packed_size_of_its_shard(folder, method, num_ranks):
    sizer, model = WeightSizer(scheme := OnLoadScheme(method), 2), read_spec(folder).architecture
    for rank in range(num_ranks):
        assert given_bytes(folder, scheme, rank, num_ranks) == sum(sizer.sizes(sizer.shard(model, num_ranks, rank)))


def test_each_layer_is_sized_by_the_name_that_the_model_reads(folder):
    read, sized = ByName(), ByName()
    assert given_bytes(folder, read) == sum(WeightSizer(sized, 2).sizes(read_spec(folder).architecture))
    assert sized.asked <= read.asked


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_tower_is_sized_by_one_of_its_layers(tmp_path, family):
    given_bytes(tiny_vision_model(tmp_path, family), read := ByName())
    model, sized = read_spec(tmp_path).architecture, ByName()
    WeightSizer(sized, 2).sizes(model)
    assert sized.asked <= read.asked
    sized.format_of = lambda layer: LayerFormat("int8", scale_bytes=0)
    assert WeightSizer(sized, 2).sizes(model).vision == model.vision.num_parameters


@pytest.mark.parametrize("folder", ["llama", "qwen3", "deepseek_v3"], indirect=True)
@pytest.mark.parametrize("method", ["int8", "int4"])
def test_the_memory_check_counts_what_a_cpus_model_holds(folder, method):
    setup = Setup.resolve(ReplicaConfig(model=str(folder), device="cpu", quantization=method), 0)
    model = build(folder, select_kernels("cpu", CPU, torch.float32), setup.scheme)
    assert setup.weight_bytes == pytest.approx(reachable_bytes(model), rel=0.05)


def reachable_bytes(model):
    """Of every tensor that the model refers to, even through a closure."""
    seen, waiting, storages = set(), [model], {}
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, type | ModuleType):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        waiting += each.__closure__ or () if isinstance(each, FunctionType) else gc.get_referents(each)
    return sum(storages.values())
