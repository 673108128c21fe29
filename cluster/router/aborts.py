"""Finding running requests by the names that their clients know them by, in order to abort them, over any protocol.

A name never leaves the router: replicas know requests by random ids. So any number of requests may share a name,
and a name means something only within its tenant.
"""

from collections.abc import Callable, Iterable

from spillover.cluster.router.router import Router
from spillover.cluster.router.stream import Stream
from spillover.workers.messages import Output

EVERY = None  # the name that all of a tenant's requests have


class Tickets:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._streams: dict[tuple[str, str | None], set[Stream]] = {}

    def issue(self, named: Iterable[tuple[Stream, Iterable[str | None]]]) -> Callable[[], None]:
        """Returns what to call, once, when the client has its answer or has gone."""
        tickets = {
            ((stream.generation.command.namespace.tenant, name), stream) for stream, names in named for name in names
        }
        for key, stream in tickets:
            self._streams.setdefault(key, set()).add(stream)

        def withdraw() -> None:
            for key, stream in tickets:
                self._streams[key].remove(stream)
                if not self._streams[key]:
                    del self._streams[key]

        return withdraw

    def abort(self, tenant: str, name: str | None) -> int:
        """Returns how many were running. Each reader gets the text so far, with the finish reason `abort`."""
        running = [stream for stream in self._streams.get((tenant, name), ()) if not stream.generation.finish_reason]
        for stream in running:
            # A reader stops at a finish reason, and so never meets the error that cancelling leaves behind it.
            stream.put(stream.generation.take(Output("", None, finish_reason="abort")))
            stream.is_cut_short = True
        self._router.cancel(running, "the request was aborted")
        return len(running)
