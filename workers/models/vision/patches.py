"""The order in which a tower holds a tile's patches.

A token's patches are adjacent, so merging them is a view. A window's tokens are adjacent, and so are windows of one
size. A tile has windows of at most four sizes, so window attention is at most four batched calls, and needs no mask.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spillover.kernels.upload import upload
from spillover.workers.models.vision_spec import VisionConfig

Windows = list[tuple[int, int]]  # for each size in turn, how many windows there are, and the patches in each


@dataclass(frozen=True, slots=True)
class Patches:
    grid: tuple[int, int]  # the tile's rows and columns of patches
    rows: Tensor  # [patches] each one's row in the tile
    columns: Tensor
    windows: Windows
    token_places: Tensor  # [tokens] where each of the tile's tokens is held, row by row


def arrange(vision: VisionConfig, tile_grid: tuple[int, int], device: torch.device) -> Patches:
    (height, width), merge = tile_grid, vision.merge_side
    side = vision.window_side or max(tile_grid)
    token_rows, token_columns = np.divmod(np.arange(height * width), width)
    window = token_rows // side * width + token_columns // side
    window_tokens = np.bincount(window)[window]
    order = np.lexsort((window, window_tokens))
    sizes, totals = (each.tolist() for each in np.unique(window_tokens, return_counts=True))
    inner_rows, inner_columns = np.divmod(np.arange(merge**2), merge)
    return Patches(
        grid=(height * merge, width * merge),
        rows=upload((token_rows[order, None] * merge + inner_rows).ravel(), device),
        columns=upload((token_columns[order, None] * merge + inner_columns).ravel(), device),
        windows=[(total // size, size * merge**2) for size, total in zip(sizes, totals, strict=True)],
        token_places=upload(order.argsort(), device),
    )
