"""The generations of one call, `n` for each of its prompts, within the limits on a call."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from pydantic_core import to_json

from spillover.cluster.api.service import Service
from spillover.cluster.inputs import limits
from spillover.cluster.inputs.constraints import MAX_CONSTRAINT_LENGTH, check_constraint
from spillover.cluster.inputs.generation import Generation, Pooling, SamplingParams, blaming
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.cluster.inputs.validation import check_integer
from spillover.cluster.router.aborts import EVERY
from spillover.cluster.router.stream_group import REPLY_ENTRIES, Answer, Departure, entries_per_token
from spillover.errors import RequestError
from spillover.workers.messages import Constraint, Generate

ONLY_EMBEDDINGS = "this server was started with --is-embedding, so it gives only embeddings"

_Texts = tuple[str | bytes | None, ...]


class Samples:
    def __init__(self, service: Service, num_prompts: int, n: int = 1, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` makes the outputs' text, in place of the service's."""
        self.generations: list[Generation] = []  # those of one prompt are next to each other
        self.n = check_integer(n, "n", least=1, most=limits.MAX_N)
        self._service = service
        self._tokenizer = tokenizer
        self._num_prompts = check_integer(num_prompts, "the number of prompts", least=1, most=limits.MAX_PROMPTS)
        self._totals = limits.Totals()
        self._constraints: dict[_Texts, Constraint | None] = {}
        check_integer(num_prompts * n, "the number of prompts times n", most=limits.MAX_PROMPTS)

    def blaming(self, name: str) -> AbstractContextManager[None]:
        """Puts a prompt's name in its refusal, if there are several."""
        return blaming(name) if self._num_prompts > 1 else nullcontext()

    async def add(self, prompt_ids: list[int], params: SamplingParams | Pooling, **options: Any) -> None:
        """`options` are `Generation`'s. A prompt's samples get consecutive seeds."""
        tokenizer, info = self._service.loaded()
        if len(prompt_ids) <= info.context_length:  # Otherwise `Generation` refuses it, and says why.
            self._charge("prompt tokens", len(prompt_ids), max(limits.MAX_PROMPT_TOKENS, info.context_length))
        work = len(prompt_ids) // 32  # An id is checked far faster than it is decoded.
        if isinstance(params, Pooling):
            self._charge("numbers in embeddings", self._service.embedding_size or 0, limits.MAX_EMBEDDING_NUMBERS)
        elif self._service.config.is_embedding:
            raise RequestError(ONLY_EMBEDDINGS)
        else:
            work += len(params.logit_bias or ())
            if params.is_constrained:
                options["constraint"] = await self._constraint(params)
        build = partial(Generation, self._tokenizer or tokenizer, info, prompt_ids, params, **options)
        self.generations.append(first := await self._service.over_tokens(build, work))
        # What is wrong with one sample is reported before what is too much for all.
        command = first.command
        constraint_size = len(command.constraint.text) if command.constraint else 0
        self._charge("characters of constraints", constraint_size, limits.MAX_CONSTRAINT_CHARACTERS)
        self._charge("logit_bias entries", len(command.logit_bias), limits.MAX_BIASES)
        self._charge(REPLY_ENTRIES, _least_entries(command), limits.MAX_REPLY_ENTRIES)
        for _ in range(1, self.n):
            self.generations.append(self.generations[-1].next_sample())
        await asyncio.sleep(0)  # A large call takes a second, in which the other streams must go on.

    def submit(
        self,
        left: Departure | None = None,
        names: Callable[[int], Iterable[str]] | None = None,
        *,
        is_kept: bool = True,
    ) -> Answer:
        """`left` returns once the client has gone, which cancels the answer. Without it, use the answer in `with`.

        With `names`, a sample can be aborted by any of `names(index)`, or with all of its tenant's. `is_kept` is
        `Answer`'s.
        """
        if sum(_least_entries(each.command, is_kept) for each in self.generations) > limits.MAX_REPLY_ENTRIES:
            raise limits.too_many(REPLY_ENTRIES, limits.MAX_REPLY_ENTRIES)
        answer = Answer(self._service.router, self.generations, left, is_kept=is_kept)
        for index, stream in enumerate(answer.streams):
            stream.is_repeat = index % self.n > 0
        if names is not None:
            named = ((stream, (*names(index), EVERY)) for index, stream in enumerate(answer.streams))
            answer.on_end.callback(self._service.tickets.issue(named))
        return answer

    async def _constraint(self, params: SamplingParams) -> Constraint | None:
        """Checks it once, however many of the call's prompts have it."""
        if (texts := _constraint_texts(params)) not in self._constraints:
            size = sum(len(text) for text in texts if text)
            # One that is too long by itself gets the refusal that says so.
            counted = min(size, MAX_CONSTRAINT_LENGTH)
            self._totals.add("characters of different constraints", counted, limits.MAX_CHECKED_CHARACTERS)
            check = partial(check_constraint, *params.constraints)
            self._constraints[texts] = await self._service.over_tokens(check, size // 4)
        return self._constraints[texts]

    def _charge(self, what: str, each: int, most: int) -> None:
        self._totals.add(what, self.n * each, most)


def work_to_check(params: SamplingParams) -> int:
    """Its constraint, for `Service.over_tokens`: about as many tokens as would take as long to decode."""
    return sum(len(text) for text in _constraint_texts(params) if text) // 4


def work_to_word(generations: Iterable[Generation]) -> int:
    """Likewise, for the reply that describes them. An id or a number costs far less than a token."""
    return sum(
        (each.prompt_tokens + len(each.embedding)) // 16
        + len(each.prompt_logprobs) * entries_per_token(each.command.sampling.prompt_logprobs)
        + len(each.output) * entries_per_token(each.command.sampling.logprobs)
        for each in generations
    )


def _constraint_texts(params: SamplingParams) -> _Texts:
    """As objects, schemas that differ in the order of their keys, or in 1 and true, would be equal."""
    return tuple(each if isinstance(each, str | None) else to_json(each) for each in params.constraints)


def _least_entries(command: Generate, is_kept: bool = False) -> int:
    """What a sample is sure to add to its reply. How much more it will add, `Answer` finds out as it runs."""
    sampling = command.sampling
    num_scored = 0 if sampling.prompt_logprobs is None else len(command.prompt) - sampling.prompt_logprobs_from
    num_tokens = sampling.max_tokens if sampling.ignore_eos else sampling.min_tokens
    num_held = max(num_tokens, 1) if is_kept else 1
    return num_scored * entries_per_token(sampling.prompt_logprobs) + num_held * entries_per_token(sampling.logprobs)
