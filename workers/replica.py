"""A running replica: rank 0, the channels to the other ranks, and the thread that gives the pure core its turns."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from spillover.errors import ConfigError, ReplicaError
from spillover.hicache.memory.kv_memory import new_host_pool
from spillover.process.channel import Channel
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.parallel import meeting_point
from spillover.workers.distributed.rendezvous import accept_ranks
from spillover.workers.grammar.cache import Grammars
from spillover.workers.loading.checkpoint import locate_adapter
from spillover.workers.loading.weight_files import changed_while_loading
from spillover.workers.messages import Abort, Command, Event, Flush, Generate, LoadAdapter, ReplicaInfo, Reply, Stopped
from spillover.workers.plans import (
    HEARTBEAT_S,
    Allocate,
    Allocated,
    Beat,
    Failed,
    FromRank,
    Hello,
    Join,
    Loaded,
    ToRank,
)
from spillover.workers.rank.pooling import read_pooling
from spillover.workers.rank.rank import Rank, failure
from spillover.workers.scheduler.core import Core, Message
from spillover.workers.scheduler.masks import DraftMasks, Mask
from spillover.workers.setup import Setup
from spillover.workers.sizing import PoolSizes

_STORE_WAIT_S = 10.0  # If the store has not answered by then, the replica starts and keeps trying to connect.
_CLOSE_WAIT_S = 5.0
_BLAME_WAIT_S = 0.25  # A rank's death also makes the others raise, so wait this long before blaming a request.
_LOST_RANK_WAIT_S = 3.0  # A collective may break off before the channel to the dead rank closes.
_CLOSING = Flush("closing", device_only=True)

Answer = TypeVar("Answer", Loaded, Allocated)

logger = logging.getLogger("spillover")


class _FailedCall(NamedTuple):
    """A call that failed before it reached the core."""

    call_id: str
    error: str


_Incoming = Command | list[Generate] | FromRank | list[Mask | DraftMasks] | _FailedCall


class Replica:
    """The constructor returns once the replica can serve. `emit` is called on the scheduler's thread.

    The caller starts ranks 1 and above, with the same `rendezvous`.
    """

    def __init__(
        self,
        config: ReplicaConfig,
        emit: Callable[[Event], None],
        *,
        rendezvous: str = "",
        gpu: int = 0,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._emit = emit
        self._config = config
        self._silent_s: dict[int, float] = {}  # by rank, for ranks 1 and above
        self._deaths: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[_Incoming] = queue.SimpleQueue()
        self._ranks: list[Rank | Channel[FromRank]] = []
        self._store_is_settled = threading.Event()
        self._store_health: str | None = None
        try:
            setup = Setup.resolve(config, gpu)
            tokenizer_folder = setup.tokenizer_folder  # This may refuse the tokenizer, so it precedes the weights.
            self.info = self._start_ranks(setup, rendezvous, progress)
        except BaseException:
            self._close_ranks()
            raise
        self._core = Core(config.cache, self.info, setup.limits, setup.spec.eos_token_ids)
        self._grammars = Grammars(tokenizer_folder, self.info.vocab_size, setup.spec.eos_token_ids, self._inbox.put)
        self._thread = threading.Thread(target=self._serve, name="scheduler", daemon=True)
        self._thread.start()
        if config.silence_s and self._silent_s:
            threading.Thread(target=self._watch_ranks, args=[config.silence_s], name="watchdog", daemon=True).start()
        if config.cache.store is not None:
            progress(f"testing the {config.cache.store.backend} store")
            self._store_is_settled.wait(_STORE_WAIT_S)

    def send(self, command: Command) -> None:
        """From any thread. Never blocks."""
        if isinstance(command, LoadAdapter):
            threading.Thread(target=self._locate_adapter, args=[command], name="locate-adapter", daemon=True).start()
        else:
            self._inbox.put(command)

    def send_batch(self, requests: list[Generate]) -> None:
        """Like `send`, but they all reach the core in one turn, however long the caller waits for a core."""
        self._inbox.put(requests)

    def close(self) -> None:
        """Aborts unfinished requests, gives pending writes a moment to land, and stops."""
        self._inbox.put(_CLOSING)
        self._thread.join(_CLOSE_WAIT_S)
        self._inbox.put(Failed("the replica was closed"))
        self._thread.join()

    def _locate_adapter(self, call: LoadAdapter) -> None:
        """Gives the core the call with a folder in place of its path, which may take a download."""
        try:
            self._inbox.put(LoadAdapter(call.call_id, str(locate_adapter(call.path))))
        except Exception as error:  # The caller waits for an answer, whatever went wrong.
            self._inbox.put(_FailedCall(call.call_id, str(error)))

    def _start_ranks(self, setup: Setup, rendezvous: str, progress: Callable[[str], None]) -> ReplicaInfo:
        config = setup.config
        # Refuse pools that do not fit before loading any weights. On a GPU, only sizes that the user gave are known
        # yet.
        if setup.device.type == "cpu":
            setup.pool_sizes(None)
        elif config.max_total_tokens or config.cache.host_size_bytes:
            setup.pool_sizes(setup.layout.num_pages(config.max_total_tokens or 1, config.cache.page_size))

        if config.speculative_algorithm == "auto" and setup.layout.has_state:
            logger.info(
                "speculative decoding is off, because a rejected draft would advance this model's recurrent state"
            )

        self._first_rank = Rank(setup, 0, self._inbox.put)
        self._ranks.append(self._first_rank)
        pids = [os.getpid()]
        for hello, channel in accept_ranks(rendezvous, config.tp_size):
            pids.append(hello.pid)
            self._silent_s[hello.rank] = 0.0
            self._ranks.append(channel)
            threading.Thread(target=self._relay, args=(hello, channel), name="rank-link", daemon=True).start()

        progress("loading weights and kernels")
        self._send_to_ranks(Join(meeting_point() if config.tp_size > 1 else ""))
        files = self._first_rank.weight_files
        files.hash_new_files()
        loaded = self._gather(Loaded)
        if any(each.model != setup.description for each in loaded):
            raise changed_while_loading(setup.folder / "config.json")
        root = setup.root(files.digests(each.blocks for each in loaded), loaded[0].kv_scales)
        fits = [each.max_device_pages for each in loaded if each.max_device_pages is not None]
        sizes = setup.pool_sizes(min(fits, default=None))

        progress("allocating pools and warming up")
        with _shared_pools(setup) as shared_pools:
            self._send_to_ranks(Allocate(root, sizes.device_pages, sizes.host_pages, shared_pools))
            self._gather(Allocated)
        return _describe(setup, sizes, root, pids)

    def _gather(self, kind: type[Answer]) -> list[Answer]:
        answers = []
        for _ in self._ranks:
            answer = self._inbox.get()
            if isinstance(answer, Failed):
                death = self._wait_for_death(_LOST_RANK_WAIT_S) if answer.is_lost_rank else None
                raise (ConfigError if answer.is_config_error else ReplicaError)(death or answer.reason)
            assert isinstance(answer, kind)
            answers.append(answer)
        return answers

    def _relay(self, hello: Hello, channel: Channel[FromRank]) -> None:
        for message in channel:
            self._silent_s[hello.rank] = 0.0
            if not isinstance(message, Beat):
                self._inbox.put(message)
        self._deaths.put(death := f"rank {hello.rank} (process {hello.pid}) has died")
        self._inbox.put(Failed(death))

    def _wait_for_death(self, timeout_s: float) -> str | None:
        """Says which rank died first, if one has died or dies within the timeout."""
        try:
            return self._deaths.get(timeout=timeout_s if self._silent_s else 0)
        except queue.Empty:
            return None

    def _watch_ranks(self, limit_s: float) -> None:
        """Counts its own sleeps rather than time, so that a stall of this process is not blamed on a rank."""
        while self._thread.is_alive():
            time.sleep(HEARTBEAT_S)
            for rank in self._silent_s:
                self._silent_s[rank] += HEARTBEAT_S
                if self._silent_s[rank] > limit_s + HEARTBEAT_S:
                    return self._inbox.put(Failed(f"rank {rank} has not answered for {limit_s:g} s"))
        return None

    def _serve(self) -> None:
        try:
            stopped = self._take_turns()
        except Exception as error:
            stopped = Stopped(failure(0, error).reason)
        self._store_is_settled.set()
        self._emit(stopped)
        self._grammars.close()
        self._close_ranks()

    def _stopped_by(self, failed: Failed) -> Stopped:
        if failed.is_lost_rank:
            return Stopped(self._wait_for_death(_LOST_RANK_WAIT_S) or failed.reason)
        if not failed.is_raised:
            return Stopped(failed.reason)
        if death := self._wait_for_death(_BLAME_WAIT_S):
            return Stopped(f"{death}, and {failed.reason}")
        return Stopped(failed.reason, suspects=self._core.scheduler.suspects())

    def _take_turns(self) -> Stopped:
        alarm, watchdog_s = -math.inf, self._config.watchdog_s or math.inf
        while True:
            inbox: list[Message] = []
            for message in self._receive(alarm):
                if isinstance(message, Failed):
                    return self._stopped_by(message)
                if isinstance(message, _FailedCall):
                    self._emit(Reply(message.call_id, self._core.status(), message.error))
                    continue
                assert not isinstance(message, Hello | Loaded | Allocated | Beat)
                if message is _CLOSING:
                    inbox += map(Abort, self._core.request_ids())
                inbox += message if isinstance(message, list) else [message]
            turn = self._core.turn(time.monotonic(), inbox)
            alarm = turn.alarm
            self._grammars.send(turn.to_matchers)
            for masks in turn.masks:
                self._first_rank.send_masks(masks)
            for work in turn.to_ranks:
                self._send_to_ranks(work)
            for adapter_work in turn.adapter_work:
                self._send_to_ranks(adapter_work)
            for event in turn.events:
                if isinstance(event, Reply) and event.call_id == _CLOSING.call_id:
                    return Stopped("the replica was closed")
                if isinstance(event, Stopped):
                    return event
                self._emit(event)
            if self._core.scheduler.stall_s > watchdog_s:  # The fleet's heartbeats cause regular turns.
                reason = f"a step has taken over {watchdog_s:g} s (--watchdog-timeout)"
                return Stopped(reason, suspects=self._core.scheduler.suspects())
            self._watch_store()

    def _receive(self, alarm: float) -> list[_Incoming]:
        """Waits for a message or the alarm, and returns all that has arrived."""
        try:
            first = self._inbox.get(timeout=None if alarm == math.inf else max(0.0, alarm - time.monotonic()))
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _watch_store(self) -> None:
        if (store := self._core.cache.store_status()) is None or (health := store.health) == self._store_health:
            return
        if health != "up":
            message = "the %s store is %s, so prefixes may be recomputed: %s"
            logger.warning(message, store.backend, health, store.last_error)
        elif self._store_health is not None:
            logger.warning("the %s store is back", store.backend)
        self._store_health = health
        self._store_is_settled.set()

    def _send_to_ranks(self, message: ToRank) -> None:
        for rank in reversed(self._ranks):  # Rank 0 is last, because its step competes with this thread for the GIL.
            rank.send(message)

    def _close_ranks(self) -> None:
        while self._ranks:
            self._ranks.pop().close()


@contextmanager
def _shared_pools(setup: Setup) -> Iterator[dict[int, str]]:
    """Makes a host pool for each KV head that several ranks hold. They can open its path while the block lasts."""
    shares = [share for rank in range(setup.config.tp_size) for share in setup.kv_heads(rank)]
    fds = {share.head: new_host_pool() for share in shares if share.holder == 1}
    try:
        yield {head: f"/proc/{os.getpid()}/fd/{fd}" for head, fd in fds.items()}
    finally:
        for fd in fds.values():
            os.close(fd)


def _describe(setup: Setup, sizes: PoolSizes, root: bytes, pids: list[int]) -> ReplicaInfo:
    cache, architecture = setup.config.cache, setup.spec.architecture
    return ReplicaInfo(
        root=root,
        pids=pids,
        device=setup.device.type,
        dtype=setup.dtype_name,
        quantization=None if setup.scheme is None else setup.scheme.method,
        vocab_size=architecture.vocab_size,
        hidden_size=architecture.hidden_size,
        context_length=min(setup.context_length, setup.layout.max_tokens(sizes.device_pages, cache.page_size)),
        page_size=cache.page_size,
        bytes_per_token=setup.host_page_bytes // cache.page_size,
        device_tokens=sizes.device_pages * cache.page_size,
        device_bytes=sizes.device_pages * setup.device_page_bytes,
        host_tokens=sizes.host_pages * cache.page_size,
        host_bytes=sizes.host_pages * setup.host_page_bytes,
        host_is_staging=cache.host_is_staging,
        pooling=read_pooling(setup.folder),
        image_format=setup.spec.image_format,
        layout=setup.layout,
    )
