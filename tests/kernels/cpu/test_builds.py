"""The CPU kernels as other machines and later starts get them. Each case compiles in a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from spillover.kernels.cpu.runtime import cache
from spillover.kernels.cpu.runtime.machine import CPU_FEATURES
from tests.servers import require

HAS_AVX2, HAS_AVX512 = (feature in CPU_FEATURES.split(",") for feature in ("+avx2", "+avx512f"))
AVX2 = "+avx,+avx2,+fma"
SPILL = r"vmov\w+ +%[yz]mm\d+,(\w*\(%rsp\)|-\w+\(%rbp\))"


def python(*args, **env):
    result = subprocess.run([sys.executable, *args], env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernels_are_right_with_the_sizes_of_the_other_x86_build():
    """Those files cover this host's own. Sizes follow the first mention of AVX-512, and instructions the last."""
    require(HAS_AVX2, "needs an x86 host with AVX2")
    features = AVX2 if HAS_AVX512 else f"{AVX2},+avx512f,-avx512f"
    tests = [Path(__file__).with_name(name) for name in ("test_kernels.py", "test_layers.py")]
    # These features leave out F16C, so float16 is widened as on a CPU without it. Experts add no code of their own.
    tests += [Path(__file__).with_name("test_quantized.py"), "-k", "not experts_of_two_kinds"]
    assert " passed" in python("-m", "pytest", "-q", *tests, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)


SAVE_OBJECT_FILE = """
import pathlib, sys
from spillover.kernels.cpu.runtime.cache import machine_code
pathlib.Path(sys.argv[1]).write_bytes(machine_code("matmul").object_file)
"""


@pytest.mark.parametrize(
    ("name", "features", "register"), [("haswell", AVX2, "ymm"), ("skylake-avx512", f"{AVX2},+avx512f", "zmm")]
)
def test_the_matmul_keeps_its_sums_in_the_widest_registers_of_each_build(tmp_path, name, features, register):
    require(HAS_AVX2 and shutil.which("objdump"), "needs an x86 host, and objdump")
    python("-c", SAVE_OBJECT_FILE, tmp_path / "matmul.o", NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "matmul.o"], text=True)
    products = [block for block in re.split(r"\tj\w+ ", listing) if "vfmadd" in block]  # split at each jump
    assert products
    for block in products:
        assert set(re.findall(r"vfmadd.*%([xyz]mm)", block)) == {register}
        assert not re.search(SPILL, block.partition("vfmadd")[2])


FIRST_LAUNCH = """
import sys, torch
from spillover.kernels.cpu.backend import CpuKernels
kernels = CpuKernels(torch.device("cpu"), torch.float32)
print(kernels.linear(torch.ones(1, 4))(torch.ones(1, 4)).item(), "numba" in sys.modules)
"""


def test_the_process_that_runs_kernels_never_imports_numba():
    assert python("-c", FIRST_LAUNCH).split() == ["4.0", "False"]


class Installation:
    """A copy of the kernels' source, whose compiler is replaced by one that counts. It only copies a file's key."""

    def __init__(self, folder, monkeypatch):
        self.root = shutil.copytree(cache._ROOT, folder / "cpu", ignore=shutil.ignore_patterns("__pycache__"))
        self.beside_source, self.in_home = self.root / "source/__pycache__", folder / "spillover/kernels"
        self.compiled = []
        monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        monkeypatch.setattr(cache, "_ROOT", self.root)
        monkeypatch.setattr(cache, "_compile", self._compile)

    def _compile(self, file):
        self.compiled.append(file)
        return cache.seal(file, cache.MachineCode(cache._key(file), {}))

    def start(self):
        """Returns the files that had to be compiled."""
        self.compiled = []
        for file in ("matmul", "team"):
            assert cache.machine_code(file).object_file == cache._key(file)
        return self.compiled


@pytest.fixture
def installation(tmp_path, monkeypatch):
    return Installation(tmp_path, monkeypatch)


def test_a_file_is_compiled_again_only_if_what_it_imports_or_the_cpu_has_changed(installation, monkeypatch):
    assert installation.start() == ["matmul", "team"]
    assert installation.start() == []
    for edited, compiled in [("rowwise", []), ("simd", ["matmul"]), ("jit", ["matmul", "team"])]:
        with (installation.root / f"source/{edited}.py").open("a") as source:
            source.write("\n")
        assert installation.start() == compiled
    monkeypatch.setattr(cache, "CPU_FEATURES", "+other")
    assert installation.start() == ["matmul", "team"]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
def test_a_damaged_entry_is_compiled_again_and_replaced(installation, damage):
    installation.start()
    entry, other = sorted(installation.beside_source.glob("*.kernels"))
    good = entry.read_bytes()
    flipped = good[:40] + bytes([good[40] ^ 1]) + good[41:]
    entry.write_bytes({"empty": b"", "cut": good[:-1], "flipped": flipped, "swapped": other.read_bytes()}[damage])
    assert installation.start() == ["matmul"]
    assert entry.read_bytes() == good


def test_a_read_only_installation_uses_the_cache_folder_or_else_compiles_and_warns(installation, caplog):
    installation.beside_source.touch()  # Even root cannot make a folder there now.
    assert installation.start() == ["matmul", "team"]
    assert installation.start() == []
    assert not caplog.messages
    shutil.rmtree(installation.in_home)
    installation.in_home.touch()
    assert installation.start() == installation.start() == ["matmul", "team"]
    assert str(installation.in_home) in caplog.text


def test_ranks_that_start_together_compile_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiled, compile_file = [], cache._compile
    monkeypatch.setattr(cache, "_compile", lambda file: compiled.append(file) or compile_file(file))
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(cache.machine_code, ["team"] * 3)
    assert compiled == ["team"]
    assert others == [first, first]
    assert set(first.signatures) == {"play", "serve"}
