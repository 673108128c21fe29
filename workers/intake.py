"""Paces a replica's commands, so that taking in a large batch does not hold up the steps of running requests. Pure."""

from collections import deque
from collections.abc import Iterator

from spillover.workers.messages import Command, Generate

_TOKENS_PER_REQUEST = 256  # Queueing a request takes about as long as checking and naming this many tokens.


class Intake:
    """Commands stay in their order, so an `Abort` or a `Flush` never overtakes a request."""

    def __init__(self, tokens_per_turn: int) -> None:
        self.backlog: deque[Command] = deque()
        self._tokens_per_turn = tokens_per_turn

    def take(self) -> Iterator[Command]:
        """One turn's share, which has at least one command if any waits."""
        budget = self._tokens_per_turn
        while self.backlog and budget > 0:
            command = self.backlog.popleft()
            if isinstance(command, Generate):
                budget -= _TOKENS_PER_REQUEST + len(command.prompt) + len(command.output) + len(command.logit_bias)
            yield command
