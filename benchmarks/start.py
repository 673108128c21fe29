"""A second launch, by turns with `import torch`, and then the memory of each of the server's processes.

    python -m benchmarks.start [--rounds 5] [--documents 12] [--model MODEL] [OPTIONS OF SERVE...]

A launch lasts until the server has answered a request. The first one fills the caches on disk, and is not counted.
Memory is PSS, after documents of 1,024 tokens have filled the pools and eight streams have run together.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import httpx
import psutil

from spillover.process import children
from spillover.workers.loading.checkpoint import locate, weight_files

MIB = 2**20


def complete(http: httpx.Client, name: str, prompt_tokens: int, max_tokens: int) -> None:
    prompt = random.Random(name).choices(range(1000, 40000), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    http.post("/v1/completions", json=body).raise_for_status()


@contextmanager
def serving(argv: list[str]) -> Iterator[tuple[httpx.Client, list[psutil.Process], float]]:
    """Gives a client, the server's processes, and the seconds that its launch took."""
    with httpx.Client(timeout=600, trust_env=False) as http:
        started_at = time.perf_counter()
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as server:
            try:
                assert server.stderr is not None
                log = ""
                while not (ready := re.search(r"Ready at (\S+)", log)):
                    log += server.stderr.readline().decode() or sys.exit(log)
                http.base_url = httpx.URL(ready[1])
                complete(http, "first", 16, 1)
                launch_s, router = time.perf_counter() - started_at, psutil.Process(server.pid)
                yield http, [router, *router.children(recursive=True)], launch_s
            finally:
                children.stop([server], grace_s=15)


def import_torch_s() -> float:
    started_at = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - started_at


def report_launches(argv: list[str], num_rounds: int) -> None:
    rounds = []
    for _ in range(num_rounds):
        torch_s = import_torch_s()
        with serving(argv) as (_, processes, launch_s):
            cpu_s = sum(sum(each.cpu_times()[:4]) for each in processes)
        rounds.append((torch_s, launch_s, cpu_s, launch_s / torch_s))
    torch_s, launch_s, cpu_s, ratio = map(median, zip(*rounds, strict=True))
    print(f"import torch {torch_s:.2f} s; launch {launch_s:.2f} s, with {cpu_s:.2f} s of CPU; ratio {ratio:.2f}")


def report_memory(argv: list[str], num_documents: int, weight_bytes: int) -> None:
    """Only the part of the host pool that is resident is taken off. Traffic fills the device pool."""
    with serving(argv) as (http, processes, _), ThreadPoolExecutor(8) as clients:
        for index in range(num_documents):
            complete(http, f"document {index}", 1024, 1)
        list(clients.map(lambda index: complete(http, f"stream {index}", 256, 64), range(8)))
        device_bytes = sum(each["pools"]["device"]["size_bytes"] for each in http.get("/status").json()["replicas"])
        total_bytes = host_bytes = 0
        for process in processes:
            maps, command = process.memory_maps(), process.cmdline()
            size_bytes = sum(each.pss for each in maps)
            pool_bytes = sum(each.pss for each in maps if "spillover-host-pool" in each.path)
            print(f"{(size_bytes - pool_bytes) / MIB:6.0f} MiB  {command[command.index('-m') + 1]}")
            total_bytes, host_bytes = total_bytes + size_bytes, host_bytes + pool_bytes
    print(f"{host_bytes / MIB:6.0f} MiB  the host pool")
    parts = f"weights ({weight_bytes / MIB:.0f}) and pools ({device_bytes / MIB:.0f} and {host_bytes / MIB:.0f})"
    beyond_bytes = total_bytes - weight_bytes - device_bytes - host_bytes
    print(f"{total_bytes / MIB:6.0f} MiB  in all, which is {beyond_bytes / MIB:.0f} beyond {parts}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--documents", type=int, default=12, help="0 leaves out the memory")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, options = parser.parse_known_args()
    weight_bytes = sum(path.stat().st_size for path in weight_files(locate(args.model, weights=True)))
    with tempfile.TemporaryDirectory() as store:
        argv = [sys.executable, "-m", "spillover", "serve", args.model, "--max-total-tokens", "4096", "--port", "0"]
        argv += ["--hicache-storage-backend-extra-config", json.dumps({"path": store}), *options]
        with serving(argv):
            pass
        if args.rounds:
            report_launches(argv, args.rounds)
        if args.documents:
            report_memory(argv, args.documents, weight_bytes)


if __name__ == "__main__":
    main()
