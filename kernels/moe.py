"""Defines an MoE layer's experts, in plain torch.

An expert is two linear layers with an activation between them. The first gives a gate and then up, or only up if the
activation has no gate:

    silu                 SiLU(gate) * up
    gelu_pytorch_tanh    GELU(gate) * up, in GELU's tanh form
    clamped_swiglu       gpt-oss's: g * sigmoid(1.702 * g) * (u + 1), where g is the gate cut off above the limit, and u
                         is up cut off at plus and minus the limit
    relu2                ReLU(up) ** 2
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.kernels.types import Experts, Linear, Update

CLAMPED_SWIGLU_ALPHA = 1.702


@dataclass(frozen=True, slots=True)
class ExpertSpec:
    activation: Literal["silu", "gelu_pytorch_tanh", "clamped_swiglu", "relu2"] = "silu"
    limit: float = 0.0  # of `clamped_swiglu`

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"


SWIGLU = ExpertSpec()


class ExpertBiases(NamedTuple):
    gate_up: Tensor  # [experts, the first layer's outputs]
    down: Tensor  # [experts, hidden]

    def to(self, device: torch.device, dtype: torch.dtype) -> "ExpertBiases":
        return ExpertBiases(*(each.to(device, dtype).contiguous() for each in self))


def activate(products: Tensor, spec: ExpertSpec) -> Tensor:
    """From [pairs, 2 * width], or [pairs, width] with no gate, to [pairs, width]. A NaN stays one."""
    if not spec.is_gated:
        return F.relu(products).square()
    gate, up = products.chunk(2, dim=-1)
    if spec.activation == "clamped_swiglu":
        gate, up = gate.clamp(max=spec.limit), up.clamp(-spec.limit, spec.limit)
        return gate * torch.sigmoid(CLAMPED_SWIGLU_ALPHA * gate) * (up + 1)
    return (F.silu(gate) if spec.activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def experts(gate_ups: Sequence[Linear], downs: Sequence[Linear], spec: ExpertSpec) -> Experts:
    """Takes each expert's two layers. A *pair* is a token and one of the experts that it chose."""

    def forward(x: Tensor, chosen: Tensor, weights: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        k, flat = chosen.shape[1], chosen.flatten()
        pairs = {expert: (flat == expert).nonzero()[:, 0] for expert in flat.unique().tolist()}
        unsorted = torch.cat(list(pairs.values())).argsort()
        products = torch.cat([gate_ups[expert](x[rows // k]) for expert, rows in pairs.items()])[unsorted]
        if updates:
            updates[0](products, x)
        activations = activate(products, spec)
        terms = torch.cat([downs[expert](activations[rows]) for expert, rows in pairs.items()])[unsorted]
        if updates:
            updates[1](terms, activations)
        return (terms.view(*chosen.shape, -1) * weights.unsqueeze(2)).sum(1).to(x.dtype)

    return forward
