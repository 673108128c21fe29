"""The CPU kernels as other machines and later starts get them. Each case compiles in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from spillover.kernels import cpu
from spillover.kernels.cpu.runtime.machine import CPU_FEATURES
from tests.servers import require


def python(*args, cwd=None, **env):
    result = subprocess.run([sys.executable, *args], cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernels_are_right_with_the_tile_of_a_narrower_machine():
    """test_cpu.py covers this host's own tile. Under AVX-512 the next is AVX2's, and under AVX2 that of four lanes."""
    features = CPU_FEATURES.split(",")
    require("+avx2" in features, "needs an x86 host with AVX2")
    name, narrower = ("haswell", "+avx,+avx2,+fma") if "+avx512f" in features else ("nehalem", "+sse4.2")
    tests = str(Path(__file__).with_name("test_cpu.py"))
    output = python("-m", "pytest", "-q", tests, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=narrower)
    assert " passed" in output


SILU_OF_ONE = """
import torch
from spillover.kernels.cpu import rowwise, team
x, out = torch.ones(2), torch.zeros(1)
team.compile_kernel(rowwise.silu_mul)(None, out.data_ptr(), x.data_ptr(), 1, 1)
print(f"silu={out.item():.2f}")
"""


def test_the_cache_is_used_until_a_file_that_the_kernel_calls_is_edited(tmp_path):
    package = tmp_path / "spillover"
    shutil.copytree(Path(cpu.__file__).parent, package / "kernels/cpu", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()

    def start():
        output = python("-c", SILU_OF_ONE, cwd=tmp_path, NUMBA_DEBUG_CACHE="1", NUMBA_CACHE_DIR=str(tmp_path / "cache"))
        return "data loaded" in output, output.split()[-1]

    assert start() == (False, "silu=0.73")
    assert start() == (True, "silu=0.73")
    with (package / "kernels/cpu/simd.py").open("a") as simd:
        simd.write("_emit_exp = lambda builder, x: x.type(1.0)\n")
    assert start() == (False, "silu=0.50")
