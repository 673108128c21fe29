"""The generations of one call, `n` for each of its prompts, and the limits on how much one call may ask for."""

import asyncio
from dataclasses import replace
from typing import Any

from spillover.cluster.answer import Answer, Departure
from spillover.cluster.checks import check_integer
from spillover.cluster.generation import Generation, Pooling, SamplingParams
from spillover.cluster.service import Service
from spillover.cluster.text import Tokenizer
from spillover.errors import RequestError

MAX_PROMPTS = 2048  # each counted n times
MAX_N = 128
MAX_PROMPT_TOKENS = 1 << 24  # over all samples, each of which holds a copy of its prompt


class Samples:
    def __init__(self, service: Service, num_prompts: int, n: int = 1, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` makes the outputs' text, in place of the service's."""
        self.generations: list[Generation] = []  # those of one prompt are next to each other
        self.n = check_integer(n, "n", least=1, most=MAX_N)
        self._service = service
        self._tokenizer = tokenizer
        self._prompt_tokens = 0
        check_integer(num_prompts, "the number of prompts", least=1, most=MAX_PROMPTS)
        check_integer(num_prompts * n, "the number of prompts times n", most=MAX_PROMPTS)

    async def add(self, prompt_ids: list[int], params: SamplingParams | Pooling, **options: Any) -> None:
        """`options` are `Generation`'s. With a seed, a prompt's samples get that seed and the ones after it."""
        tokenizer, info = self._service.loaded()
        if isinstance(params, SamplingParams):
            if self._service.config.is_embedding:
                raise RequestError("this server was started with --is-embedding, so it gives only embeddings")
            if not params.ignore_eos:
                params = replace(params, stop_token_ids=[*params.stop_token_ids, *self._service.extra_end_tokens])
        self._prompt_tokens += self.n * len(prompt_ids)
        check_integer(self._prompt_tokens, "the number of prompt tokens over all samples", most=MAX_PROMPT_TOKENS)
        for _ in range(self.n):
            self.generations.append(Generation(self._tokenizer or tokenizer, info, prompt_ids, params, **options))
            if isinstance(params, SamplingParams) and params.seed is not None:
                params = replace(params, seed=params.seed + 1)
            await asyncio.sleep(0)  # A large call takes seconds, in which the other streams must go on.

    def submit(self, left: Departure | None = None) -> Answer:
        answer = self._service.submit(self.generations, left)
        for index, stream in enumerate(answer.streams):
            stream.is_repeat = index % self.n > 0
        return answer
