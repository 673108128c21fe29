"""`spillover bench latency`: one batch with no server and no cache, timed or compared with transformers.

Speculation is off, so that a step gives each request one token. Only `--cached-len` turns the device pool's cache on.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from spillover.bench.latency.correctness import TOLERANCES, TransformersReference, save_random_checkpoint
from spillover.bench.latency.one_batch import BatchCase, Driver, drive
from spillover.bench.limits import measure_limits
from spillover.bench.samplings import SAMPLINGS
from spillover.errors import ConfigError
from spillover.kernels.backends import select_kernels
from spillover.options.flag_types import listed, whole_number
from spillover.options.flags import add_flag, as_flag, command_parser
from spillover.options.table import ReplicaOptions
from spillover.plan.least_work import decode_bytes, prefill_flops
from spillover.terminal import formatted, table
from spillover.workers.gpus import has_gpu
from spillover.workers.setup import Setup

Row = dict[str, Any]
_RunCase = Callable[[Setup, Driver, BatchCase], Any]
_Results = list[tuple[Row, BatchCase, Any]]  # the row's first columns, its case, and what running that returned

_OPTIONS = (
    *("revision", "load_format", "random_seed", "context_length", "device", "dtype", "kv_cache_dtype", "tp_size"),
    *("quantization", "max_total_tokens", "mem_fraction_static", "page_size", "chunked_prefill_size"),
    *("disable_cuda_graph", "enable_torch_compile", "disable_overlap_schedule", "enable_deterministic_inference"),
)
_SWEEPS: dict[str, tuple[list[Any], list[Any]]] = {  # the defaults on a GPU, and on a CPU or for correctness
    "batch_size": ([1, 32], [1, 4]),
    "input_len": ([1024], [128]),
    "output_len": ([32], [16]),
    "cached_len": ([0], [0]),
    "mixed_len": ([32], [0]),
    "sampling": (["greedy", "top-p"], ["greedy"]),
}
_MEANINGS = {
    "cached_len": "tokens before the input that hit in the device pool; ",
    "mixed_len": "tokens of a prompt that is prefilled beside the decodes, or 0; ",
    "sampling": f"{', '.join(SAMPLINGS)}; ",
}
_DEVICE_CACHE = {"hicache_ratio": 0, "hicache_storage_backend": "none", "radix_eviction_policy": "lru"}
_PREFILL_RUNS = 3
# A batch has the limit of --max-running-requests. An output needs a token beyond the one from the prefill.
_RANGES = {"batch_size": {"most": 2**14}, "input_len": {}, "output_len": {"least": 2}}
_RANGES |= {"cached_len": {"least": 0}, "mixed_len": {"least": 0}}

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "rope_theta": 500000.0}
_SHAPE = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_BUILT_IN = {
    "Llama-3-8B's shape": dict(zip(_SHAPE, (32, 4096, 14336, 32, 8), strict=True), vocab_size=128256),
    "a small Llama": dict(zip(_SHAPE, (4, 1024, 3584, 8, 2), strict=True), vocab_size=8192),
}

# Each figure's heading and format.
_COLUMNS = {
    "batch_size": ("batch", "d"),
    "input_len": ("input", "d"),
    "output_len": ("output", "d"),
    "cached_len": ("cached", "d"),
    "mixed_len": ("mixed", "d"),
    "sampling": ("sampling", "s"),
    "backend": ("backend", "s"),
    "prefill_ms": ("prefill ms", ",.1f"),
    "prefill_tokens_per_s": ("prefill tok/s", ",.0f"),
    "prefill_share_of_matmul": ("of matmul", ".0%"),
    "prefill_floor_ms": ("floor ms", ",.1f"),
    "mixed_step_ms": ("mixed ms", ",.2f"),
    "decode_step_ms": ("decode ms", ",.2f"),
    "decode_tokens_per_s": ("decode tok/s", ",.0f"),
    "decode_share_of_bandwidth": ("of bandwidth", ".0%"),
    "num_tokens": ("tokens", "d"),
    "num_different_tokens": ("different", "d"),
    "max_logprob_error": ("logprob error", ".2e"),
    "max_token_margin": ("token margin", ".2e"),
    "result": ("result", "s"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    on_gpu = getattr(arguments, "device", "auto") != "cpu" and has_gpu()
    is_large = on_gpu and not arguments.correctness
    sweeps = [getattr(arguments, name) or defaults[not is_large] for name, defaults in _SWEEPS.items()]
    cases = [BatchCase(*values) for values in product(*sweeps)]
    options = {name: value for name, value in vars(arguments).items() if name in _OPTIONS}

    with tempfile.TemporaryDirectory() as folder:
        if (name := arguments.MODEL) is None:
            name = list(_BUILT_IN)[not is_large]
            config = _LLAMA | _BUILT_IN[name] | {"max_position_embeddings": 32768 + max(arguments.cached_len or [0])}
            Path(folder, "config.json").write_text(json.dumps(config))
            if arguments.correctness:
                save_random_checkpoint(Path(folder))
            else:
                options["load_format"] = "dummy"
        options["model"] = arguments.MODEL or folder
        setups = [_setup(options, each, cases) for each in arguments.attention_backend or _backends(on_gpu)]
        notes: list[str] | None = None if arguments.attention_backend else []
        if arguments.attention_backend:  # Refuse a backend that cannot run before spending minutes on the others.
            for setup in setups:
                select_kernels(setup.config.attention_backend, setup.device, setup.dtype, setup.kv_shape.dtype)
        if arguments.correctness:
            results = _check(setups, cases, arguments.tolerance, notes)
        else:
            results = _time(setups, cases, notes)

    setup = setups[0]
    device = torch.cuda.get_device_name(setup.device) if on_gpu else "cpu"
    report = {"model": name, "device": device, "dtype": setup.dtype_name, "tp_size": setup.config.tp_size, **results}
    report |= {"speculation": False, "deterministic": setup.config.deterministic, "graphs": setup.config.cuda_graphs}
    report["notes"] = notes or []
    report["rows"].sort(key=lambda row: [row[each] for each in _SWEEPS])  # Puts a case's backends side by side.
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_table(report)))
    return int(any(row.get("result") == "FAIL" for row in report["rows"]))


def _backends(on_gpu: bool) -> list[str]:
    return [name for name in ("triton", "flashinfer", "torch") if find_spec(name)] if on_gpu else ["auto"]


def _setup(options: dict[str, Any], backend: str, cases: list[BatchCase]) -> Setup:
    """Resolves one backend's config, with a device pool just large enough for the largest case."""
    batch_size = max(case.batch_size + 2 * bool(case.mixed_len) for case in cases)
    fixed = {"attention_backend": backend, "max_running_requests": batch_size, "speculative_algorithm": "none"}
    fixed |= _DEVICE_CACHE if any(case.cached_len for case in cases) else {"disable_radix_cache": True}
    config = ReplicaOptions.compose(options, fixed).replica_config()
    setup = Setup.resolve(config, gpu=0)
    if (length := max(case.prompt_len + case.num_decodes for case in cases)) > setup.context_length:
        raise ConfigError(f"the prompt and the output make {length}, past the context of {setup.context_length}")
    if (size := max(case.batch_size + case.mixed_len for case in cases)) > (step_tokens := setup.limits.step_tokens):
        raise ConfigError(f"a batch of {size} does not fit a step of {step_tokens}; raise --chunked-prefill-size")
    pool_tokens = max(case.pool_tokens(step_tokens, config.cache.page_size, setup.layout) for case in cases)
    return Setup.resolve(replace(config, max_total_tokens=config.max_total_tokens or pool_tokens), gpu=0)


