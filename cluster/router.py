"""Requests in flight: admits each one, sends it to a replica, and hands its tokens to whichever API is waiting.

Outputs become text as they arrive, not as the client reads, so a stop string stops the replica at once. Every stream
ends exactly once, in `_end`, which returns its load and counts it.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

from spillover.cluster.config import ServerConfig
from spillover.cluster.generation import Delta, Generation
from spillover.cluster.launch.interface import Launcher
from spillover.cluster.link import Link
from spillover.cluster.metrics import Metrics, RequestMetrics
from spillover.cluster.routing import make_policy
from spillover.errors import ConfigError, ReplicaError, RequestError, SpilloverError
from spillover.workers.messages import Abort, Output, ReplicaInfo

DEFAULT_MAX_QUEUED_REQUESTS = 1024
MAX_UNREAD_TOKENS = 8192  # beyond what the sockets hold; a client this far behind has stopped reading

# When another rank exits, rank 0 usually knows why. While loading, it may take a while to notice.
_LAST_WORDS_S = {"starting": 8.0, "ready": 1.0, "dead": 0.0}


class OverloadedError(SpilloverError):
    """Every replica's queue is full. The same request may be accepted shortly."""


class Stream:
    """One request's answer, for one reader."""

    def __init__(self, generation: Generation, link: Link, metrics: RequestMetrics) -> None:
        self.generation = generation
        self.link = link
        self.metrics = metrics
        self.sent_at = time.monotonic()
        self.last_token_at: float | None = None
        self.unread: list[Delta] = []
        self._error: SpilloverError | None = None
        self._changed = asyncio.Event()

    async def begun(self) -> None:
        """Waits for the first token, so that an API can still answer a failure before it with an error status."""
        await self._changed.wait()
        if self._error and not self.unread:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived since last time, up to a delta with a finish reason, or raises."""
        while True:
            await self._changed.wait()
            if self.unread:
                deltas, self.unread = self.unread, []
                if self._error is None:
                    self._changed.clear()
                yield deltas
                if deltas[-1].finish_reason:
                    return
            elif self._error:
                raise self._error

    def put(self, delta: Delta) -> None:
        self.unread.append(delta)
        self._changed.set()

    def fail(self, error: SpilloverError) -> None:
        self._error = error
        self._changed.set()


class Router:
    def __init__(self, config: ServerConfig, launcher: Launcher, say: Callable[[str], None]) -> None:
        self._launcher = launcher
        self._say = say
        self._policy = make_policy(config.router_policy)
        self._max_queued = config.max_queued_requests or DEFAULT_MAX_QUEUED_REQUESTS
        self._streams: dict[str, Stream] = {}
        self._closing = False
        self.links = [Link(replica_id, address, self) for replica_id, address in enumerate(launcher.addresses)]
        self.metrics = Metrics(config.metrics_prefix, config.served_model_name, self.links)
        self._watchers = [asyncio.create_task(self._watch(link)) for link in self.links]

    async def started(self) -> ReplicaInfo:
        """Waits for every replica, or the first to fail. Returns the limits that any of them can meet."""

        async def start_of(link: Link) -> ReplicaInfo:
            await link.settled.wait()
            if link.info is None:
                raise (ConfigError if link.is_misconfigured else ReplicaError)(link.cause_of_death)
            return link.info

        return min(await asyncio.gather(*map(start_of, self.links)), key=lambda info: info.context_length)

    async def lost(self) -> ReplicaError:
        """Waits until no replica is left, and says why."""
        for link in self.links:
            await link.dead.wait()
        return ReplicaError("; ".join(str(link.death()) for link in self.links))

    def ready_links(self) -> list[Link]:
        return [link for link in self.links if link.state == "ready"]

    async def refresh(self, timeout_s: float) -> list[bool]:
        """Updates each link's status. Says which replicas answered."""
        return await asyncio.gather(*(link.refresh(timeout_s) for link in self.links))

    def submit(self, generations: Sequence[Generation]) -> list[Stream]:
        """The caller must read each stream to its end, or cancel it.

        A batch is admitted whole, even past the queue's limit: otherwise one larger than the limit never could be.
        """
        ready = self.ready_links()
        if not ready:
            raise ReplicaError("no replica is ready")
        loads = {link.id: link.load for link in ready if link.load.queued_requests < self._max_queued}
        if not loads:
            raise OverloadedError(
                f"the server is busy: every replica has {self._max_queued} requests queued (--max-queued-requests)"
            )
        return [self._send(generation, self.links[self._policy.choose(loads)]) for generation in generations]

    def _send(self, generation: Generation, link: Link) -> Stream:
        link.send(generation.command)
        link.load.sent(generation.prompt_tokens)
        stream = self._streams[generation.command.request_id] = Stream(generation, link, self.metrics.requests[link.id])
        return stream

    def cancel(self, stream: Stream, reason: str) -> None:
        """Does nothing to a stream that has ended."""
        request_id = stream.generation.command.request_id
        if request_id in self._streams:
            stream.link.send(Abort(request_id))
            self._end(stream, RequestError(reason))

    def close(self) -> None:
        """Fails what is in flight. The replicas are the launcher's to stop."""
        self._closing = True
        for watcher in self._watchers:
            watcher.cancel()
        for link in self.links:
            link.close("the server is shutting down")

    def on_progress(self, link: Link, text: str) -> None:
        self._say(f"replica {link.id}: {text}")

    def on_outputs(self, link: Link, outputs: list[Output]) -> None:
        now = time.monotonic()
        self.metrics.requests[link.id].stepped(sum(output.embedding is None for output in outputs), now)
        for output in outputs:
            if stream := self._streams.get(output.request_id):
                self._deliver(stream, output, now)

    def on_death(self, link: Link) -> None:
        for stream in [stream for stream in self._streams.values() if stream.link is link]:
            self._end(stream, link.death())
        if not self._closing and link.info is not None and self.ready_links():
            self._say(f"warning: {link.death()}; {len(self.ready_links())} of {len(self.links)} still serving")

    def _deliver(self, stream: Stream, output: Output, now: float) -> None:
        try:
            delta = stream.generation.take(output)
        except RequestError as refusal:
            return self._end(stream, refusal)
        if delta.token is None:
            return self._end(stream, ReplicaError(f"replica {stream.link.id} aborted the request"))

        if stream.last_token_at is None:
            stream.link.load.dequeued(stream.generation.prompt_tokens)
            stream.metrics.first_token(now - stream.sent_at, output.queue_time_s or 0.0)
        else:
            stream.metrics.next_token(now - stream.last_token_at)
        stream.last_token_at = now
        stream.put(delta)

        if delta.finish_reason:
            if not output.finish_reason:
                stream.link.send(Abort(output.request_id))
            self._end(stream)
        elif len(stream.unread) > MAX_UNREAD_TOKENS:
            self.cancel(stream, f"the client fell more than {MAX_UNREAD_TOKENS} tokens behind")
        return None

    def _end(self, stream: Stream, error: SpilloverError | None = None) -> None:
        del self._streams[stream.generation.command.request_id]
        if stream.last_token_at is None:
            stream.link.load.dequeued(stream.generation.prompt_tokens)
        stream.link.load.finished()
        if error is None:
            stream.metrics.finished(stream.generation, time.monotonic() - stream.sent_at)
        else:
            stream.metrics.aborted()
            stream.fail(error)

    async def _watch(self, link: Link) -> None:
        """Notices a rank that dies without a word, and has the rest of a dead replica stopped."""
        exited = asyncio.create_task(self._launcher.exited(link.id))
        dead = asyncio.create_task(link.dead.wait())
        try:
            await asyncio.wait([exited, dead], return_when=asyncio.FIRST_COMPLETED)
            if exited.done():
                rank, how = exited.result()
                await asyncio.wait([dead], timeout=_LAST_WORDS_S[link.state] if rank else 0.1)
                link.close(f"rank {rank} {how}")
        finally:
            exited.cancel()
            dead.cancel()
        await self._launcher.stop(link.id)
