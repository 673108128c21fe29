"""Two replicas under mixed traffic for a long while. Exits with 1 on a wrong answer, a failure or memory that grows.

    python -m benchmarks.soak [--minutes 30] [--model MODEL]

The pools and the store are small, so that pages are evicted from every tier and requests are preempted. Probes ask
prompts whose answers transformers has given. Other clients extend those prompts, bring new ones, use grammars and
penalties, and hang up early. The default model is a tiny random one, which serves the most requests in the time.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from statistics import median

import httpx
import psutil

from spillover.workers.loading.checkpoint import locate
from tests.cluster.server import Server
from tests.models import Reference, tiny_model

NUM_CLIENTS = 8
NUM_PROBES = 48
NUM_READINGS = 30
POOL_TOKENS = 1024
STORE_TOKENS = 8192
MOST_GROWTH = 0.02  # of any kind of process, from the middle third of the run to the last

Answer = tuple[list[int], list[float]]


def tokens(rng: random.Random, most: int) -> list[int]:
    return rng.choices(range(10, 200), k=rng.randint(1, most))


class Client:
    def __init__(self, http: httpx.Client, answers: dict[tuple[int, ...], Answer], seed: int) -> None:
        self._http = http
        self._answers = answers
        self._random = random.Random(seed)

    def run(self, deadline: float) -> Counter[str]:
        counts: Counter[str] = Counter()
        while time.monotonic() < deadline:
            [act] = self._random.choices([self._probe, self._hang_up, self._chat], [2, 2, 1])
            try:
                counts[act()] += 1
            except httpx.HTTPError as error:
                counts["failures"] += 1
                print(repr(error), file=sys.stderr)
                time.sleep(1)
        return counts

    def _known_prompt(self) -> tuple[int, ...]:
        """The first ones are asked the most, and so stay in the nearest tiers."""
        return list(self._answers)[int(len(self._answers) * self._random.random() ** 3)]

    def _probe(self) -> str:
        prompt = self._known_prompt()
        token_ids, logprobs = self._answers[prompt]
        sampling = {"max_new_tokens": len(token_ids), "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        scored = self._http.post("/generate", json=body).raise_for_status().json()["meta_info"]["output_token_logprobs"]
        is_same = [entry[1] for entry in scored] == token_ids and all(
            abs(entry[0] - logprob) < 1e-3 for entry, logprob in zip(scored, logprobs, strict=True)
        )
        return "probes" if is_same else "mismatches"

    def _hang_up(self) -> str:
        rng = self._random
        prompt = [*self._known_prompt()[: rng.randrange(400)], *tokens(rng, 100)]
        body = {"prompt": prompt, "max_tokens": 300, "ignore_eos": True, "stream": True, "n": rng.choice([1, 1, 2])}
        patience_s = rng.choice([0.01, 120, 120])
        timeout = httpx.Timeout(120, read=patience_s)
        with (
            suppress(*[httpx.ReadTimeout] * (patience_s < 1)),
            self._http.stream("POST", "/v1/completions", json=body, timeout=timeout) as reply,
        ):
            for _ in islice(reply.raise_for_status().iter_lines(), rng.randrange(60)):
                pass
        return "cancellations"

    def _chat(self) -> str:
        rng = self._random
        schema = {"type": "object", "properties": {str(rng.random()): {"type": "boolean"}}}
        grammar = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}
        extra = rng.choice([grammar, {"frequency_penalty": 1}, {"cache_salt": str(rng.random())}, {"top_p": 0.9}])
        body = {"messages": [{"role": "user", "content": str(tokens(rng, 30))}], "max_tokens": 16}
        self._http.post("/v1/chat/completions", json=body | extra).raise_for_status()
        return "chats"


def watch_memory(server: Server, deadline: float) -> list[Counter[str]]:
    """The resident bytes of each kind of process, at even times until the deadline."""
    readings, router = [], psutil.Process(server.process.pid)
    for num_left in range(NUM_READINGS, 0, -1):
        time.sleep(max(0, deadline - time.monotonic()) / num_left)
        readings.append(Counter[str]())
        for process in [router, *router.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, ValueError):  # A grammar's process may just have ended.
                argv = process.cmdline()
                readings[-1][argv[argv.index("-m") + 1]] += process.memory_info().rss
    return readings


def is_flat(module: str, sizes: list[int]) -> bool:
    third = NUM_READINGS // 3
    print(f"{module}: {' '.join(f'{size / 2**20:.0f}' for size in sizes[2::3])} MiB")
    return median(sizes[-third:]) <= (1 + MOST_GROWTH) * median(sizes[third:-third])


def soak(model: Path, folder: Path, minutes: float) -> bool:
    rng, reference = random.Random(0), Reference(model)
    prompts = [tokens(rng, 400) for _ in range(NUM_PROBES)]
    answers = {tuple(prompt): reference.greedy(prompt, 8) for prompt in prompts}
    config = reference.model.config
    token_bytes = 8 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    store = json.dumps({"path": str(folder / "store"), "max_size": STORE_TOKENS * token_bytes})
    options = "--dp-size", 2, "--max-total-tokens", POOL_TOKENS, "--hicache-storage-backend-extra-config", store
    with redirect_stdout(StringIO()), Server(model, folder, *options) as server:
        http, deadline = server.ready().http, time.monotonic() + 60 * minutes
        with ThreadPoolExecutor(NUM_CLIENTS) as pool:
            clients = [pool.submit(Client(http, answers, seed).run, deadline) for seed in range(NUM_CLIENTS)]
            readings = watch_memory(server, deadline)
        counts = sum((client.result() for client in clients), Counter[str]())
        server.assert_clean()
        hits = {
            tier: int(server.metric("cached_tokens_total", cache_source=tier)) for tier in ("device", "host", "storage")
        }
        counts["preemptions"] = int(server.metric("num_retracted_requests_total"))
        counts["failures"] += int(server.metric("replica_failures_total")) + server.log.count("Traceback")
    kinds = "probes", "cancellations", "chats", "preemptions", "mismatches", "failures"
    print(", ".join(f"{counts[kind]:,} {kind}" for kind in kinds), f"\ncached tokens: {hits}")
    flat = [is_flat(module, [each[module] for each in readings]) for module in readings[-1]]
    return all(flat) and all(hits.values()) and not counts["mismatches"] and not counts["failures"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = locate(args.model, weights=True) if args.model else tiny_model(Path(folder, "model"))
        sys.exit(not soak(model, Path(folder), args.minutes))


if __name__ == "__main__":
    main()
