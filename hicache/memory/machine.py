"""How much host memory a process may take, by the machine and by every cgroup that the process is in."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class HostMemory(NamedTuple):
    limit_bytes: int
    free_bytes: int  # The page cache counts as free, since the kernel gives it up.
    # What would be free without shared memory, such as host pools. It stays the same while replicas fill theirs.
    poolable_bytes: int

    @classmethod
    def idle(cls, limit_bytes: int) -> "HostMemory":
        return cls(limit_bytes, limit_bytes, limit_bytes)


class _CgroupFiles(NamedTuple):
    folder: str
    limit: str
    usage: str
    prefix: str  # of the entries of memory.stat that include the cgroup's children


_V1 = _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = _CgroupFiles("", "memory.max", "memory.current", "")


def host_memory(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> HostMemory:
    """Each value is the tightest of the machine's and the cgroups'."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available, machine.available + machine.shared)]
    bounds += _limited_cgroups(cgroups, membership)
    return HostMemory(*map(min, zip(*bounds, strict=True)))


def _limited_cgroups(cgroups: Path, membership: Path) -> Iterator[HostMemory]:
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, own = _V1 if controllers else _V2, Path(path.lstrip("/"))
        for folder in (cgroups / files.folder / each for each in (own, *own.parents)):
            if (limit := _read(folder / files.limit)).isdigit():
                yield _cgroup_memory(folder, files, int(limit))


def _cgroup_memory(folder: Path, files: _CgroupFiles, limit_bytes: int) -> HostMemory:
    stat = dict(line.split(maxsplit=1) for line in _read(folder / "memory.stat").splitlines())
    active, inactive, shared = (
        int(stat.get(files.prefix + key, 0)) for key in ("active_file", "inactive_file", "shmem")
    )
    free_bytes = max(0, limit_bytes - int(_read(folder / files.usage) or 0) + active + inactive)
    return HostMemory(limit_bytes, free_bytes, free_bytes + shared)


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
