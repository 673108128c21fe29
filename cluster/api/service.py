"""The loaded model as every API sees it: its tokenizer, its defaults, and the router that runs its requests."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from spillover.cluster.api.executor import Lanes
from spillover.cluster.config import ServerConfig
from spillover.cluster.fleet.roster import Control
from spillover.cluster.inputs.chat.model import ChatModel
from spillover.cluster.inputs.defaults import read_sampling_defaults
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.cluster.router.aborts import Tickets
from spillover.cluster.router.router import Router
from spillover.errors import ReplicaError, RequestError
from spillover.workers.loading.checkpoint import locate, read_json
from spillover.workers.messages import ReplicaInfo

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
        self.embedding_size: int | None = None  # if the model's config states it
        self._tokenizer: Tokenizer | None = None
        self._chat: ChatModel | None = None
        self._info: ReplicaInfo | None = None
        self._lanes = Lanes("tokens", inline=2048, small=1 << 16)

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

    def close(self) -> None:
        self._lanes.close()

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
        if dimensions not in (None, self.embedding_size):
            raise RequestError("dimensions is supported only at the model's hidden size; leave it out")

    async def over_tokens(self, work: Callable[[], _T], num_tokens: int) -> _T:
        """Does work that takes a moment for each token, and off the event loop if that would stall the streams."""
        return await self._lanes.run(work, num_tokens)

    def _read_model(self) -> None:
        folder = locate(self.config.replica.model, self.config.replica.revision, weights=False)
        self.embedding_size = read_json(folder / "config.json").get("hidden_size")
        self.sampling_defaults = read_sampling_defaults(folder)
        if self.config.skip_tokenizer_init:
            return
        self._tokenizer = Tokenizer(folder)
        self._chat = ChatModel(self._tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)
