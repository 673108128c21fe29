"""What the tiers cost when they cannot help, beside the same engine without them.

    python -m benchmarks.overhead [never-hits | slow-store]

never-hits  16 unrelated prompts of 256 tokens, 8 at a time, 64 tokens each: all tiers on, against the cache off. The
            two take turns to go first, and a turn lasts until its last page is in the store.
slow-store  first token for documents of 1,024 tokens that lie in a Valkey throttled to a third of prefill speed:
            the `auto` policy, against recomputing

Speculation is off, since how often a draft is accepted would only add noise.
"""

import argparse
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import mean, median, quantiles
from typing import Any, NamedTuple

import psutil

from benchmarks.peer import MODEL, tokens
from spillover import Engine, SamplingParams
from tests.servers import ValkeyServer

NUM_ROUNDS = 14  # about four minutes on two cores
NUM_PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 256, 64
NUM_DOCUMENTS = 24


def start(**options: Any) -> Engine:
    return Engine(MODEL, max_total_tokens=4096, max_running_requests=8, speculative_algorithm="none", **options)


def seconds(engine: Engine, prompts: list[list[int]], max_tokens: int) -> float:
    started_at = time.perf_counter()
    engine.generate_batch(prompts, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True))
    return time.perf_counter() - started_at


class Turn(NamedTuple):
    elapsed_s: float
    engine_cpu_s: float
    sidecar_cpu_s: float


def clocks() -> Turn:
    sidecar_cpu_s = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return Turn(time.perf_counter(), time.process_time(), sidecar_cpu_s)


def take_turn(engine: Engine, name: object, num_prompts: int = NUM_PROMPTS) -> Turn:
    prompts = [tokens(f"fresh {name} {i}", PROMPT_TOKENS) for i in range(num_prompts)]
    before = clocks()
    seconds(engine, prompts, OUTPUT_TOKENS)
    while engine.status().cache.pending_transfers:
        time.sleep(0.001)
    return Turn(*(end - start for start, end in zip(before, clocks(), strict=True)))


def never_hits() -> None:
    with (
        tempfile.TemporaryDirectory() as store,
        start(hicache_storage_backend_extra_config={"path": store}) as on,
        start(disable_radix_cache=True) as off,
    ):
        turns: dict[Engine, list[Turn]] = {on: [], off: []}
        for engine in turns:
            take_turn(engine, "warm-up", NUM_PROMPTS // 2)
        for round_number in range(NUM_ROUNDS):
            for engine in (off, on) if round_number % 2 else (on, off):
                turns[engine].append(take_turn(engine, round_number))
        counters = on.status().cache.counters
    assert not counters.dropped_writes, f"pages were not stored: {counters.dropped_writes}"
    for name, engine in ("with tiers", on), ("without", off):
        elapsed_s, engine_s, sidecar_s = map(median, zip(*turns[engine], strict=True))
        print(
            f"never hits, {name}: {NUM_PROMPTS * OUTPUT_TOKENS / elapsed_s:.1f} tok/s; a turn takes "
            f"{engine_s:.2f} s of CPU in the engine and {sidecar_s:.2f} s in the sidecar"
        )
    low, middle, high = quantiles(b.elapsed_s / a.elapsed_s for a, b in zip(turns[on], turns[off], strict=True))
    print(f"ratio {middle:.3f} over {NUM_ROUNDS} rounds, with quartiles {low:.3f} and {high:.3f}")


class Throttle:
    """A proxy on loopback whose replies, over all connections, come no faster than `bytes_per_s`."""

    def __init__(self, target_port: int) -> None:
        self.bytes_per_s = float("inf")
        self._target_port = target_port
        self._wire = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._in_background(self._accept)

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(("127.0.0.1", self._target_port))
            self._in_background(self._pump, client, server, False)
            self._in_background(self._pump, server, client, True)

    def _pump(self, source: socket.socket, target: socket.socket, is_throttled: bool) -> None:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), source:
            while data := source.recv(1 << 18):
                if is_throttled:
                    with self._wire:
                        time.sleep(len(data) / self.bytes_per_s)
                target.sendall(data)

    def _in_background(self, target: Callable[..., None], *args: object) -> None:
        threading.Thread(target=target, args=args, daemon=True).start()


def slow_store() -> None:
    documents = [tokens(f"document {i}", 1025) for i in range(NUM_DOCUMENTS)]
    with ValkeyServer() as server:
        throttle = Throttle(server.port)
        store = {"url": f"valkey://127.0.0.1:{throttle.port}"}
        with (
            start(hicache_storage_backend="valkey", hicache_storage_backend_extra_config=store) as auto,
            start(hicache_storage_backend="none") as recompute,
        ):
            cold_s = median(seconds(auto, [document], 1) for document in documents)
            auto.flush_cache()
            throttle.bytes_per_s = 1024 * auto.info.bytes_per_token / cold_s / 3
            pairs = [(seconds(auto, [document], 1), seconds(recompute, [document], 1)) for document in documents]
            skipped = auto.status().cache.counters.skipped_fetches
    auto_s, recompute_s = map(mean, zip(*pairs, strict=True))
    print(
        f"slow store at {throttle.bytes_per_s / 2**20:.1f} MiB/s: mean {auto_s:.3f} s with auto, {recompute_s:.3f} s "
        f"recomputing; ratio {auto_s / recompute_s:.3f}; the first request took {pairs[0][0]:.3f} s; skipped {skipped}"
    )


if __name__ == "__main__":
    parts = {"never-hits": never_hits, "slow-store": slow_store}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for part in [chosen] if chosen else parts:
        parts[part]()
