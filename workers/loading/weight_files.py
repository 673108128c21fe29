"""Reads a checkpoint's files and hashes them, so that page names come from the very bytes that were loaded. No torch.

A file enters page names by its SHA-256. Each process opens a file once and never maps it, so neither a rename nor a
later write can change loaded weights. Files are read only in whole blocks, and every read records the block's BLAKE3
digest. If two reads of a block disagree, on any ranks, the start fails.

SHA-256 needs a sequential pass of its own. To spare later starts that pass, a memo on disk keeps the result beside a
digest of all the blocks. A memo is looked up by the file's inode and times, but trusted only if the blocks match.
"""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from blake3 import blake3

from spillover.errors import ConfigError
from spillover.folders import cache_folder

Blocks = list[dict[int, bytes]]  # for each file, by offset, the digest of each block that was read

BLOCK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors format
_NUM_THREADS = 8

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, frozen=True):
    """A tensor in a file's header."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]  # from the end of the header

    @property
    def size_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class WeightFile:
    """A safetensors file. Its header is one block, and each tensor is cut into blocks from its own start."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.blocks: dict[int, bytes] = {}
        self._file = file
        stat = os.fstat(file.fileno())
        identity = f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"
        self._memo = cache_folder() / "weights" / identity
        self._sha256: str | None = None
        try:
            self._data_start, self.tensors = self._read_header(stat.st_size)
        except (ValueError, msgspec.DecodeError) as error:
            raise ConfigError(f"{path} is not a whole safetensors file: {error}") from None
        starts = [0, *(start for entry in self.tensors.values() for start in self.block_starts(entry)), stat.st_size]
        self._block_sizes = {start: end - start for start, end in pairwise(sorted(starts))}

    def block_starts(self, entry: Entry) -> range:
        return range(self._data_start + entry.data_offsets[0], self._data_start + entry.data_offsets[1], BLOCK_BYTES)

    def read_block(self, start: int, target: memoryview) -> None:
        """Reads a block into `target`, which has the block's size, and records its digest. It is thread-safe."""
        try:
            size = os.preadv(self._file.fileno(), [target], start)
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        if size < len(target):
            raise changed_while_loading(self.path)
        self.note(start, blake3(target).digest())

    def note(self, start: int, digest: bytes) -> None:
        if self.blocks.setdefault(start, digest) != digest:
            raise changed_while_loading(self.path)

    def hash_if_new(self) -> None:
        if not os.path.exists(self._memo):
            self._hash()

    def sha256(self) -> str:
        """Reads the blocks that no rank has read, to check the memo. If no memo matches, it hashes the whole file."""
        return self._sha256 or self._recall() or self._hash()

    def _read_header(self, file_bytes: int) -> tuple[int, dict[str, Entry]]:
        prefix = os.pread(self._file.fileno(), 8, 0)
        if (size := 8 + int.from_bytes(prefix, "little")) > min(file_bytes, _MAX_HEADER_BYTES):
            raise ValueError("it does not begin with a header")
        self.read_block(0, header := memoryview(bytearray(size)))
        if header[:8] != prefix:
            raise changed_while_loading(self.path)
        fields = msgspec.json.decode(header[8:], type=dict[str, object])
        fields.pop("__metadata__", None)
        tensors = msgspec.convert(fields, dict[str, Entry])
        spans = sorted(entry.data_offsets for entry in tensors.values())
        ends = [0, *(end for _, end in spans)]
        if ends != sorted(ends) or ends != [*(start for start, _ in spans), file_bytes - size]:
            raise ValueError(f"its tensors do not fill its {file_bytes:,} bytes exactly")
        return size, tensors

    def _recall(self) -> str | None:
        for start in self._block_sizes.keys() - self.blocks.keys():
            self.read_block(start, memoryview(bytearray(self._block_sizes[start])))
        with suppress(OSError, ValueError):
            sha256, fingerprint = self._memo.read_text().split()
            if fingerprint == self._fingerprint(sha256):
                return sha256
        return None

    def _hash(self) -> str:
        hasher, buffer = hashlib.sha256(), memoryview(bytearray(max(self._block_sizes.values())))
        for start, size in self._block_sizes.items():
            self.read_block(start, buffer[:size])
            hasher.update(buffer[:size])
        self._sha256 = hasher.hexdigest()
        with suppress(OSError):  # Without the memo, the next start only takes longer.
            self._memo.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._memo.parent.mkdir(exist_ok=True)
            self._memo.write_text(f"{self._sha256} {self._fingerprint(self._sha256)}")
        return self._sha256

    def _fingerprint(self, sha256: str) -> str:
        """A digest of all the blocks. It covers the SHA-256 too, so that a damaged memo matches no file."""
        return blake3(sha256.encode() + b"".join(self.blocks[start] for start in self._block_sizes)).hexdigest()


class WeightFiles:
    """A checkpoint's open files. Dummy weights have none."""

    def __init__(self, paths: Iterable[Path]) -> None:
        with ExitStack() as resources:
            try:
                self.files = [WeightFile(path, resources.enter_context(path.open("rb", 0))) for path in paths]
            except OSError as error:
                raise ConfigError(f"cannot read {error.filename or 'the weights'}: {error.strerror}") from None
            self._readers = resources.enter_context(ThreadPoolExecutor(_NUM_THREADS, "weights"))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def read(self, file: WeightFile, starts: range, target: memoryview) -> None:
        """Reads consecutive blocks of one tensor into `target`, in parallel."""
        targets = (target[offset : offset + BLOCK_BYTES] for offset in range(0, len(target), BLOCK_BYTES))
        list((self._readers.map if len(starts) > 1 else map)(file.read_block, starts, targets))

    def blocks(self) -> Blocks:
        return [file.blocks.copy() for file in self.files]

    def hash_new_files(self) -> None:
        """Hashes the files that have no memo from an earlier start. Call it while the ranks load, to save time."""
        with ThreadPoolExecutor(_NUM_THREADS) as threads:
            list(threads.map(WeightFile.hash_if_new, self.files))

    def digests(self, blocks_of_ranks: Iterable[Blocks]) -> list[str]:
        """Returns each file's SHA-256, after checking that all ranks read the same bytes."""
        for blocks in blocks_of_ranks:
            if len(blocks) != len(self.files):
                raise changed_while_loading("the list of weight files")
            for file, digests in zip(self.files, blocks, strict=True):
                for start, digest in digests.items():
                    file.note(start, digest)
        with ThreadPoolExecutor(_NUM_THREADS) as threads:
            return list(threads.map(WeightFile.sha256, self.files))


def changed_while_loading(what: object) -> ConfigError:
    return ConfigError(f"{what} changed while the model was loading; start again once its files have settled")
