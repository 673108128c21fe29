"""The start-up check on a card: it refuses wrong kernels and graphs, and passes right ones in every dtype."""

import pytest

from spillover.errors import ConfigError
from spillover.workers.rank.graphs import piecewise
from tests.workers.quantization.kv_scaled import add_kv_scales
from tests.workers.rank.wrong_kernels import FAULTS, KV_SCALE_FAULTS, break_kernel, freeze_replays


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_refused_by_name(start, tiny_of, monkeypatch, name):
    family, kernel, fault, finding = FAULTS[name]
    break_kernel(monkeypatch, kernel, fault)
    with pytest.raises(ConfigError, match=f"the start-up check failed: .*{finding}"):
        start(tiny_of(family)[0]).close()


@pytest.mark.parametrize("name", KV_SCALE_FAULTS)
def test_a_kernel_that_ignores_a_kv_scale_is_refused(start, tiny_of, tmp_path, monkeypatch, name):
    kernel, fault, finding = KV_SCALE_FAULTS[name]
    break_kernel(monkeypatch, kernel, fault)
    with pytest.raises(ConfigError, match=f"the start-up check failed: .*{finding}"):
        start(add_kv_scales(tiny_of("llama")[0], tmp_path / "model"), kv_cache_dtype="fp8_e4m3").close()


def test_a_deterministic_matmul_whose_last_bit_follows_the_batch_is_refused(device, start, tiny_of, monkeypatch):
    if device != "cuda":
        pytest.skip("only a GPU's tiles follow the batch")

    def prepared_by_size(prepare, *args):
        layer = prepare(*args)
        return lambda x: layer(x) * (1 + 2**-22 * (len(x) > 100))

    break_kernel(monkeypatch, "linear", prepared_by_size)
    with pytest.raises(ConfigError, match=r"other bits in a larger batch.*--enable-deterministic-inference"):
        start(tiny_of("llama")[0], enable_deterministic_inference=True).close()


def test_a_graph_that_ignores_its_inputs_is_refused(start, tiny_of, monkeypatch):
    freeze_replays(monkeypatch)
    with pytest.raises(ConfigError, match=r"for a batch of 1 .*--disable-cuda-graph"):
        start(tiny_of("llama")[0]).close()


def test_pieces_that_skip_a_layers_attention_are_refused(start, tiny_of, monkeypatch):
    attend = piecewise._Gaps._attend
    monkeypatch.setattr(piecewise._Gaps, "_attend", lambda gaps, call, layer: layer or attend(gaps, call, layer))
    with pytest.raises(ConfigError, match=r"for a prefill of .*--disable-cuda-graph"):
        start(tiny_of("llama")[0]).close()


@pytest.mark.parametrize(("dtype", "kv_cache_dtype"), [("bfloat16", "auto"), ("float16", "fp8_e4m3")])
@pytest.mark.parametrize(
    "family",
    ["gemma2", "gemma4_text", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h", "glm_moe_dsa"],
)
def test_rounding_is_no_reason_to_refuse(start, tiny_of, family, dtype, kv_cache_dtype):
    with start(tiny_of(family)[0], dtype=dtype, kv_cache_dtype=kv_cache_dtype) as engine:
        assert engine.info.dtype == dtype
