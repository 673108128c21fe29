"""What speculation gains and costs: an engine with it beside one without, taking turns on the same requests.

    python -m benchmarks.speculation chat QUESTIONS.jsonl [--model M] [--draft-model M] [--every 5] [--max-tokens 128]
    python -m benchmarks.speculation useless [--model M] [--rounds 30]

`chat` asks the first turn of MT-bench's questions (lm-sys/FastChat, fastchat/llm_judge/data/mt_bench/question.jsonl),
greedily and one at a time. Its times include the prompt. `useless` has the cases in which a draft cannot help: n-gram
lookup in text that is sampled so hot that it never repeats, and a draft model that is the model itself.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.peer import MODEL, tokens
from spillover import Completion, Engine, SamplingParams

OPTIONS = {"disable_radix_cache": True, "max_total_tokens": 4096}


def by_turns(engines: Sequence[Engine], turn: int, ask: Callable[[Engine], list[Completion]]) -> list[float]:
    """Each engine's seconds. They go first in turn, and must give the same tokens."""
    seconds, answers = {}, []
    for engine in engines[:: -1 if turn % 2 else 1]:
        started_at = time.perf_counter()
        answers.append([completion.token_ids for completion in ask(engine)])
        seconds[engine] = time.perf_counter() - started_at
    assert answers[0] == answers[1], "speculation changed an answer"
    return [seconds[engine] for engine in engines]


def drafts(engine: Engine) -> str:
    status = engine.status()
    return f"{status.num_accepted_tokens} of {status.num_drafted_tokens} drafted tokens accepted"


def chat(args: argparse.Namespace, plain: Engine) -> None:
    questions = [json.loads(line)["turns"][0] for line in args.questions.read_text().splitlines()][:: args.every]
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0)
    with Engine(args.model, speculative_draft_model_path=args.draft_model, **OPTIONS) as engine:
        times = [
            by_turns([plain, engine], turn, lambda each, q=q: [each.chat([{"role": "user", "content": q}], params)])
            for turn, q in enumerate(questions)
        ]
        without_s, with_s = map(sum, zip(*times, strict=True))
        print(f"{len(questions)} questions, the same text: {without_s:.1f} s without, and {with_s:.1f} s with")
        print(f"{without_s / with_s:.2f} times as fast; {drafts(engine)}")


def useless(args: argparse.Namespace, plain: Engine) -> None:
    def ask(engine: Engine, turn: int, batch: int) -> list[Completion]:
        hot = [
            SamplingParams(max_tokens=64, temperature=3, seed=turn * batch + i, ignore_eos=True) for i in range(batch)
        ]
        return engine.generate_batch([tokens(f"{turn}/{i}", 16) for i in range(batch)], hot)

    for name, draft_model in ("n-gram lookup", None), ("the model as its own draft model", args.model):
        with Engine(args.model, speculative_draft_model_path=draft_model, **OPTIONS) as engine:
            for batch in 1, 8:
                times = [
                    by_turns([plain, engine], turn, lambda each, turn=turn, batch=batch: ask(each, turn, batch))
                    for turn in range(args.rounds)
                ]
                without_s, with_s = map(sum, zip(*times, strict=True))
                speeds = f"{without_s / with_s:.3f} of the speed in all, and {median(a / b for a, b in times):.3f}"
                print(f"{name}, batch {batch}: {speeds} in the median round; so far {drafts(engine)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    chat_parser, useless_parser = commands.add_parser("chat"), commands.add_parser("useless")
    for each, run in (chat_parser, chat), (useless_parser, useless):
        each.add_argument("--model", default=MODEL)
        each.set_defaults(run=run)
    chat_parser.add_argument("questions", type=Path)
    chat_parser.add_argument("--draft-model", help="without one, drafts are by n-gram lookup")
    chat_parser.add_argument("--every", type=int, default=5, help="ask one question in this many")
    chat_parser.add_argument("--max-tokens", type=int, default=128)
    useless_parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    with Engine(args.model, speculative_algorithm="none", **OPTIONS) as plain:
        args.run(args, plain)


if __name__ == "__main__":
    main()
