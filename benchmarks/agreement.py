"""Whether `spillover bench serving` and NVIDIA's aiperf report the same figures for the same load.

    python -m benchmarks.agreement AIPERF

AIPERF is the executable, from an environment of its own. The server is real but for its ranks, which compute nothing
and take a fixed time a step, so it treats both clients alike. Each client writes its own text of the given lengths.

closed loop  64 streamed chats of 256 tokens in and 32 out, 8 at a time
open loop    one trace of 150 Poisson arrivals at 10 a second, with 16 to 64 tokens out, as streamed completions

In the closed loop, a client that is quicker to send its next request has more in flight, and waits longer for a step to
begin, so TTFT may differ by up to a step. In the open loop the arrivals are the same.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.peer import MODEL as TOKENIZER
from spillover.workers.loading.checkpoint import locate, read_json
from tests.cluster.server import MODEL, HollowServer

STEP_S = 0.04
GOOD_MS = 2000  # between the end-to-end times of the open loop's short and long answers

# Each figure's name, with our key and aiperf's.
TOTALS = {
    "requests": ("completed", "request_count"),
    "input tokens": ("input_tokens", "total_isl"),
    "output tokens": ("output_tokens", "total_osl"),
    "requests/s": ("request_throughput", "request_throughput"),
    "output tokens/s": ("output_throughput", "output_token_throughput"),
    "goodput, requests/s": ("request_goodput", "goodput"),
}
LATENCIES = {
    "TTFT": ("ttft", "time_to_first_token"),
    "TPOT": ("tpot", "inter_token_latency"),
    "ITL": ("itl", "inter_chunk_latency"),
    "end to end": ("e2el", "request_latency"),
}


def write_trace(path: Path, with_ids: bool) -> Path:
    """No two prompts share a block. Given ids, aiperf would need its tokenizer by a hub name rather than a folder."""
    rng = random.Random(0)
    times_ms = accumulate((rng.expovariate(10) * 1000 for _ in range(149)), initial=0.0)
    lines = (
        {"timestamp": round(time_ms), "input_length": 512, "output_length": rng.choice([16, 32, 64])}
        | ({"hash_ids": [id_]} if with_ids else {})
        for id_, time_ms in enumerate(times_ms)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def loads(folder: Path) -> dict[str, tuple[str, str]]:
    """Each as our flags and as aiperf's."""
    trace = shlex.quote(str(write_trace(folder / "trace.jsonl", with_ids=True)))
    bare = shlex.quote(str(write_trace(folder / "bare.jsonl", with_ids=False)))
    return {
        "closed loop": (
            "--backend spillover-chat --input-len 256 --output-len 32 --max-concurrency 8 --num-prompts 64",
            "--endpoint-type chat --isl 256 --osl 32 --concurrency 8 --request-count 64",
        ),
        "open loop": (
            f"--dataset-name mooncake --dataset-path {trace}",
            f"--endpoint-type completions --custom-dataset-type mooncake_trace --input-file {bare}",
        ),
    }


def run(*argv: object, **options: Any) -> str:
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=600, **options)
    if result.returncode:
        sys.exit(f"{argv[0]} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout


def ours(url: str, flags: list[str]) -> dict[str, Any]:
    command = sys.executable, "-m", "spillover", "bench", "serving"
    return json.loads(run(*command, "--base-url", url, "--goodput", f"e2el:{GOOD_MS}", "--json", *flags))["figures"]


def theirs(aiperf: str, url: str, tokenizer: Path, flags: list[str]) -> dict[str, Any]:
    # It takes a folder as its tokenizer only while HF_HUB_OFFLINE is unset.
    env = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "PYTHONPATH")}
    with tempfile.TemporaryDirectory() as folder:
        run(
            *(aiperf, "profile", "--model", MODEL, "--tokenizer", tokenizer, "--url", url, "--streaming"),
            *("--extra-inputs", "ignore_eos:true", "--use-server-token-count", "--random-seed", 0),
            *("--goodput", f"request_latency:{GOOD_MS}", "--artifact-dir", folder, "--ui-type", "none"),
            *("--no-gpu-telemetry", "--no-server-metrics", "--workers-max", 1, "--record-processors", 1, *flags),
            env=env,
        )
        return read_json(Path(folder, "profile_export_aiperf.json"))


def table(title: str, mine: dict[str, Any], other: dict[str, Any]) -> str:
    rows = [(name, mine[key], other[their_key]["avg"]) for name, (key, their_key) in TOTALS.items()]
    their_concurrency = other["request_throughput"]["avg"] * other["request_latency"]["avg"] / 1000
    rows.append(("in flight", mine["mean_concurrency"], their_concurrency))
    for name, (key, their_key) in LATENCIES.items():
        for statistic, their_statistic in ("mean", "avg"), ("p50", "p50"), ("p99", "p99"):
            rows.append(
                (f"{name} {statistic}, ms", mine["latency_ms"][key][statistic], other[their_key][their_statistic])
            )
    lines = [f"{title:<22}{'spillover':>12}{'aiperf':>12}{'difference':>12}"]
    lines += [f"{name:<22}{a:>12,.2f}{b:>12,.2f}{f'{a / b - 1:+.1%}' if b else '-':>12}" for name, a, b in rows]
    return "\n".join(lines) + "\n"


def main(aiperf: str) -> None:
    model, out = locate(TOKENIZER, weights=False), sys.stdout
    pace = {"step_s": STEP_S, "vocab_size": read_json(model / "config.json")["vocab_size"]}
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),  # The server prints its log as it ends.
        HollowServer(model, Path(folder), "--max-total-tokens", 2**18, **pace) as server,
    ):
        server.ready()
        for title, (our_flags, their_flags) in loads(Path(folder)).items():
            mine = ours(server.url, shlex.split(our_flags))
            other = theirs(aiperf, server.url, model, shlex.split(their_flags))
            print(table(title, mine, other), file=out, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    if not shutil.which(sys.argv[1]):
        sys.exit(f"{sys.argv[1]} is not an executable; give the path of aiperf")
    main(sys.argv[1])
