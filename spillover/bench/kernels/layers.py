"""The cases of a layer's other kernels, and of the page copies."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from spillover.bench.kernels.case import Inputs, KernelCase, Run, Work, method
from spillover.bench.kernels.shapes import PAGE_SIZE
from spillover.hicache.memory.kv_memory import KVMemory, KVShape
from spillover.hicache.memory.layout import HeadShare
from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import RouterSpec
from spillover.workers.rank.check.lora import lora_weights

_NUM_ADAPTERS, _LORA_RANK = 8, 16


def kv_write(inputs: Inputs) -> Iterator[KernelCase]:
    """Includes RoPE, as in a model."""
    heads, kv_heads, dim = inputs.shape.num_heads, inputs.shape.num_kv_heads, inputs.shape.head_dim
    for tokens in inputs.shape.token_counts:
        q, k, v = inputs.random(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], 1)
        num_pages = -(-tokens // PAGE_SIZE)
        kv = inputs.random(num_pages, 2, kv_heads, PAGE_SIZE, dim).to(inputs.kv_dtype)
        positions = torch.arange(tokens, dtype=torch.int32, device=inputs.device)
        slots = inputs.shuffled(num_pages)[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        angles = inputs.random(tokens, dim // 2).float()
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        work = Work(2 * (q.nbytes + k.nbytes + k.numel() * kv.itemsize) + cos_sin.nbytes)
        yield KernelCase(f"{tokens} tokens", work, method("rope_and_write_kv", q, k, v, positions, cos_sin, kv, slots))


def norm(inputs: Inputs) -> Iterator[KernelCase]:
    """Includes the residual add."""
    weight = torch.ones(inputs.shape.hidden_size, device=inputs.device)
    for tokens in inputs.shape.token_counts:
        x, residual = inputs.random(2, tokens, len(weight))
        bind = method("add_rms_norm", x, residual, weight, 1e-5)
        yield KernelCase(f"{tokens} tokens", Work(4 * x.nbytes + weight.nbytes), bind)


def activation(inputs: Inputs) -> Iterator[KernelCase]:
    for tokens in inputs.shape.token_counts:
        gate_up = inputs.random(tokens, 2 * inputs.shape.mlp_width)
        yield KernelCase(f"{tokens} tokens", Work(gate_up.nbytes * 3 // 2), method("silu_mul", gate_up))


def matmul(inputs: Inputs) -> Iterator[KernelCase]:
    """The MLP's two products."""

    def bind(weight: Tensor, x: Tensor, kernels: TorchKernels) -> Run:
        return partial(kernels.linear(weight), x)

    hidden_size, mlp_width = inputs.shape.hidden_size, inputs.shape.mlp_width
    for width, depth in (2 * mlp_width, hidden_size), (hidden_size, mlp_width):
        weight = inputs.random(width, depth).mul_(depth**-0.5)
        for tokens in inputs.shape.token_counts:
            x = inputs.random(tokens, depth)
            work = Work(weight.nbytes + tokens * (width + depth) * x.itemsize, 2 * tokens * weight.numel())
            yield KernelCase(f"{tokens} x {depth} x {width}", work, partial(bind, weight, x), ("deterministic",))


def routing(inputs: Inputs) -> Iterator[KernelCase]:
    """Includes the product that gives the logits. A router with groups has a bias too, as DeepSeek V3's does."""

    def bind(weight: Tensor, spec: RouterSpec, x: Tensor, kernels: TorchKernels) -> Run:
        bias = torch.linspace(0, 0.1, len(weight)) if spec.num_groups > 1 else None
        return partial(kernels.router(weight, bias, spec), x)

    for count, hidden_size, spec in inputs.shape.routers:
        weight = inputs.random(count, hidden_size).mul_(hidden_size**-0.5)
        for tokens in inputs.shape.token_counts:
            x = inputs.random(tokens, hidden_size)
            size, work = f"{tokens} tokens, {count} experts", Work(weight.nbytes + x.nbytes, 2 * count * x.numel())
            yield KernelCase(size, work, partial(bind, weight, spec, x), ("torch",), is_comparable=False)


def experts(inputs: Inputs) -> Iterator[KernelCase]:
    count, per_token, hidden_size, width = inputs.shape.experts
    gate_up = inputs.random(count, 2 * width, hidden_size).mul_(hidden_size**-0.5)
    down = inputs.random(count, hidden_size, width).mul_(width**-0.5)
    num_weights = 3 * hidden_size * width

    def bind(x: Tensor, chosen: Tensor, weights: Tensor, kernels: TorchKernels) -> Run:
        return partial(kernels.experts(gate_up, down), x, chosen, weights)

    for tokens in inputs.shape.token_counts:
        x = inputs.random(tokens, hidden_size)
        weights, chosen = torch.rand(tokens, count, device=inputs.device).topk(per_token)
        work = Work(len(chosen.unique()) * num_weights * x.itemsize + 2 * x.nbytes, 2 * chosen.numel() * num_weights)
        yield KernelCase(f"{tokens} tokens", work, partial(bind, x, chosen.int(), weights), ("deterministic",))


def lora(inputs: Inputs) -> Iterator[KernelCase]:
    """The MLP's gate and up, for tokens that take eight adapters in turn. A step sorts once for all its layers."""
    depth, width = inputs.shape.hidden_size, inputs.shape.mlp_width
    pair = inputs.random(_LORA_RANK, depth) * depth**-0.5, inputs.random(width, _LORA_RANK) * _LORA_RANK**-0.5
    num_weights = 2 * _LORA_RANK * (depth + width)

    def bind(x: Tensor, out: Tensor, kernels: TorchKernels) -> Run:
        slots = torch.arange(len(x), dtype=torch.int32, device=inputs.device) % _NUM_ADAPTERS
        weights = lora_weights(kernels, [[pair] * 2] * _NUM_ADAPTERS)
        return partial(kernels.add_lora, out, x, kernels.group_rows(slots, _NUM_ADAPTERS), weights)

    for tokens in inputs.shape.token_counts:
        x, out = inputs.random(tokens, depth), inputs.random(tokens, 2 * width)
        moved = min(tokens, _NUM_ADAPTERS) * num_weights * x.itemsize + x.nbytes + 2 * out.nbytes
        yield KernelCase(f"{tokens} tokens", Work(moved, 2 * tokens * num_weights), partial(bind, x, out))


def page_copy(inputs: Inputs, kernel: str) -> Iterator[KernelCase]:
    """A load also has a case of one layer, since a step waits for a load's first layer alone."""
    shape, capacity = inputs.shape, max(inputs.shape.page_counts)
    head = KVShape(shape.num_layers, 2, PAGE_SIZE, shape.head_dim, inputs.kv_dtype)
    heads = [HeadShare(index) for index in range(shape.num_kv_heads)]
    sizes = [(count, shape.num_layers) for count in shape.page_counts] + [(capacity, 1)] * (kernel == "load_pages")
    with closing(KVMemory(head, heads, b"", inputs.device, capacity, capacity)) as memory:
        memory.wait_until_resident()
        for count, layers in sizes:
            pages = inputs.shuffled(capacity)[:count], inputs.shuffled(capacity)[:count]
            bind = method(kernel, memory.device_kv[:layers], memory.host_kv[:, :, :layers], *pages)
            work = Work(host_bytes=count * len(heads) * head.size_bytes * layers // shape.num_layers)
            yield KernelCase(f"{count} pages" + ", 1 layer" * (layers == 1), work, bind)
