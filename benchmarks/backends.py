"""Each backend as a rank uses it, through the sidecar and with checksums, beside the store's bare client.

    python -m benchmarks.backends [file mooncake valkey s3]

Then the same with a secret, encrypted and signed, beside the speed without one. All move objects of the same size
between the same memory and the same server, in batches of 16 on two threads.
"""

import ctypes
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from spillover.bench.store.rank import StoreClient, random_pool
from spillover.hicache.memory.layout import HeadShare, HostLayout
from spillover.hicache.store.attach import store_config
from spillover.hicache.store.secret import parse_secret
from spillover.hicache.transfers import Clear, Connect, Fetch, Put
from tests.servers import MooncakeServer, S3Server, ValkeyServer

LAYOUT = HostLayout(root=bytes(32), heads=[HeadShare(0)], num_pages=256, payload_bytes=1 << 20)
BATCHES = [list(range(start, start + 16)) for start in range(0, LAYOUT.num_pages, 16)]
NUM_THREADS = 2
NUM_ROUNDS = 10

Move = Callable[[list[str], list[memoryview]], object]


def bare_file(server: Any, pool: memoryview) -> tuple[Move, Move]:
    folder = Path(server.settings["path"])

    def get(keys: list[str], buffers: list[memoryview]) -> None:
        for key, buffer in zip(keys, buffers, strict=True):
            with open(folder / key, "rb", buffering=0) as file:
                file.readinto(buffer)

    return lambda keys, buffers: list(map(Path.write_bytes, map(folder.joinpath, keys), buffers)), get


def bare_mooncake(server: Any, pool: memoryview) -> tuple[Move, Move]:
    from mooncake.store import MooncakeDistributedStore

    def address(buffer: memoryview) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))

    def through(call: Any) -> Move:
        def move(keys: list[str], buffers: list[memoryview]) -> None:
            assert min(call(keys, list(map(address, buffers)), list(map(len, buffers)))) >= 0

        return move

    client = MooncakeDistributedStore()
    client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", server.settings["master_server_address"])
    client.register_buffer(address(pool), len(pool))
    return through(client.batch_put_from), through(client.batch_get_into)


def bare_valkey(server: Any, pool: memoryview) -> tuple[Move, Move]:
    from valkey import Valkey

    client: Any = Valkey.from_url(server.settings["url"])
    return lambda keys, buffers: client.mset(dict(zip(keys, buffers, strict=True))), lambda keys, _: client.mget(keys)


def bare_s3(server: Any, pool: memoryview) -> tuple[Move, Move]:
    bucket, threads = server.bucket(), ThreadPoolExecutor(16)
    return (
        lambda keys, buffers: list(threads.map(bucket.put, keys, buffers)),
        lambda keys, _: list(threads.map(lambda key: len(bucket.get(key).bytes()), keys)),
    )


@contextmanager
def folder() -> Iterator[SimpleNamespace]:
    with tempfile.TemporaryDirectory() as path:
        yield SimpleNamespace(settings={"path": path})


STORES = {
    "file": (folder, bare_file),
    "valkey": (ValkeyServer, bare_valkey),
    "s3": (S3Server, bare_s3),
    "mooncake": (lambda: MooncakeServer("6GiB"), bare_mooncake),
}


def mib_per_s(action: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    action()
    return LAYOUT.num_pages * LAYOUT.object_bytes / 2**20 / (time.perf_counter() - started_at)


def compare(backend: str, pool_fd: int, pool: memoryview) -> None:
    def through_client(move: Move, names: list[list[bytes]]) -> None:
        keys = [[name.hex() for name in batch] for batch in names]
        buffers = [[LAYOUT.object(pool, 0, page) for page in batch] for batch in BATCHES]
        with ThreadPoolExecutor(NUM_THREADS) as threads:
            list(threads.map(move, keys, buffers))

    start_server, connect_bare = STORES[backend]
    speeds: dict[str, list[list[float]]] = {"put": [], "fetch": []}
    with start_server() as server, closing(StoreClient(LAYOUT, pool_fd)) as rank:
        rank.run([Connect(config := store_config(backend, server.settings | {"timeout_s": 60}))])
        in_flight = {"put": NUM_THREADS, "fetch": config.max_fetches}  # as the scheduler has them
        bare_put, bare_get = connect_bare(server, pool)
        for round_number in range(NUM_ROUNDS):
            names = [[os.urandom(32) for _ in batch] for batch in BATCHES]
            puts = [Put(*batch, overwrite=False) for batch in zip(names, BATCHES, strict=True)]
            fetches = [Fetch(put.names, put.host_pages) for put in puts]
            for direction, calls, bare in [("put", puts, bare_put), ("fetch", fetches, bare_get)]:
                turns = [partial(rank.run, calls, in_flight[direction]), partial(through_client, bare, names)]
                order = -1 if round_number % 2 else 1  # Whoever goes first meets the other's unfinished writes.
                speeds[direction].append([mib_per_s(turn) for turn in turns[::order]][::order])
        rank.run([Clear()])
    for direction, pairs in speeds.items():
        ours, bare = map(median, zip(*pairs, strict=True))
        ratio = median(a / b for a, b in pairs)
        print(f"{backend:9}{direction:6}{ours:7.0f} MiB/s, bare {bare:7.0f}; ratio {ratio:.2f}", flush=True)


def compare_protections(backend: str, pool_fd: int) -> None:
    protections = ["none", "encrypt", "sign"]
    secret = parse_secret(os.urandom(32).hex(), "the secret")
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with STORES[backend][0]() as server, ExitStack() as stack:
        ranks = {protection: stack.enter_context(closing(StoreClient(LAYOUT, pool_fd))) for protection in protections}
        for protection, rank in ranks.items():
            settings = server.settings | {"timeout_s": 60, "protection": protection}
            rank.run([Connect(store_config(backend, settings, secret))])
        for round_number in range(3 * NUM_ROUNDS):
            first = round_number % len(protections)
            for protection in protections[first:] + protections[:first]:
                rank = ranks[protection]
                puts = [Put([os.urandom(32) for _ in batch], batch, overwrite=False) for batch in BATCHES]
                for direction, calls in [("put", puts), ("fetch", [Fetch(put.names, put.host_pages) for put in puts])]:
                    speeds[direction, protection].append(mib_per_s(partial(rank.run, calls, NUM_THREADS)))
                rank.run([Clear()])
    for (direction, protection), turns in sorted(speeds.items()):
        ratio = median(a / b for a, b in zip(turns, speeds[direction, "none"], strict=True))
        print(f"{backend:9}{direction:6}{median(turns):7.0f} MiB/s with protection {protection:8}ratio {ratio:.2f}")


if __name__ == "__main__":
    os.environ["MC_LOG_LEVEL"] = "ERROR"
    with random_pool(LAYOUT.size_bytes) as (fd, memory):
        for name in sys.argv[1:] or STORES:
            compare(name, fd, memory)
            compare_protections(name, fd)
