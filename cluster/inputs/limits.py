"""How much one call may ask for, over all of its prompts and samples.

They aim at 2 CPU seconds for checking a call, and at 400 MiB for the whole call.
`benchmarks/responsiveness.py` tries each.
"""

from collections import Counter

from spillover.errors import RequestError

MAX_PROMPTS = 2048  # each counted n times
MAX_N = 128

# Each sample takes a copy of its own to a replica.
MAX_PROMPT_TOKENS = 1 << 21
MAX_CONSTRAINT_CHARACTERS = 1 << 23
MAX_BIASES = 1 << 19

MAX_CHECKED_CHARACTERS = 1 << 21  # of constraints; prompts that have the same one share its check

# On a slow core, tokenizing takes 0.7 microseconds for each byte of prose, and 3 for a byte that is a token of its own.
MAX_TEXT_BYTES = 3 << 19  # 1.5 MiB
MAX_PROMPT_BYTES = 1 << 20
MAX_TEXT_TOKENS = 1 << 19
MAX_DECODED_TOKENS = 1 << 19
MAX_DECODED_CHARACTERS = 1 << 24

MAX_REPLY_ENTRIES = 1 << 20  # that are held at once; a token is one, and so is each log-probability
MAX_OUTPUT_TOKENS = 1 << 22  # which even a stream keeps, to go on from if its replica dies
MAX_EMBEDDING_NUMBERS = 1 << 23


class Totals:
    """What one call has asked for so far."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()

    def add(self, what: str, amount: int, most: int) -> None:
        self._totals[what] += amount
        if self._totals[what] > most:
            raise too_many(what, most)


def too_many(what: str, most: int) -> RequestError:
    return RequestError(f"the request has too many {what}; the limit is {most} over all of its prompts and samples")
