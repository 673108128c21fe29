"""Paces a replica's commands, so that taking in a large batch does not hold up the steps of running requests. Pure."""

from collections import deque
from collections.abc import Iterator

from spillover.workers.messages import Command, Generate

_REQUEST_OVERHEAD_TOKENS = 256  # Queueing a request takes about as long as validating and hashing this many tokens.


class Intake:
    """Commands stay in their order, so an `Abort` or a `Flush` never overtakes a request."""

    def __init__(self, tokens_per_turn: int) -> None:
        self._backlog: deque[Command] = deque()
        self._tokens_per_turn = tokens_per_turn

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    def add(self, command: Command) -> None:
        self._backlog.append(command)

    def request_ids(self) -> list[str]:
        return [command.request_id for command in self._backlog if isinstance(command, Generate)]

    def take(self) -> Iterator[Command]:
        """The commands for one turn: at least one, if any is waiting."""
        budget = self._tokens_per_turn
        while self._backlog and budget > 0:
            command = self._backlog.popleft()
            if isinstance(command, Generate):
                budget -= _REQUEST_OVERHEAD_TOKENS + len(command.prompt) + len(command.output) + len(command.logit_bias)
            yield command
