"""`Engine`: one replica as a Python object, with no server.

The scheduler's thread only sorts events into queues. Each caller turns its own tokens into text on its own thread.
"""

import atexit
import json
import os
import queue
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict, Unpack
from weakref import WeakValueDictionary

from msgspec.structs import replace
from pydantic import TypeAdapter

from spillover.cluster.inputs import privacy
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.chat.options import ChatOptions
from spillover.cluster.inputs.chat.parser import TurnPart
from spillover.cluster.inputs.chat.roles import Message
from spillover.cluster.inputs.generation import Delta, Generation
from spillover.cluster.inputs.params import SamplingParams, check_params
from spillover.cluster.inputs.preprocessor import Preprocessor, RequestInput, RequestOptions, as_batch
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.cluster.inputs.validation import STRICT, ShortString, blaming, validate
from spillover.errors import ReplicaError, RequestError
from spillover.hicache.config import StoreConfig
from spillover.hicache.status import CachedTokens
from spillover.hicache.store.attach import store_services
from spillover.options.table import EngineOptions
from spillover.process import children
from spillover.workers.config import ReplicaConfig
from spillover.workers.distributed.rendezvous import spawn_rank
from spillover.workers.loading.checkpoint import locate
from spillover.workers.logprobs import Logprobs
from spillover.workers.messages import (
    Abort,
    ClearStore,
    Event,
    FinishReason,
    Flush,
    Inspect,
    Output,
    Outputs,
    ReplicaInfo,
    ReplicaStatus,
    Reply,
    SetStore,
    Stopped,
)
from spillover.workers.replica import Replica

Prompt = str | Sequence[int]
BatchParams = SamplingParams | Sequence[SamplingParams] | None  # for all prompts, or one for each
_Inbox = queue.SimpleQueue[Output | Reply | Stopped]


class CacheOptions(TypedDict, total=False):
    tenant: str  # Only requests with the same tenant and salt share pages.
    cache_salt: str
    no_store: bool  # The request may read the cache, but leaves nothing in it.


class ChatKeywords(CacheOptions, total=False):
    """As in a request to the server's `/v1/chat/completions`."""

    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: dict[str, Any] | None
    reasoning_effort: str | None
    documents: list[dict[str, Any]] | None
    add_generation_prompt: bool
    continue_final_message: bool
    separate_reasoning: bool


_CHAT = TypeAdapter(ChatOptions)
_TENANT: TypeAdapter[str | None] = TypeAdapter(ShortString | None, config=STRICT)
_FLAG = TypeAdapter(bool, config=STRICT)


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished request."""

    text: str  # of a chat, the content: without the reasoning and the tool calls
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's shape, so that they can go into the next request's messages
    token_ids: list[int]  # with the token that stopped the request, which `text` leaves out
    logprobs: list[Logprobs] | None  # one for each token, if asked for
    prompt_logprobs: list[Logprobs | None] | None  # by position from `prompt_logprobs_from`; position 0 has None
    finish_reason: FinishReason | Literal["tool_calls"]
    matched_stop: str | int | None  # the string or token that stopped the request
    prompt_tokens: int
    cached: CachedTokens


@dataclass(frozen=True)
class CompletionDelta:
    """What one token added to a stream."""

    text: str
    token: int | None
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    prompt_logprobs: list[Logprobs | None] | None  # in the first delta, if asked for


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """A prompt's last hidden state."""

    vector: list[float]  # normalised
    prompt_tokens: int
    cached: CachedTokens


@contextmanager
def local_replica(config: ReplicaConfig, emit: Callable[[Event], None]) -> Iterator[Replica]:
    """A replica with rank 0 in this process, and its other ranks as children."""
    rendezvous = secrets.token_hex(16)
    ranks: list[children.Child] = []
    try:
        for rank in range(1, config.tp_size):
            ranks.append(spawn_rank(config, rank, rendezvous, gpu=rank))
        with closing(Replica(config, emit, rendezvous=rendezvous)) as replica:
            yield replica
    finally:
        children.stop(ranks)


