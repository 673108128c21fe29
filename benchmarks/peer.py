"""Spillover beside llama.cpp's server: the same model, cores and requests, taking turns in one run.

    python -m benchmarks.peer LLAMA_SERVER MODEL.gguf [--model M] [--rounds 3]

single   decode speed of one stream
edit     ...that copies a passage of its prompt, as an agent does when it edits a file
fresh    output tokens a second over 16 unrelated prompts of 256 tokens, 8 at a time
cold     first token for a new document of 1,024 tokens
warm     ...asked about again, after six such documents have passed through a pool of 4,096 tokens
restart  ...and again after the server is restarted
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import httpx
import psutil

from spillover.process import children
from spillover.storage_backends.mooncake_services import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL_TOKENS = "4096"
PEER_OPTIONS = ["-np", "8", "-kvu", "-c", POOL_TOKENS, "--offline", "--no-ui"]
# llama-server's own default, and its n-gram lookup with about Spillover's lengths.
PEER_SPECULATION = {
    "--spec-default": "--spec-default",
    "ngram-simple": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
}


def tokens(name: str, length: int) -> list[int]:
    rng = random.Random(f"0/{name}")
    return [rng.randrange(1000, 40000) for _ in range(length)]


@dataclass
class Client:
    http: httpx.Client
    model: str

    def stream(self, prompt: list[int] | str, max_tokens: int) -> tuple[float, float]:
        """Seconds to the first token and to the last."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started_at = time.perf_counter()
        with self.http.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            events = [(time.perf_counter(), line) for line in reply.iter_lines() if line.startswith("data: {")]
        assert json.loads(events[-1][1].removeprefix("data: "))["usage"]["completion_tokens"] == max_tokens
        return events[0][0] - started_at, events[-1][0] - started_at

    def decode_rate(self, prompts: Sequence[list[int] | str], num_tokens: int) -> float:
        spans = [self.stream(prompt, 1 + num_tokens) for prompt in prompts]
        return median(num_tokens / (last - first) for first, last in spans)

    def first_token_s(self, question: str) -> float:
        return median(self.stream(tokens(f"doc{i}", 1024) + tokens(f"{question}{i}", 8), 1)[0] for i in range(6))


def single(client: Client) -> dict[str, float]:
    return {"single tok/s": client.decode_rate([tokens(f"single{i}", 32) for i in range(3)], 64)}


def edit(client: Client) -> dict[str, float]:
    files = [
        "".join(f"def price_{n % 97}(item, count):\n    return item.cost * count + {n}\n\n" for n in numbers)
        for numbers in (tokens(f"edit{i}", 8) for i in range(3))
    ]
    prompts = [f"# shop.py\n{code}# shop.py, copied\n{code[:40]}" for code in files]
    return {"edit tok/s": client.decode_rate(prompts, 128)}


def fresh(client: Client) -> dict[str, float]:
    started_at = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda i: client.stream(tokens(f"fresh{i}", 256), 64), range(16)))
    return {"fresh tok/s": 16 * 64 / (time.perf_counter() - started_at)}


def documents(client: Client) -> dict[str, float]:
    return {f"{name} s": client.first_token_s(name) for name in ("cold", "warm")}


@contextmanager
def serving(argv: list[str], model: str) -> Iterator[Client]:
    [port] = free_ports(1)
    server = children.spawn([*argv, "--host", "127.0.0.1", "--port", str(port)], output=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False) as http:
            client = Client(http, model)
            for _ in range(1200):
                with suppress(httpx.HTTPError):
                    client.stream(tokens("warm-up", 16), 4)
                    break
                if server.poll() is not None:
                    sys.exit(f"{argv[0]} exited with status {server.returncode}")
                time.sleep(0.25)
            yield client
    finally:
        children.stop([server], grace_s=60)


def measure(argv: list[str], model: str, workloads: Sequence = (single, edit, fresh, documents)) -> dict[str, float]:
    with serving(argv, model) as client:
        figures = {name: value for workload in workloads for name, value in workload(client).items()}
    if documents in workloads:
        with serving(argv, model) as client:
            figures["restart s"] = client.first_token_s("restart")
    return figures


def measure_spillover(model: str, options: list[str], *workloads: Sequence) -> dict[str, float]:
    """It has its default tiers, and an empty file store."""
    with tempfile.TemporaryDirectory() as store:
        argv = [sys.executable, "-m", "spillover", "serve", model, "--max-total-tokens", POOL_TOKENS, *options]
        return measure(
            [*argv, "--hicache-storage-backend-extra-config", json.dumps({"path": store})], model, *workloads
        )


def one_round(model: str, peer: list[str]) -> Iterator[tuple[str, dict[str, float]]]:
    yield "spillover", measure_spillover(model, [])
    yield "llama-server", measure(peer, model)
    yield "spillover, no speculation", measure_spillover(model, ["--speculative-algorithm", "none"], [single, fresh])
    for name, options in PEER_SPECULATION.items():
        yield f"llama-server, {name}", measure(peer + options.split(), model, [edit])


def report_rounds(one_round: Callable[[], Iterator[tuple[str, dict[str, float]]]], num_rounds: int) -> None:
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    for _ in range(num_rounds):
        for name, figures in one_round():
            rounds[name].append(figures)
            print(name, json.dumps({key: round(value, 3) for key, value in figures.items()}), file=sys.stderr)
    for name, results in rounds.items():
        print(name, json.dumps({key: round(median(each[key] for each in results), 3) for key in results[0]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server")
    parser.add_argument("gguf", help="the same model, converted")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peer = [args.llama_server, "-m", args.gguf, "-t", str(psutil.cpu_count(logical=False)), *PEER_OPTIONS]
    report_rounds(lambda: one_round(args.model, peer), args.rounds)


if __name__ == "__main__":
    main()
