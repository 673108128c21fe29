"""Vision models on CUDA, with random weights and no network."""

import pytest
import torch

from spillover import SamplingParams
from spillover.workers.models.vision.encoder import TileEncoder
from spillover.workers.rank.graphs.decode import DecodeGraphs
from tests.engines import greedy
from tests.pictures import picture, user_turn
from tests.vision_models import VISION_FAMILIES, VisionReference, tiny_vision_model
from tests.workers.models.vision.cases import CHAT, assert_batch_is_same, assert_every_tier_is_same, record_calls

# Each family's tower at its published width, which picks the kernels. Then the side of its largest image, in pixels.
QWEN = {"depth": 2, "num_heads": 16, "patch_size": 14}
QWEN_PROCESSOR = {"patch_size": 14, "max_pixels": 12845056}
WIDE_TOWERS = {
    "qwen2_vl": (QWEN | {"embed_dim": 1280, "mlp_ratio": 4}, QWEN_PROCESSOR, 3584),
    "qwen2_5_vl": (QWEN | {"hidden_size": 1280, "intermediate_size": 3420, "window_size": 112}, QWEN_PROCESSOR, 3584),
    "qwen3_vl": (
        QWEN | {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "num_position_embeddings": 2304},
        {"patch_size": 16, "max_pixels": 16777216},
        4096,
    ),
    "idefics3": (
        {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "image_size": 512, "patch_size": 16},
        {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}},
        1024,
    ),
}


@pytest.fixture
def start(start):
    return lambda *args, **options: start(*args, skip_tokenizer_init=False, **options)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_matches_transformers_chunked_batched_and_from_every_tier(start, tmp_path, monkeypatch, family):
    folder = tiny_vision_model(tmp_path / "model", family)
    reference = VisionReference(folder)
    with start(folder, tmp_path / "store", chunked_prefill_size=29) as engine:
        replays = record_calls(monkeypatch, DecodeGraphs, "run")
        assert_every_tier_is_same(engine, reference)
        assert_batch_is_same(engine, reference)
    assert replays


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
def test_encoding_never_waits_for_the_device(device, start, tmp_path, monkeypatch, family):
    if device != "cuda":
        pytest.skip("only a GPU can be waited for")
    encode, calls = TileEncoder.__call__, []

    def strictly(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            calls.append(images := encode(*args))
            return images
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with start(tiny_vision_model(tmp_path, family), disable_radix_cache=True, disable_overlap_schedule=True) as engine:
        monkeypatch.setattr(TileEncoder, "__call__", strictly)
        engine.chat(CHAT, greedy())
    assert calls


@pytest.mark.parametrize("family", WIDE_TOWERS)
def test_a_tower_of_real_width_in_bfloat16_is_close_and_takes_its_largest_image(device, start, tmp_path, family):
    tower, processor, largest_side = WIDE_TOWERS[family]
    text = {"max_position_embeddings": 17000}
    folder = tiny_vision_model(tmp_path, family, text=text, vision=tower, processor=processor)
    chat, pool = [user_turn(picture(300, 200), "What is it?")], {"page_size": 64, "max_total_tokens": 17024}
    (token,), (logprob,) = VisionReference(folder).greedy(chat, (), 1)
    with start(folder, dtype="bfloat16", attention_backend="triton" if device == "cuda" else "torch", **pool) as engine:
        (scores,) = engine.chat(chat, SamplingParams(max_tokens=1, logprobs=20)).logprobs
        assert dict(scores.top)[token] == pytest.approx(logprob, abs=0.2)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before_bytes = torch.cuda.memory_allocated()
            engine.chat([user_turn(picture(largest_side, largest_side, format="JPEG"))], greedy(2))
            assert torch.cuda.max_memory_allocated() - before_bytes < 4 << 30  # One head's scores would take 8 GiB.
