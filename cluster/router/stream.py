"""One request's answer. The router fills it, from whichever replica has the request."""

import time
from collections.abc import Callable

from spillover.cluster.inputs.generation import Delta, Generation
from spillover.errors import SpilloverError
from spillover.workers.phases import Phases


class Stream:
    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.replica_id: int | None = None  # that gave the first token
        self.is_repeat = False  # a further sample of a prompt that another stream is charged for
        self.is_cut_short = False  # aborted by name, so its client still gets a reply, with its usage
        self.admitted_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.phases: Phases | None = None  # in the replica that gave the first token
        self.num_migrations = 0
        self.reader: Callable[[Delta | SpilloverError], None] | None = None

    def put(self, news: Delta | SpilloverError) -> None:
        """The reader gets each delta up to a finish reason or an error, and nothing after that."""
        if reader := self.reader:
            if isinstance(news, SpilloverError) or news.finish_reason:
                self.reader = None  # It refers to this stream, and a cycle would hold the call's memory for long.
            reader(news)
