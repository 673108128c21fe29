"""Keeps the machine code of each file in source/ on disk, and has a child process compile what is missing.

Importing Numba takes a second and over 100 MiB, which a start with a full cache never pays, and a first start gives
back. An entry is named by a hash of all that made it, and opens with a checksum. So one that is stale, damaged or half
written is only a miss.
"""

import fcntl
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import llvmlite
import msgspec

from spillover.folders import cache_folder
from spillover.kernels.cpu.runtime.machine import CPU_FEATURES, CPU_NAME, TRIPLE
from spillover.process import children

_ROOT = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from spillover\.kernels\.cpu\.([\w.]+) import", re.MULTILINE)
_CHECKSUM_BYTES = 32

logger = logging.getLogger("spillover")


class MachineCode(msgspec.Struct):
    object_file: bytes
    signatures: dict[str, str]  # by kernel: the `struct` format of its arguments


def machine_code(file: str) -> MachineCode:
    """`file` is a module of source/, such as "matmul". A generic one names its element: "quantized.linear@int4"."""
    key = _key(file)
    paths = [folder / f"{file}-{key.hex()[:24]}.kernels" for folder in _folders()]
    if code := _read(paths, key):
        return code
    with _writable(paths) as path:
        if code := _read(paths, key):  # Another rank has just compiled it.
            return code
        entry = _compile(file)
        if (code := _unseal(entry, key)) is None:
            raise RuntimeError(f"the CPU kernels in {file}.py changed while they were compiled")
        if path is not None:
            _write(path, entry)
        return code


def seal(file: str, code: MachineCode) -> bytes:
    body = msgspec.msgpack.encode(code)
    return hashlib.sha256(_key(file) + body).digest() + body


def _unseal(entry: bytes, key: bytes) -> MachineCode | None:
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return msgspec.msgpack.decode(body, type=MachineCode) if checksum == hashlib.sha256(key + body).digest() else None


def sources(file: str) -> dict[str, bytes]:
    """The text of the file, of the compiler, and of each module of kernels/cpu that they import names from."""
    texts, wanted = {}, [f"source.{file.partition('@')[0]}", "compiler"]
    for module in wanted:
        if module not in texts:
            texts[module] = (_ROOT / f"{module.replace('.', '/')}.py").read_bytes()
            wanted += map(bytes.decode, _IMPORT.findall(texts[module]))
    return texts


def _key(file: str) -> bytes:
    """Each release of Numba requires its own release of llvmlite, whose version costs nothing to read."""
    made_by = file, sources(file), TRIPLE, CPU_NAME, CPU_FEATURES, llvmlite.__version__
    return hashlib.sha256(msgspec.msgpack.encode(made_by)).digest()


def _folders() -> list[Path]:
    """Like Python's bytecode, machine code belongs to an installation, and so lies beside the source if it may."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen)]
    folders = [_ROOT / "source" / "__pycache__"]
    with suppress(RuntimeError):  # A container's user may have no home.
        folders.append(cache_folder() / "kernels")
    return folders


def _read(paths: list[Path], key: bytes) -> MachineCode | None:
    for path in paths:
        with suppress(OSError):
            if code := _unseal(path.read_bytes(), key):
                return code
    return None


@contextmanager
def _writable(paths: list[Path]) -> Iterator[Path | None]:
    """The first path that can be written, if any. It is locked, so that ranks that start together compile once."""
    for path in paths:
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
            except OSError:
                continue
            with suppress(OSError):  # Some network filesystems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield path
            return
    logger.warning("cannot write to %s, so every start compiles the CPU kernels again", paths[-1].parent)
    yield None


def _write(path: Path, entry: bytes) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.write_bytes(entry)
            temporary.replace(path)
    except OSError as error:
        logger.warning("cannot keep the compiled CPU kernels for the next start: %s", error)


def _compile(file: str) -> bytes:
    with open(os.memfd_create("kernels"), "rb") as output:
        fd = output.fileno()
        # Numba would optimise each function again in every caller, so the compiler does that itself, once.
        env = {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "OPENBLAS_NUM_THREADS": "1"}
        child = children.spawn_module("spillover.kernels.cpu.compiler", file, str(fd), env=env, pass_fds=[fd])
        if status := child.wait():
            raise RuntimeError(f"compiling the CPU kernels in {file}.py failed with status {status}")
        output.seek(0)
        return output.read()
