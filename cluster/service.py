"""The loaded model as every API sees it: prompts in, streams out."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from msgspec import json

from spillover.cluster.answer import Answer, Departure
from spillover.cluster.chat import ChatModel, Conversation
from spillover.cluster.checks import check_token_ids
from spillover.cluster.config import ServerConfig
from spillover.cluster.generation import Generation
from spillover.cluster.roster import Control
from spillover.cluster.router import Router
from spillover.cluster.text import Tokenizer
from spillover.cluster.tickets import Tickets
from spillover.errors import ReplicaError, RequestError
from spillover.workers.checkpoint import locate, read_json
from spillover.workers.messages import ReplicaInfo

MAX_CHARACTERS_PER_TOKEN = 32  # averaged over a full context; prose has about 4
_INLINE_CHARACTERS = 8192  # a few milliseconds; anything longer is tokenized off the event loop
_INLINE_TOKENS = 2048  # likewise, for decoding or describing tokens
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NO_TOKENIZER = "this server was started with --skip-tokenizer-init, so it takes and gives only token ids"

_T = TypeVar("_T")


class Service:
    """Exists from before the model has loaded. Until then, whatever needs the model raises ReplicaError."""

    def __init__(self, config: ServerConfig, router: Router, control: Control) -> None:
        self.config = config
        self.router = router
        self.control = control
        self.created = int(time.time())
        self.tickets = Tickets(router)
        self.sampling_defaults: dict[str, Any] = {}  # the model's own, as fields of SamplingParams
        self.extra_end_tokens: list[int] = []  # that the tokenizer names, but not the configs that replicas read
        self._embedding_size: int | None = None  # if the model's config states it
        self._tokenizer: Tokenizer | None = None
        self._chat: ChatModel | None = None
        self._info: ReplicaInfo | None = None
        self._threads = ThreadPoolExecutor(2, "tokenize")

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
        self.extra_end_tokens = [token for token in self.extra_end_tokens if token < info.vocab_size]
        self._info = info

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def loaded(self) -> tuple[Tokenizer | None, ReplicaInfo]:
        if self._info is None:
            raise ReplicaError("the model is still loading")
        return self._tokenizer, self._info

    def tokenizer(self) -> Tokenizer:
        """For what cannot be done with token ids alone."""
        tokenizer, _ = self.loaded()
        if tokenizer is None:
            raise RequestError(_NO_TOKENIZER)
        return tokenizer

    def chat(self) -> ChatModel:
        self.loaded()
        if self._chat is None:
            raise RequestError(_NO_TOKENIZER)
        return self._chat

    def check_dimensions(self, dimensions: int | None) -> None:
        self.loaded()
        if dimensions not in (None, self._embedding_size):
            raise RequestError("dimensions is supported only at the model's hidden size; leave it out")

    def submit(self, generations: Sequence[Generation], left: Departure | None = None) -> Answer:
        """`left` returns once the client has gone, which cancels the answer. Without it, use the answer in `with`."""
        return Answer(self.router, generations, left)

    async def encode(self, prompt: str | list[int], *, add_special_tokens: bool = True) -> list[int]:
        """Token ids stay as they are."""
        if not isinstance(prompt, str):
            return prompt
        encode = partial(self.tokenizer().encode, prompt, add_special_tokens=add_special_tokens)
        return await self._tokenize(encode, len(prompt))

    async def encode_chat(self, conversation: Conversation) -> list[int]:
        chat = self.chat()
        size = len(json.encode([conversation.messages, conversation.tools, conversation.template_arguments]))
        return await self._tokenize(lambda: chat.encode(conversation), size)

    async def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        tokenizer, (_, info) = self.tokenizer(), self.loaded()

        def decode() -> str:
            checked = check_token_ids(token_ids, "tokens", info.vocab_size)
            return tokenizer.decode(checked, skip_special_tokens=skip_special_tokens)

        return await self.over_tokens(decode, len(token_ids))

    async def over_tokens(self, work: Callable[[], _T], num_tokens: int) -> _T:
        """Does work that takes a moment for each token, and off the event loop if that would stall the streams."""
        if num_tokens <= _INLINE_TOKENS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _tokenize(self, encode: Callable[[], list[int]], num_characters: int) -> list[int]:
        _, info = self.loaded()
        if num_characters <= _INLINE_CHARACTERS:
            return encode()
        # Counting the tokens of a prompt that cannot possibly fit would take seconds and gigabytes.
        if num_characters > (limit := info.context_length * MAX_CHARACTERS_PER_TOKEN):
            raise RequestError(
                f"the prompt has over {limit} characters, but the context length is {info.context_length} tokens; "
                "shorten the prompt"
            )
        return await asyncio.get_running_loop().run_in_executor(self._threads, encode)

    def _read_model(self) -> None:
        folder = locate(self.config.replica.model, self.config.replica.revision, weights=False)
        model = read_json(folder / "config.json")
        defaults = read_json(path) if (path := folder / "generation_config.json").exists() else {}
        self._embedding_size = model.get("hidden_size")
        self.sampling_defaults = {name: defaults[name] for name in _SAMPLING_DEFAULTS if defaults.get(name) is not None}
        if self.config.skip_tokenizer_init:
            return
        self._tokenizer = Tokenizer(folder)
        self._chat = ChatModel(self._tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)
        ends = [each.get("eos_token_id") for each in (model, defaults)]
        known = {token for end in ends for token in (end if isinstance(end, list) else [end])}
        if (end := self._tokenizer.eos_id) is not None and end not in known:
            self.extra_end_tokens = [end]
