"""How well the router picks a replica, and how long it takes over it.

    python -m benchmarks.routing [conversations | decision]

conversations  64 conversations of 6 turns under one system prompt, on a real server with 4 replicas of a tiny model and
               no store, under each policy. A token is reusable if any earlier request has computed it. Load is the
               busiest replica's share over the mean, of the requests and of the tokens computed.
decision       The router's core admits, routes and books a request, among 64 busy replicas with a store and a million
               indexed pages, hashing included. It has never seen the prompt, which begins with a system prompt that
               every replica has, and goes on with a conversation that one replica and the store have. The booking's
               release, at the request's first token, is timed apart. The last line is for a model with a state,
               which has checkpoints at the ends of the system prompt and of the conversation.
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
from statistics import median, quantiles
from typing import NamedTuple, get_args

from msgspec.structs import replace

from spillover.cluster.config import RouterPolicy, ServerConfig
from spillover.cluster.router.core import RouterCore
from spillover.hicache.groups import CacheLayout, State
from spillover.hicache.journal import PageEvents, Profile, StoreView, Work
from spillover.hicache.names import Namespace, chain_seed, pack_pages
from spillover.hicache.pools.parts import witness_tokens
from spillover.hicache.routing_keys import KEY_BYTES, next_key, pack_keys, page_keys
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Generate, Output, Sampling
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


def known_keys(prompt: list[int], seed: bytes, layout: CacheLayout) -> bytes:
    keys = page_keys(seed, pack_pages(prompt[: -2 * PAGE], (), PAGE))
    ends = keys[len(prompt) // 4 // PAGE - 1], keys[-1]
    return pack_keys([*keys, *(next_key(key, witness) for witness in witness_tokens(layout) for key in ends)])


def indexed_router(prompts: list[list[int]], layout: CacheLayout) -> RouterCore[int]:
    info = replace(SimulatedReplica().info, page_size=PAGE, device_tokens=1 << 20, layout=layout)
    rng = random.Random(0)
    seed, profile = chain_seed(info.root, Namespace()), Profile(store=StoreView(0, False, None, is_read=True))
    core = RouterCore[int](ServerConfig(replica=ReplicaConfig(model=""), served_model_name=""), "router")
    for replica_id in range(NUM_INDEXED_REPLICAS):
        mine = prompts[replica_id::NUM_INDEXED_REPLICAS]
        known = b"".join(known_keys(prompt, seed, layout) for prompt in mine)
        others = rng.randbytes(KEY_BYTES * NUM_INDEXED_PAGES // NUM_INDEXED_REPLICAS)
        half = len(others) // KEY_BYTES // 2 * KEY_BYTES
        work = Work(rng.randrange(32), rng.randrange(1024), info.device_tokens // 2)
        pages = {"device": known + others[:half], "host": others[half:], "stored": known}
        core.join(replica_id, info, "node")
        core.apply_pages(replica_id, PageEvents(1, 0.0, work, True, profile=profile, **pages))
    core.set_ready(list(range(NUM_INDEXED_REPLICAS)), NUM_INDEXED_REPLICAS)
    core.outbox.clear()
    assert len(core.routing.index.table.masks) >= NUM_INDEXED_PAGES
    return core


def decide(prompt_tokens: int, layout: CacheLayout) -> None:
    system = tokens("system", prompt_tokens // 4)
    prompts = [system + tokens(number, prompt_tokens - len(system)) for number in range(NUM_DECISIONS)]
    core = indexed_router(prompts, layout)
    random.Random(0).shuffle(prompts)
    decisions_ms, releases_ms, num_predicted = [], [], 0
    for number, prompt in enumerate(prompts):
        command = Generate(request_id="", prompt=prompt, sampling=Sampling(max_tokens=256, seed=0))
        started_at = time.thread_time()
        core.submit({number: command}, number / 100)
        _, sent = core.outbox.pop()
        decided_at = time.thread_time()
        attempt = core.accept(Output(sent.request_id, token=0))
        releases_ms.append((time.thread_time() - decided_at) * 1e3)
        decisions_ms.append((decided_at - started_at) * 1e3)
        num_predicted += attempt.booking.predicted.total
    cuts = quantiles(decisions_ms, n=100)
    print(
        f"{prompt_tokens:>6,} tokens: median {cuts[49]:.2f} ms of CPU, 99th percentile {cuts[98]:.2f} ms, and "
        f"{median(releases_ms):.2f} ms to release; {num_predicted / NUM_DECISIONS / prompt_tokens:.0%} predicted to hit"
    )


def decision() -> None:
    for prompt_tokens in (1024, 8192, 32768):
        decide(prompt_tokens, CacheLayout())
    decide(32768, CacheLayout(bounded=(State((), num_parts=56),)))


if __name__ == "__main__":
    parts = {"decision": decision, "conversations": conversations}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for part in [chosen] if chosen else parts:
        parts[part]()
