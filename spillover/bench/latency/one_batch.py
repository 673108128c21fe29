"""Runs one batch at a time on a real replica, and times its steps as they leave the scheduler's thread."""

import queue
import random
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

from spillover.bench.samplings import SAMPLINGS
from spillover.engine import local_replica
from spillover.errors import ConfigError, ReplicaError
from spillover.hicache.groups import CacheLayout, Window
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Abort, Event, Generate, Output, Outputs, Sampling, Stopped

MIXED_RUNS = 5
_STEPS_PER_MIXED_RUN = 4  # at most, since steps are planned ahead


@dataclass(frozen=True)
class BatchCase:
    batch_size: int
    input_len: int
    output_len: int
    cached_len: int = 0  # Each prompt begins with this many more tokens, which are in the device pool.
    mixed_len: int = 0  # A prompt of this many tokens joins the batch's decodes.
    sampling: str = "greedy"

    @property
    def prompt_len(self) -> int:
        return self.cached_len + self.input_len

    @property
    def num_decodes(self) -> int:
        return max(self.output_len, MIXED_RUNS * _STEPS_PER_MIXED_RUN if self.mixed_len else 0)

    def prompts(self, vocab_size: int, seed: int = 0) -> list[list[int]]:
        """Only the cached part is the same for every seed."""
        rng = random.Random(seed)
        return [each + rng.choices(range(vocab_size), k=self.input_len) for each in self.prefixes(vocab_size)]

    def prefixes(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random("prefixes")
        return [rng.choices(range(vocab_size), k=self.cached_len) for _ in range(self.batch_size)]

    def pool_tokens(self, step_tokens: int, page_size: int, layout: CacheLayout) -> int:
        """The pool that the batch needs, including what early requests decode while later ones still prefill."""
        lead = -(-self.batch_size * self.input_len // max(1, step_tokens - self.batch_size)) + 4
        num_pages = -(-(self.prompt_len + self.num_decodes + lead) // page_size) + bool(self.cached_len)
        # A request has windows and a state of its own, and its prefix has a checkpoint. A step holds all its windows.
        num_pages += layout.num_bounded_pages(num_pages * page_size, page_size) * (2 + bool(self.cached_len))
        window_parts = sum(group.num_parts for group in layout.bounded if isinstance(group, Window))
        chunk_pages = 2 * window_parts * -(-min(step_tokens, self.batch_size * self.prompt_len) // page_size)
        mixed_pages = 2 * layout.num_pages(self.mixed_len, page_size)
        return (self.batch_size * num_pages + chunk_pages + mixed_pages) * page_size


class Driver:
    def __init__(self, cleanup: ExitStack, config: ReplicaConfig) -> None:
        self._events = queue.SimpleQueue[tuple[float, Event]]()
        self._seeds = count(1)  # Each run has new prompts, in case the cache is on.
        self._on_step: Callable[[list[Output]], None] | None = None
        self._replica = cleanup.enter_context(local_replica(config, self._emit))

    def prefill_s(self, case: BatchCase) -> float:
        """The time until every prompt has its first token. Each asks for only one, so no decode is mixed in."""
        prompts = self._prompts(case)
        began = time.perf_counter()
        with self._running(prompts, _sampling(case, 1)) as unfinished:
            steps = list(self._steps(unfinished))
        info = self._replica.info
        least = case.cached_len - (case.cached_len % info.page_size if info.layout.bounded else 0)
        if any(output.cached and output.cached.total < least for _, step in steps for output in step):
            raise ConfigError(f"{case.cached_len} tokens did not stay cached; raise --max-total-tokens")
        return steps[-1][0] - began

    def decode_step_s(self, case: BatchCase) -> float:
        """The median time of the decode steps after the last prefill."""
        times: list[float] = []
        with self._decoding(case) as unfinished:
            for seconds, outputs in self._steps_together(unfinished):
                num_steps = -(-len(outputs) // case.batch_size)  # Two steps may be reported at once.
                times += [seconds / num_steps] * num_steps
                if len(times) >= case.output_len - 1:
                    break
        return _median(times, case)

    def mixed_step_s(self, case: BatchCase) -> float:
        """The median time of a step in which one new prompt is prefilled beside the batch's decodes."""
        vocab_size, times = self._replica.info.vocab_size, []
        prompts = BatchCase(MIXED_RUNS, case.mixed_len, 1).prompts(vocab_size, next(self._seeds))
        unsent = _commands(prompts, _sampling(case, 1))
        joiners = {command.request_id for command in unsent}

        def send_next(outputs: list[Output]) -> None:
            """It runs on the scheduler's thread, so the batch cannot run on while this thread waits for a core."""
            ids = {output.request_id for output in outputs}
            if unsent and (ids & joiners if len(unsent) < MIXED_RUNS else len(ids) == case.batch_size):
                self._replica.send(unsent.pop())

        with self._decoding(case, send_next) as unfinished:
            for seconds, outputs in self._steps_together(unfinished):
                times += [seconds for output in outputs if output.request_id in joiners]
                if len(times) == MIXED_RUNS:
                    break
        return _median(times, case)

    def generate(self, prompts: list[list[int]], max_tokens: int) -> list[list[Output]]:
        """Each prompt's greedy tokens, with their log-probabilities."""
        sampling = Sampling(max_tokens=max_tokens, seed=0, temperature=0.0, ignore_eos=True, logprobs=0)
        with self._running(prompts, sampling) as unfinished:
            answers: dict[str, list[Output]] = {request_id: [] for request_id in unfinished}
            for _, outputs in self._steps(unfinished):
                for output in outputs:
                    if output.request_id in answers:
                        answers[output.request_id].append(output)
        return list(answers.values())

    def _emit(self, event: Event) -> None:
        self._events.put((time.perf_counter(), event))
        if (on_step := self._on_step) and isinstance(event, Outputs):
            on_step(event.outputs)

    def _prompts(self, case: BatchCase) -> list[list[int]]:
        """New prompts, whose prefixes are the cache's most recently used pages."""
        vocab_size = self._replica.info.vocab_size
        if case.cached_len:
            self.generate(case.prefixes(vocab_size), 1)
        return case.prompts(vocab_size, next(self._seeds))

    @contextmanager
    def _decoding(self, case: BatchCase, on_step: Callable[[list[Output]], None] | None = None) -> Iterator[list[str]]:
        prompts, max_tokens = self._prompts(case), self._replica.info.context_length - case.prompt_len
        self._on_step = on_step
        with self._running(prompts, _sampling(case, max_tokens)) as unfinished:
            yield unfinished
            self._on_step = None

    @contextmanager
    def _running(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[list[str]]:
        """Submits the prompts and yields the list of unfinished ids. On exit, aborts those and drains the replica."""
        commands = _commands(prompts, sampling)
        self._replica.send_batch(commands)
        unfinished = [command.request_id for command in commands]
        yield unfinished
        if unfinished:
            for request_id in unfinished:
                self._replica.send(Abort(request_id))
            list(self._steps(unfinished))
            self.generate([[0]], 1)  # This returns only after the aborted requests' last steps.

    def _steps_together(self, unfinished: list[str]) -> Iterator[tuple[float, list[Output]]]:
        """Each step's time and outputs, from the last prefill until a request ends. Each must hold the whole batch."""
        batch, unbegun, previous_at = set(unfinished), set(unfinished), 0.0
        for at, outputs in self._steps(unfinished):
            ids = {output.request_id for output in outputs}
            if unbegun:
                unbegun -= ids
            elif not ids >= batch:
                raise ConfigError(f"a batch of {len(batch)} did not stay together; raise --max-total-tokens")
            else:
                yield at - previous_at, outputs
            if len(unfinished) < len(batch):
                return
            previous_at = at

    def _steps(self, unfinished: list[str]) -> Iterator[tuple[float, list[Output]]]:
        while unfinished:
            at, event = self._events.get()
            if isinstance(event, Stopped):
                raise ReplicaError(event.reason)
            assert isinstance(event, Outputs)
            for output in event.outputs:
                if output.error is not None:
                    raise ConfigError(output.error)
                if output.finish_reason and output.request_id in unfinished:
                    unfinished.remove(output.request_id)
            yield at, event.outputs


@contextmanager
def drive(config: ReplicaConfig) -> Iterator[Driver]:
    with ExitStack() as cleanup:
        yield Driver(cleanup, config)


def _sampling(case: BatchCase, max_tokens: int) -> Sampling:
    return Sampling(max_tokens=max_tokens, seed=0, ignore_eos=True, **SAMPLINGS[case.sampling]._asdict())


def _commands(prompts: list[list[int]], sampling: Sampling) -> list[Generate]:
    return [Generate(request_id=secrets.token_hex(8), prompt=each, sampling=sampling) for each in prompts]


def _median(times: list[float], case: BatchCase) -> float:
    if not times:
        advice = "lower --input-len or raise --context-length"
        raise ConfigError(f"a batch of {case.batch_size} never decoded together; {advice}")
    return statistics.median(times)
