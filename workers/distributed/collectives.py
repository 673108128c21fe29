"""What a way of joining ranks must offer. Every rank makes the same calls, from one thread, on contiguous tensors."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class LostRankError(RuntimeError):
    """A collective failed because another rank died or hung. The rank that raises this is not at fault."""


class Collectives(Protocol):
    def sum(self, x: Tensor) -> None:
        """All-reduces `x` in place. All ranks get the same bits."""

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with rank 0's value."""

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, as [ranks, *x.shape]."""

    def abort(self) -> None:
        """Frees this rank if it waits for one that has died. Any thread may call it."""


def add_in_order(parts: Sequence[Tensor], out: Tensor) -> None:
    """Adds from first to last, so an element's sum does not depend on its place or on the tensor's size.

    A ring starts each segment's sum at another rank, which from three ranks on makes a token depend on its batch.
    """
    torch.add(parts[0], parts[1], out=out)
    for part in parts[2:]:
        out += part
