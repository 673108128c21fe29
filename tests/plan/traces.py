"""Small traces for the planner's tests."""

import json
import random
from itertools import count

from spillover.plan.trace import Trace, TraceRequest


def line(timestamp, input_length, hash_ids, output_length=1, **more):
    fields = {"timestamp": timestamp, "input_length": input_length, "output_length": output_length}
    return json.dumps(fields | {"hash_ids": hash_ids} | more) + "\n"


def trace_of(*prompts, block_size=16, output_length=1, gap_s=10.0):
    """Each prompt is a string with a letter for each whole block, and one more token follows them."""
    numbers = {}
    requests = [
        TraceRequest(
            index * gap_s,
            len(prompt) * block_size + 1,
            output_length,
            [numbers.setdefault(prompt[: end + 1], len(numbers)) for end in range(len(prompt))],
        )
        for index, prompt in enumerate(prompts)
    ]
    return Trace(requests, block_size, len(numbers))


def conversations(num_requests=300, block_size=64, per_s=2.0, seed=0):
    """Under one system prompt. Half of the requests go on with one of the last 30."""
    rng, numbers, requests, now = random.Random(seed), count(1), [], 0.0
    for _ in range(num_requests):
        history = rng.choice(requests[-30:]).blocks[:-1] if requests and rng.random() < 0.5 else [0]
        blocks = history + [next(numbers) for _ in range(rng.randint(2, 8))]
        length = len(blocks) * block_size - rng.randrange(1, block_size)
        requests.append(TraceRequest(now, length, rng.randint(1, block_size), blocks))
        now += rng.expovariate(per_s)
    return Trace(requests, block_size, next(numbers))


def save(trace, path):
    lines = (
        line(each.arrival_s * 1000, each.input_length, each.blocks, each.output_length, block_size=trace.block_size)
        for each in trace.requests
    )
    path.write_text("".join(lines))
    return str(path)
