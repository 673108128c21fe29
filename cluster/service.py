"""The loaded model as every API sees it: prompts in, streams out."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from spillover.cluster.answer import Answer, Departure
from spillover.cluster.config import ServerConfig
from spillover.cluster.generation import Generation
from spillover.cluster.roster import Control
from spillover.cluster.router import Router
from spillover.cluster.text import Tokenizer
from spillover.errors import ReplicaError, RequestError
from spillover.workers.checkpoint import locate, read_json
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
        self._tokenizer: Tokenizer | None = None
        self._info: ReplicaInfo | None = None
        self._tokenizing = ThreadPoolExecutor(2, "tokenize")

    async def read_model(self) -> None:
        """On a daemon thread, since an executor's would make Ctrl-C wait for a download."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def read() -> None:
            try:
                self._read_model()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=read, name="read-model", daemon=True).start()
        await asyncio.wrap_future(done)

    def start(self, info: ReplicaInfo) -> None:
        """Begins to serve, once `read_model` has returned."""
        self._info = info

    def open(self, tokenizer: Tokenizer, info: ReplicaInfo, embedding_size: int | None) -> None:
        self.embedding_size, self._tokenizer, self._info = embedding_size, tokenizer, info

    def close(self) -> None:
        self._tokenizing.shutdown(wait=False, cancel_futures=True)

    def loaded(self) -> tuple[Tokenizer | None, ReplicaInfo]:
        if self._info is None:
            raise ReplicaError("the model is still loading")
        return self._tokenizer, self._info

    def tokenizer(self) -> Tokenizer:
        """For what cannot be done with token ids alone."""
        tokenizer, _ = self.loaded()
        if tokenizer is None:
            raise RequestError(
                "this server was started with --skip-tokenizer-init, so it takes and gives only token ids"
            )
        return tokenizer

    def submit(self, generations: Sequence[Generation], left: Departure | None = None) -> Answer:
        """`left` returns once the client has gone, which cancels the answer. Without it, use the answer in `with`."""
        return Answer(self.router, generations, left)

    async def encode(self, text: str) -> list[int]:
        return await self._tokenize(lambda tokenizer: tokenizer.encode(text), len(text))

    async def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        # A template spends at least a token on each message, however empty.
        size = sum(len(message["content"]) + MAX_CHARACTERS_PER_TOKEN for message in messages)
        return await self._tokenize(lambda tokenizer: tokenizer.encode_chat(messages), size)

    async def _tokenize(self, encode: Callable[[Tokenizer], list[int]], num_characters: int) -> list[int]:
        tokenizer, (_, info) = self.tokenizer(), self.loaded()
        if num_characters <= _INLINE_CHARACTERS:
            return encode(tokenizer)
        # Counting the tokens of a prompt that cannot possibly fit would take seconds and gigabytes.
        if num_characters > (limit := info.context_length * MAX_CHARACTERS_PER_TOKEN):
            raise RequestError(
                f"the prompt has over {limit} characters, but the context length is {info.context_length} tokens; "
                "shorten the prompt"
            )
        return await asyncio.get_running_loop().run_in_executor(self._tokenizing, encode, tokenizer)

    def _read_model(self) -> None:
        folder = locate(self.config.replica.model, self.config.replica.revision, weights=False)
        self.embedding_size = read_json(folder / "config.json").get("hidden_size")
        if not self.config.skip_tokenizer_init:
            self._tokenizer = Tokenizer(folder)
