"""`spillover bench kernels` on the CPU: what it reports, never how fast."""

import importlib.util
import inspect
import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from spillover.bench.kernels import attention, layers, quantized, sampling
from spillover.bench.kernels import command as bench
from spillover.bench.kernels.case import Inputs
from spillover.bench.kernels.shapes import SHAPES
from spillover.bench.limits import DeviceLimits
from spillover.bench.samplings import SAMPLINGS
from spillover.errors import ConfigError
from tests.servers import require

LIMITS = {"memory": "memory_bytes_per_s", "matmul": "matmul_flops", "host": "host_to_device_bytes_per_s"}
WITHOUT_SERVERS = """
import sys
sys.modules.update(ray=None, fastapi=None)
from spillover.bench import limits
limits._MAX_RUNS, limits._CACHE_FLUSH_BYTES = 3, 1 << 20
from spillover.bench.kernels.command import main
main(["--device", "cpu", "--json"])
"""


@pytest.fixture(scope="module")
def report():
    return json.loads(
        subprocess.run([sys.executable, "-c", WITHOUT_SERVERS], stdout=subprocess.PIPE, check=True).stdout
    )


def test_every_kernel_is_swept_and_set_against_a_measured_limit(report):
    assert (report["backend"], report["shape"], report["dtype"]) == ("cpu", "small", "float32")
    assert list(dict.fromkeys(row["kernel"] for row in report["rows"])) == bench.KERNELS
    for row in report["rows"]:
        assert (row["bound"] == "host") == (row["kernel"] in ("load", "offload"))
        for timing in row["timings"].values():
            assert 0 < timing["seconds"] < math.inf
            assert timing["share_of_limit"] == pytest.approx(timing["rate"] / report["limits"][LIMITS[row["bound"]]])


def test_sdpa_computes_the_same_attention_and_flashinfers_absence_is_explained(report):
    beside = [row for row in report["rows"] if "sdpa" in row["timings"]]
    assert {row["kernel"] for row in beside} == {"decode", "mla-decode", "prefill"}
    for row in beside:
        assert row["timings"].keys() == {"ours", "sdpa"}
        assert row["timings"]["sdpa"]["max_difference"] < 1e-4
    [note] = report["notes"]
    assert note.startswith("FlashInfer was left out: ")


def test_each_quantised_format_is_timed_beside_the_weights_that_it_rounds(report):
    rows = [row for row in report["rows"] if "unquantized" in row["timings"]]
    assert {(row["kernel"], row["size"].partition(",")[0]) for row in rows} == {
        (kernel, name) for kernel in ("quantized-matmul", "quantized-experts") for name in quantized.FORMATS
    }
    assert all(0 < row["timings"]["unquantized"]["max_difference"] < 1.5 for row in rows)


def test_the_batch_invariant_kernels_are_timed_beside_the_others_and_agree(capsys, monkeypatch):
    monkeypatch.setattr(bench, "measure_limits", lambda device, dtype: DeviceLimits(1e10, 1e11, 5e9))
    monkeypatch.setattr("spillover.bench.limits._MAX_RUNS", 3)
    monkeypatch.setattr("spillover.bench.limits._CACHE_FLUSH_BYTES", 1 << 20)
    kernels = ["uneven-decode", "draft", "mixed", "mla-prefill", "experts"]
    options = "--device cpu --attention-backend torch --beside deterministic --json --kernels"
    bench.main([*options.split(), *kernels])
    report = json.loads(capsys.readouterr().out)
    assert ({row["kernel"] for row in report["rows"]}, report["notes"]) == (set(kernels), [])
    assert all(row["timings"]["deterministic"]["max_difference"] < 1e-4 for row in report["rows"])


def test_flashinfers_sampler_is_called_as_its_signatures_say(monkeypatch, tmp_path):
    require(importlib.util.find_spec("flashinfer"), "FlashInfer is not installed; make test installs it")
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    installed, called = importlib.import_module("flashinfer.sampling"), []

    def bound(name):
        return lambda *args, **options: called.append(
            inspect.signature(getattr(installed, name)).bind(*args, **options)
        )

    stand_in = SimpleNamespace(**{name: bound(name) for name in vars(installed)})
    monkeypatch.setattr("flashinfer.sampling", stand_in)
    for name in "unfiltered", "top-p", "top-k":
        sampling.bind_flashinfer(torch.zeros(2, 8), SAMPLINGS[name])
    filters = [(call.arguments.get("top_k"), call.arguments.get("top_p")) for call in called]
    assert filters == [(None, None), (None, None), (None, 0.9), (20, 0.8)]


def test_work_is_what_the_result_needs():
    inputs = Inputs(SHAPES["small"], torch.device("cpu"), torch.float32, torch.float8_e4m3fn)
    token_bytes, query_bytes = 2 * 3 * 64, 2 * 9 * 64 * 4
    assert next(attention.decode(inputs)).work.memory_bytes == 1024 * token_bytes + query_bytes
    assert next(attention.uneven_decode(inputs)).work.memory_bytes == (1024 + 7 * 64) * token_bytes + 8 * query_bytes
    assert next(attention.draft(inputs)).work.memory_bytes == 1028 * token_bytes + 4 * query_bytes
    assert next(attention.decode(inputs, is_mla=True)).work.memory_bytes == 1024 * 576 + 4 * (576 + 512) * 4
    assert [*attention.prefill(inputs)][1].work.flops == 4 * 9 * 64 * sum(range(961, 1025))
    expanded, absorbed = (case.work.flops // (2 * 4) for case in attention.mla_prefill(inputs))
    assert expanded == sum(range(1, 65)) * 320 + 64 * 512 * 256
    assert absorbed == sum(range(505, 513)) * 1088 + 8 * 512 * 256
    loads = [case.work.host_bytes for case in layers.page_copy(inputs, "load_pages")]
    assert loads == [layer_pages * 64 * token_bytes for layer_pages in (8, 16 * 8, 16)]


def test_the_table_has_a_line_for_each_case_and_names_its_bound(capsys, monkeypatch):
    monkeypatch.setattr(bench, "measure_limits", lambda device, dtype: DeviceLimits(1e10, 1e11, 5e9))
    bench.main(["--device", "cpu", "--kv-cache-dtype", "fp8_e4m3", "--kernels", "prefill", "kv-write"])
    setup, limits, _, header, *lines, note, other_note = capsys.readouterr().out.splitlines()
    assert "backend torch" in setup
    assert limits == "measured limits: memory 10.0 GB/s, matmul 100.0 GFLOP/s, host to device 5.0 GB/s"
    assert header.split()[-2:] == ["limit", "SDPA"]
    assert [(line.split()[0], "FLOP/s" in line) for line in lines] == 2 * [("prefill", True)] + 2 * [
        ("kv-write", False)
    ]
    assert note.startswith("FlashInfer was left out")
    assert other_note.startswith("deterministic was left out")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--kernels", "softmax"], "softmax"),
        (["--fast"], "--fast"),
        (["--device", "cpu", "--attention-backend", "flashinfer"], "needs --device cuda"),
    ],
)
def test_a_bad_argument_is_refused_by_name(argv, cause):
    with pytest.raises(ConfigError, match=cause):
        bench.main(argv)
