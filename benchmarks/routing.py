"""How well the router picks a replica, and how long it takes over it.

    python -m benchmarks.routing [conversations | decision]

conversations  64 conversations of 6 turns under one system prompt, on a real server with 4 replicas of a tiny model and
               no store, under each policy. A token is reusable if any earlier request has computed it. Load is the
               busiest replica's share over the mean, of the requests and of the tokens computed.
decision       `Routing.book` with 64 busy replicas and a million indexed pages, hashing included. Prompts begin with a
               system prompt that every replica has, and go on with a conversation that one has.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple, get_args

from msgspec.structs import replace

from spillover.cluster.config import RouterPolicy
from spillover.cluster.router.routing import Routing
from spillover.hicache.journal import PageEvents, Work, pack_keys
from spillover.hicache.names import Namespace, chain_seed, page_names
from spillover.workers.messages import Generate, Sampling
from tests.cluster.server import Server
from tests.simulation.replica import SimulatedReplica

PAGE = 64

NUM_REPLICAS = 4
NUM_CONVERSATIONS = 64
NUM_AT_ONCE = 16
NUM_TURNS = 6
SYSTEM_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 256, 100, 16

NUM_INDEXED_REPLICAS = 64
NUM_INDEXED_PAGES = 1_000_000
NUM_DECISIONS = 512


class Turn(NamedTuple):
    replica: str
    num_reusable: int
    num_cached: int
    num_computed: int


def tokens(name: object, length: int) -> list[int]:
    return random.Random(str(name)).choices(range(256), k=length)


def converse(server: Server, number: int) -> list[Turn]:
    history, turns, rng = tokens("system", SYSTEM_TOKENS), [], random.Random(number)
    for turn in range(NUM_TURNS):
        time.sleep(rng.uniform(0, 0.1))
        prompt = history + tokens((number, turn), TURN_TOKENS)
        sampling = {"max_new_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}
        reply = server.http.post("/generate", json={"input_ids": prompt, "sampling_params": sampling})
        body = reply.raise_for_status().json()
        # An answer's last token is never computed. Chance matches of new text are not counted as hits.
        num_reusable = len(history) - 1 if turn else SYSTEM_TOKENS * (number > 0)
        num_cached = body["meta_info"]["cached_tokens"]
        num_computed = len(prompt) - num_cached + ANSWER_TOKENS - 1
        replica = reply.headers["x-spillover-replica"]
        turns.append(Turn(replica, num_reusable, min(num_cached, num_reusable), num_computed))
        history = prompt + body["output_ids"]
    return turns


def conversations() -> None:
    from tests.models import tiny_model  # It imports torch, whose objects would slow the collector under `decision`.

    options = "--dp-size", NUM_REPLICAS, "--page-size", PAGE, "--max-total-tokens", 32768
    no_store = "--hicache-storage-backend", "none", "--hicache-storage-backend-extra-config", "{}"
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder) / "model")
        for policy in get_args(RouterPolicy):
            with (
                redirect_stdout(StringIO()),
                Server(model, Path(folder), *options, *no_store, "--router-policy", policy) as server,
                ThreadPoolExecutor(NUM_AT_ONCE) as pool,
            ):
                talks = pool.map(converse, [server.ready()] * NUM_CONVERSATIONS, range(NUM_CONVERSATIONS))
                turns = [turn for talk in talks for turn in talk]
            requests, computed = Counter(turn.replica for turn in turns), Counter[str]()
            for turn in turns:
                computed[turn.replica] += turn.num_computed
            hit_share = sum(turn.num_cached for turn in turns) / sum(turn.num_reusable for turn in turns)
            by_requests, by_tokens = (max(each.values()) * NUM_REPLICAS / each.total() for each in (requests, computed))
            print(
                f"{policy}: {hit_share:.1%} of reusable tokens hit; {computed.total():,} tokens computed; "
                f"load {by_requests:.2f} by requests, {by_tokens:.2f} by tokens"
            )


def decide(prompt_tokens: int) -> None:
    info = replace(SimulatedReplica().info, page_size=PAGE, device_tokens=1 << 20)
    seed, rng = chain_seed(info.root, Namespace()), random.Random(0)
    system = tokens("system", prompt_tokens // 4)
    prompts = [system + tokens(number, prompt_tokens - len(system)) for number in range(NUM_DECISIONS)]
    routing, replica_ids = Routing("cache_aware"), list(range(NUM_INDEXED_REPLICAS))
    for replica_id in replica_ids:
        mine = prompts[replica_id::NUM_INDEXED_REPLICAS]
        known = b"".join(pack_keys(page_names(seed, prompt[: -2 * PAGE], PAGE)) for prompt in mine)
        others = rng.randbytes(8 * NUM_INDEXED_PAGES // NUM_INDEXED_REPLICAS)
        half = len(others) // 16 * 8
        work = Work(rng.randrange(32), rng.randrange(1024), info.device_tokens // 2)
        routing.join(replica_id, info, "node")
        routing.apply(replica_id, PageEvents(1, 0.0, work, True, device=known + others[:half], host=others[half:]))
    assert len(routing.index.pooled) >= NUM_INDEXED_PAGES

    rng.shuffle(prompts)
    times_ms, num_predicted = [], 0
    for number, prompt in enumerate(prompts):
        command = Generate(request_id="", prompt=prompt, sampling=Sampling(max_tokens=256, seed=0))
        started_at = time.thread_time()
        booking = routing.book(command, replica_ids, number / 100)
        times_ms.append((time.thread_time() - started_at) * 1e3)
        routing.begin(booking)
        num_predicted += booking.predicted.total
    cuts = quantiles(times_ms, n=100)
    print(
        f"{prompt_tokens:>6,} tokens: median {cuts[49]:.2f} ms of CPU, 99th percentile {cuts[98]:.2f} ms; "
        f"{num_predicted / NUM_DECISIONS / prompt_tokens:.0%} predicted to hit"
    )


def decision() -> None:
    for prompt_tokens in (1024, 8192, 32768):
        decide(prompt_tokens)


if __name__ == "__main__":
    parts = {"decision": decision, "conversations": conversations}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for part in [chosen] if chosen else parts:
        parts[part]()
