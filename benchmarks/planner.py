"""How closely `spillover plan --timed --calibrate` predicts a real server.

    python -m benchmarks.planner conversation_trace.jsonl

The trace is scaled down to what a CPU can serve: one conversation in `--keep`, with each block and each output a
32nd as long. Its clock is set so that the server would be busy for `--load` of the time with no cache. The planner is
calibrated on the idle server and replays the trace; the server is then sent the same requests at the same times.

The model has random weights, and is large enough that its steps outweigh HTTP.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median_high
from typing import Any

import httpx

from spillover.plan.calibrate import calibrate
from spillover.plan.trace import Trace, TraceRequest, read_trace
from tests.cluster.server import PAGE, Server
from tests.models import tiny_model
from tests.plan.traces import save

DEVICE_TOKENS, HOST_TOKENS = 4096, 8192
SHAPE = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "max_position_embeddings": 4096}


def scaled_down(trace: Trace, keep: int) -> Trace:
    """A conversation is known by its second block, since the first is a system prompt that all share."""
    requests, scale = [], trace.block_size // PAGE
    for each in trace.requests:
        lengths = -(-each.input_length // scale), max(1, each.output_length // scale)
        if random.Random(each.blocks[:2][-1]).randrange(keep) == 0 and sum(lengths) <= DEVICE_TOKENS:
            requests.append(TraceRequest(each.arrival_s, *lengths, each.blocks))
    return Trace(requests, PAGE, trace.num_blocks)


def paced(trace: Trace, server: Server, load: float) -> Trace:
    costs = calibrate(server.url, None, trace.typical_length)
    busy_s = sum(costs.chunk_s(0, each.input_length) for each in trace.requests)
    busy_s += trace.output_tokens * (costs.step_s + costs.decode_s + costs.context_s * trace.typical_length)
    return trace.at_rate(trace.requests[-1].arrival_s * load / busy_s)


def predict(path: str, server: Server) -> dict[str, Any]:
    sizes = f"--device-tokens={DEVICE_TOKENS}", f"--host-tokens={HOST_TOKENS}"
    command = sys.executable, "-m", "spillover", "plan", path, *sizes, "--timed", "--calibrate", server.url, "--json"
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


async def send(client: httpx.AsyncClient, request: TraceRequest, began: float) -> tuple[int, float]:
    """Its cached tokens, and the time to its first."""
    tokens = [token for block in request.blocks for token in random.Random(block).choices(range(256), k=PAGE)]
    sampling = {"max_new_tokens": request.output_length, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": tokens[: request.input_length], "sampling_params": sampling, "stream": True}
    await asyncio.sleep(began + request.arrival_s - time.monotonic())
    sent_at = time.monotonic()
    async with client.stream("POST", "/generate", json=body) as reply:
        lines = [(line, time.monotonic()) async for line in reply.raise_for_status().aiter_lines() if line]
    first, heard_at = lines[0]
    return json.loads(first.removeprefix("data: "))["meta_info"]["cached_tokens"], heard_at - sent_at


async def measure(trace: Trace, server: Server) -> list[tuple[int, float]]:
    limits, began = httpx.Limits(max_connections=None, keepalive_expiry=1), time.monotonic() + 2
    async with httpx.AsyncClient(base_url=server.url, timeout=600, limits=limits, trust_env=False) as client:
        return await asyncio.gather(*(send(client, request, began) for request in trace.requests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--keep", type=int, default=30)
    parser.add_argument("--load", type=float, default=0.4)
    arguments = parser.parse_args()
    trace = scaled_down(read_trace(arguments.trace), arguments.keep)
    options = "--max-total-tokens", DEVICE_TOKENS, "--hicache-ratio", HOST_TOKENS / DEVICE_TOKENS
    no_store = "--hicache-storage-backend", "none", "--hicache-storage-backend-extra-config", "{}"
    with tempfile.TemporaryDirectory() as name, redirect_stdout(StringIO()):
        folder = Path(name)
        # One core computes, and leaves another to the router and the client, as a GPU would.
        model = tiny_model(folder / "model", **SHAPE)
        with Server(model, folder, *options, *no_store, env={"OMP_NUM_THREADS": "1"}) as server:
            trace = paced(trace, server.ready(), arguments.load)
            planned = predict(save(trace, folder / "trace.jsonl"), server)
            cached, seconds = zip(*asyncio.run(measure(trace, server)), strict=True)

    print(f"{len(trace.requests)} requests, {trace.prompt_tokens:,} tokens, {trace.requests[-1].arrival_s:.0f} s")
    hit_rate = sum(cached) / trace.prompt_tokens
    points = 100 * (planned["hit_rate"] - hit_rate)
    print(f"hit rate: server {hit_rate:.1%}, planner {planned['hit_rate']:.1%} ({points:+.1f} points)")
    for key, real_s in ("median", median_high(seconds)), ("p90", sorted(seconds)[int(0.9 * len(seconds))]):
        planned_s = planned["time_to_first_token_seconds"][key]
        error = planned_s / real_s - 1
        print(f"first token, {key}: server {real_s * 1e3:.0f} ms, planner {planned_s * 1e3:.0f} ms ({error:+.0%})")


if __name__ == "__main__":
    main()
