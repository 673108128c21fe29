"""The MoE router in two launches: a matmul to float32 logits, and a program for each token that does all the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spillover.kernels.cuda.matmul import Tiling, fixed_tiling, is_tensor_friendly, matmul
from spillover.kernels.types import RouterSpec

# A router has few outputs, so only narrow tiles spread a small batch over several SMs.
SMALL_BATCH, SMALL_PLAIN_BATCH = Tiling(16, 16, 256, 4, 4), Tiling(16, 16, 64, 4, 3, max_registers=255)
MAX_SMALL_BATCH = 256  # tokens
_INFINITY, _LOWEST = tl.constexpr(float("inf")), tl.constexpr(-(2.0**127))


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None, is_batch_invariant: bool) -> Tensor:
    """`weight` is in the dtype of `x` or in float32. Products of 16-bit numbers are exact in float32."""
    small = SMALL_BATCH if is_tensor_friendly(weight) else SMALL_PLAIN_BATCH
    tiling = fixed_tiling(weight) if is_batch_invariant or len(x) > MAX_SMALL_BATCH else small
    return matmul(x.unsqueeze(1), weight.unsqueeze(0), bias, tiling, torch.float32).squeeze(1)


def route(logits: Tensor, bias: Tensor | None, spec: RouterSpec) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    num_groups = spec.num_groups if spec.num_chosen_groups < spec.num_groups else 1
    chosen, weights = (logits.new_empty(num_tokens, spec.num_chosen, dtype=d) for d in (torch.int32, torch.float32))
    _route[(num_tokens,)](
        logits.contiguous(),
        bias,
        chosen,
        weights,
        float(spec.scale),
        NUM_CHOSEN=spec.num_chosen,
        NUM_GROUPS=num_groups,
        NUM_CHOSEN_GROUPS=spec.num_chosen_groups,
        GROUP_SIZE=num_experts // num_groups,
        NORMALISES=spec.normalises,
        BLOCK_GROUPS=triton.next_power_of_2(num_groups),
        BLOCK_SIZE=triton.next_power_of_2(num_experts // num_groups),
        num_warps=1,  # Its many reductions then need no barrier.
    )
    return chosen, weights


@triton.jit  # type: ignore[untyped-decorator]
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    NUM_CHOSEN: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    NUM_CHOSEN_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NORMALISES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    experts, is_real = groups * GROUP_SIZE + members, (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    values = tl.load(logits + token * (NUM_GROUPS * GROUP_SIZE) + experts, mask=is_real, other=-_INFINITY)
    if bias is None:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
        preference = scores
    else:
        scores = tl.sigmoid(values)
        preference = scores + tl.load(bias + experts, mask=is_real)
    # NaN wins. Only padding and experts that are taken are -inf, so whatever the logits, the choices are valid.
    preference = tl.where(preference == preference, tl.maximum(preference, _LOWEST), _INFINITY)
    preference = tl.where(is_real, preference, -_INFINITY)

    if NUM_GROUPS > 1:
        strength = tl.max(preference, 1, keep_dims=True)
        if bias is not None:
            best = tl.min(tl.where(preference == strength, members, BLOCK_SIZE), 1, keep_dims=True)
            strength += tl.max(tl.where(members == best, -_INFINITY, preference), 1, keep_dims=True)
        others, other_groups = tl.trans(strength), tl.arange(0, BLOCK_GROUPS)[None, :]
        is_beaten = (others > strength) | ((others == strength) & (other_groups < groups))
        is_open = tl.sum(is_beaten.to(tl.int32), 1, keep_dims=True) < NUM_CHOSEN_GROUPS
        preference = tl.where(is_open, preference, tl.minimum(preference, _LOWEST))

    places = tl.full(experts.shape, NUM_CHOSEN, tl.int32)
    for place in range(NUM_CHOSEN):
        is_next = is_real & (experts == tl.min(tl.where(preference == tl.max(preference), experts, 2**30)))
        places, preference = tl.where(is_next, place, places), tl.where(is_next, -_INFINITY, preference)
    if NORMALISES:
        scores /= tl.sum(tl.where(places < NUM_CHOSEN, scores, 0.0)) + 1e-20
    tl.store(chosen + token * NUM_CHOSEN + places, experts, mask=places < NUM_CHOSEN)
    tl.store(weights + token * NUM_CHOSEN + places, scores * scale, mask=places < NUM_CHOSEN)
