"""The generations of one call, `n` for each of its prompts, and the limits on how much one call may ask for."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import json

from spillover.cluster.answer import Answer, Departure
from spillover.cluster.checks import check_integer
from spillover.cluster.generation import Generation, Pooling, SamplingParams, blaming
from spillover.cluster.service import Service
from spillover.cluster.text import Tokenizer
from spillover.cluster.tickets import EVERY
from spillover.errors import RequestError

MAX_PROMPTS = 2048  # each counted n times
MAX_N = 128
# Over all samples, each of which takes a copy of its own to a replica:
MAX_PROMPT_TOKENS = 1 << 24
MAX_CONSTRAINT_CHARACTERS = 1 << 26
MAX_BIASES = 1 << 22

ONLY_EMBEDDINGS = "this server was started with --is-embedding, so it gives only embeddings"


class Samples:
    def __init__(self, service: Service, num_prompts: int, n: int = 1, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` makes the outputs' text, in place of the service's."""
        self.generations: list[Generation] = []  # those of one prompt are next to each other
        self.n = check_integer(n, "n", least=1, most=MAX_N)
        self._service = service
        self._tokenizer = tokenizer
        self._num_prompts = check_integer(num_prompts, "the number of prompts", least=1, most=MAX_PROMPTS)
        self._totals: dict[str, int] = {}
        check_integer(num_prompts * n, "the number of prompts times n", most=MAX_PROMPTS)

    def blaming(self, name: str) -> AbstractContextManager[None]:
        """Puts a prompt's name in its refusal, if there are several."""
        return blaming(name) if self._num_prompts > 1 else nullcontext()

    async def add(self, prompt_ids: list[int], params: SamplingParams | Pooling, **options: Any) -> None:
        """`options` are `Generation`'s. With a seed, a prompt's samples get that seed and the ones after it."""
        tokenizer, info = self._service.loaded()
        work = len(prompt_ids) // 32  # An id is checked far faster than it is decoded.
        if isinstance(params, SamplingParams):
            if self._service.config.is_embedding:
                raise RequestError(ONLY_EMBEDDINGS)
            if not params.ignore_eos:
                params = replace(params, stop_token_ids=[*params.stop_token_ids, *self._service.extra_end_tokens])
            work += work_to_check(params)
        self._charge("prompt tokens", len(prompt_ids), MAX_PROMPT_TOKENS)
        for sample in range(self.n):
            build = partial(Generation, self._tokenizer or tokenizer, info, prompt_ids, params, **options)
            generation = await self._service.over_tokens(build, work)
            self.generations.append(generation)
            if sample == 0:
                constraint = generation.command.constraint
                self._charge(
                    "constraint characters", len(constraint.text) if constraint else 0, MAX_CONSTRAINT_CHARACTERS
                )
                self._charge("logit_bias entries", len(generation.command.logit_bias), MAX_BIASES)
            if isinstance(params, SamplingParams) and params.seed is not None:
                params = replace(params, seed=params.seed + 1)
            await asyncio.sleep(0)  # A large call takes seconds, in which the other streams must go on.

    def submit(self, left: Departure | None = None, names: Callable[[int], Iterable[str]] | None = None) -> Answer:
        """With `names`, a sample can be aborted by any of `names(index)`, or with all of its tenant's."""
        answer = self._service.submit(self.generations, left)
        for index, stream in enumerate(answer.streams):
            stream.is_repeat = index % self.n > 0
        if names is not None:
            named = ((stream, (*names(index), EVERY)) for index, stream in enumerate(answer.streams))
            answer.on_end.callback(self._service.tickets.issue(named))
        return answer

    def _charge(self, what: str, each: int, most: int) -> None:
        total = self._totals[what] = self._totals.get(what, 0) + self.n * each
        check_integer(total, f"the number of {what} over all samples", most=most)


def work_to_check(params: SamplingParams) -> int:
    """For `Service.over_tokens`: about as many tokens as would take as long to decode."""
    constraints = json.encode([params.json_schema, params.regex, params.choice, params.grammar])
    return len(constraints) // 4 + len(params.logit_bias or ())
