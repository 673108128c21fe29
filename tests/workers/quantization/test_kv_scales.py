"""A checkpoint's KV scales: compressed-tensors writes them, and its own rounding of the cache is the judge."""

import math
import shutil
import statistics
from contextlib import closing
from functools import cache

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.modeling.kvcache import register_key_hook, register_value_hook
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file

from spillover.errors import ConfigError
from spillover.hicache.config import CacheConfig
from spillover.workers.config import ReplicaConfig
from spillover.workers.loading.weight_files import WeightFiles
from spillover.workers.loading.weights import CheckpointWeights
from spillover.workers.models.load import renamer
from spillover.workers.quantization.kv_scales import read_kv_scales
from spillover.workers.setup import Setup
from tests.engines import PAGE, ask, greedy, prompt, start, tiers
from tests.models import Reference, tiny_model
from tests.workers.quantization.kv_scaled import add_kv_scales
from tests.workers.quantization.published.checkpoints import SIZES, tensors_of
from tests.workers.quantization.published.compress import compress, group
from tests.workers.rank.wrong_kernels import KV_SCALE_FAULTS, break_kernel

pytestmark = pytest.mark.usefixtures("forked_ranks")

FP8 = {"kv_cache_dtype": "fp8_e4m3", "skip_tokenizer_init": True}
PROMPTS = [prompt(index, PAGE + 3) for index in range(9)]


def leave_fp8s_range(attention, factor):
    """Makes the cached values far too large or too small for FP8, and undoes that in the weights that they meet."""
    if hasattr(attention, "k_proj"):
        pairs = [(attention.k_proj.weight, attention.q_proj.weight), (attention.o_proj.weight, attention.v_proj.weight)]
    elif factor > 1:
        pairs = [(attention.kv_a_layernorm.weight, attention.kv_b_proj.weight)]
    else:  # Here the RoPE part needs the larger scale.
        rope = slice(-attention.qk_rope_head_dim, None)
        queries = attention.q_b_proj.weight.unflatten(0, (attention.num_heads, -1))
        pairs = [(queries[:, rope], attention.kv_a_proj_with_mqa.weight[rope])]
    for multiplied, divided in pairs:
        multiplied *= factor
        divided /= factor


@torch.no_grad()
def calibrate(folder, family, strategy="tensor"):
    """Saves a model with KV scales in `folder`, and returns the library's model, which rounds its cache by them."""
    model = Reference(tiny_model(folder, family, num_hidden_layers=2)).model
    scheme = QuantizationArgs(num_bits=8, type="float", strategy=strategy)
    apply_quantization_config(model, QuantizationConfig(config_groups={}, kv_cache_scheme=scheme))
    hooks, attentions = [], [layer.self_attn for layer in model.model.layers]
    for attention, factor in zip(attentions, [1024, 1 / 1024], strict=True):
        leave_fp8s_range(attention, factor)
        for register, scale in (register_key_hook, attention.k_scale), (register_value_hook, attention.v_scale):
            hooks.append(register(attention, lambda _, x, scale=scale: (scale.fill_(x.abs().max() / 448), x)[1]))
    model(torch.tensor(PROMPTS))
    for hook in hooks:
        hook.remove()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for attention in attentions if family == "deepseek_v3" else ():
        attention.k_scale.data = attention.v_scale.data = max(attention.k_scale, attention.v_scale).data
    return model


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    return cache(lambda family: (folder := tmp_path_factory.mktemp(family), calibrate(folder, family)))


@torch.no_grad()
def errors(model, completions):
    """How far each completion's log-probabilities are from the model's, for the same tokens."""
    tokens = torch.tensor([each + done.token_ids for each, done in zip(PROMPTS, completions, strict=True)])
    logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[:, len(PROMPTS[0]) - 1 :, 0]
    ours = torch.tensor([[entry.chosen for entry in done.logprobs] for done in completions])
    return (ours - logprobs).abs().amax(1).tolist()


