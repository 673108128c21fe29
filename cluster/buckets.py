"""The default buckets of the histograms, and SGLang's rules for giving other buckets in an option.

default                  the histogram's default buckets
tse MIDDLE BASE COUNT    MIDDLE, and COUNT more bounds at MIDDLE ± BASE, MIDDLE ± BASE², and so on
custom V...              these bounds; the word may be left out, or spelt `customer` as in older SGLang
"""

import math

from msgspec import Struct

Bounds = tuple[float, ...]  # in ascending order

MAX_BUCKETS = 256  # Each bucket adds a series for every replica.
WAIT_BOUNDS_S: Bounds = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
TOKEN_GAP_BOUNDS_S: Bounds = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
LENGTH_BOUNDS: Bounds = tuple(2**power for power in range(4, 21))

_RULES = "should be `default`, `tse MIDDLE BASE COUNT` or `custom` and numbers, with spaces between"


class Buckets(Struct, frozen=True, kw_only=True):
    """None keeps a histogram's default buckets."""

    prompt_tokens: Bounds | None = None
    generation_tokens: Bounds | None = None
    time_to_first_token_s: Bounds | None = None
    inter_token_latency_s: Bounds | None = None
    e2e_request_latency_s: Bounds | None = None


def parse_bounds(rule: object) -> Bounds | None:
    """Takes a rule as one string, or as a list of words and numbers. A ValueError says what the rule should be."""
    words = [word for item in (rule if isinstance(rule, list | tuple) else [rule]) for word in str(item).split()]
    match words:
        case ["default"]:
            return None
        case ["tse", middle, base, count]:
            bounds = _two_sided(_number(middle), _number(base), _number(count))
        case ["tse", *_]:
            raise ValueError("should have three numbers after tse: MIDDLE BASE COUNT")
        case ["custom" | "customer", *values] | [*values]:
            bounds = set(map(_number, values))
    if not 1 <= len(bounds) <= MAX_BUCKETS:
        raise ValueError(f"should give from 1 to {MAX_BUCKETS} buckets")
    return tuple(sorted(bounds))


def _number(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        raise ValueError(_RULES) from None
    if not 0 <= value < math.inf:
        raise ValueError("should have only finite numbers from 0 up (the bucket +Inf is always there)")
    return abs(value)  # -0 would get a different label from 0.


def _two_sided(middle: float, base: float, count: float) -> set[float]:
    """An odd count is rounded up, and a bound below 0 is 0."""
    if base <= 1:
        raise ValueError("should have a BASE above 1 in tse MIDDLE BASE COUNT")
    if not (count.is_integer() and 1 <= count < MAX_BUCKETS - 1):
        raise ValueError(f"should have a whole COUNT from 1 to {MAX_BUCKETS - 2} in tse MIDDLE BASE COUNT")
    bounds, distance = {middle}, 1.0
    for _ in range(math.ceil(count / 2)):
        distance *= base
        bounds |= {middle + distance, max(0.0, middle - distance)}
    if math.inf in bounds:
        raise ValueError("should have a smaller BASE or COUNT in tse MIDDLE BASE COUNT, whose bounds overflow")
    return bounds
