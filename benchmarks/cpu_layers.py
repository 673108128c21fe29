"""Times the CPU's kernels for experts, routing, MLA's heads, norms and activations beside plain torch, by turns.

    python -m benchmarks.cpu_layers

The shapes are those of published models, with fewer experts. Plain torch's experts use the same packed linear layers.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import RouterSpec

ROUNDS = 7

Case = tuple[str, list[Callable[[], object]]]  # a name, and then torch's call and the kernel's


def cases(cpu: CpuKernels, tokens: int) -> Iterator[Case]:
    backends = TorchKernels(cpu.device, cpu.dtype), cpu
    x, heads, weight = torch.randn(tokens, 2048), torch.randn(tokens, 16, 128), torch.ones(128)
    wide, logits = torch.randn(tokens, 2 * 9216), torch.randn(min(tokens, 8), 256000)
    yield "norm of 16 heads", [partial(k.rms_norm, heads, weight, 1e-6) for k in backends]
    yield "gated GELU of 9,216", [partial(k.gelu_mul, wide) for k in backends]
    yield "soft cap of 256,000", [partial(k.soft_cap, logits, 30) for k in backends]
    gate, bias, spec = torch.randn(256, 2048).bfloat16() / 45, torch.randn(256) / 10, RouterSpec(8, 8, 4)
    yield "router of 256 experts", [partial(k.router(gate, bias, spec), x) for k in backends]
    matrices = torch.randn(16, 128, 512).bfloat16()
    yield "product by 16 heads", [partial(k.head_map(matrices), heads) for k in backends]
    gate_up, down = (torch.randn(shape).bfloat16().expand(16, -1, -1) for shape in [(2 * 768, 2048), (2048, 768)])
    weights, chosen = torch.rand(tokens, 16).topk(8 if tokens == 1 else 2)
    layers = TorchKernels.experts(cpu, gate_up, down), cpu.experts(gate_up, down)
    yield "experts of 768", [partial(layer, x, chosen.int(), weights) for layer in layers]


def main() -> None:
    cpu = CpuKernels(torch.device("cpu"), torch.float32)
    print(f"{'':24}{'tokens':>7}{'torch, us':>12}{'kernel, us':>12}{'ratio':>7}")
    for tokens in (1, 256):
        for name, calls in cases(cpu, tokens):
            rounds = [[_time(call) for call in calls] for _ in range(ROUNDS)]
            plain, tuned = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
            print(f"{name:24}{tokens:7}{plain:12.0f}{tuned:12.0f}{plain / tuned:7.1f}")


def _time(call: Callable[[], object]) -> float:
    call()  # This wakes its threads.
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    with torch.inference_mode():
        main()
