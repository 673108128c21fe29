"""Says what a plan rests on, a sentence at a time, with the flag that changes each."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from spillover.hicache.config import CacheConfig
from spillover.plan import gpus
from spillover.plan.costs import DEFAULT_MEMORY_BYTES_PER_S, DEFAULT_TFLOPS
from spillover.plan.sweep import Configuration, tp_sizes
from spillover.plan.trace import Trace
from spillover.units import format_size

if TYPE_CHECKING:
    from spillover.plan.gpu_replica import GpuReplica


def assumptions(arguments: Namespace, sweep: Sequence[Configuration], trace: Trace | None) -> Iterator[str]:
    costs = sweep[0].costs
    if replicas := list({each.replica.tp_size: each.replica for each in sweep if each.replica}.values()):
        yield from _of_model(replicas, trace)
        yield from _of_memory(arguments, replicas)
        yield from _of_speed(arguments, replicas)
    elif not (arguments.device_tokens or arguments.device_size):
        yield "A replica's device pool holds 1M tokens; --model and --gpu would work it out."
    if costs.groups:
        yield from _of_groups(sweep[0], trace)
    if arguments.timed and not replicas:
        yield _source_of_costs(arguments)
        yield (
            f"A replica prefills {1 / (costs.prefill_s or 1e-12):,.0f} tokens a second and decodes one request at "
            f"{1 / (costs.decodes_s(1, 0) or 1e-12):,.0f}, before attention."
        )
    has_host = any(each.deployment.host_tokens for each in sweep)
    if has_host and (arguments.host_speed or (arguments.timed and not replicas)):
        yield f"A replica loads {_speed(costs.host_bytes_per_s)} from its host pool (--host-speed)."
    if arguments.timed and any(each.deployment.store_tokens for each in sweep):
        yield f"A replica fetches {_speed(costs.store_bytes_per_s)} from the store (--store-speed)."
    if arguments.timed or replicas:
        yield (
            f"A step has up to {costs.step_tokens:,} tokens (--chunked-prefill-size) and {costs.running_requests:,} "
            "requests (--max-running-requests)."
        )
        yield "Speculation gains nothing."


def _of_groups(configuration: Configuration, trace: Trace | None) -> Iterator[str]:
    deployment, layout = configuration.deployment, configuration.costs.layout
    num_tokens = deployment.page_size * layout.num_checkpoint_pages(sys.maxsize, deployment.page_size)
    kind = "state" if layout.has_state else "windows"
    yield (
        f"Sizes in tokens count only the full layers' KV. A checkpoint of the {kind} "
        f"takes the room of {num_tokens:,} more, which is {format_size(num_tokens * configuration.costs.kv_bytes)}."
    )
    if trace:
        yield (
            f"One is kept at each turn's end, at forks, and every {deployment.checkpoint_interval:,} tokens "
            "(--checkpoint-interval). The unbounded and clairvoyant caches need none."
        )


def _source_of_costs(arguments: Namespace) -> str:
    if arguments.calibrate:
        return "Steps take as long as they did on the server that --calibrate timed."
    tflops, memory_speed = arguments.tflops or DEFAULT_TFLOPS, arguments.memory_speed or DEFAULT_MEMORY_BYTES_PER_S
    return (
        f"{arguments.model or 'Llama 3.1 8B (--model)'} runs at {tflops:g} TFLOP/s (--tflops), and reads memory at "
        f"{_speed(memory_speed)} (--memory-speed)."
    )


def _of_model(replicas: Sequence["GpuReplica"], trace: Trace | None) -> Iterator[str]:
    setup = replicas[0].setup
    model, kv_dtype = setup.spec.architecture, str(setup.kv_shape.dtype).removeprefix("torch.")
    experts = f", and a token uses {moe.num_chosen} of {moe.num_experts} experts" if (moe := model.mixture) else ""
    held = f"quantised by {setup.scheme.method}" if setup.scheme else f"in {setup.dtype_name}"
    yield f"{setup.config.model} has {model.num_parameters / 1e9:.3g}B parameters {held}{experts}."
    yield f"A token's KV takes {format_size(replicas[0].host_token_bytes)} in {kv_dtype} (--kv-cache-dtype)."
    for each in replicas:
        if each.device_token_bytes > each.host_token_bytes:
            cause = "every GPU holds MLA's latent" if model.latent else f"it has only {model.num_kv_heads} KV heads"
            yield f"At TP {each.tp_size} it takes {format_size(each.device_token_bytes)} on the GPUs, since {cause}."
    context = setup.context_length
    if num_long := trace and sum(each.input_length + each.output_length > context for each in trace.requests):
        yield f"Requests past the model's context of {context:,} tokens are served too. The trace has {num_long:,}."


def _of_memory(arguments: Namespace, replicas: Sequence["GpuReplica"]) -> Iterator[str]:
    gpu, config = replicas[0].gpu, replicas[0].setup.config
    yield (
        f"Each {gpu.name} has {format_size(gpu.memory_bytes)}, of which the server takes "
        f"{config.mem_fraction_static:.0%} (--mem-fraction-static)."
    )
    if left_out := sorted(set(tp_sizes(arguments)) - {each.tp_size for each in replicas}):
        yield f"The model does not fit at TP {' or '.join(map(str, left_out))}."
    if (widest := max(each.tp_size for each in replicas)) > gpus.GPUS_IN_MACHINE:
        yield f"A machine has {widest} GPUs, since a replica cannot span machines."
    if not (arguments.host_tokens or arguments.hicache_size):
        limit = "as far as memory allows" if arguments.host_memory else "and memory is enough for it (--host-memory)"
        yield f"A host pool is {CacheConfig().host_ratio:g} times the device pool (--hicache-size), {limit}."
    if arguments.host_memory:
        size = format_size(arguments.host_memory)
        yield f"A machine has {size} of memory (--host-memory), and up to {gpus.GPUS_IN_MACHINE} GPUs."


def _of_speed(arguments: Namespace, replicas: Sequence["GpuReplica"]) -> Iterator[str]:
    gpu = replicas[0].gpu
    yield (
        f"A GPU reaches {gpus.MATMUL_SHARE:.0%} of its datasheet's {gpu.flops / 1e12:,.0f} TFLOP/s, or "
        f"{gpus.ATTENTION_SHARE:.0%} in attention, and {gpus.BANDWIDTH_SHARE:.0%} of its "
        f"{_speed(gpu.memory_bytes_per_s)}."
    )
    yield f"A layer adds {gpus.LAYER_S * 1e6:.0f} us. That and the shares come from one H100 with an 8B model."
    if replicas[0].setup.scheme:
        yield "Quantised weights get the bytes/s and FLOP/s of 16-bit ones, even in FP8. No run has checked that."
    if not arguments.host_speed:
        yield f"Each GPU loads {_speed(gpus.PCIE_SHARE * gpu.pcie_bytes_per_s)} from the host pool (--host-speed)."
    if any(each.tp_size > 1 for each in replicas):
        yield (
            f"An all-reduce takes {gpus.ALL_REDUCE_S * 1e6:.0f} us, and then sends "
            f"{_speed(gpus.LINK_SHARE * gpu.link_bytes_per_s)}. Both figures are guesses."
        )


def _speed(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e9:,.4g} GB/s"
