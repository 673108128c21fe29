"""Checks the LoRA kernels for each shape of layer, before the first adapter that has such a layer is accepted.

That also compiles them, beside the steps and not within one.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from spillover.kernels.reference import TorchKernels
from spillover.kernels.types import LORA_ENTRY_SIZE, LoraWeights
from spillover.workers.adapters.layers import LoraLayer
from spillover.workers.rank.check.compare import fill_with_noise
from spillover.workers.rank.check.kernels import CheckedKernels

_RANKS = (3, 40, 0)  # of each slot
_NUM_ROWS = {"cpu": (1, 13, 100), "cuda": (1, 100, 700)}  # A backend picks its kernels by the number of rows.
_MAX_WIDTH = 1024
_MAX_MEMBERS = 2


class LoraCheck:
    def __init__(self, kernels: CheckedKernels) -> None:
        self._kernels = kernels
        self._reference = TorchKernels(kernels.device, torch.float32)
        self._noise = torch.Generator(kernels.device).manual_seed(0)
        self._passed: set[object] = set()

    def run(self, layers: Iterable[LoraLayer]) -> None:
        for layer in layers:
            if (shape := (layer.kind, layer.depth, layer.widths)) not in self._passed:
                self._check(layer)
                if layer.kind == "experts":
                    self._kernels.check_adapted_experts()
                self._passed.add(shape)

    def _check(self, layer: LoraLayer) -> None:
        backend, device, noise = self._kernels.backend, self._kernels.device, self._noise
        widths = [min(width, _MAX_WIDTH + width % 64) for width in layer.widths]  # A narrower part keeps its alignment.
        num_members = min(layer.num_members, _MAX_MEMBERS)
        pairs = [
            [(self._matrix(rank, layer.depth), self._matrix(width, rank)) for width in widths * num_members]
            for rank in _RANKS
        ]
        weights = lora_weights(backend, pairs, num_members)
        plain = lora_weights(self._reference, pairs, num_members)
        num_groups = len(_RANKS) * num_members
        for num_rows in _NUM_ROWS[device.type]:
            groups = (torch.arange(1, num_rows + 1, dtype=torch.int32, device=device) % (num_groups + 1)) - 1
            if layer.kind == "embedding":
                x = wide_x = torch.randint(layer.depth, (num_rows,), generator=noise, dtype=torch.int32, device=device)
            else:
                x = torch.empty(num_rows, layer.depth, dtype=backend.dtype, device=device)
                wide_x = fill_with_noise(x, noise)
            rows = backend.group_rows(groups, num_groups)
            out = torch.empty(num_rows, sum(widths), dtype=backend.dtype, device=device)
            expected = fill_with_noise(out, noise, layer.depth**-0.5 if layer.kind == "embedding" else 1)
            backend.add_lora(out, x, rows, weights)
            self._reference.add_lora(expected, wide_x, self._reference.group_rows(groups, num_groups), plain)
            self._kernels.compare(f"LoRA of a layer of {[sum(layer.widths), layer.depth]}", out, expected)

    def _matrix(self, width: int, depth: int) -> Tensor:
        matrix = torch.empty(width, depth, dtype=self._kernels.dtype, device=self._kernels.device)
        return fill_with_noise(matrix, self._noise, max(1, depth) ** -0.5)


def lora_weights(
    kernels: TorchKernels, pairs: Sequence[Sequence[tuple[Tensor, Tensor]]], num_members: int = 1
) -> LoraWeights:
    """Slots that hold one layer. `pairs` has for each slot an A and a B for each part of each member.

    Whatever no pair fills holds NaN, so that a stray read shows.
    """
    widths = tuple(len(b) for _, b in pairs[0][: len(pairs[0]) // num_members])
    packed = [[kernels.pack_lora(a, b) for a, b in slot] for slot in pairs]
    values = kernels.empty_weights(len(pairs), max(sum(map(len, slot)) for slot in packed)).fill_(torch.nan)
    entries = []
    for slot, pieces in enumerate(packed):
        offset = 0
        for number, ((a, b), piece) in enumerate(zip(pairs[slot], pieces, strict=True)):
            entries.append((offset, len(a), sum(widths[: number % len(widths)]), len(b)))
            values[slot, offset : offset + len(piece)] = piece
            offset += len(piece)
    index = torch.tensor(entries, device=kernels.device).view(len(pairs), num_members, -1, LORA_ENTRY_SIZE)
    return LoraWeights(values, index, pairs[0][0][0].shape[1], widths, max(len(a) for slot in pairs for a, _ in slot))
