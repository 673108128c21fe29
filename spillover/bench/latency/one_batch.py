"""Runs one batch at a time on a real replica, and times its steps as they leave the scheduler's thread."""

import gc
import queue
import random
import secrets
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from spillover.engine import local_replica
from spillover.errors import ConfigError, ReplicaError
from spillover.workers.config import ReplicaConfig
from spillover.workers.messages import Abort, Event, Generate, Output, Outputs, Sampling, Stopped
from spillover.workers.replica import Replica

_Events = queue.SimpleQueue[tuple[float, Event]]


@dataclass(frozen=True)
class BatchCase:
    batch_size: int
    input_len: int
    output_len: int

    def prompts(self, vocab_size: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(vocab_size), k=self.input_len) for _ in range(self.batch_size)]

    def pool_tokens(self, step_tokens: int, page_size: int) -> int:
        """The pool that the batch needs, including what early requests decode while later ones still prefill."""
        lead = -(-self.batch_size * self.input_len // max(1, step_tokens - self.batch_size)) + 4
        return self.batch_size * -(-(self.input_len + self.output_len + lead) // page_size) * page_size


class Driver:
    def __init__(self, replica: Replica, events: _Events) -> None:
        self._replica = replica
        self._events = events

    def prefill_s(self, case: BatchCase) -> float:
        """The time until every prompt has its first token. Each asks for only one, so no decode is mixed in."""
        prompts = case.prompts(self._replica.info.vocab_size)
        began = time.perf_counter()
        with self._running(prompts, max_tokens=1) as unfinished:
            ended = max(at for at, _ in self._steps(unfinished))
        return ended - began

    def decode_step_s(self, case: BatchCase) -> float:
        """The median time of the decode steps after the last prefill. Each of them must hold the whole batch."""
        info, size = self._replica.info, case.batch_size
        begun: set[str] = set()
        times: list[float] = []
        previous_at = 0.0
        with self._running(case.prompts(info.vocab_size), info.context_length - case.input_len) as unfinished:
            for at, outputs in self._steps(unfinished):
                if len(begun) < size:
                    begun.update(output.request_id for output in outputs)
                elif len({output.request_id for output in outputs}) < size:
                    raise ConfigError(f"a batch of {size} did not stay together; raise --max-total-tokens")
                else:
                    num_steps = -(-len(outputs) // size)  # Two steps may be reported at once.
                    times += [(at - previous_at) / num_steps] * num_steps
                previous_at = at
                if len(times) >= case.output_len - 1 or len(unfinished) < size:
                    break
        if not times:
            raise ConfigError(f"a batch of {size} never decoded together; lower --input-len or raise --context-length")
        return statistics.median(times)

    def generate(self, prompts: list[list[int]], max_tokens: int) -> list[list[Output]]:
        """Each prompt's greedy tokens, with their log-probabilities."""
        with self._running(prompts, max_tokens, logprobs=0) as unfinished:
            answers: dict[str, list[Output]] = {request_id: [] for request_id in unfinished}
            for _, outputs in self._steps(unfinished):
                for output in outputs:
                    answers[output.request_id].append(output)
        return list(answers.values())

    @contextmanager
    def _running(self, prompts: list[list[int]], max_tokens: int, logprobs: int | None = None) -> Iterator[list[str]]:
        """Submits the prompts and yields the list of unfinished ids. On exit, aborts those and drains the replica."""
        sampling = Sampling(max_tokens=max_tokens, seed=0, temperature=0.0, ignore_eos=True, logprobs=logprobs)
        commands = [Generate(request_id=secrets.token_hex(8), prompt=each, sampling=sampling) for each in prompts]
        for command in commands:
            self._replica.send(command)
        unfinished = [command.request_id for command in commands]
        yield unfinished
        if unfinished:
            for request_id in unfinished:
                self._replica.send(Abort(request_id))
            list(self._steps(unfinished))
            self.generate([[0]], 1)  # This returns only after the aborted requests' last steps.

    def _steps(self, unfinished: list[str]) -> Iterator[tuple[float, list[Output]]]:
        while unfinished:
            at, event = self._events.get()
            if isinstance(event, Stopped):
                raise ReplicaError(event.reason)
            assert isinstance(event, Outputs)
            for output in event.outputs:
                if output.error is not None:
                    raise ConfigError(output.error)
                if output.finish_reason:
                    unfinished.remove(output.request_id)
            yield at, event.outputs


@contextmanager
def drive(config: ReplicaConfig) -> Iterator[Driver]:
    events = _Events()
    with local_replica(config, lambda event: events.put((time.perf_counter(), event))) as replica:
        yield Driver(replica, events)


def release_memory() -> None:
    """Frees a closed replica's tensors, which reference cycles keep, before the next one measures free memory."""
    gc.collect()
    torch.cuda.empty_cache()
