"""How much of a replayed decode on the `cpu` backend is left to Python."""

import logging

import pytest
import torch

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.cpu.runtime.launch import Program
from spillover.kernels.reference import TorchKernels
from spillover.workers.distributed.parallel import TPGroup
from spillover.workers.plans import Chunk, StepPlan
from spillover.workers.rank.warmup import start_runner
from tests.engines import greedy, start
from tests.models import tiny_model
from tests.workers.models.vision.cases import record_calls
from tests.workers.rank.test_warmup import model_of, resolve

# As in real models, every layer's width is a whole number of vectors, so no output is copied to drop its padding.
WHOLE_VECTORS = {"intermediate_size": 64, "moe_intermediate_size": 32}
LATENT = {"n_routed_experts": 32, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 16}


@pytest.mark.parametrize(
    ("family", "sizes", "per_layer"),
    [
        ("llama", {}, 0),
        ("gemma2", {"head_dim": 32}, 0),
        ("qwen3_moe", {"num_experts": 32}, 0),
        ("deepseek_v3", LATENT, 3),
    ],
)
def test_a_decode_returns_to_python_only_for_its_torch_operations(tmp_path, monkeypatch, family, sizes, per_layer):
    """DeepSeek joins the parts of its queries and of its keys, and adds its shared experts."""
    setup = resolve(tiny_model(tmp_path, family, **WHOLE_VECTORS, **sizes), max_running_requests=4)
    pool = torch.zeros(setup.pool_shape(0, 3))
    runner = start_runner(setup, model_of(setup, CpuKernels(setup.device, setup.dtype)), pool, TPGroup())
    plan = StepPlan(0, [Chunk(0, start, [start], 0, [1], None) for start in range(9)])  # as a draft is verified
    programs = record_calls(monkeypatch, Program, "__call__")
    _, hidden = runner.graphs.run(plan, None)
    assert len(programs) <= 2 + per_layer * len(pool)  # One may look up the embedding.
    assert torch.equal(hidden, runner.graphs.decodes.run_eagerly(plan.chunks, 9))


def test_a_step_that_cannot_be_recorded_runs_eagerly_and_says_why_once(tiny, monkeypatch, caplog):
    monkeypatch.setattr(CpuKernels, "silu_mul", TorchKernels.silu_mul)
    with caplog.at_level(logging.INFO, "spillover"), start(tiny, skip_tokenizer_init=True) as engine:
        assert len(engine.generate([1, 2, 3], greedy(3)).token_ids) == 3
    assert [message for message in caplog.messages if "eagerly" in message] == [
        f"{kind} run eagerly, because the torch call `silu` cannot be recorded" for kind in ("decodes", "prefills")
    ]
