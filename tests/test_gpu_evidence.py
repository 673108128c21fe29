import json
import os
import subprocess
import sys

import pytest

from tests.gpu import evidence

MACHINE = {"cards": ["Pretend 100"]}
PASSING = (["-c", "import os; print(os.environ['RATE'], 'GB/s')"], {"RATE": "3"})


@pytest.fixture
def root(tmp_path):
    for name in ("kernels/cuda/decode.py", "workers/rank/graphs.py", "cluster/router/router.py", "docs/start.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_evidence_is_absent_then_current_until_a_gpu_source_changes(root):
    assert evidence.status(root)[1].startswith("absent")
    evidence.run(root, MACHINE, [{"bench": PASSING}])
    assert json.loads((root / evidence.RECORD).read_text())["runs"]["bench"]["output"] == ["3 GB/s"]

    (root / "cluster/router/router.py").write_text("changed")
    has_passed, line = evidence.status(root)
    assert has_passed
    assert line.startswith("current: passed on Pretend 100")

    (root / "workers/rank/graphs.py").write_text("changed")
    (root / "kernels/cuda/decode.py").rename(root / "kernels/cuda/new.py")
    has_passed, line = evidence.status(root)
    assert not has_passed
    assert line.startswith("stale")
    assert line.endswith("kernels/cuda/decode.py, kernels/cuda/new.py, workers/rank/graphs.py")


def test_a_failure_is_recorded_and_the_later_stages_still_run(root):
    evidence.run(root, MACHINE, [{"good": PASSING, "bad": (["-c", "exit(3)"], {})}, {"bench": PASSING}])
    runs = json.loads((root / evidence.RECORD).read_text())["runs"]
    assert {name: each["exit_code"] for name, each in runs.items()} == {"good": 0, "bad": 3, "bench": 0}
    has_passed, line = evidence.status(root)
    assert not has_passed
    assert line.startswith("current: failed")


def test_a_hang_is_a_failure(root, monkeypatch):
    monkeypatch.setattr(evidence, "TIMEOUT_S", 0.1)
    evidence.run(root, MACHINE, [{"stuck": (["-c", "import signal; signal.pause()"], {})}])
    assert evidence.status(root)[1].startswith("current: failed")


def test_each_gpu_test_file_runs_once_and_flashinfer_compiles_beside_the_others():
    shared, alone, *_ = evidence.gpu_stages(memory_gib=10)
    commands = [" ".join(args).partition("tests/gpu")[2] for args, _ in (shared | alone).values()]
    others = f" --ignore {evidence.FLASHINFER} --ignore {evidence.ALONE}"
    assert (len(shared), commands) == (2, [others, "/test_flashinfer.py", "/test_memory.py"])


def test_every_source_pattern_still_names_a_file():
    assert [pattern for pattern in evidence.SOURCES if not any(evidence.ROOT.glob(pattern))] == []


def test_a_machine_with_no_gpu_does_not_pass_by_skipping():
    before, env = evidence.status(evidence.ROOT), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.gpu.evidence", "run"]
    done = subprocess.run(command, cwd=evidence.ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "sees no CUDA device" in done.stderr
    assert evidence.status(evidence.ROOT) == before