@pytest.mark.parametrize(("family", "tp_sizes"), [("llama", (1, 2)), ("deepseek_v3", (2, 1))])
def test_a_scaled_cache_matches_the_librarys_at_any_tp_size_and_from_every_tier(calibrated, tmp_path, family, tp_sizes):
    folder, model = calibrated(family)
    visits = [[("all", {}), ("device", {"host": PAGE + 2})], [("all", {"storage": PAGE})]]
    for tp_size, flushes in zip(tp_sizes, visits, strict=True):
        with start(folder, tmp_path, tp_size=tp_size, chunked_prefill_size=29, **FP8) as engine:
            for flush, cached in flushes:
                engine.flush_cache(flush)
                completions = engine.generate_batch(PROMPTS, greedy(3))
                assert [tiers(each) for each in completions] == [cached] * len(PROMPTS)
                # Float32's own rounding may tip a value in a prompt or two to the next step of FP8.
                assert statistics.median(found := errors(model, completions)) < 1e-3
                assert max(found) < 0.25
            engine.flush_cache("all")


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_without_its_scales_that_checkpoint_would_be_far_off(calibrated, tmp_path, family):
    folder, model = calibrated(family)
    with start(add_kv_scales(folder, tmp_path / "ones", k_scale=1.0, v_scale=1.0), **FP8) as engine:
        assert statistics.median(errors(model, engine.generate_batch(PROMPTS, greedy(3)))) > 0.5


def test_scales_are_used_beside_quantised_weights(tmp_path):
    source = tiny_model(tmp_path / "source", **SIZES)
    pair, chosen = compress(tmp_path, tensors_of(source), [group("FP8")], source=source), []
    for folder in pair.quantized, pair.plain:  # These scales saturate most values.
        with start(add_kv_scales(folder, folder.with_suffix(".scaled"), 0.002, 0.001), **FP8) as engine:
            chosen.append([each.logprobs[0].chosen for each in engine.generate_batch(PROMPTS, greedy(1))])
    assert statistics.median(abs(ours - plain) for ours, plain in zip(*chosen, strict=True)) < 1e-3


def test_any_other_cache_stays_unrounded_whatever_the_scales_are(tmp_path):
    calibrate(folder := tmp_path / "by head", "llama", strategy="attn_head")
    with start(folder, attention_backend="torch") as engine:
        assert ask(engine, Reference(tiny_model(tmp_path / "plain", num_hidden_layers=2)), PROMPTS[0]) == {}
    (folder / "model.safetensors").unlink()  # The config is enough to refuse it.
    with pytest.raises(ConfigError, match=r"kv_cache_scheme has a scale for each head.*leave out --kv-cache-dtype"):
        start(folder, **FP8).close()


def test_scales_that_the_config_promises_must_be_there_unless_the_weights_are_dummies(calibrated, tmp_path):
    folder = tiny_model(tmp_path, num_hidden_layers=2)
    shutil.copy(calibrated("llama")[0] / "config.json", folder)
    with pytest.raises(ConfigError, match=r"KV scales lack model.layers.0.self_attn.k_scale"):
        start(folder, **FP8).close()
    start(folder, load_format="dummy", **FP8).close()


def test_page_names_hold_the_scales_that_were_applied(tiny, tmp_path, monkeypatch):
    root, roots = Setup.root, []
    monkeypatch.setattr(Setup, "root", lambda setup, _, *scales: roots.append(root(setup, [], *scales)) or roots[-1])
    scaled = [add_kv_scales(tiny, tmp_path / str(v_scale), v_scale=v_scale) for v_scale in (0.5, 0.25)]
    for folder, options in [(tiny, FP8), (scaled[0], FP8), (scaled[1], FP8), (scaled[0], {})]:
        start(folder, attention_backend="torch", **options).close()
    assert len(set(roots)) == 4
    for kv_cache_dtype, unscaled in ("fp8_e4m3", roots[0]), ("auto", roots[3]):
        config = ReplicaConfig(
            model=str(tiny), device="cpu", kv_cache_dtype=kv_cache_dtype, cache=CacheConfig(page_size=PAGE)
        )
        assert root(Setup.resolve(config, 0), []) == unscaled


