"""The wrappers of an MoE layer's kernels, and of MLA's product by head, in which a head is like an expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.kernels.cpu import gates, rowwise
from spillover.kernels.cpu.addresses import address, mismatch
from spillover.kernels.cpu.matmul import Panels
from spillover.kernels.cpu.runtime.launch import Helpers, helpers_for, kernel
from spillover.kernels.moe import CLAMPED_SWIGLU_ALPHA, ExpertBiases, ExpertSpec
from spillover.kernels.types import Experts, HeadMap, RouterSpec, Update

TASKS_PER_THREAD = 8  # Members have unequal numbers of rows, so this is more than a linear layer needs.


class PackedStack:
    """Matrices [members, out, in], each packed as a linear layer's is."""

    def __init__(self, panels: Panels, num_members: int, num_threads: int) -> None:
        self._panels = panels
        self._num_members = num_members
        self._helpers = helpers_for(num_threads)
        self._num_tasks = num_threads * TASKS_PER_THREAD

    def __call__(self, x: Tensor, members: Tensor) -> Tensor:
        """`x` [tokens, places, in] -> [tokens * places, out], by int32 `members` [tokens, places].

        Either may be expanded, since only their last strides must be 1.
        """
        tokens, places = members.shape
        source = _address_and_strides(x, (tokens, places, self._panels.num_inputs), torch.float32)
        out = x.new_empty(tokens * places, self._panels.width)
        rows = out.data_ptr(), *source, *_address_and_strides(members, (tokens, places), torch.int32), tokens, places
        num_busy = max(1, min(tokens * places, self._num_members))
        self._panels.multiply_by_member(self._helpers, rows, self._num_members, -(-self._num_tasks // num_busy))
        return out


def experts(
    helpers: Helpers | None, gate_up: PackedStack, down: PackedStack, spec: ExpertSpec, biases: ExpertBiases | None
) -> Experts:
    def forward(x: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        x, (tokens, num_chosen) = x.contiguous(), chosen.shape
        products = gate_up(x.unsqueeze(1).expand(-1, num_chosen, -1), chosen)
        if biases:
            _add_biases(helpers, products, biases.gate_up, chosen)
        if updates:
            updates[0](products, x)
        activations = _activate(helpers, products, spec)
        terms = down(activations.unflatten(0, (tokens, num_chosen)), chosen)
        if biases:
            _add_biases(helpers, terms, biases.down, chosen)
        if updates:
            updates[1](terms, activations)
        out, hidden = torch.empty_like(x), x.shape[1]
        inputs = address(terms, (tokens * num_chosen, hidden)), address(weights, (tokens, num_chosen))
        kernel("routing.combine")(
            rowwise.if_worthwhile(helpers, tokens), out.data_ptr(), *inputs, tokens, num_chosen, hidden
        )
        return out

    return forward


def _add_biases(helpers: Helpers | None, products: Tensor, biases: Tensor, chosen: Tensor) -> None:
    chosen, (pairs, width) = chosen.contiguous(), products.shape
    inputs = address(biases, (len(biases), width)), address(chosen, chosen.shape, torch.int32)
    add = kernel("routing.add_biases")
    add(rowwise.if_worthwhile(helpers, pairs), products.data_ptr(), *inputs, pairs, len(biases), width)


def _activate(helpers: Helpers | None, products: Tensor, spec: ExpertSpec) -> Tensor:
    if spec.activation == "relu2":
        return gates.squared_relu(helpers, products)
    if spec.activation != "clamped_swiglu":
        return rowwise.activate(helpers, spec.activation, products, is_gated=True)
    pairs, width = len(products), products.shape[1] // 2
    source, out = address(products, (pairs, 2 * width)), products.new_empty(pairs, width)
    kernel("routing.clamped_swiglu")(
        rowwise.if_worthwhile(helpers, pairs), out.data_ptr(), source, pairs, width, CLAMPED_SWIGLU_ALPHA, spec.limit
    )
    return out


def head_map(stack: PackedStack, num_heads: int) -> HeadMap:
    heads = torch.arange(num_heads, dtype=torch.int32, device="cpu")
    return lambda x: stack(x, heads.expand(len(x), -1)).unflatten(0, (len(x), num_heads))


def route(helpers: Helpers | None, logits: Tensor, bias: Tensor | None, spec: RouterSpec) -> tuple[Tensor, Tensor]:
    logits = logits.contiguous()
    tokens, num_experts = shape = logits.shape
    if spec.num_chosen > num_experts or (spec.num_chosen_groups < spec.num_groups and num_experts % spec.num_groups):
        raise ValueError(f"{spec} does not fit {num_experts} experts")
    chosen = logits.new_empty(tokens, spec.num_chosen, dtype=torch.int32)
    weights = logits.new_empty(tokens, spec.num_chosen)
    kernel("routing.route")(
        rowwise.if_worthwhile(helpers, tokens),
        *(chosen.data_ptr(), weights.data_ptr(), address(logits, shape)),
        *(0 if bias is None else address(bias, (num_experts,)), bias is not None),
        *(tokens, num_experts, spec.num_chosen, spec.num_groups, spec.num_chosen_groups, spec.normalises, spec.scale),
    )
    return chosen, weights


def _address_and_strides(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    *strides, last = tensor.stride()
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and (last == 1 or shape[-1] == 1):
        return tensor.data_ptr(), *strides
    raise mismatch(tensor, "contiguous in its last dimension", dtype, shape)
