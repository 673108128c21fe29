"""Times the CPU's kernels for experts, routing, MLA's heads, norms and activations beside plain torch, by turns.

    python -m benchmarks.cpu_layers
    python -m benchmarks.cpu_layers --linear 135M|1.7B

The shapes are those of published models, with fewer experts. Plain torch's experts use the same packed linear layers.
`--linear` instead times a SmolLM2's linear layers in each weight format, by turns, replayed as a step is.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from spillover.kernels.cpu.backend import CpuKernels
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import Linear, RouterSpec
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.quantization.rounding import quantize
from spillover.workers.quantization.scheme import LayerFormat

ROUNDS = 7
# A decoder layer's matrices, and enough layers that no format fits in a cache.
MODELS = {
    "135M": ([(960, 576), (576, 576), (3072, 576), (576, 1536)], 30),
    "1.7B": ([(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)], 4),
}
FORMATS = {
    "bfloat16": None,
    **{method: OnLoadScheme(method).format_of("model.layers.0.mlp") for method in ("int8", "int4", "fp8")},
    "mxfp4": LayerFormat("fp4", group_size=32),
}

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


def report_beside_torch(cpu: CpuKernels) -> None:
    print(f"{'':24}{'tokens':>7}{'torch, us':>12}{'kernel, us':>12}{'ratio':>7}")
    for tokens in (1, 256):
        for name, calls in cases(cpu, tokens):
            rounds = [[_time(call) for call in calls] for _ in range(ROUNDS)]
            plain, tuned = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
            print(f"{name:24}{tokens:7}{plain:12.0f}{tuned:12.0f}{plain / tuned:7.1f}")


def report_linear(cpu: CpuKernels, shapes: list[tuple[int, int]], num_layers: int) -> None:
    matrices = [(torch.randn(shape) / 50).bfloat16() for shape in shapes]
    formats = [[quantize(m, each, cpu.device) if each else m for m in matrices] for each in FORMATS.values()]
    models = [[[cpu.linear(weight) for weight in weights] for _ in range(num_layers)] for weights in formats]
    print(f"{'GB/s, GFLOP/s':14}" + "".join(f"{name:>12}" for name in FORMATS))
    for tokens in (1, 2, 4, 8, 16, 256):
        inputs = [torch.randn(tokens, depth) for _, depth in shapes]
        count = num_layers if tokens <= 16 else num_layers // 4  # A large batch is bound by its arithmetic.
        steps = [cpu.record(partial(_forward, layers[:count], inputs)) for layers in models]
        rounds = [[_time(step) for step in steps] for _ in range(ROUNDS)]
        layer_ns = [statistics.median(times) * 1e9 / count for times in zip(*rounds, strict=True)]
        flops, sizes = 2 * tokens * sum(m.numel() for m in matrices), [sum(w.nbytes for w in f) for f in formats]
        cells = (f"{size / ns:7.0f},{flops / ns:4.0f}" for size, ns in zip(sizes, layer_ns, strict=True))
        print(f"{tokens:7} tokens" + "".join(cells))


def _forward(layers: list[list[Linear]], inputs: list[torch.Tensor], cut: object) -> torch.Tensor:
    for layer in layers:
        for linear, x in zip(layer, inputs, strict=True):
            out = linear(x)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--linear", choices=MODELS)
    model, cpu = parser.parse_args().linear, CpuKernels(torch.device("cpu"), torch.float32)
    if model:
        report_linear(cpu, *MODELS[model])
    else:
        report_beside_torch(cpu)


def _time(call: Callable[[], object]) -> float:
    call()  # This wakes its threads.
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    with torch.inference_mode():
        main()
