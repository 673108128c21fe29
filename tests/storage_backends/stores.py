"""What the backends' tests share."""

import mmap
import os
import re
import secrets
import tomllib

from spillover.storage_backends.registry import ENTRY_POINT_GROUP, backend_class
from tests.checkout import ROOT

KIB, MIB = 1 << 10, 1 << 20


def new_keys(num_pages, num_heads=1):
    root = secrets.token_hex(16)
    pages = [secrets.token_hex(32) for _ in range(num_pages)]
    return [f"{root}/{page}/{head}" for page in pages for head in range(num_heads)]


class Store:
    """An open backend over a memfd, as in a sidecar, with `put` and `fetch` in terms of plain bytes."""

    def __init__(self, backend, settings, memory_bytes=64 * MIB):
        with os.fdopen(os.memfd_create("pool"), "r+b") as file:
            file.truncate(memory_bytes)
            self.memory = memoryview(mmap.mmap(file.fileno(), memory_bytes))
        backend = backend_class(backend)
        self.backend = backend(backend.check(settings), self.memory)
        self.exists = self.backend.exists

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.backend.close()

    def buffers(self, count, size, offset=0):
        return [self.memory[offset + i * size : offset + (i + 1) * size] for i in range(count)]

    def put(self, keys, values, *, replace=False, offset=0):
        buffers = self.buffers(len(keys), len(values[0]), offset)
        for buffer, value in zip(buffers, values, strict=True):
            buffer[:] = value
        return self.backend.batch_set(keys, buffers, replace=replace)

    def fetch(self, keys, size, *, offset=0):
        """Each key's bytes, or what the backend returned if that was not `size`."""
        buffers = self.buffers(len(keys), size, offset)
        for buffer in buffers:
            buffer[:] = bytes(size)
        sizes = list(self.backend.batch_get(keys, buffers))
        return [bytes(buffer) if read == size else read for buffer, read in zip(buffers, sizes, strict=True)]


def random_values(count, size):
    return [os.urandom(size) for _ in range(count)]


def install_plug_in(folder, entry_points):
    """Lays out a package's metadata in `folder` as pip would."""
    info = folder / "plug_in-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug-in\nVersion: 1.0\n")
    lines = [f"[{ENTRY_POINT_GROUP}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def install_documented_plug_in(folder):
    manual = (ROOT / "docs" / "guides" / "write-a-backend.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL))
    (folder / "spillover_sqlite.py").write_text(blocks["python"])
    install_plug_in(folder, tomllib.loads(blocks["toml"])["project"]["entry-points"][ENTRY_POINT_GROUP])
