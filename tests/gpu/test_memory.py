"""Reads the whole card's memory, so `make test-gpu` runs this file alone."""

import json
import shutil

import pytest
import torch

from spillover import SamplingParams
from tests.engines import prompt, start
from tests.gpu.test_engine import LLAMA_3_8B

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("extra", ["nothing", "slots", "a draft model", "int4"])
def test_the_busiest_traffic_fills_the_fraction_stays_within_it_and_compiles_nothing(
    tiny, tmp_path, monkeypatch, extra
):
    """Prompts of rising size come first, since each would make an allocator with an empty cache grow."""
    import triton

    for file in tiny.glob("tokenizer*"):  # A draft model's tokenizer is compared with the model's.
        shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | {"num_hidden_layers": 4}))
    extras = {
        "slots": {"max_lora_rank": 128, "max_loras_per_batch": 32},
        "a draft model": {"speculative_draft_model_path": str(tmp_path)},
        "int4": {"quantization": "int4"},  # A long prompt widens its matrices into scratch memory.
    }
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "page_size": 64, "hicache_size": "1GiB"}
    options |= extras.get(extra, {})
    prompts = [prompt(index, 8000 if index % 100 == 99 else 1 + index % 50, 128256) for index in range(256)]
    costly = {"top_p": 0.9, "logprobs": 20, "prompt_logprobs": 1, "repetition_penalty": 1.1}
    params, compiled = SamplingParams(max_tokens=16, ignore_eos=True, **costly), []
    with start(tmp_path, device="cuda", max_total_tokens=None, mem_fraction_static=0.7, **options) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        for length in range(300, 8000, 700):
            engine.generate(prompt(length, length, 128256), params)
        engine.generate_batch(prompts, params)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
    assert 0.66 < 1 - free_bytes / total_bytes <= 0.7
    assert compiled == []
