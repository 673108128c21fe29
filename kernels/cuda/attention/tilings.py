"""The shapes of attention's tiles, for each kind of card.

No tiling spills a register, and `per_sm` programs fit an SM's shared memory and registers. Among those, Hopper's 16-bit
ones were chosen by timing on an H100, and the others have not been timed. The page lookup takes half the pipeline's
stages, so K and V are double-buffered from five on, or from three with Hopper's asynchronous products, which get a
buffer more.

Hopper multiplies 64 rows at a time with four warps, so a tile of 64 rows never has eight: the second four would
have no rows of their own. True float32 has no tensor cores, hence its small tiles.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from spillover.kernels.cuda.card import A100, Card
from spillover.kernels.types import AttentionSpec

MAX_HEAD_DIM = 256  # The tables' wider tilings have room for MLA's one latent, but not for both K and V.


class LayerKind(NamedTuple):
    """Layers that agree in these share their tilings and their plans."""

    num_heads: int
    num_planes: int
    num_kv_heads: int
    page_size: int
    dim: int
    kv_dtype: torch.dtype
    spec: AttentionSpec

    @classmethod
    def of(cls, q: Tensor, kv: Tensor, spec: AttentionSpec) -> "LayerKind":
        _, num_planes, num_kv_heads, page_size, dim = kv.shape
        return cls(q.shape[1], num_planes, num_kv_heads, page_size, dim, kv.dtype, spec.without_kv_scales)

    @property
    def value_dim(self) -> int:
        return self.spec.value_dim or self.dim


class Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    per_sm: int = 1  # how many programs an SM holds at once
    skips_masks: bool = False  # Keys that every row sees get a loop of their own, which takes more registers.


class Tilings(NamedTuple):
    decode: Tiling  # for decodes, drafts and other runs of a few tokens, which are bound by memory
    prefill: Tiling  # for longer runs, which are bound by arithmetic
    invariant: Tiling  # for both, when results must not depend on the batch


def _all(tiling: Tiling) -> Tilings:
    return Tilings(tiling, tiling, tiling)


# Each table is keyed by the value dim, rounded up to a power of two.
_FLOAT32 = {
    64: Tilings(Tiling(16, 32, 4, 2, 2), Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 2)),
    128: Tilings(Tiling(16, 32, 8, 2), Tiling(32, 32, 8, 2), Tiling(32, 32, 8, 2)),
    256: _all(Tiling(16, 16, 8, 2)),
    512: _all(Tiling(16, 16, 8, 1)),
}
_99_KIB = {
    64: Tilings(Tiling(16, 64, 4, 5, 2), Tiling(128, 64, 8, 5), Tiling(64, 64, 4, 5, 2)),
    128: Tilings(Tiling(16, 32, 4, 5, 2), Tiling(128, 32, 8, 5), Tiling(64, 32, 4, 5)),
    256: Tilings(Tiling(16, 32, 4, 5), Tiling(32, 32, 4, 5), Tiling(32, 32, 4, 5)),
    512: Tilings(Tiling(16, 32, 8, 5), Tiling(32, 32, 8, 3), Tiling(16, 32, 8, 5)),
}
_163_KIB = {
    64: _99_KIB[64],
    128: Tilings(Tiling(16, 64, 4, 5, 2), Tiling(128, 64, 8, 5), Tiling(64, 32, 4, 5, 2)),
    256: Tilings(Tiling(16, 32, 4, 5, 2), Tiling(64, 32, 4, 5), Tiling(32, 32, 4, 5)),
    512: Tilings(Tiling(16, 32, 8, 5), Tiling(32, 32, 8, 5), Tiling(32, 32, 8, 5)),
}
_HOPPER = {
    64: Tilings(Tiling(16, 64, 4, 7, 2), Tiling(64, 64, 4, 5, 2, skips_masks=True), Tiling(64, 64, 4, 5, 2)),
    128: Tilings(Tiling(16, 64, 4, 5, 2), Tiling(64, 64, 4, 5, 2, skips_masks=True), Tiling(64, 64, 4, 5, 2)),
    256: Tilings(Tiling(16, 32, 4, 7, 2), Tiling(128, 64, 8, 3), Tiling(32, 32, 4, 5, 2)),
    512: Tilings(Tiling(16, 64, 8, 5), Tiling(32, 64, 8, 5), Tiling(32, 32, 8, 5)),
}
# MLA's expanded keys are longer than its values, so an SM holds only one program, and that should have two warp groups.
_HOPPER_LONG_KEYS = Tiling(128, 64, 8, 5, skips_masks=True)
# At 256 the tables' prefill has no register to spare. It is kept for Gemma 2's layers, and spills in others.
_LEANER_256 = {90: Tiling(128, 32, 8, 3), 80: Tiling(64, 32, 8, 5)}
# For K and V that are both wider than MAX_HEAD_DIM, as in Gemma 4's full layers.
_WIDE_99_KIB = Tilings(Tiling(16, 16, 8, 5), Tiling(32, 16, 8, 5), Tiling(32, 16, 8, 5))
_WIDE_163_KIB = Tilings(Tiling(16, 32, 8, 5), Tiling(32, 32, 8, 5), Tiling(32, 32, 8, 5))


def choose_tilings(card: Card, dtype: torch.dtype, kind: LayerKind) -> Tilings:
    width = max(64, triton.next_power_of_2(kind.value_dim))
    if width not in _FLOAT32:
        raise ValueError(f"Triton attention has no tiling for {dtype} with a head dim of {kind.dim}")
    if dtype == torch.float32:
        return _FLOAT32[width]
    if kind.num_planes == 2 and width > MAX_HEAD_DIM:
        return _WIDE_163_KIB if card.shared_bytes >= A100.shared_bytes else _WIDE_99_KIB
    tilings = (_HOPPER if card.arch == 90 else _163_KIB if card.shared_bytes >= A100.shared_bytes else _99_KIB)[width]
    if kind.kv_dtype != dtype and (card.arch != 90 or kind.num_planes == 1):
        return _99_KIB[width]._replace(decode=tilings.decode)  # Widening FP8 takes the larger tiles' registers.
    if card.arch == 90 and width == 128 < kind.dim:
        return tilings._replace(prefill=_HOPPER_LONG_KEYS)
    if width == 256 and card.arch in _LEANER_256 and (not kind.spec.soft_cap or kind.page_size < tilings.prefill.keys):
        return tilings._replace(prefill=_LEANER_256[card.arch])
    return tilings