def _sweep(setups: list[Setup], cases: list[BatchCase], run: _RunCase, notes: list[str] | None) -> _Results:
    """Runs every case on each backend in turn.

    If `notes` is a list, a backend after the first that cannot run is noted there. If it is None, that is an error.
    """
    results = []
    for setup in setups:
        backend = setup.config.attention_backend
        print(f"running the {backend} backend", file=sys.stderr)
        try:
            results += _run_backend(setup, cases, run)
        except ConfigError as error:
            if notes is None or setup is setups[0]:
                raise
            notes.append(f"{backend} was left out: {error}")
    return results


def _run_backend(setup: Setup, cases: list[BatchCase], run: _RunCase) -> _Results:
    backend = {"backend": setup.config.attention_backend}
    with drive(setup.config) as driver:
        return [(asdict(case) | backend, case, run(setup, driver, case)) for case in cases]


def _time(setups: list[Setup], cases: list[BatchCase], notes: list[str] | None) -> dict[str, Any]:
    first = setups[0]
    limits = measure_limits(first.device, first.dtype)
    num_devices = first.config.tp_size if first.device.type == "cuda" else 1

    def measure(setup: Setup, driver: Driver, case: BatchCase) -> Row:
        step_s = driver.decode_step_s(case)  # First, so that its prefill warms up the timed ones.
        prefill_s = statistics.median(driver.prefill_s(case) for _ in range(_PREFILL_RUNS))
        model, size = setup.spec.architecture, case.batch_size
        formats = _weight_itemsize(setup), setup.kv_shape.dtype.itemsize, setup.scheme
        flops = prefill_flops(model, size, case.prompt_len)
        if case.cached_len:
            flops -= prefill_flops(model, size, case.cached_len) - prefill_flops(model, size, 0)
        # A prefill reads at least what a decode would at its last token.
        read_s = decode_bytes(model, size, case.prompt_len, *formats) / limits.memory_bytes_per_s
        size_bytes = decode_bytes(model, size, case.prompt_len + case.output_len // 2, *formats)
        return ({"mixed_step_ms": driver.mixed_step_s(case) * 1e3} if case.mixed_len else {}) | {
            "prefill_ms": prefill_s * 1e3,
            "prefill_tokens_per_s": size * case.input_len / prefill_s,
            "prefill_share_of_matmul": flops / prefill_s / (num_devices * limits.matmul_flops),
            "prefill_floor_ms": max(flops / limits.matmul_flops, read_s) / num_devices * 1e3,
            "decode_step_ms": step_s * 1e3,
            "decode_tokens_per_s": size / step_s,
            "decode_share_of_bandwidth": size_bytes / step_s / (num_devices * limits.memory_bytes_per_s),
        }

    rows = [row | figures for row, _, figures in _sweep(setups, cases, measure, notes)]
    return {"limits": asdict(limits), "rows": rows}


def _weight_itemsize(setup: Setup) -> int:
    """The CPU backend computes in float32, but leaves bfloat16 weights as they are."""
    config = setup.config
    is_float32_cpu = setup.device.type == "cpu" and setup.dtype == setup.kv_shape.dtype == torch.float32
    is_bfloat16 = config.load_format == "dummy" or setup.spec.dtype == torch.bfloat16
    return 2 if is_float32_cpu and is_bfloat16 and config.attention_backend in ("auto", "cpu") else setup.dtype.itemsize


def _check(
    setups: list[Setup], cases: list[BatchCase], tolerance: float | None, notes: list[str] | None
) -> dict[str, Any]:
    first = setups[0]
    tolerance = TOLERANCES[first.kv_shape.dtype] if tolerance is None else tolerance
    prompts = {case: case.prompts(first.spec.architecture.vocab_size) for case in cases}
    runs = _sweep(setups, cases, lambda _, driver, case: driver.generate(prompts[case], case.output_len), notes)
    reference = TransformersReference(first.folder, first.device)  # Loaded last, when the replicas are gone.
    rows = []
    for row, case, answers in runs:
        found = reference.compare(prompts[case], answers)
        passed = found["max_logprob_error"] <= tolerance and found["max_token_margin"] <= tolerance
        rows.append(row | found | {"result": "ok" if passed else "FAIL"})
    return {"tolerance": tolerance, "rows": rows}


def _table(report: dict[str, Any]) -> Iterator[str]:
    modes = ", no speculation" + ", no graphs" * (not report["graphs"]) + ", deterministic" * report["deterministic"]
    yield f"{report['model']} on {report['device']}, {report['dtype']}, TP {report['tp_size']}{modes}"
    if limits := report.get("limits"):
        flops, bandwidth = limits["matmul_flops"], limits["memory_bytes_per_s"]
        yield f"measured on one device: matmul {flops / 1e12:,.4g} TFLOP/s, memory {bandwidth / 1e9:,.0f} GB/s\n"
    else:
        yield f"against transformers in float32, with a tolerance of {report['tolerance']:g}\n"
    unused = [name for name in ("cached_len", "mixed_len") if not any(row[name] for row in report["rows"])]
    columns = {name: column for name, column in _COLUMNS.items() if name not in unused}
    yield from table([formatted(row, columns) for row in report["rows"]])
    yield from report["notes"]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    arguments = _parser().parse_args(argv)
    if arguments.correctness and getattr(arguments, "load_format", None) == "dummy":
        raise ConfigError("--correctness needs a checkpoint that transformers can load, not --load-format dummy")
    if arguments.correctness and any(getattr(arguments, name) for name in _MEANINGS):
        raise ConfigError("--cached-len, --mixed-len and --sampling are for timing, not --correctness")
    if unknown := set(arguments.sampling or ()) - SAMPLINGS.keys():
        raise ConfigError(f"--sampling should be among {', '.join(SAMPLINGS)}, not {min(unknown)!r}")
    if arguments.tolerance is not None and not arguments.correctness:
        raise ConfigError("--tolerance needs --correctness")
    if not 0 <= (arguments.tolerance or 0) < math.inf:
        raise ConfigError(f"--tolerance should be a finite number from 0, not {arguments.tolerance}")
    return arguments


def _names(text: str) -> list[str]:
    return text.split(",")


def _parser() -> argparse.ArgumentParser:
    description = "Times prefill and decode of one batch, with no server and no speculation. Comma lists sweep."
    example = "--batch-size 1,8,64 --input-len 256,2048"
    parser = command_parser("bench latency", "[MODEL] [options]", description, example)
    parser.add_argument("MODEL", nargs="?", help="default: random weights, on a GPU in Llama-3-8B's shape")
    for name, defaults in _SWEEPS.items():
        on_gpu, on_cpu = (",".join(map(str, each)) for each in defaults)
        text = f"{_MEANINGS.get(name, '')}default: {on_gpu} on a GPU; {on_cpu} on a CPU and for --correctness"
        parse, metavar = (listed(whole_number, **_RANGES[name]), "N") if name in _RANGES else (_names, "NAME")
        parser.add_argument(as_flag(name), type=parse, metavar=f"{metavar},...", help=text)
    text = "triton, flashinfer, cpu or torch, side by side (default: on a GPU, all that can run)"
    parser.add_argument("--attention-backend", type=_names, metavar="NAME,...", help=text)
    parser.add_argument("--correctness", action="store_true", help="compare with transformers instead of timing")
    parser.add_argument("--tolerance", type=float, metavar="NUMBER", help="of --correctness (default: by dtype)")
    for name in _OPTIONS:
        add_flag(parser, name)
    return parser
