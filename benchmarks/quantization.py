"""`--quantization int8` and `int4` beside llama.cpp's Q8_0 and Q4_0, and what loading costs in memory.

    python -m benchmarks.quantization speed LLAMA_BIN Q8_0.gguf Q4_0.gguf [--model M] [--rounds 3]
    python -m benchmarks.quantization divergence LLAMA_BIN Q8_0.gguf Q4_0.gguf QUESTIONS.jsonl [--model M]
    python -m benchmarks.quantization memory [--model M] [OPTIONS OF SERVE...]

speed        `single` and `fresh` of benchmarks.peer, by turns. LLAMA_BIN is the folder of llama.cpp's programs.
divergence   the mean KL divergence from the unquantised model in float32, over the second half of each 512 tokens of
             MT-bench's questions. The peer's log-probabilities are llama-perplexity's. Ours are transformers' with our
             rounded weights, which the tests hold the engine to.
memory       a replica's peak resident memory once it has answered, less that of a replica with almost no weights
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM

from benchmarks import peer, start
from spillover.options.flags import serve_options
from spillover.workers.quantization.on_load import OnLoadScheme
from spillover.workers.quantization.rounding import quantize
from spillover.workers.setup import Setup

MIB = 2**20
CHUNK_TOKENS = 512
THREADS = str(psutil.cpu_count(logical=False))
SERVE = [sys.executable, "-m", "spillover", "serve"]
EMPTY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}


def report_speed(args: argparse.Namespace) -> None:
    def one_round() -> Iterator[tuple[str, dict[str, float]]]:
        workloads = [peer.single, peer.fresh]
        for method, name, gguf in (("int8", "Q8_0", args.q8), ("int4", "Q4_0", args.q4)):
            server = [f"{args.llama_bin}/llama-server", "-m", gguf, "-t", THREADS, *peer.PEER_OPTIONS]
            options = ["--quantization", method]
            yield method, peer.measure_spillover(args.model, options, workloads)
            yield name, peer.measure(server, args.model, workloads)
            plain = [*options, "--speculative-algorithm", "none"]
            yield f"{method}, no speculation", peer.measure_spillover(args.model, plain, [peer.single])
            unstored = [*SERVE, args.model, "--max-total-tokens", peer.POOL_TOKENS, "--hicache-storage-backend", "none"]
            yield f"{method}, no store", peer.measure([*unstored, *options], args.model, [peer.fresh])

    peer.report_rounds(one_round, args.rounds)


def peer_logprobs(args: argparse.Namespace, gguf: str, text: str) -> tuple[torch.Tensor, np.ndarray]:
    """The chunks' tokens, and a record [chunk, position] of a step, a floor, and each token's steps above the floor."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        argv = [f"{args.llama_bin}/llama-perplexity", "-m", gguf, "-t", THREADS, "-c", str(CHUNK_TOKENS), "--offline"]
        subprocess.run(
            [*argv, "-f", f"{folder}/text", "--save-all-logits", f"{folder}/out"], check=True, capture_output=True
        )
        with open(f"{folder}/out", "rb") as file:
            _, vocab_size, num_chunks = np.fromfile(file, np.int32, 3, offset=8)
            tokens = np.fromfile(file, np.int32, num_chunks * CHUNK_TOKENS).reshape(num_chunks, -1)
            record = [("step", "f4", 1), ("floor", "f4", 1), ("steps", "u2", vocab_size + vocab_size % 2)]
            return torch.from_numpy(tokens).long(), np.fromfile(file, record).reshape(num_chunks, -1)


def logprobs_of(model: torch.nn.Module, chunk: torch.Tensor) -> torch.Tensor:
    return model(chunk.unsqueeze(0), logits_to_keep=CHUNK_TOKENS // 2).logits[0, :-1].log_softmax(-1)


def rounded_model(name: str, method: str | None) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    for layer, module in model.named_modules():  # A tied embedding shares the head's weight.
        if method and isinstance(module, torch.nn.Linear) and (target := OnLoadScheme(method).format_of(layer)):
            module.weight.data.copy_(quantize(module.weight.data, target, torch.device("cpu")).dequantize())
    return model


@torch.no_grad()
def report_divergence(args: argparse.Namespace) -> None:
    questions = [json.loads(line) for line in Path(args.questions).read_text().splitlines()]
    text = "\n\n".join(turn for question in questions for turn in question["turns"])
    (chunks, q8), (_, q4) = (peer_logprobs(args, gguf, text) for gguf in (args.q8, args.q4))
    model = rounded_model(args.model, None)
    expected = [logprobs_of(model, chunk) for chunk in chunks]

    def report(name: str, by_chunk: Iterator[torch.Tensor]) -> None:
        sums = [(p.exp() * (p - q[:, : p.shape[1]])).sum(1) for p, q in zip(expected, by_chunk, strict=True)]
        values = torch.cat(sums)
        print(f"{name}: {values.mean():.5f} ± {values.std() / len(values) ** 0.5:.5f} over {len(values)} positions")

    for name, records in (("Q8_0", q8), ("Q4_0", q4)):
        report(name, (torch.from_numpy(each["floor"] + each["step"] * each["steps"]) for each in records))
    for method in ("int8", "int4", "fp8"):
        model = rounded_model(args.model, method)
        report(method, (logprobs_of(model, chunk) for chunk in chunks))


def peak_bytes(options: list[str]) -> int:
    with start.serving([*SERVE, *options]) as (_, processes, _):
        ranks = [each for each in processes[1:] if "sidecar" not in " ".join(each.cmdline())]
        peaks = (re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{each.pid}/status").read_text()) for each in ranks)
        return sum(1024 * int(peak[1]) for peak in peaks if peak)


def report_memory(args: argparse.Namespace, options: list[str]) -> None:
    """The pool and its pages are tiny, so that neither they nor their start-up check count as the weights' cost."""
    options = [args.model, "--port", "0", "--max-total-tokens", "32", "--page-size", "4", *options]
    options += ["--disable-radix-cache"]
    empty = [*options, "--load-format", "dummy"]
    empty += ["--json-model-override-args", json.dumps(EMPTY | {"num_key_value_heads": 1})]
    for each in (options, empty):  # A first start fills the caches on disk, and imports transformers to do so.
        peak_bytes(each)
    setup = Setup.resolve(serve_options(["serve", *options]).replica_config(), 0)
    beyond_bytes = peak_bytes(options) - peak_bytes(empty) - setup.device_page_bytes * 8
    print(
        f"packed weights {setup.weight_bytes / MIB:.0f} MiB; peak beyond an empty replica {beyond_bytes / MIB:.0f} MiB"
    )
    print(f"ratio {beyond_bytes / setup.weight_bytes:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    speed, divergence, memory = (
        commands.add_parser(name, allow_abbrev=False) for name in ("speed", "divergence", "memory")
    )
    for command in (speed, divergence):
        for operand in ("llama_bin", "q8", "q4"):
            command.add_argument(operand)
    for command in (speed, divergence, memory):
        command.add_argument("--model", default=peer.MODEL)
    speed.add_argument("--rounds", type=int, default=3)
    divergence.add_argument("questions", help="MT-bench's question.jsonl")
    args, options = parser.parse_known_args()
    if args.command == "memory":
        report_memory(args, options)
    else:
        {"speed": report_speed, "divergence": report_divergence}[args.command](parser.parse_args())


if __name__ == "__main__":
    main()
