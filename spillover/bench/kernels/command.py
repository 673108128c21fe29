"""`spillover bench kernels`: times kernels against the device's limits, and attention against FlashInfer and SDPA."""

import importlib.util
import json
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from spillover.bench.kernels.cases import KERNELS, SHAPES, AttentionCall, KernelCase, KernelCases
from spillover.bench.limits import DeviceLimits, device_seconds, measure_limits
from spillover.client import Json
from spillover.errors import ConfigError
from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels
from spillover.options.flags import command_parser
from spillover.terminal import table
from spillover.workers.gpus import has_gpu


def main(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    kv_dtype = dtype if arguments.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    kernels = select_kernels(arguments.attention_backend, device, dtype, kv_dtype)
    torch.manual_seed(0)
    notes: list[str] = []
    with torch.inference_mode():
        limits, cases = measure_limits(kernels.device, dtype), KernelCases(kernels, kv_dtype, SHAPES[arguments.shape])
        rows = [
            {"kernel": name} | _measure(case, kernels, limits, notes)
            for name in arguments.kernels
            for case in KERNELS[name](cases)
        ]
    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": type(kernels).__name__.removesuffix("Kernels").lower(),
        "shape": arguments.shape,
        "dtype": arguments.dtype,
        "kv_cache_dtype": arguments.kv_cache_dtype,
    }
    if arguments.json:
        print(json.dumps(setup | {"limits": asdict(limits), "rows": rows, "notes": notes}))
        return
    print(", ".join(f"{name} {value}" for name, value in setup.items()))
    print(
        f"measured limits: memory {_rate(limits.memory_bytes_per_s, 'memory')}, "
        f"matmul {_rate(limits.matmul_flops, 'matmul')}, "
        f"host to device {_rate(limits.host_to_device_bytes_per_s, 'host')}\n"
    )
    print(*table(list(map(_cells, rows))), *notes, sep="\n")


def _measure(case: KernelCase, kernels: TorchKernels, limits: DeviceLimits, notes: list[str]) -> Json:
    """Times a case against the limit that is its bottleneck. A rate is in FLOP/s for matmul, and otherwise bytes/s."""
    demands = {
        "memory": (case.memory_bytes, limits.memory_bytes_per_s),
        "matmul": (case.flops, limits.matmul_flops),
        "host": (case.host_bytes, limits.host_to_device_bytes_per_s),
    }
    bound = max(demands, key=lambda name: demands[name][0] / demands[name][1])
    work, limit = demands[bound]

    def timing(run: Callable[[], object], difference: float | None = None) -> Json:
        seconds = device_seconds(run, kernels.device, is_cold=True)
        rate = work / seconds
        return {"seconds": seconds, "rate": rate, "share_of_limit": rate / limit, "max_difference": difference}

    timings = {"ours": timing(case.run)}
    if case.attention is not None:
        ours = case.attention.bind(kernels)().float()
        for name, run in _others(case.attention, kernels, notes):
            timings[name] = timing(run, (run() - ours).abs().max().item())
    return {"size": case.size, "bound": bound, "timings": timings}


def _others(call: AttentionCall, ours: TorchKernels, notes: list[str]) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Yields the other implementations of attention, and notes why FlashInfer cannot run if it cannot."""
    try:
        if importlib.util.find_spec("flashinfer") is None:
            raise ConfigError("it is not installed; in Spillover's folder run: pip install '.[cuda]'")
        run = call.bind(select_kernels("flashinfer", ours.device, ours.dtype))
        run()
    except ConfigError as error:
        if (note := f"FlashInfer was left out: {error}") not in notes:
            notes.append(note)
    else:
        yield "flashinfer", run
    yield "sdpa", call.bind_sdpa()


def _parse(argv: Sequence[str]) -> Namespace:
    description = "Times each kernel, from cold caches, beside what this device can do at best."
    parser = command_parser("bench kernels", "[options]", description)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=[*KERNELS], help="default: all")
    parser.add_argument("--shape", choices=SHAPES, help="default: llama-3-8b on a GPU, small on a CPU")
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8_e4m3"], default="auto")
    parser.add_argument("--attention-backend", choices=["auto", "triton", "flashinfer", "cpu", "torch"], default="auto")
    arguments = parser.parse_args(argv)
    is_cuda = arguments.device != "cpu" and has_gpu()
    if arguments.device == "cuda" and not is_cuda:
        raise ConfigError("--device cuda needs an NVIDIA GPU and a CUDA build of torch")
    arguments.device = "cuda" if is_cuda else "cpu"
    arguments.shape = arguments.shape or ("llama-3-8b" if is_cuda else "small")
    if arguments.dtype == "auto":
        arguments.dtype = "bfloat16" if is_cuda else "float32"
    return arguments


def _cells(row: Json) -> Json:
    ours = row["timings"]["ours"]
    cells = {name: row[name] for name in ("kernel", "size", "bound")}
    cells["time"] = _time(ours)
    cells["achieved"] = _rate(ours["rate"], row["bound"])
    cells["of limit"] = f"{ours['share_of_limit']:.0%}"
    for name in "FlashInfer", "SDPA":
        other = row["timings"].get(name.lower())
        cells[name] = f"{_time(other)} {other['share_of_limit']:4.0%}" if other else "-"
    return cells


def _time(timing: Json) -> str:
    return f"{timing['seconds'] * 1e6:,.1f} us"


def _rate(rate: float, bound: str) -> str:
    if bound != "matmul":
        return f"{rate / 1e9:,.1f} GB/s"
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"
