"""The process in which a rank's store client, checksums and ciphers run. It maps the host pool, and imports no torch.

Store clients can hold the GIL for a minute, hang or crash. Here that costs only this process, which its rank kills.

    python -m spillover.hicache.sidecar.main SOCKET_FD POOL_FD
"""

import ctypes
import math
import mmap
import os
import queue
import socket
import sys
import threading
import time
from contextlib import suppress

from spillover.hicache.memory.layout import HostLayout
from spillover.hicache.sidecar.page_store import PageStore, staging_bytes
from spillover.hicache.transfers import Clear, Connect, Done, Fetch, Keep, Lookup, Put, Remove
from spillover.process import logs
from spillover.process.channel import Channel
from spillover.storage_backends.interface import HoldTerms
from spillover.storage_backends.registry import backend_class

_Call = Lookup | Fetch | Put | Keep | Clear | Remove
_MADV_POPULATE_READ = 22
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_AT_ONCE_BYTES = 16 << 20
_MEASURE_EVERY_S = 1.0
_NO_ROOM = "the store has no room"


def serve(connection: socket.socket, pool_fd: int) -> None:
    channel: Channel[tuple[HostLayout, Connect]] = Channel(connection, tuple[HostLayout, Connect])
    layout, connect = next(iter(channel))
    config = connect.store
    assert config is not None
    try:
        area_bytes = staging_bytes(layout, config.protection, config.tuning.batch_size)
        mapping, staging = _map_memory(pool_fd, layout.size_bytes, area_bytes, config.tuning.threads)
        memory = memoryview(mapping)
        backend = backend_class(config.backend)(config.settings, memory)
        store = PageStore(backend, layout, memory, staging, config.protection, config.secret)
        server = _Server(store, is_first=(layout.heads[0].head, layout.heads[0].holder) == (0, 0))
        channel.send(server.test(connect.id))
    except Exception as error:
        channel.send(_failed(connect.id, error))
        return

    if os.fstat(pool_fd).st_blocks * 512 >= layout.size_bytes:  # Mapping a sparse pool would allocate it.
        threading.Thread(target=_map_ahead, args=(mapping, layout.size_bytes), daemon=True).start()
    server.run(Channel(connection, _Call), config.tuning.threads)
    backend.close()


