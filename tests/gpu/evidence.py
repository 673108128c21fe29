"""Runs the GPU tests and benchmarks, and records what they showed about which sources.

python -m tests.gpu.evidence run       what `make test-gpu` does
python -m tests.gpu.evidence status    whether the record is absent, current or stale; exits 0 if current and passed

A run ends within ten minutes. Its outcome is `failed`, `passed`, or `incomplete` if it has a *gap*: something that was
skipped, left out, cut off or not reached. Run again on the same machine and sources, it repeats only what had a gap.
"""

import hashlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
RECORD = "docs/gpu-evidence.json"
SOURCES = [
    "kernels/*.py",
    "kernels/cuda/**/*.py",
    "hicache/memory/*.py",
    *(f"workers/{folder}/**/*.py" for folder in ("adapters", "distributed", "models", "rank", "sampling")),
    *(f"workers/{name}.py" for name in ("gpus", "setup", "sizing")),
    "workers/images/*.py",
    "workers/loading/**/*.py",
    "workers/quantization/**/*.py",
    *(f"spillover/bench/{folder}/*.py" for folder in (".", "kernels", "latency")),
    "tests/gpu/*.py",
    "tests/kernels/**/*cases.py",
    "tests/exactness.py",
    "tests/workers/models/vision/cases.py",
]
ALONE = "tests/gpu/test_memory.py"
FLASHINFER = "tests/gpu/test_flashinfer.py"  # nvcc takes minutes, for which no other test should wait
LIMIT_S = 560  # With the last command's grace, a run ends within ten minutes.
GRACE_S = 5  # for an interrupted pytest to say what it has and has not done

_ATTENTION = "decode uneven-decode draft prefill mixed mla-decode mla-prefill"
_OTHER_KERNELS = "kv-write norm activation matmul routing experts lora sample logprobs load offload"
_STEPS = "latency --batch-size 1,32 --attention-backend"
TIMINGS = {
    "attention": f"kernels --kernels {_ATTENTION} --beside sdpa deterministic",
    "steps": f"{_STEPS} triton",
    "a long hit": "latency --attention-backend triton --batch-size 1 --cached-len 32768 --input-len 32 --mixed-len 0",
    "other kernels": f"kernels --kernels {_OTHER_KERNELS} --beside torch deterministic",
    "sparse attention": "kernels --kernels indexer sparse-attention --beside deterministic",
    "quantised kernels": "kernels --kernels quantized-matmul quantized-experts --beside unquantized",
    "recurrent kernels": "kernels --kernels short-conv delta-rule mamba2 --beside deterministic",
    "steps in FP8": f"{_STEPS} triton --sampling greedy --quantization fp8",
    "steps in int4": f"{_STEPS} triton --sampling greedy --quantization int4",
    "beside FlashInfer": f"kernels --kernels {_ATTENTION} sample --beside flashinfer",
    "steps with no graphs": f"{_STEPS} triton --sampling greedy --disable-cuda-graph",
    "deterministic steps": f"{_STEPS} triton --sampling greedy --enable-deterministic-inference",
    "all-reduces": "kernels --kernels all-reduce",
    "steps on FlashInfer": f"{_STEPS} flashinfer --sampling greedy",
}

_GAP = re.compile(r"SKIPPED |NOT REACHED |[\w-]+ was left out: ")
_FAILURE = re.compile(r"(FAILED|ERROR) tests/")


class Command(NamedTuple):
    args: list[str]  # Python's
    limit_s: float  # against a hang, so that later commands still get their turn
    env: dict[str, str] | None = None
    only_compiles: bool = False  # It fills the kernels' caches for a later command, and shows nothing itself.


