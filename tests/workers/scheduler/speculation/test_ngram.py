import random

import pytest

from spillover.clock import Clock
from spillover.workers.messages import Generate, Sampling
from spillover.workers.phases import Stopwatch
from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.speculation import ngram
from spillover.workers.scheduler.speculation.costs import Choice
from spillover.workers.scheduler.speculation.ngram import NgramDrafter

pytestmark = pytest.mark.quick


def request_of(tokens, request_id="r"):
    command = Generate(request_id=request_id, prompt=tokens, sampling=Sampling(max_tokens=99, seed=0))
    return Request(command, frozenset(), 0.0, Stopwatch(Clock()))


def draft(drafter, request, size, cost=0.0):
    chances = drafter.chances(request, size, cost, 1)
    return drafter.draft(0, Choice({request: len(chances)}, cost, size))[request] if chances else []


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], [3, 4, 5]),  # The longest match wins,
        ([2, 3, 4, 5, 2, 6, 7, 8, 2], [6, 7, 8]),  # and then the latest.
        ([5, 1, 2, 1], [2, 1, 2]),  # A loop goes round.
        ([7, 7], [7, 7, 7]),
        ([0xD800, 2**31 - 1, 5, 0xD800], [2**31 - 1, 5, 0xD800]),  # No character has these numbers.
    ],
)
def test_the_draft_is_what_followed_the_best_match(tokens, expected):
    assert draft(NgramDrafter(), request_of(tokens), 3) == expected


@pytest.mark.parametrize("window", [7, 1000])
def test_as_tokens_come_it_finds_a_match_as_long_as_a_plain_search_does(monkeypatch, window):
    monkeypatch.setattr(ngram, "_WINDOW_TOKENS", window)
    rng, drafter, request = random.Random(0), NgramDrafter(), request_of([0])
    tokens = request.tokens
    for _ in range(200):
        tokens += rng.choices(range(3), k=rng.choice([1, 1, 4]))
        first = max(0, len(tokens) - window)
        matches = [
            (length, tokens[end])
            for end in range(first + 1, len(tokens))
            for length in range(1, min(16, end - first) + 1)
            if tokens[end - length : end] == tokens[-length:]
        ]
        guess = draft(drafter, request, 1)
        if matches and window > len(tokens):
            assert (max(matches)[0], *guess) in matches
        else:
            assert guess or not matches


def test_guesses_are_scored_without_being_drafted_and_later_requests_start_from_the_result():
    rng, drafter, request = random.Random(0), NgramDrafter(), request_of(list(range(500)))
    assert draft(drafter, request_of([1, 2, 1], "before"), 1, cost=0.1) == [2]
    for token in rng.sample(range(500), 100):  # Each token has occurred, and what followed it does not come again.
        request.tokens.append(token)
        drafter.chances(request, 1, 1.0, 1)
    assert draft(drafter, request_of([1, 2, 1], "after"), 1, cost=0.1) == []


def test_a_long_copy_is_drafted_in_full():
    drafter, request = NgramDrafter(), request_of([*range(100), *range(20)])
    assert draft(drafter, request, 15, cost=0.2) == list(range(20, 35))
