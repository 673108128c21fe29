from types import SimpleNamespace

import psutil
import pytest

from spillover.hicache.memory.machine import host_memory

V2 = {"a/b/memory.max": "max", "a/memory.max": 1000, "a/memory.current": 900, "memory.max": 2000}
V2["a/memory.stat"] = "anon 300\nfile 600\nshmem 200\nactive_file 150\ninactive_file 250"
V1 = {"memory/memory.limit_in_bytes": 3000, "memory/memory.usage_in_bytes": 2500}
V1["memory/memory.stat"] = "inactive_file 1\ntotal_shmem 700\ntotal_active_file 0\ntotal_inactive_file 100"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", V2, (1000, 500, 700)),
        ("4:memory:/gone\n3:cpu:/x", V1, (3000, 600, 1300)),
        ("0::/", {"memory.max": 8000, "memory.current": 100}, (8000, 4000, 5000)),
        ("0::/", {}, (9000, 4000, 5000)),
    ],
)
def test_memory_is_the_tightest_cgroups_and_the_page_cache_is_free(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9000, available=4000, shared=1000))
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path, tmp_path / "membership") == expected
