"""What each sampling feature costs: the time between tokens for a batch that uses it, and for a free request beside it.

    python benchmarks/sampling.py [--model M] [--batch 8] [--tokens 64] [--rounds 3]

Every request runs to its limit, so all cases do the same work in the model. Grammars are compiled before the timing.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from spillover import Engine, SamplingParams

RECORDS = {
    "type": "array",
    "minItems": 1000,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}
CASES = {
    "plain": {},
    "penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "logit_bias": {"logit_bias": dict.fromkeys(range(100, 200), -1.0)},
    "json_schema": {"json_schema": RECORDS},
}


def token_time_ms(engine: Engine, params: SamplingParams) -> float:
    times = [time.perf_counter() for _ in engine.stream("Some people and their ages:", params, no_store=True)]
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    free = SamplingParams(max_tokens=args.tokens, temperature=0, ignore_eos=True)
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in CASES}
    with Engine(args.model, disable_radix_cache=True) as engine, ThreadPoolExecutor(args.batch + 1) as threads:
        for _ in range(1 + args.rounds):
            for name, fields in CASES.items():
                batch = [free, *[replace(free, **fields)] * args.batch]
                beside, *own = threads.map(token_time_ms, [engine] * len(batch), batch)
                rounds[name].append((median(own), beside))

    print(f"{'ms a token':<12} {'its requests':>14} {'a free one':>12}")
    for name, (_warm_up, *timed) in rounds.items():
        own, beside = (median(column) for column in zip(*timed, strict=True))
        print(f"{name:<12} {own:>14.2f} {beside:>12.2f}")


if __name__ == "__main__":
    main()
