"""The fake model. A token's *fingerprint* stands for its KV, and follows from all that real KV would depend on.

That is the fingerprint before it, its id, and its *setting*: the adapter, the RoPE shift and the image that it is in.
"""

import zlib
from itertools import accumulate

from blake3 import blake3

from spillover.workers.images.formats import QwenFormat
from spillover.workers.messages import Image

NUM_LAYERS = 2
VOCAB_SIZE = 5  # so that unrelated requests often share a few tokens
EOS = 0
JUNK = -1
SPOILT = -2
PLACEHOLDER = 4  # Text has this token too, so only its span tells an image from text.
IMAGE_FORMAT = QwenFormat(
    placeholder="",
    placeholder_id=PLACEHOLDER,
    resample=0,
    mean=(0, 0, 0),
    std=(1, 1, 1),
    token_side=1,
    min_pixels=1,
    max_pixels=1 << 20,
)


class WrongKVError(AssertionError):
    pass


def next_token(fingerprint):
    return EOS if fingerprint % 37 == 0 else 1 + fingerprint % (VOCAB_SIZE - 1)


def image_at(start, grid, content=0):
    rows, columns = grid
    file, size = f"{rows}x{columns}/{content}".encode(), rows * columns
    return Image(start, start + size, blake3(file).digest(), file, [start], grid, size - max(grid))


def setting(position, images, adapter, rope_shift=0):
    """`rope_shift` is that of the images before `images`."""
    rope_shift += sum(image.rope_shift for image in images if image.end <= position)
    file = next((image.file for image in images if image.start <= position < image.end), b"")
    return zlib.crc32(file + adapter.encode() + bytes(rope_shift))


def settings(start, end, images, adapter, rope_shift=0):
    if not images:
        return [setting(start, images, adapter, rope_shift)] * (end - start)
    return [setting(position, images, adapter, rope_shift) for position in range(start, end)]


def extend(fingerprint, token, setting):
    return hash((fingerprint, token + (setting << 8)))


def extend_output(fingerprint, token, command):
    return extend(fingerprint, token, setting(len(command.prompt), command.images, command.namespace.adapter))


def fingerprints(command, tokens):
    """The seed of the request's tenant, and then what each token's fingerprint should be."""
    namespace = command.namespace
    seed = zlib.crc32(f"{namespace.tenant}/{namespace.salt}".encode())
    pairs = zip(tokens, settings(0, len(tokens), command.images, namespace.adapter), strict=True)
    return list(accumulate(pairs, lambda fingerprint, pair: extend(fingerprint, *pair), initial=seed))
