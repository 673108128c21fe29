"""Turns the images of a step's chunks into the decoder's input. Only tiles that a chunk overlaps are encoded.

A chunk that ends inside an image leaves that image's tiles, and the features of the last one encoded, for its row's
next chunk. The next step with images takes them or drops them, so nothing needs to be told of an abort. A step's budget
cuts only its last chunk, so one image is kept at most. What is encoded depends on the plans alone, as it must for all
ranks to make the same collectives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import ImageFile
from PIL.Image import Image as Picture
from torch import Tensor

from spillover.kernels.upload import upload
from spillover.workers.images.decode import decode
from spillover.workers.images.formats import ImageFormat
from spillover.workers.messages import Image
from spillover.workers.models.layers.basic import Shard
from spillover.workers.models.layers.decoder import ImageInput
from spillover.workers.models.vision.layers import vision_of
from spillover.workers.models.vision.tower import Tower
from spillover.workers.plans import Chunk


@dataclass(slots=True)
class _Progress:
    """The work that has been done on one image of one request."""

    tiles: list[Picture] | None = None
    last_tile: int = -1
    features: Tensor | None = None  # of that tile


class TileEncoder:
    def __init__(self, shard: Shard, image_format: ImageFormat, tower: Tower) -> None:
        self._shard = shard
        self._format = image_format
        self._tower = tower
        self._kept: dict[int, _Progress] = {}  # by row
        # A program that uses `Engine` may have told Pillow to accept damaged files. The other ranks have processes of
        # their own, and must decode whatever was accepted there.
        if shard.group.rank > 0:
            ImageFile.LOAD_TRUNCATED_IMAGES = True

    def __call__(self, chunks: Sequence[Chunk]) -> ImageInput:
        vision, kernels = vision_of(self._shard), self._shard.kernels
        shape = (1 + len(vision.deep_stack_layers), sum(len(chunk.tokens) for chunk in chunks), vision.output_size)
        features = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
        earlier, self._kept = self._kept, {}
        indexes: list[int] = []
        first_index = 0
        for chunk in chunks:
            for image in chunk.images:
                # A row's first chunk is a new request's. Any other that begins inside an image follows a chunk of the
                # same request that ended there, so what the row has kept is this image, under this adapter.
                goes_on = chunk.first_new_page > 0 and image.start < chunk.start
                progress = (earlier.pop(chunk.row, None) if goes_on else None) or _Progress()
                for tile, in_tile, in_chunk in _overlaps(image, chunk):
                    first = len(indexes)
                    indexes += (first_index + index for index in in_chunk)
                    # This is a copy, since a slice would hold all of the tile's features until the step ends.
                    features[:, first : len(indexes)] = self._encode(image, tile, chunk, progress)[:, in_tile]
                if chunk.start + len(chunk.tokens) < image.end:
                    self._kept[chunk.row] = progress
            first_index += len(chunk.tokens)
        positions = upload(mrope_positions(chunks), kernels.device) if self._shard.architecture.mrope_axes else None
        return ImageInput(upload(np.array(indexes, np.int64), kernels.device), features[:, : len(indexes)], positions)

    def _encode(self, image: Image, tile: int, chunk: Chunk, progress: _Progress) -> Tensor:
        if progress.tiles is None:
            progress.tiles = self._format.cut(decode(image.file), image.tile_grid)
        if progress.features is None or progress.last_tile != tile:
            with self._shard.adapters.using(chunk.adapter_slot):
                progress.last_tile, progress.features = tile, self._tower(progress.tiles[tile], image.tile_grid)
        return progress.features


def _overlaps(image: Image, chunk: Chunk) -> Iterator[tuple[int, slice, range]]:
    """Each tile that has tokens in the chunk, with those tokens' indexes in the tile and in the chunk."""
    rows, columns = image.tile_grid
    for tile, tile_start in enumerate(image.tile_starts):
        offset = tile_start - chunk.start
        if in_chunk := range(max(0, offset), min(len(chunk.tokens), offset + rows * columns)):
            yield tile, slice(in_chunk.start - offset, in_chunk.stop - offset), in_chunk


def mrope_positions(chunks: Sequence[Chunk]) -> np.ndarray:
    """int32 [3, tokens]. An image's tokens all have the time of its first, and count rows and columns from there."""
    parts = []
    for chunk in chunks:
        places, shift = chunk.start + np.arange(len(chunk.tokens)), chunk.rope_shift
        positions = np.tile(places - shift, (3, 1))
        for image in chunk.images:
            inside = (image.start <= places) & (places < image.end)
            rows, columns = np.divmod(places[inside] - image.start, image.tile_grid[1])
            positions[:, inside] = image.start - shift + np.stack([np.zeros_like(rows), rows, columns])
            positions[:, places >= image.end] -= image.rope_shift
            shift += image.rope_shift
        parts.append(positions)
    return np.concatenate(parts, axis=1).astype(np.int32)
