"""The ways of sampling that the benchmarks time. Each takes another path through the sampler."""

from typing import NamedTuple


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


SAMPLINGS = {
    "greedy": Filters(temperature=0.0),
    "unfiltered": Filters(),
    "top-p": Filters(top_p=0.9),
    "top-k": Filters(top_k=20, top_p=0.8),
}