def _map_memory(pool_fd: int, pool_bytes: int, area_bytes: int, num_areas: int) -> tuple[mmap.mmap, list[memoryview]]:
    """Maps the host pool and then the staging areas into one address range, since a backend registers only one."""
    staging_at = -(-pool_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = mmap.mmap(-1, staging_at + num_areas * area_bytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    map_at = ctypes.CDLL(None, use_errno=True).mmap  # Python's own `mmap` cannot be given an address.
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    mapped = map_at(address, pool_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, pool_fd, 0)
    if mapped != address:
        raise OSError(ctypes.get_errno(), "the host pool could not be mapped")
    starts = range(staging_at, len(mapping), area_bytes)
    return mapping, [memoryview(mapping)[start : start + area_bytes] for start in starts]


def _map_ahead(mapping: mmap.mmap, pool_bytes: int) -> None:
    """Maps the pool up front, to spare the first fetches their page faults. It goes in steps, as each holds the GIL."""
    with suppress(OSError):  # before Linux 5.14
        for start in range(0, pool_bytes, _MAP_AT_ONCE_BYTES):
            mapping.madvise(_MADV_POPULATE_READ, start, min(_MAP_AT_ONCE_BYTES, pool_bytes - start))


class _Server:
    """Runs the store calls. Only the sidecar of the replica's first rank holds pages, clears and measures usage."""

    def __init__(self, store: PageStore, is_first: bool) -> None:
        self._store = store
        self._is_first = is_first
        self._measured_at = -math.inf

    def run(self, channel: Channel[_Call], num_threads: int) -> None:
        """Answers calls until the channel ends. Fetches run `num_threads` at a time, in the order in which they came.

        Other calls never wait: the scheduler sends that many lookups and puts, and 4 threads serve all the rest.
        """

        def answer(calls: queue.SimpleQueue[_Call | None]) -> None:
            try:
                for call in iter(calls.get, None):
                    channel.send(self._answer(call))
            finally:
                calls.put(None)  # This ends the next thread.
                channel.hang_up()  # After a failure outside a call, the rank replaces this process.

        fetches, others = queue.SimpleQueue[_Call | None](), queue.SimpleQueue[_Call | None]()
        queues = [fetches] * num_threads + [others] * (2 * num_threads + 4)
        threads = [threading.Thread(target=answer, args=(each,), daemon=True) for each in queues]
        for thread in threads:
            thread.start()
        try:
            for call in channel:
                if isinstance(call, Put) and call.parents:  # Done here, since the threads may run puts out of order.
                    self._store.note_order(call.names, call.parents, call.tenants, call.page_bytes)
                (fetches if isinstance(call, Fetch) else others).put(call)
        finally:
            fetches.put(None)
            others.put(None)
        for thread in threads:
            thread.join()

    def _answer(self, call: _Call) -> Done:
        try:
            match call:
                case Lookup(runs_self_test=True):
                    return self.test(call.id)
                case Lookup(is_scan=True):
                    return Done(call.id, absent=self._store.absent(call.names, call.tenant))
                case Lookup():
                    return self._look_up(call)
                case Fetch():
                    num_pages, damaged = self._store.batch_get(call.names, call.host_pages, call.tenant)
                    if damaged:
                        return Done(call.id, num_pages, "damaged", "a stored page failed its check")
                    return Done(call.id, num_pages)
                case Put():
                    return self._put(call)
                case Keep():
                    return Done(call.id, hold_terms=self._hold(call) if self._is_first else None)
                case Clear():
                    note = self._store.eraser.clear(call.tenant, call.every_model) if self._is_first else ""
                    return self._with_fill(Done(call.id, detail=note.encode(errors="replace").decode()))
                case Remove():
                    self._store.remove(call.names)
                    return Done(call.id, len(call.names))
        except Exception as error:
            return _failed(call.id, error)

    def test(self, call_id: int) -> Done:
        return self._with_fill(Done(call_id) if self._store.self_test() else Done(call_id, 0, "full", _NO_ROOM))

    def _with_fill(self, done: Done) -> Done:
        self._measured_at = time.monotonic()
        if self._is_first:
            with suppress(Exception):  # A store that cannot report its usage is still usable.
                done.used_bytes = self._store.backend.used_bytes()
        return done

    def _look_up(self, call: Lookup) -> Done:
        done = Done(call.id, self._store.exists(call.names, call.tenant))
        if found := call.names[: done.num_pages]:
            self._store.note_order(found, [call.parent, *found[:-1]], [call.tenant] * len(found), call.page_bytes)
        return done if call.names else self._with_fill(done)

    def _hold(self, call: Keep) -> HoldTerms | None:
        with suppress(NotImplementedError):
            terms = self._store.hold(call.names, call.tenant, call.ttl_s, call.share, call.page_bytes)
            # A plug-in's float would not decode, and the rank would replace this process.
            return HoldTerms(None if terms.max_bytes is None else int(terms.max_bytes), bool(terms.is_remembered))
        return None

    def _put(self, call: Put) -> Done:
        for index, num_tokens in call.tail_tokens.items():
            self._store.trim(call.names[index], call.host_pages[index], num_tokens)
        done = Done(call.id, self._store.batch_set(call.names, call.host_pages, call.tenants, overwrite=call.overwrite))
        if done.num_pages < len(call.names):
            done.failure, done.detail = "full", _NO_ROOM
        return self._with_fill(done) if time.monotonic() > self._measured_at + _MEASURE_EVERY_S else done


def _failed(call_id: int, error: Exception) -> Done:
    text = f"{type(error).__name__}: {error}".splitlines()[0][:300]
    return Done(call_id, 0, "error", text.encode(errors="replace").decode())


if __name__ == "__main__":
    logs.configure_child()
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)  # A client's own threads and destructors must not hold the exit up.
