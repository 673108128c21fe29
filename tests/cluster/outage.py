"""An outage of a real server's file store."""

import shutil
from contextlib import contextmanager

import psutil

from tests.servers import eventually


@contextmanager
def store_outage(server):
    """Each replica finds out at its next call. With the folder alone gone, lookups would still answer."""
    server.assert_clean()
    server.descendants()
    sidecars = [
        process for process in server.survivors() if "spillover.hicache.sidecar.main" in " ".join(process.cmdline())
    ]
    assert sidecars
    for sidecar in sidecars:  # Even an idle one measures the store, which makes the folder again.
        sidecar.suspend()
    eventually(lambda: all(sidecar.status() == psutil.STATUS_STOPPED for sidecar in sidecars))
    shutil.rmtree(server.store)
    server.store.write_text("not a folder")
    for sidecar in sidecars:
        sidecar.kill()
    yield
    server.store.unlink()