class Engine:
    """A model with all its cache tiers. Requests from several threads are batched together.

    `options` are those of `spillover serve` that describe a replica, spelt with underscores. An engine holds its
    memory and processes until `close`, the end of its `with` block, or the interpreter's exit.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        checked = EngineOptions.compose({"model": os.fspath(model)}, options)
        config = checked.replica_config()
        folder = locate(config.model, config.revision, weights=False)
        self._preprocessor = Preprocessor.load(
            folder, checked.skip_tokenizer_init, checked.tool_call_parser, checked.reasoning_parser
        )
        self._store_options = {"model": config.model, "store_secret": checked.store_secret}
        self._mailboxes = _Mailboxes()
        self._store_lock = threading.Lock()

        with ExitStack() as resources:
            self._store_services = resources.enter_context(ExitStack())
            store = self._store_services.enter_context(store_services(config.cache.store))
            config = replace(config, cache=replace(config.cache, store=store))
            self._replica = resources.enter_context(local_replica(config, self._mailboxes.deliver))
            self._resources = resources.pop_all()
        atexit.register(self.close)

    def close(self) -> None:
        """Stops the replica. Calls that are waiting, and later ones, raise ReplicaError."""
        self._mailboxes.deliver(Stopped("the engine is closed"))
        with self._store_lock:
            self._resources.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def info(self) -> ReplicaInfo:
        """The device, dtype, context length and pool sizes that the options came to."""
        return self._replica.info

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with `encode(text)` and `decode(token_ids)`."""
        return self._preprocessor.require_tokenizer()

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Completion:
        """Continues a prompt of text or token ids."""
        return self.generate_batch([prompt], _single(params), **options)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], params: BatchParams = None, **options: Unpack[CacheOptions]
    ) -> list[Completion]:
        """Runs prompts together, and returns the `n` completions of each in turn. If any is invalid, none is run."""
        if isinstance(prompts, str):
            raise RequestError("prompts must be a list; for one prompt, call generate")
        return self._complete(self._prepare(prompts, params, options, "prompts"))

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Unpack[ChatKeywords]
    ) -> Completion:
        """The assistant's next turn, through the model's chat template."""
        return self.chat_batch([messages], _single(params), **options)[0]

    def chat_batch(
        self, conversations: Sequence[Sequence[Message]], params: BatchParams = None, **options: Unpack[ChatKeywords]
    ) -> list[Completion]:
        """`generate_batch` for conversations, each a list of messages."""
        cache_options = {name: value for name, value in options.items() if name not in ChatOptions.model_fields}
        chat = validate(_CHAT, {name: value for name, value in options.items() if name in ChatOptions.model_fields})
        with blaming("the call"):
            privacy.check_names(chat.chat_template_kwargs, "chat_template_kwargs.", harmless=["tenant"])
        try:
            json.dumps([tool.function.parameters for tool in chat.tools], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise RequestError(f"tools must be valid JSON: {error}") from None
        prompts = list(map(chat.conversation_of, conversations))
        return self._complete(self._prepare(prompts, params, cache_options, "conversations"))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[CacheOptions]
    ) -> Generator[CompletionDelta, None, None]:
        """A delta for each token. The request is checked now, starts at the first `next`, and is aborted by `close`."""
        generations = self._prepare([prompt], _single(params), options, "prompts")

        def deltas() -> Generator[CompletionDelta, None, None]:
            with closing(self._run(generations)) as run:
                for _, delta in run:
                    scores = None if delta.prompt_logprobs is None else list(delta.prompt_logprobs)
                    yield CompletionDelta(delta.text, delta.token, delta.logprobs, delta.finish_reason, scores)

        return deltas()

    def embed(self, prompts: Prompt | Sequence[Prompt], **options: Unpack[CacheOptions]) -> list[Embedding]:
        """An embedding for each prompt, and so a list of one for a single prompt. If any is invalid, none is run."""
        requests = [RequestInput(prompt, None, RequestOptions(**options)) for prompt in as_batch(prompts)]
        generations = self._preprocessor.prepare(requests, self.info)
        self._complete(generations)
        return [
            Embedding(vector=each.embedding.tolist(), prompt_tokens=each.prompt_tokens, cached=each.cached)
            for each in generations
        ]

    def status(self) -> ReplicaStatus:
        """The queues, the pools and the store, now."""
        return self._call(Inspect(_new_id())).status

    def flush_cache(self, tier: Literal["all", "device"] = "all") -> None:
        """Once pending writes have landed, empties both pools, or only the device's. The store keeps its pages."""
        if tier not in ("all", "device"):
            raise RequestError(f"tier must be 'all' or 'device', not {tier!r}")
        self._call(Flush(_new_id(), device_only=tier == "device"))

    def attach_store(self, backend: str, extra_config: Mapping[str, Any] | str | None = None) -> None:
        """Uses this store in place of any other. If it fails its self-test, raises ReplicaError."""
        options = {"hicache_storage_backend": backend, "hicache_storage_backend_extra_config": extra_config}
        self._set_store(EngineOptions.compose(self._store_options, options).store_config())

    def detach_store(self) -> None:
        """Goes on with the device and host pools alone."""
        self._set_store(None)

    def clear_store(self, *, tenant: str | None = None, every_model: bool = False) -> str:
        """Removes this model's pages from the store, or every model's. A `tenant`'s alone go from the pools as well.

        Returns what the store could not delete and has made unreachable instead, which is usually empty.
        """
        tenant, every_model = validate(_TENANT, tenant, "tenant"), validate(_FLAG, every_model, "every_model")
        if every_model and tenant is not None:
            raise RequestError("a tenant is erased from this model only; every_model clears every tenant's pages")
        return self._call(ClearStore(_new_id(), tenant, every_model)).note

    def _prepare(
        self, prompts: Sequence[Prompt | Conversation], params: BatchParams, options: Mapping[str, Any], name: str
    ) -> list[Generation]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} {name} but {len(each)} params")
        requests = [
            RequestInput(prompt, SamplingParams() if own is None else own, RequestOptions(**options))
            for prompt, own in zip(prompts, each, strict=True)
        ]
        return self._preprocessor.prepare(requests, self.info, name=name + "[{}]")

    def _complete(self, generations: Sequence[Generation]) -> list[Completion]:
        deltas: dict[Generation, list[Delta]] = {generation: [] for generation in generations}
        with closing(self._run(generations)) as run:
            for generation, delta in run:
                deltas[generation].append(delta)
        return [_completion(generation, deltas[generation]) for generation in generations]

    def _run(self, generations: Sequence[Generation]) -> Generator[tuple[Generation, Delta], None, None]:
        """Sends requests and yields their deltas as they come. However it ends, it leaves none of them running."""
        unfinished = {generation.command.request_id: generation for generation in generations}
        inbox = self._mailboxes.open(unfinished)
        try:
            for generation in generations:
                self._replica.send(generation.command)
            while unfinished:
                output = _receive(inbox)
                assert isinstance(output, Output)
                if output.request_id not in unfinished:  # Sent before our abort arrived.
                    continue
                generation = unfinished[output.request_id]
                delta = generation.take(output)
                if delta.finish_reason:
                    if not output.finish_reason:
                        self._replica.send(Abort(output.request_id))
                    del unfinished[output.request_id]
                yield generation, delta
        finally:
            for request_id in unfinished:
                self._replica.send(Abort(request_id))

    def _call(self, call: Inspect | Flush | SetStore | ClearStore) -> Reply:
        inbox = self._mailboxes.open([call.call_id])
        self._replica.send(call)
        reply = _receive(inbox)
        assert isinstance(reply, Reply)
        if reply.error is not None:
            raise ReplicaError(reply.error)
        return reply

    def _set_store(self, store: StoreConfig | None) -> None:
        """The old store's services stop only once the replica has let go of it."""
        with self._store_lock, ExitStack() as services:
            self._call(SetStore(_new_id(), services.enter_context(store_services(store))))
            self._store_services.close()
            self._store_services.enter_context(services.pop_all())


