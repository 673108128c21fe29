"""The loaded model as every API sees it: prompts in, streams out."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from spillover.cluster.config import ServerConfig
from spillover.cluster.roster import Control
from spillover.cluster.router import Router
from spillover.cluster.text import Tokenizer
from spillover.errors import ReplicaError, RequestError
from spillover.workers.messages import ReplicaInfo

MAX_CHARACTERS_PER_TOKEN = 32  # averaged over a full context; prose has about 4
_INLINE_CHARACTERS = 4096  # about a millisecond; anything longer is tokenized off the event loop


class Service:
    """Exists from before the model has loaded. Until then, whatever needs the model raises ReplicaError."""

    def __init__(self, config: ServerConfig, router: Router, control: Control) -> None:
        self.config = config
        self.router = router
        self.control = control
        self.created = int(time.time())
        self.embedding_size: int | None = None  # if the model's config states it
        self._loaded: tuple[Tokenizer, ReplicaInfo] | None = None
        self._tokenizing = ThreadPoolExecutor(2, "tokenize")

    def open(self, tokenizer: Tokenizer, info: ReplicaInfo, embedding_size: int | None) -> None:
        self.embedding_size = embedding_size
        self._loaded = tokenizer, info

    def close(self) -> None:
        self._tokenizing.shutdown(wait=False, cancel_futures=True)

    def loaded(self) -> tuple[Tokenizer, ReplicaInfo]:
        if self._loaded is None:
            raise ReplicaError("the model is still loading")
        return self._loaded

    async def encode(self, text: str) -> list[int]:
        return await self._tokenize(lambda tokenizer: tokenizer.encode(text), len(text))

    async def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        # A template spends at least a token on each message, however empty.
        size = sum(len(message["content"]) + MAX_CHARACTERS_PER_TOKEN for message in messages)
        return await self._tokenize(lambda tokenizer: tokenizer.encode_chat(messages), size)

    async def _tokenize(self, encode: Callable[[Tokenizer], list[int]], num_characters: int) -> list[int]:
        tokenizer, info = self.loaded()
        if num_characters <= _INLINE_CHARACTERS:
            return encode(tokenizer)
        # Counting the tokens of a prompt that cannot possibly fit would take seconds and gigabytes.
        if num_characters > (limit := info.context_length * MAX_CHARACTERS_PER_TOKEN):
            raise RequestError(
                f"the prompt has over {limit} characters, but the context length is {info.context_length} tokens; "
                "shorten the prompt"
            )
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, encode, tokenizer)
