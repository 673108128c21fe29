"""Spillover beside llama.cpp's server: the same model, cores and requests, taking turns in one run.

    python -m benchmarks.peer LLAMA_SERVER MODEL.gguf...

single   decode speed of one stream
fresh    output tokens a second over 16 unrelated prompts of 256 tokens, 8 at a time
cold     first token for a new document of 1,024 tokens
warm     ...asked about again, after six such documents have passed through a pool of 4,096 tokens
restart  ...and again after the server is restarted
start    from launching that second server to its first answer
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx
import psutil

from spillover.process import children
from spillover.storage_backends.mooncake_services import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL_TOKENS = "4096"


def tokens(name: str, length: int) -> list[int]:
    return random.Random(name).choices(range(1000, 40000), k=length)


def stream(client: httpx.Client, prompt: list[int], max_tokens: int) -> tuple[float, float]:
    """Seconds to the first token and to the last."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    started_at = time.perf_counter()
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        reply.raise_for_status()
        times = [time.perf_counter() - started_at for line in reply.iter_lines() if line.startswith("data: {")]
    return times[0], times[-1]


def first_token_s(client: httpx.Client, question: str) -> float:
    return median(stream(client, tokens(f"document {i}", 1024) + tokens(f"{question} {i}", 8), 1)[0] for i in range(6))


@contextmanager
def serving(argv: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    [port] = free_ports(1)
    server = children.spawn([*argv, "--host", "127.0.0.1", "--port", str(port)], output=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            for _ in range(1200):
                with suppress(httpx.HTTPError):
                    stream(client, tokens("warm-up", 16), 4)
                    break
                if server.poll() is not None:
                    sys.exit(f"{argv[0]} exited with status {server.returncode}")
                time.sleep(0.25)
            yield client, psutil.Process(server.pid)
    finally:
        children.stop([server], grace_s=15)


def measure(argv: list[str]) -> dict[str, float]:
    with serving(argv) as (client, process):
        spans = [stream(client, tokens(f"single {i}", 32), 65) for i in range(3)]
        figures = {"single tok/s": median(64 / (last - first) for first, last in spans)}
        started_at = time.perf_counter()
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda i: stream(client, tokens(f"fresh {i}", 256), 64), range(16)))
        figures["fresh tok/s"] = 16 * 64 / (time.perf_counter() - started_at)
        figures |= {f"{name} s": first_token_s(client, name) for name in ("cold", "warm")}
        resident = max(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    started_at = time.perf_counter()
    with serving(argv) as (client, _):
        figures["start s"] = time.perf_counter() - started_at
        return figures | {"restart s": first_token_s(client, "restart"), "largest process MiB": resident / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_server")
    parser.add_argument("ggufs", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    threads = str(psutil.cpu_count(logical=False))
    peer = [args.llama_server, "-t", threads, "-np", "8", "-kvu", "-c", POOL_TOKENS, "--offline", "--no-ui"]
    ours = [sys.executable, "-m", "spillover", "serve", MODEL, "--max-total-tokens", POOL_TOKENS]
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as store:
            extra = ["--hicache-storage-backend-extra-config", json.dumps({"path": store})]
            rounds["spillover"].append(measure(ours + extra))
        for gguf in args.ggufs:
            rounds[f"llama-server {gguf.name}"].append(measure([*peer, "-m", str(gguf)]))
    for name, results in rounds.items():
        print(name, json.dumps({key: round(median(each[key] for each in results), 3) for key in results[0]}))


if __name__ == "__main__":
    main()