class _Mailboxes:
    """Sorts the replica's events into the inboxes of those who wait for them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # reentrant, because a signal handler may close the engine
        self._inboxes: WeakValueDictionary[str, _Inbox] = WeakValueDictionary()
        self._stopped: Stopped | None = None

    def open(self, ids: Iterable[str]) -> _Inbox:
        """One queue for all that is addressed to these requests or calls. It is filled while the caller holds it."""
        inbox = _Inbox()
        with self._lock:
            if self._stopped:
                raise ReplicaError(self._stopped.reason)
            self._inboxes.update(dict.fromkeys(ids, inbox))
        return inbox

    def deliver(self, event: Event) -> None:
        with self._lock:
            match event:
                case Outputs():
                    for output in event.outputs:
                        self._put(output.request_id, output)
                case Reply():
                    self._put(event.call_id, event)
                case Stopped() if self._stopped is None:
                    self._stopped = event
                    for address in list(self._inboxes):
                        self._put(address, event)

    def _put(self, address: str, message: Output | Reply | Stopped) -> None:
        if inbox := self._inboxes.get(address):
            inbox.put(message)


def _receive(inbox: _Inbox) -> Output | Reply:
    message = inbox.get()
    if isinstance(message, Stopped):
        raise ReplicaError(message.reason)
    return message


def _single(params: SamplingParams | None) -> list[SamplingParams]:
    """`params` for a call that returns one completion, as a batch of one."""
    if isinstance(params, SamplingParams) and check_params(params).n > 1:
        raise RequestError("n is above 1, but this call returns one completion; use generate_batch or chat_batch")
    return [SamplingParams() if params is None else params]


def _new_id() -> str:
    return secrets.token_hex(16)


def _completion(generation: Generation, deltas: list[Delta]) -> Completion:
    assert generation.finish_reason is not None
    is_scored = generation.command.sampling.prompt_logprobs is not None
    logprobs = [each for delta in deltas if (each := delta.logprobs)]
    texts, turn = [delta.text for delta in deltas], generation.turn_parser
    said = turn.read(texts, is_last=True) if turn else TurnPart("".join(texts), "", [])
    return Completion(
        text=said.content,
        reasoning=said.reasoning,
        tool_calls=[
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in said.tool_calls
        ],
        token_ids=[delta.token for delta in deltas if delta.token is not None],
        logprobs=None if generation.command.sampling.logprobs is None else logprobs,
        prompt_logprobs=list(generation.prompt_logprobs) if is_scored else None,
        finish_reason=turn.finish_reason(generation.finish_reason) if turn else generation.finish_reason,
        matched_stop=generation.matched_stop,
        prompt_tokens=generation.prompt_tokens,
        cached=generation.cached,
    )
