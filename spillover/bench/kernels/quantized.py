"""The cases of products with quantised weights. Their work counts the packed bytes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spillover.bench.kernels.case import Inputs, KernelCase, Run, Work
from spillover.kernels.backends import select_kernels
from spillover.kernels.quantized import Weight, stack
from spillover.kernels.reference import TorchKernels
from spillover.workers.quantization.rounding import quantize
from spillover.workers.quantization.scheme import LayerFormat

FORMATS = {
    "fp8": LayerFormat("fp8", scale_bytes=4, fp8_inputs=True),
    "block fp8": LayerFormat("fp8", group_size=128, scale_bytes=4, fp8_inputs=True),
    "int8": LayerFormat("int8", group_size=64),
    "int4": LayerFormat("int4", group_size=128, has_zeros=True),
    "fp4": LayerFormat("fp4", group_size=32),
}


def matmul(inputs: Inputs) -> Iterator[KernelCase]:
    """The MLP's two products."""

    def bind(x: Tensor, weight: Weight, kernels: TorchKernels) -> Run:
        return partial(kernels.linear(weight), x)

    hidden_size, mlp_width = inputs.shape.hidden_size, inputs.shape.mlp_width
    for width, depth in (2 * mlp_width, hidden_size), (hidden_size, mlp_width):
        plain = inputs.random(width, depth).mul_(depth**-0.5)
        for name, target in FORMATS.items():
            packed = quantize(plain, target, inputs.device).to(inputs.device)
            for tokens in inputs.shape.token_counts:
                x = inputs.random(tokens, depth)
                work = Work(packed.nbytes + tokens * (width + depth) * x.itemsize, 2 * tokens * plain.numel())
                size = f"{name}, {tokens} x {depth} x {width}"
                yield _case(inputs, size, work, partial(bind, x, packed), partial(bind, x, plain))


def experts(inputs: Inputs) -> Iterator[KernelCase]:
    def bind(arguments: tuple[Tensor, Tensor, Tensor], gate_up: Weight, down: Weight, kernels: TorchKernels) -> Run:
        return partial(kernels.experts(gate_up, down), *arguments)

    count, per_token, hidden_size, width = inputs.shape.experts
    gate_up = inputs.random(count, 2 * width, hidden_size).mul_(hidden_size**-0.5)
    down = inputs.random(count, hidden_size, width).mul_(width**-0.5)
    for name, target in FORMATS.items():
        first, second = (
            stack([quantize(matrix, target, inputs.device) for matrix in each]).to(inputs.device)
            for each in (gate_up, down)
        )
        for tokens in inputs.shape.token_counts:
            x = inputs.random(tokens, hidden_size)
            weights, chosen = torch.rand(tokens, count, device=inputs.device).topk(per_token)
            weight_bytes = (first.nbytes + second.nbytes) * len(chosen.unique()) // count
            work = Work(weight_bytes + 2 * x.nbytes, 2 * chosen.numel() * 3 * hidden_size * width)
            bound = partial(bind, (x, chosen.int(), weights))
            yield _case(
                inputs, f"{name}, {tokens} tokens", work, partial(bound, first, second), partial(bound, gate_up, down)
            )


def _case(
    inputs: Inputs, size: str, work: Work, packed: Callable[[TorchKernels], Run], plain: Callable[[TorchKernels], Run]
) -> KernelCase:
    libraries = {"unquantized": lambda: plain(select_kernels("auto", inputs.device, inputs.dtype))}
    return KernelCase(size, work, packed, ("deterministic",), libraries)
