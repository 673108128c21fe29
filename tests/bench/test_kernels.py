"""`spillover bench kernels` on the CPU: what it reports, never how fast."""

import json
import math
import subprocess
import sys

import pytest
import torch

from spillover.bench.kernels import command as bench
from spillover.bench.kernels.cases import KERNELS, SHAPES, KernelCases
from spillover.bench.limits import DeviceLimits
from spillover.errors import ConfigError
from spillover.kernels.reference import TorchKernels

LIMITS = {"memory": "memory_bytes_per_s", "matmul": "matmul_flops", "host": "host_to_device_bytes_per_s"}
WITHOUT_SERVERS = """
import sys
sys.modules.update(ray=None, fastapi=None)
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
    assert [row["kernel"] for row in report["rows"]] == [name for name in KERNELS for _ in range(2)]
    for row in report["rows"]:
        assert (row["bound"] == "host") == (row["kernel"] in ("load", "offload"))
        for timing in row["timings"].values():
            assert 0 < timing["seconds"] < math.inf
            assert timing["share_of_limit"] == pytest.approx(timing["rate"] / report["limits"][LIMITS[row["bound"]]])


def test_sdpa_computes_the_same_attention_and_flashinfers_absence_is_explained(report):
    beside = [row for row in report["rows"] if row["timings"].keys() != {"ours"}]
    assert {row["kernel"] for row in beside} == {"decode", "mla-decode", "prefill"}
    for row in beside:
        assert row["timings"].keys() == {"ours", "sdpa"}
        assert row["timings"]["sdpa"]["max_difference"] < 1e-4
    [note] = report["notes"]
    assert note.startswith("FlashInfer was left out: ")


def test_work_is_what_the_result_needs():
    cases = KernelCases(TorchKernels(torch.device("cpu"), torch.float32), torch.float8_e4m3fn, SHAPES["small"])
    assert next(cases.decode()).memory_bytes == 1024 * 2 * 3 * 64 + 2 * 9 * 64 * 4
    assert next(cases.mla_decode()).memory_bytes == 1024 * 576 + 4 * (576 + 512) * 4
    assert [*cases.prefill()][1].flops == 4 * 9 * 64 * sum(range(961, 1025))
    assert next(cases.load()).host_bytes == 8 * 2 * 3 * 64 * 64


def test_the_table_has_a_line_for_each_case_and_names_its_bound(capsys, monkeypatch):
    monkeypatch.setattr(bench, "measure_limits", lambda device, dtype: DeviceLimits(1e10, 1e11, 5e9))
    bench.main(["--device", "cpu", "--kv-cache-dtype", "fp8_e4m3", "--kernels", "prefill", "kv-write"])
    setup, limits, _, header, *lines, note = capsys.readouterr().out.splitlines()
    assert "backend torch" in setup
    assert limits == "measured limits: memory 10.0 GB/s, matmul 100.0 GFLOP/s, host to device 5.0 GB/s"
    assert header.split()[-2:] == ["FlashInfer", "SDPA"]
    assert [(line.split()[0], "FLOP/s" in line) for line in lines] == 2 * [("prefill", True)] + 2 * [
        ("kv-write", False)
    ]
    assert "FlashInfer" in note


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