@pytest.mark.parametrize("name", KV_SCALE_FAULTS)
def test_the_start_up_check_refuses_a_kernel_that_ignores_a_scale(tiny, tmp_path, monkeypatch, name):
    kernel, fault, finding = KV_SCALE_FAULTS[name]
    break_kernel(monkeypatch, kernel, fault)
    with pytest.raises(ConfigError, match=f"the start-up check failed: .*{finding}"):
        start(add_kv_scales(tiny, tmp_path / "model", k_scale=1.0, v_scale=1.0), **FP8).close()


@pytest.fixture
def read(tmp_path):
    """Reads the scales of a checkpoint that has only these tensors in each layer, and checks that none is left over."""

    def read(tensors, layers=range(3), attention="model.layers.{}.self_attn", family="llama", is_cache_fp8=True):
        named = {f"{attention.format(layer)}.{name}": value for layer in layers for name, value in tensors.items()}
        save_file({name: torch.as_tensor(value).clone() for name, value in named.items()}, tmp_path / "scales")
        with closing(WeightFiles([tmp_path / "scales"])) as files:
            weights = CheckpointWeights(files, renamer(family))
            scales = read_kv_scales(weights, None, 3, is_latent=False, is_cache_fp8=is_cache_fp8)
            weights.refuse_unread(num_layers=3)
        return scales

    return read


@pytest.mark.parametrize(
    "tensors",
    [
        {"k_scale": 2.0, "v_scale": torch.tensor([0.5], dtype=torch.bfloat16), "q_scale": 9.0, "prob_scale": 9.0},
        {"k_proj.k_scale": 2.0, "v_proj.v_scale": 0.5},
        {"k_proj.output_scale": [2.0], "v_proj.output_scale": [0.5], "q_proj.output_scale": [9.0]},
        {"k_scale": 2.0, "v_scale": 0.5, "k_proj.output_scale": 2.0},
        {"k_scale": 2.0, "v_scale": 0.5, "k_zero_point": torch.zeros(1, dtype=torch.float8_e4m3fn)},
    ],
    ids=" ".join,
)
def test_each_published_spelling_is_read(read, tensors):
    assert read(tensors) == [(2.0, 0.5)] * 3
    assert read(tensors, is_cache_fp8=False) == []


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("llama", "model.layers.{}.self_attn"),
        ("dbrx", "transformer.blocks.{}.norm_attn_norm.attn"),
        ("chatglm", "transformer.encoder.layers.{}.self_attention"),
    ],
)
def test_one_scale_serves_both_keys_and_values_under_any_familys_names(read, family, attention):
    assert read({"kv_scale": 2.0}, attention=attention, family=family) == [(2.0, 2.0)] * 3


@pytest.mark.parametrize(
    ("tensors", "layers", "refusal"),
    [
        ({"k_scale": 1.0, "v_scale": 1.0}, [0, 2], "lack model.layers.1.self_attn.k_scale"),
        ({"k_scale": 1.0}, range(3), "lack model.layers.0.self_attn.v_scale"),
        *(
            ({"k_scale": 1.0, "v_scale": bad}, range(3), f"v_scale is {bad:g}, ")
            for bad in (0.0, -1.0, math.inf, math.nan)
        ),
        ({"kv_scale": torch.tensor(1e-60, dtype=torch.float64)}, range(3), "kv_scale is 0, "),
        ({"kv_scale": 1.0, "v_scale": 2.0}, range(3), r"v_scale and \S*kv_scale give one KV scale different values"),
        ({"kv_scale": 1.0, "v_zero_point": torch.ones(1, dtype=torch.int8)}, range(3), "v_zero_point is not zero"),
        ({"kv_scale": [1.0, 2.0]}, range(3), "kv_scale has 2 scales"),
        ({"kv_scale": True}, range(3), r"kv_scale is BOOL \[\]"),
    ],
)
def test_a_scale_that_cannot_be_used_is_refused_by_name_but_only_for_an_fp8_cache(read, tensors, layers, refusal):
    with pytest.raises(ConfigError, match=refusal):
        read(tensors, layers)
    assert read(tensors, layers, is_cache_fp8=False) == []
