"""The process in which a rank's store client and checksums run. It maps the host pool, and imports no torch.

Store clients can hold the GIL for a minute, hang or crash. Here that costs only this process, which its rank kills.

    python -m spillover.hicache.sidecar SOCKET_FD POOL_FD
"""

import mmap
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from spillover.hicache.channel import Channel
from spillover.hicache.layout import HostLayout
from spillover.hicache.store import PageStore
from spillover.hicache.transfers import Clear, Connect, Done, Fetch, Lookup, Put, Remove
from spillover.storage_backends.registry import backend_class

_Call = Lookup | Fetch | Put | Clear | Remove
_MADV_POPULATE_READ = 22
_MAP_AT_ONCE_BYTES = 16 << 20
_NO_ROOM = "the store has no room"


def serve(connection: socket.socket, pool_fd: int) -> None:
    channel: Channel[tuple[HostLayout, Connect]] = Channel(connection, tuple[HostLayout, Connect])
    layout, connect = next(iter(channel))
    assert connect.store is not None
    mapping = mmap.mmap(pool_fd, layout.size_bytes)
    pool = memoryview(mapping)
    try:
        store = PageStore(backend_class(connect.store.backend)(connect.store.settings, pool), layout, pool)
        channel.send(Done(connect.id) if store.self_test() else Done(connect.id, 0, "full", _NO_ROOM))
    except Exception as error:
        channel.send(_failed(connect.id, error))
        return

    calls: Channel[_Call] = Channel(connection, _Call)
    # The scheduler bounds each of the three kinds of call, so none ever waits for a thread.
    threads = ThreadPoolExecutor(3 * connect.store.tuning.threads + 1)
    if os.fstat(pool_fd).st_blocks * 512 >= layout.size_bytes:  # Or mapping it would also allocate it.
        threading.Thread(target=_map_ahead, args=(mapping,), daemon=True).start()
    for call in calls:
        threads.submit(lambda call: calls.send(_answer(store, call)), call)
    threads.shutdown()
    store.backend.close()


def _map_ahead(pool: mmap.mmap) -> None:
    """Spares the first fetches a fault on every page. In small parts, since each holds the GIL."""
    with suppress(OSError):  # before Linux 5.14
        for start in range(0, len(pool), _MAP_AT_ONCE_BYTES):
            pool.madvise(_MADV_POPULATE_READ, start, _MAP_AT_ONCE_BYTES)


def _answer(store: PageStore, call: _Call) -> Done:
    try:
        match call:
            case Lookup():
                return Done(call.id, store.exists(call.names))
            case Fetch():
                num_pages, damaged = store.batch_get(call.names, call.host_pages)
                if damaged:
                    return Done(call.id, num_pages, "damaged", "a stored page failed its check")
                return Done(call.id, num_pages)
            case Put():
                num_pages = store.batch_set(call.names, call.host_pages, overwrite=call.overwrite)
                if num_pages < len(call.names):
                    return Done(call.id, num_pages, "full", _NO_ROOM)
                return Done(call.id, num_pages)
            case Clear():
                store.backend.clear()
                return Done(call.id)
            case Remove():
                store.remove(call.names)
                return Done(call.id, len(call.names))
    except Exception as error:
        return _failed(call.id, error)


def _failed(call_id: int, error: Exception) -> Done:
    text = f"{type(error).__name__}: {error}".splitlines()[0][:300]
    return Done(call_id, 0, "error", text.encode(errors="replace").decode())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)  # A client's own threads and destructors must not hold the exit up.
