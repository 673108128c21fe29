"""What `spillover bench latency` reports and refuses. Nothing here depends on how long a step takes."""

import dataclasses
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from spillover import cli
from spillover.bench.latency import command as latency
from spillover.bench.latency.one_batch import MIXED_RUNS, Driver
from spillover.bench.limits import DeviceLimits
from spillover.kernels.reference import TorchKernels
from spillover.plan.least_work import decode_bytes, prefill_flops
from spillover.workers.models.load import read_spec
from spillover.workers.models.spec import MoEConfig
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.rank.runner import Runner

SHORT = "--batch-size 3 --input-len 20 --output-len 5"


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(latency, "measure_limits", lambda *_: DeviceLimits(1e9, 1e12, 1e9))

    def run(line):
        capsys.readouterr()
        return cli.main(["bench", "latency", "--device", "cpu", *line.split()]), *capsys.readouterr()

    return run


def test_each_case_has_a_row_for_each_backend(bench, tiny):
    sweeps = "--batch-size 1,3 --input-len 8,70 --output-len 3 --attention-backend cpu,torch"
    status, out, _ = bench(f"{tiny} {sweeps} --json")
    rows = json.loads(out)["rows"]
    assert status == 0
    expected = [(size, length, backend) for size in (1, 3) for length in (8, 70) for backend in ("cpu", "torch")]
    assert [(row["batch_size"], row["input_len"], row["backend"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("backend", "itemsize", "method"), [("cpu", 2, None), ("torch", 4, None), ("torch", 4, "int4")]
)
def test_shares_are_the_least_work_over_the_time_and_the_limit(bench, tiny, monkeypatch, backend, itemsize, method):
    monkeypatch.setattr(Driver, "prefill_s", lambda *_: 2.0)
    monkeypatch.setattr(Driver, "decode_step_s", lambda *_: 0.5)
    flags = f"--load-format dummy --attention-backend {backend}" + (f" --quantization {method}" if method else "")
    (row,) = json.loads(bench(f"{tiny} {SHORT} {flags} --json")[1])["rows"]
    model = read_spec(tiny).architecture
    assert (row["prefill_tokens_per_s"], row["decode_tokens_per_s"], row["decode_step_ms"]) == (30, 6, 500)
    assert row["prefill_share_of_matmul"] == pytest.approx(prefill_flops(model, 3, 20) / 2e12)
    size_bytes = decode_bytes(model, 3, 22, itemsize, 4, method and OnLoadScheme(method))
    assert row["decode_share_of_bandwidth"] == pytest.approx(size_bytes / 0.5e9)


@pytest.fixture
def steps(monkeypatch):
    chunks, start = [], Runner.start
    monkeypatch.setattr(Runner, "start", lambda *args: (chunks.append(args[1].chunks), start(*args))[1])
    return chunks


def test_a_hit_computes_only_its_new_tokens_and_is_set_against_its_floor(bench, tiny, steps):
    status, out, _ = bench(f"{tiny} --batch-size 2 --cached-len 150 --input-len 8 --output-len 2 --json")
    (row,), model = json.loads(out)["rows"], read_spec(tiny).architecture
    assert status == 0
    assert sum((chunk.start, len(chunk.tokens)) == (150, 8) for step in steps for chunk in step) == 4 * 2
    read_ms = decode_bytes(model, 2, 158, 4, 4) / 1e9 * 1e3  # With these limits, reading is the bottleneck.
    assert row["prefill_floor_ms"] == pytest.approx(read_ms)


def test_a_mixed_step_holds_the_batch_and_one_prompt_and_nothing_is_drafted(bench, tiny, steps):
    status, out, _ = bench(f"{tiny} {SHORT} --mixed-len 7 --sampling top-p --json")
    assert status == 0
    assert json.loads(out)["rows"][0]["mixed_step_ms"] > 0
    assert [sorted(len(chunk.tokens) for chunk in step) for step in steps].count([1, 1, 1, 7]) == MIXED_RUNS
    timed = [chunk for step in steps for chunk in step if len(step) >= 3 and chunk.start >= 20]
    assert {(chunk.sampling.temperature, chunk.sampling.top_p, len(chunk.draft)) for chunk in timed} == {(1, 0.9, 0)}


def test_a_chunked_batch_decodes_together_and_no_prefill_is_cached(bench, tiny, steps):
    assert bench(f"{tiny} --batch-size 3 --input-len 70 --output-len 9 --chunked-prefill-size 32")[0] == 0
    assert sum(len(step) == 3 and all(chunk.start >= 70 for chunk in step) for step in steps) >= 8
    ends = [chunk.start + len(chunk.tokens) for step in steps for chunk in step]
    assert ends.count(70) == 4 * 3  # each prompt of the decode's run and of the three timed prefills


def test_with_no_model_it_prints_a_table_for_a_built_in_one(bench):
    status, out, _ = bench("--batch-size 2 --input-len 4 --output-len 2")
    title, limits, _, headings, row = out.splitlines()
    assert (status, title) == (0, "a small Llama on cpu, float32, TP 1, no speculation")
    assert "matmul 1 TFLOP/s" in limits
    assert "of matmul" in headings
    assert row.split()[:5] == ["2", "4", "2", "greedy", "auto"]
    assert row.count("%") == 2


@pytest.mark.parametrize("line", ["", "{tiny} --tp-size 2"])
def test_correctness_passes(bench, tiny, line):
    status, out, _ = bench(f"{line.format(tiny=tiny)} {SHORT} --correctness --json")
    report = json.loads(out)
    (row,) = report["rows"]
    assert (status, report["tolerance"], row["num_tokens"], row["result"]) == (0, 1e-3, 15, "ok")


def test_correctness_fails_only_the_backend_with_a_wrong_kernel(bench, tiny, monkeypatch):
    silu_mul = TorchKernels.silu_mul
    monkeypatch.setattr(TorchKernels, "silu_mul", lambda self, x: 1.02 * silu_mul(self, x))
    monkeypatch.setattr("spillover.workers.rank.rank.check_kernels", lambda *_: None)  # It would refuse the start.
    status, out, _ = bench(f"{tiny} {SHORT} --correctness --attention-backend cpu,torch")
    assert (status, [line.split()[-1] for line in out.splitlines()[-2:]]) == (1, ["ok", "FAIL"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batch-size 1,x", "not a whole number"),
        ("--output-len 1", "from 2"),
        ("--input-len 2048", "past the context"),
        ("--attention-backend fast", "attention-backend should be"),
        ("--attention-backend flashinfer", "needs --device cuda"),
        ("--correctness --load-format dummy", "needs a checkpoint"),
        ("--batch-size 9 --chunked-prefill-size 8", "does not fit a step"),
        ("--batch-size 3 --input-len 40 --page-size 16 --max-total-tokens 64", "together"),
        ("--batch-size 99999", "--batch-size"),
        ("--sampling greedy,hot", "not 'hot'"),
        ("--correctness --cached-len 8", "for timing"),
        ("--batch-size 2 --mixed-len 7 --chunked-prefill-size 8", "does not fit a step"),
        ("--tolerance 1", "--tolerance needs --correctness"),
        ("--correctness --tolerance nan", "--tolerance should be"),
        ("--correctness --tolerance -1", "--tolerance should be"),
        ("--hicache-size 1", "unrecognized"),
    ],
)
def test_a_mistake_is_named(bench, tiny, line, message):
    status, out, err = bench(f"{tiny} {line}")
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]


def test_a_backend_that_cannot_run_is_refused_before_another_is_timed(bench, tiny):
    status, _, err = bench(f"{tiny} {SHORT} --attention-backend cpu,triton")
    assert (status, err) == (2, "spillover: --attention-backend triton needs --device cuda\n")


def test_a_backend_that_was_not_asked_for_and_cannot_run_loses_no_other_result(bench, tiny, monkeypatch):
    monkeypatch.setattr(latency, "_backends", lambda on_gpu: ["cpu", "flashinfer", "torch"])
    status, out, _ = bench(f"{tiny} {SHORT} --json")
    report = json.loads(out)
    assert (status, [row["backend"] for row in report["rows"]]) == (0, ["cpu", "torch"])
    assert report["notes"] == ["flashinfer was left out: --attention-backend flashinfer needs --device cuda"]


def test_a_prefills_flops_are_what_torch_counts(tiny, tiny_reference):
    """With one token, since transformers computes the masked half of attention too."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tiny_reference.model(torch.tensor([[1], [2]]))
    assert prefill_flops(read_spec(tiny).architecture, 2, 1) == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_a_decode_reads_only_the_chosen_experts_and_the_window(tiny):
    dense = read_spec(tiny).architecture
    mixture = MoEConfig(layers=(0, 1, 2), num_experts=8, num_chosen=2, width=dense.mlp_size)
    moe, sliding = dataclasses.replace(dense, mixture=mixture), dataclasses.replace(dense, windows=(10, 10, 10))
    expert_bytes = 3 * 3 * 96 * 131 * 2  # layers x matrices x hidden x width x itemsize
    for batch_size, num_experts in (1, 2), (1000, 8):
        extra_bytes = decode_bytes(moe, batch_size, 9, 2, 2) - decode_bytes(dense, batch_size, 9, 2, 2)
        assert extra_bytes == pytest.approx((num_experts - 1) * expert_bytes)
    assert decode_bytes(sliding, 1, 500, 2, 2) == decode_bytes(dense, 1, 10, 2, 2)
    assert decode_bytes(dense, 2, 10, 0, 1) == 2 * 10 * 3 * 2 * 3 * 16  # batch, tokens, layers, K/V, heads, dim
