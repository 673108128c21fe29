"""What each tier adds, and what routing by the cache adds, on one load of `spillover bench serving`.

    python -m benchmarks.ablation CHART.png

20 chats of 4 turns, 4 at a time, under a system prompt of 256 tokens. A turn asks 128 tokens and is answered in 16. The
chats come to about 13,000 tokens, for a device pool of 4,096 and a host pool of 8,192. Each setting gets a new server.
The two with two replicas have no store, which would hide a poor choice of replica.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peer import MODEL, POOL_TOKENS, serving

SPILLOVER = [sys.executable, "-m", "spillover"]
NO_STORE = "--hicache-storage-backend none"
SETTINGS = {
    "no cache": "--disable-radix-cache",
    "device": f"{NO_STORE} --hicache-ratio 0",
    "+ host": NO_STORE,
    "+ store": "",
    "2 replicas, round robin": f"{NO_STORE} --dp-size 2 --router-policy round_robin",
    "2 replicas, cache-aware": f"{NO_STORE} --dp-size 2 --router-policy cache_aware",
}
LOAD = (
    "--dataset-name multi-turn --num-conversations 20 --num-turns 4 --max-concurrency 4 "
    "--system-prompt-len 256 --question-len 128 --output-len 16"
)


def main(chart: str) -> None:
    bench = [*SPILLOVER, "bench", "serving"]
    with tempfile.TemporaryDirectory() as folder:
        runs = str(Path(folder, "runs.jsonl"))
        for label, flags in SETTINGS.items():
            argv = [*SPILLOVER, "serve", MODEL, "--max-total-tokens", POOL_TOKENS, *flags.split()]
            if not flags:
                argv += ["--hicache-storage-backend-extra-config", json.dumps({"path": str(Path(folder, "store"))})]
            with serving(argv, MODEL) as client:
                where = ["--base-url", str(client.http.base_url), "--label", label, "--output-file", runs]
                subprocess.run([*bench, *LOAD.split(), *where], check=True)
        subprocess.run([*bench, "--compare", runs, "--chart", chart], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
