"""Drafts by n-gram lookup: finds where a request's last tokens occurred before, and proposes what followed them.

It reads only the request's own tokens, so no request can probe another's text through its drafts. A guess is free until
the model verifies it, so every guess is scored against the token that came, whether or not it was drafted.
"""

from bisect import bisect_right

from spillover.workers.scheduler.request import Request
from spillover.workers.scheduler.speculation.acceptance import Acceptance, ReplicaAcceptance
from spillover.workers.scheduler.speculation.costs import Choice

# Acceptance is measured apart for matches of each of these lengths and up. The rates are where measuring starts.
_PRIOR_BY_LENGTH = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.65, 8: 0.85, 16: 0.93}
_LENGTHS = list(_PRIOR_BY_LENGTH)
_WINDOW_TOKENS = 1 << 17  # bounds the time of a search


class NgramDrafter:
    def __init__(self) -> None:
        self._lookups: dict[str, _Lookup] = {}  # by request id
        self._acceptance = ReplicaAcceptance(list(_PRIOR_BY_LENGTH.values()))

    def chances(self, request: Request, max_size: int, cost: float, num_requests: int) -> list[float]:
        command = request.command
        if (lookup := self._lookups.get(command.request_id)) is None:
            lookup = self._lookups[command.request_id] = _Lookup(request.tokens, self._acceptance.for_request(command))
        lookup.catch_up()
        return lookup.chances(max_size, least=cost)

    def draft(self, step_id: int, choice: Choice) -> dict[Request, list[int]]:
        return {each: self._lookups[each.command.request_id].draft(size) for each, size in choice.sizes.items()}

    def learn(self, request: Request, num_accepted: int) -> None:
        """`catch_up` learns the same from the request's tokens."""

    def forget(self, request_id: str) -> None:
        self._lookups.pop(request_id, None)


class _Lookup:
    """Keeps the longest earlier occurrence of the end of `tokens`, and of those the latest.

    It searches a string with one character for each token, which needs no index and takes about 1 ns a token.
    """

    def __init__(self, tokens: list[int], rates: list[Acceptance]) -> None:
        self._tokens = tokens  # the request's own list
        self._rates = rates
        self._first = max(0, len(tokens) - _WINDOW_TOKENS)  # the token at which `_text` begins
        self._text = ""
        self._length = 0  # of the match; 0 if there is none
        self._next = 0  # the index of the token that followed the match

    def catch_up(self) -> None:
        if not (new := self._tokens[self._first + len(self._text) :]):
            return
        for token in new:
            if not self._length:
                break
            self._acceptance(self._length).record(is_hit := token == self._tokens[self._next])
            self._length = self._length + 1 if is_hit else 0
            self._next += 1
        self._text += "".join(
            [chr(token & 0xFFFFF) for token in new]
        )  # `chr` has a limit; a clash only spoils a draft.
        if (excess := len(self._text) - _WINDOW_TOKENS) > 0:
            self._text, self._first = self._text[excess:], self._first + excess
        if not self._length:
            self._search()

    def chances(self, max_size: int, least: float) -> list[float]:
        chances: list[float] = []
        chance = 1.0
        while self._length and len(chances) < max_size:
            chance *= self._acceptance(self._length + len(chances)).rate  # Each accepted token lengthens the match.
            if chance <= least:
                break
            chances.append(chance)
        return chances

    def draft(self, size: int) -> list[int]:
        """A draft that runs into the end of the tokens goes round again, as the text is then in a loop."""
        following = self._tokens[self._next : self._next + size]
        return (following * size)[:size]

    def _search(self) -> None:
        """Goes backwards once. Each time that it finds a match, it looks on for one that is a token longer."""
        text, end = self._text, len(self._text) - 1
        while self._length < _LENGTHS[-1] and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            end = start + self._length
            self._next = self._first + end

    def _acceptance(self, length: int) -> Acceptance:
        return self._rates[bisect_right(_LENGTHS, length) - 1]
