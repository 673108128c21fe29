"""An outage of a real server's file store."""

import shutil
from contextlib import contextmanager


@contextmanager
def store_outage(server):
    """Each replica finds out at its next call. With the folder alone gone, lookups would still answer."""
    server.assert_clean()
    shutil.rmtree(server.store)
    server.store.write_text("not a folder")
    for process in server.descendants():
        if process in server.survivors() and "spillover.hicache.sidecar" in " ".join(process.cmdline()):
            process.kill()
    yield
    server.store.unlink()
