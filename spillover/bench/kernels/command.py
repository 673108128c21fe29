"""`spillover bench kernels`: times kernels against the device's limits, and beside other implementations."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from spillover.bench.kernels import attention, layers, quantized, recurrent, sampling, sparse
from spillover.bench.kernels.all_reduce import time_all_reduces
from spillover.bench.kernels.case import Inputs, KernelCase, Run, Work
from spillover.bench.kernels.shapes import SHAPES
from spillover.bench.limits import DeviceLimits, device_seconds, measure_limits
from spillover.client import Json
from spillover.errors import ConfigError
from spillover.kernels.backends import select_kernels
from spillover.kernels.reference import TorchKernels
from spillover.options.flags import command_parser
from spillover.terminal import show_progress, table
from spillover.workers.gpus import has_gpu

CASES: dict[str, Callable[[Inputs], Iterator[KernelCase]]] = {
    "decode": attention.decode,
    "uneven-decode": attention.uneven_decode,
    "draft": attention.draft,
    "prefill": attention.prefill,
    "mixed": attention.mixed,
    "mla-decode": partial(attention.decode, is_mla=True),
    "mla-prefill": attention.mla_prefill,
    "short-conv": recurrent.short_conv,
    "delta-rule": partial(recurrent.scan, is_delta_rule=True),
    "mamba2": partial(recurrent.scan, is_delta_rule=False),
    "indexer": sparse.indexer,
    "sparse-attention": sparse.attention,
    "kv-write": layers.kv_write,
    "norm": layers.norm,
    "activation": layers.activation,
    "matmul": layers.matmul,
    "routing": layers.routing,
    "experts": layers.experts,
    "quantized-matmul": quantized.matmul,
    "quantized-experts": quantized.experts,
    "lora": layers.lora,
    "sample": sampling.sample,
    "logprobs": sampling.logprobs,
    "load": partial(layers.page_copy, kernel="load_pages"),
    "offload": partial(layers.page_copy, kernel="offload_pages"),
}
KERNELS = [*CASES, "all-reduce"]
# The other implementations, and their headings.
OTHERS = {
    "flashinfer": "FlashInfer",
    "sdpa": "SDPA",
    "torch": "torch",
    "nccl": "NCCL",
    "deterministic": "deterministic",
    "unquantized": "unquantised",
}


def main(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    kv_dtype = dtype if arguments.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    kernels = select_kernels(arguments.attention_backend, device, dtype, kv_dtype)
    torch.manual_seed(0)
    with torch.inference_mode():
        inputs, limits = Inputs(SHAPES[arguments.shape], kernels.device, dtype, kv_dtype), measure_limits(device, dtype)
        timer = _Timer(kernels, inputs, limits, arguments.beside)
        rows = [{"kernel": name} | row for name in arguments.kernels for row in timer.rows(name, arguments.shape)]
    show_progress("")
    notes = list(timer.notes.values())
    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": timer.backend,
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


class _Timer:
    def __init__(self, ours: TorchKernels, inputs: Inputs, limits: DeviceLimits, others: Sequence[str]) -> None:
        self.backend = type(ours).__name__.removesuffix("Kernels").lower()
        self.notes: dict[str, str] = {}  # why something could not run, the first time that it could not
        self._inputs = inputs
        self._limits = limits
        self._others = set(others) - {self.backend} - ({"deterministic"} if ours.is_batch_invariant else set())

    def rows(self, kernel: str, shape_name: str) -> Iterator[Json]:
        show_progress(f"timing {kernel}")
        if kernel in CASES:
            yield from map(self._time, CASES[kernel](self._inputs))
            return
        try:
            times = time_all_reduces(self._inputs, shape_name)
        except ConfigError as error:
            self._leave_out(kernel, error)
            return
        for size, work, seconds in times:
            yield self._row(
                size, work, {name: seconds[name] for name in seconds if name in {"ours", *self._others}}, {}
            )

    def _time(self, case: KernelCase) -> Json:
        run = self._bind(case, self.backend)
        seconds, differences = {"ours": device_seconds(run, self._inputs.device, is_cold=True)}, {}
        ours = run()
        for name in filter(self._others.__contains__, (*case.other_backends, *case.libraries)):
            try:
                run = self._bind(case, name, is_other=True)
            except ConfigError as error:
                self._leave_out(OTHERS[name], error)
                continue
            seconds[name] = device_seconds(run, self._inputs.device, is_cold=True)
            if case.is_comparable and isinstance(ours, Tensor) and isinstance(theirs := run(), Tensor):
                differences[name] = (ours.float() - theirs).abs().max().item()
        return self._row(case.size, case.work, seconds, differences)

    def _bind(self, case: KernelCase, name: str, is_other: bool = False) -> Run:
        """Each case gets its own kernels, since a backend plans attention for every kind of layer that it has met."""
        device, dtype, kv_dtype = self._inputs.device, self._inputs.dtype, self._inputs.kv_dtype
        if is_other and name in case.libraries:
            if name == "flashinfer":
                select_kernels(name, device, dtype)  # It says why FlashInfer cannot run, and puts ninja on the PATH.
            return case.libraries[name]()
        is_batch_invariant = name == "deterministic"
        return case.bind(
            select_kernels("auto" if is_batch_invariant else name, device, dtype, kv_dtype, is_batch_invariant)
        )

    def _row(self, size: str, work: Work, seconds: dict[str, float], differences: dict[str, float]) -> Json:
        """Sets each time against the limit that is the bottleneck. A rate is in FLOP/s for matmul, or else bytes/s."""
        demands = {
            "memory": (work.memory_bytes, self._limits.memory_bytes_per_s),
            "matmul": (work.flops, self._limits.matmul_flops),
            "host": (work.host_bytes, self._limits.host_to_device_bytes_per_s),
        }
        bound = max(demands, key=lambda name: demands[name][0] / demands[name][1])
        amount, limit = demands[bound]
        timings = {
            name: {
                "seconds": each,
                "rate": amount / each,
                "share_of_limit": amount / each / limit,
                "max_difference": differences.get(name),
            }
            for name, each in seconds.items()
        }
        return {"size": size, "bound": bound, "timings": timings}

    def _leave_out(self, name: str, error: ConfigError) -> None:
        self.notes.setdefault(name, f"{name} was left out: {error}")


def _parse(argv: Sequence[str]) -> Namespace:
    description = "Times each kernel, from cold caches, beside what this device can do at best."
    parser = command_parser("bench kernels", "[options]", description)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS, help="default: all")
    parser.add_argument(
        "--beside", nargs="*", choices=OTHERS, default=[*OTHERS], help="what else to time; default: all"
    )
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
    for name, heading in OTHERS.items():
        other = row["timings"].get(name)
        cells[heading] = other and f"{_time(other)} {other['share_of_limit']:4.0%}"
    return cells


def _time(timing: Json) -> str:
    return f"{timing['seconds'] * 1e6:,.1f} us"


def _rate(rate: float, bound: str) -> str:
    if bound != "matmul":
        return f"{rate / 1e9:,.1f} GB/s"
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"