def source_hashes(root):
    paths = sorted({path for pattern in SOURCES for path in root.glob(pattern)})
    return {str(path.relative_to(root)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in paths}


def status(root):
    """Whether the sources as they are have passed, and a line that says so."""
    if not (root / RECORD).exists():
        return False, "absent: no GPU run is recorded; make test-gpu records one"
    record, now = json.loads((root / RECORD).read_text()), source_hashes(root)
    machine = record["machine"]
    summary = (
        f"{record['outcome']} on {' + '.join(machine['cards'])} with torch {machine['torch']} and Triton "
        f"{machine['triton']}, {record['date']}"
    )
    if changed := sorted({path for path, _ in now.items() ^ record["sources"].items()}):
        return False, f"stale: {summary}; changed since: {', '.join(changed)}"
    return record["outcome"] == "passed", "\n  ".join([f"current: {summary}", *record["gaps"]])


def run(root, machine, stages, limit_s=LIMIT_S):
    """A stage maps names to commands, which run side by side."""
    deadline = time.monotonic() + limit_s
    record = {"outcome": None, "gaps": [], "date": f"{datetime.now(UTC):%Y-%m-%d}", "machine": machine}
    record |= {"runs": _runs_to_keep(root, machine), "sources": source_hashes(root)}
    names = [name for stage in stages for name, command in stage.items() if not command.only_compiles]
    _save(root, record | _judge(record, names))
    for stage in stages:
        due = {name: command for name, command in stage.items() if name not in record["runs"]}
        if all(command.only_compiles for command in due.values()) or time.monotonic() >= deadline:
            continue
        with ThreadPoolExecutor(len(due)) as pool:
            results = zip(due, pool.map(lambda command: _run_one(root, command, deadline), due.values()), strict=True)
            record["runs"].update((name, result) for name, result in results if name in names)
        _save(root, record | _judge(record, names))  # A run that is killed keeps what it had.


def _runs_to_keep(root, machine):
    with suppress(FileNotFoundError):
        old = json.loads((root / RECORD).read_text())
        if (old["outcome"], old["machine"], old["sources"]) == ("incomplete", machine, source_hashes(root)):
            return {name: each for name, each in old["runs"].items() if not each["gaps"]}
    return {}


def _judge(record, names):
    runs = record["runs"]
    gaps = [f"{name}: {gap}" for name in names for gap in (runs[name]["gaps"] if name in runs else ["not reached"])]
    if len(record["machine"]["cards"]) < 2:  # Two ranks then share the card, so no test is skipped.
        gaps.append("nothing ran between GPUs: there is only one")
    has_failed = any(each["has_failed"] for each in runs.values())
    return {"outcome": "failed" if has_failed else "incomplete" if gaps else "passed", "gaps": gaps}


def _save(root, record):
    (root / RECORD).write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def _run_one(root, command, deadline):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "200"} | (command.env or {})
    started, exit_code = time.monotonic(), None
    with tempfile.TemporaryFile() as file:  # A pipe would stay open for as long as any grandchild lives.
        child = subprocess.Popen([sys.executable, *command.args], cwd=root, env=env, stdout=file, stderr=file)
        try:
            exit_code = child.wait(min(command.limit_s, deadline - started))
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_S)
        finally:
            child.kill()
        file.seek(0)
        lines = file.read().decode(errors="replace").splitlines()
    text, seconds = " ".join(["python", *command.args]), round(time.monotonic() - started)
    if not command.only_compiles:
        print("\n".join([f"$ {text}", *lines]), flush=True)
    return {
        "command": text,
        "exit_code": exit_code,
        "has_failed": bool(exit_code) or any(map(_FAILURE.match, lines)),
        "gaps": [f"cut off after {seconds} s"] * (exit_code is None) + list(filter(_GAP.match, lines)),
        "seconds": seconds,
        "output": lines[-300:],
    }


def describe_machine():
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"make test-gpu needs an NVIDIA GPU and a CUDA build of torch; {sys.executable} sees no CUDA device.")
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    wanted = ("transformers", "numpy", "flashinfer-python")
    return {
        "cards": [card.name for card in cards],
        "memory_gib": cards[0].total_memory >> 30,
        "python": platform.python_version(),
        # These are asked themselves, since a nightly or a vendor's build is installed under another name.
        **{name: str(import_module(name).__version__) for name in ("torch", "triton")},
        "cuda": torch.version.cuda,
        **{name: next((each.version for each in metadata.distributions(name=name)), None) for name in wanted},
    }


def gpu_stages(machine):
    """The tests, and then the timings with the most telling first. Whatever is timed has the card to itself."""
    count = max(1, min(8, len(os.sched_getaffinity(0)) // 2, machine["memory_gib"] // 10))
    on_cuda = {"SPILLOVER_TEST_DEVICE": "cuda", "OMP_NUM_THREADS": "2"}

    def pytest(*args, limit_s=270, **env):
        return Command(
            ["-m", "pytest", "-qrfEs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", *args],
            limit_s,
            on_cuda | env,
        )

    others = "tests/gpu", "--ignore", FLASHINFER, "--ignore", ALONE
    tests = {f"tests {i}/{count}": pytest(*others, SPILLOVER_TEST_SHARE=f"{i}/{count}") for i in range(count)}
    timings = {name: Command(["-m", "spillover", "bench", *line.split()], 180) for name, line in TIMINGS.items()}
    compiling = {
        f"compiling for {name}": timings[name]._replace(limit_s=270, only_compiles=True)
        for name in ("attention", "other kernels", "quantised kernels", "beside FlashInfer")
        if machine["memory_gib"] >= 40  # A smaller card has no room for these beside the tests.
    }
    if not machine["flashinfer-python"]:  # This one would fail, whereas the others say what they left out.
        del timings["steps on FlashInfer"]
    return [
        tests | {"flashinfer": pytest(FLASHINFER)} | compiling,
        {"memory": pytest(ALONE, limit_s=90)},
        *({name: command} for name, command in timings.items()),
    ]


if __name__ == "__main__":
    if sys.argv[1:] == ["run"]:
        found = describe_machine()
        run(ROOT, found, gpu_stages(found))
    elif sys.argv[1:] != ["status"]:
        sys.exit(__doc__)
    has_passed, line = status(ROOT)
    print(line)
    sys.exit(not has_passed)
