"""`spillover bench kernels`: times kernels against the device's limits, and attention against FlashInfer and SDPA."""

import importlib.util
import json
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import torch
from rich.console import Console
from rich.table import Column, Table

from spillover.bench.kernels.cases import KERNELS, SHAPES, AttentionCall, KernelCase, KernelCases
from spillover.bench.limits import DeviceLimits, device_seconds, measure_limits
from spillover.errors import ConfigError
from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels
from spillover.options.flags import Parser
from spillover.workers.gpus import has_gpu

Bound = Literal["memory", "matmul", "host"]


@dataclass(frozen=True)
class KernelTiming:
    seconds: float
    rate: float  # FLOP/s where the bound is matmul, and otherwise bytes/s
    share_of_limit: float
    max_difference: float | None = None  # of another implementation's result from ours


@dataclass(frozen=True)
class KernelRow:
    kernel: str
    size: str
    bound: Bound  # which of the device's limits is the bottleneck for this case
    timings: dict[str, KernelTiming]  # "ours", and for attention "flashinfer" and "sdpa"


class _Bench:
    def __init__(self, kernels: TorchKernels) -> None:
        self._kernels = kernels
        self.limits = measure_limits(kernels.device, kernels.dtype)
        self.notes: list[str] = []

    def row(self, kernel: str, case: KernelCase) -> KernelRow:
        demands: dict[Bound, tuple[int, float]] = {
            "memory": (case.memory_bytes, self.limits.memory_bytes_per_s),
            "matmul": (case.flops, self.limits.matmul_flops),
            "host": (case.host_bytes, self.limits.host_to_device_bytes_per_s),
        }
        bound = max(demands, key=lambda name: demands[name][0] / demands[name][1])
        work, limit = demands[bound]

        def timing(run: Callable[[], object], difference: float | None = None) -> KernelTiming:
            seconds = device_seconds(run, self._kernels.device, is_cold=True)
            return KernelTiming(seconds, work / seconds, work / seconds / limit, difference)

        timings = {"ours": timing(case.run)}
        if case.attention is not None:
            ours = case.attention.bind(self._kernels)().float()
            for name, run in self._others(case.attention):
                timings[name] = timing(run, (run() - ours).abs().max().item())
        return KernelRow(kernel, case.size, bound, timings)

    def _others(self, attention: AttentionCall) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
        try:
            if importlib.util.find_spec("flashinfer") is None:
                raise ConfigError("it is not installed; in Spillover's folder run: pip install '.[cuda]'")
            run = attention.bind(select_kernels("flashinfer", self._kernels.device, self._kernels.dtype))
            run()
        except ConfigError as error:
            if (note := f"FlashInfer was left out: {error}") not in self.notes:
                self.notes.append(note)
        else:
            yield "flashinfer", run
        yield "sdpa", attention.bind_sdpa()


def main(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    kv_dtype = dtype if arguments.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    kernels = select_kernels(arguments.attention_backend, device, dtype, kv_dtype)
    torch.manual_seed(0)
    with torch.inference_mode():
        bench, cases = _Bench(kernels), KernelCases(kernels, kv_dtype, SHAPES[arguments.shape])
        rows = [bench.row(name, case) for name in arguments.kernels for case in KERNELS[name](cases)]
    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": type(kernels).__name__.removesuffix("Kernels").lower(),
        "shape": arguments.shape,
        "dtype": arguments.dtype,
        "kv_cache_dtype": arguments.kv_cache_dtype,
    }
    if arguments.json:
        print(json.dumps(setup | {"limits": asdict(bench.limits), "rows": [*map(asdict, rows)], "notes": bench.notes}))
    else:
        _print(setup, bench.limits, rows, bench.notes)


def _parse(argv: Sequence[str]) -> Namespace:
    parser = Parser(
        prog="spillover bench kernels",
        description="Times each kernel, from cold caches, beside what this device can do at best.",
        allow_abbrev=False,
    )
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=[*KERNELS], help="default: all")
    parser.add_argument("--shape", choices=SHAPES, help="default: llama-3-8b on a GPU, small on a CPU")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8_e4m3"], default="auto")
    parser.add_argument("--attention-backend", choices=["auto", "triton", "flashinfer", "cpu", "torch"], default="auto")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    arguments = parser.parse_args(argv)
    is_cuda = arguments.device != "cpu" and has_gpu()
    if arguments.device == "cuda" and not is_cuda:
        raise ConfigError("--device cuda needs an NVIDIA GPU and a CUDA build of torch")
    arguments.device = "cuda" if is_cuda else "cpu"
    arguments.shape = arguments.shape or ("llama-3-8b" if is_cuda else "small")
    if arguments.dtype == "auto":
        arguments.dtype = "bfloat16" if is_cuda else "float32"
    return arguments


def _print(setup: dict[str, str], limits: DeviceLimits, rows: list[KernelRow], notes: list[str]) -> None:
    console = Console(markup=False, highlight=False, width=120)
    console.print(", ".join(f"{name} {value}" for name, value in setup.items()))
    console.print(
        f"measured limits: memory {_rate(limits.memory_bytes_per_s, 'memory')}, "
        f"matmul {_rate(limits.matmul_flops, 'matmul')}, "
        f"host to device {_rate(limits.host_to_device_bytes_per_s, 'host')}\n"
    )
    numbers = (Column(name, justify="right") for name in ("time", "achieved", "of limit", "FlashInfer", "SDPA"))
    table = Table("kernel", "size", "bound", *numbers, box=None, pad_edge=False)
    for row in rows:
        ours, others = row.timings["ours"], map(row.timings.get, ("flashinfer", "sdpa"))
        beside = (f"{_time(other)} {other.share_of_limit:4.0%}" if other else "-" for other in others)
        achieved = (_time(ours), _rate(ours.rate, row.bound), f"{ours.share_of_limit:.0%}")
        table.add_row(row.kernel, row.size, row.bound, *achieved, *beside)
    console.print(table)
    for note in notes:
        console.print(note, soft_wrap=True)


def _time(timing: KernelTiming) -> str:
    return f"{timing.seconds * 1e6:,.1f} us"


def _rate(rate: float, bound: Bound) -> str:
    if bound != "matmul":
        return f"{rate / 1e9:,.1f} GB/s"
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"
