"""The wrappers of the per-token kernels that only hybrid models have: sigmoid gates, gated norms and squared ReLU."""

from torch import Tensor

from spillover.kernels.cpu.addresses import address, address_and_stride
from spillover.kernels.cpu.rowwise import if_worthwhile
from spillover.kernels.cpu.runtime.launch import Helpers, kernel


def gated_rms_norm(
    helpers: Helpers | None, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gates_first: bool
) -> Tensor:
    tokens, groups, dim = x.shape
    shape, out = (tokens, groups, dim), x.new_empty(x.shape)
    inputs = address(x, shape), *address_and_stride(gate, shape), address(weight, (groups, dim))
    kernel("gates.gated_rms_norm")(if_worthwhile(helpers, tokens), out.data_ptr(), *inputs, *shape, eps, gates_first)
    return out


def sigmoid_gate(helpers: Helpers | None, x: Tensor, gate: Tensor) -> Tensor:
    tokens, width = x.shape
    is_scalar, out = gate.shape[1] == 1, x.new_empty(x.shape)
    gates = address_and_stride(gate.unsqueeze(1), (tokens, 1, 1 if is_scalar else width))
    kernel("gates.sigmoid_gate")(
        if_worthwhile(helpers, tokens), out.data_ptr(), address(x, (tokens, width)), *gates, tokens, width, is_scalar
    )
    return out


def squared_relu(helpers: Helpers | None, x: Tensor) -> Tensor:
    x = x.contiguous()
    tokens, width = shape = x.shape
    out = x.new_empty(shape)
    kernel("gates.squared_relu")(if_worthwhile(helpers, tokens), out.data_ptr(), address(x, shape), tokens, width)
    return out
