"""The shapes of the HTTP replies, for the OpenAPI document.

The routes build their replies as plain data, which is faster. The tests hold those to these shapes.
"""

from typing import Any, Literal

from pydantic import BaseModel


class ErrorDetails(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetails


class Healthy(BaseModel):
    status: Literal["ok"]


class TokensByTier(BaseModel):
    device: int
    host: int
    storage: int


class PromptDetails(BaseModel):
    cached_tokens: int
    cached_tokens_details: TokensByTier


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = 0
    total_tokens: int
    prompt_tokens_details: PromptDetails


class RankedToken(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


class _AboutPrompt(BaseModel):
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[str, RankedToken] | None] = []


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    token_ids: list[int] = []
    matched_stop: str | int | None = None
    stop_reason: str | int | None = None


class _Generated(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice, _AboutPrompt):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class LikelyToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(LikelyToken):
    top_logprobs: list[LikelyToken]


class ChatLogprobs(BaseModel):
    content: list[ChosenToken]


class ReplyFunction(BaseModel):
    name: str = ""
    arguments: str


class ReplyToolCall(BaseModel):
    """In a stream, a call's first part has its id and name, and every part has its index."""

    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: ReplyFunction


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ReplyToolCall] = []


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Generated, _AboutPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunkChoice(_Choice):
    delta: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatChunk(_Generated, _AboutPrompt):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Tokenized(BaseModel):
    tokens: list[int] | list[list[int]]
    count: int | list[int]
    token_strs: list[str] | list[list[str]] = []
    max_model_len: int


class Detokenized(BaseModel):
    text: str | list[str]
    prompt: str | list[str]


class Finish(BaseModel):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    length: int = 0
    message: str = ""
    status_code: None = None
    err_type: None = None


_Scored = tuple[float | None, int, str | None]


class MetaInfo(BaseModel):
    """A scored token is its log-probability, its id and its text."""

    id: str
    finish_reason: Finish | None
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int
    cached_tokens_details: TokensByTier
    input_token_logprobs: list[_Scored] = []
    output_token_logprobs: list[_Scored] = []
    output_token_logprobs_length: int = 0
    input_top_logprobs: list[list[_Scored] | None] = []
    output_top_logprobs: list[list[_Scored] | None] = []
    e2e_latency: float = 0


class GenerateReply(BaseModel):
    """In a stream, each event has all of its sample so far."""

    index: int = 0
    text: str = ""
    prompt_token_ids: list[int] = []
    output_ids: list[int]
    meta_info: MetaInfo


class EncodeReply(BaseModel):
    embedding: list[float]
    meta_info: MetaInfo


class ModelInfo(BaseModel):
    model_path: str
    tokenizer_path: str
    served_model_name: str
    is_generation: bool
    context_length: int
    weight_version: str
    preferred_sampling_params: None
    has_image_understanding: bool
    has_audio_understanding: bool


class Done(BaseModel):
    success: Literal[True]


class Cleared(Done):
    """`erased_pages` are a tenant's, from the pools. `notes` tell what fell short of a deletion."""

    erased_pages: int
    notes: list[str]


class StoreHealth(BaseModel, extra="allow"):
    backend: str
    up: bool
    degraded: bool
    last_error: str | None


class Pool(BaseModel):
    total: int
    free: int
    cached: int
    in_use: int


class Pools(BaseModel):
    device: Pool
    host: Pool


class Replica(BaseModel):
    id: int
    state: Literal["starting", "ready", "draining", "dead"]
    node: str | None
    pids: list[int]
    responsive: bool
    device: str = ""
    dtype: str = ""
    page_size: int = 0
    bytes_per_token: int = 0
    context_length: int = 0
    root: str = ""
    requests: int
    running: int
    waiting: int
    pending_transfers: int
    pages: Pools | None
    store: StoreHealth | None
    failures: int
    error: str | None


class Replicas(BaseModel):
    count: int
    replicas: list[Replica]


class ReplicasChanged(Done, Replicas):
    pass


class Probed(BaseModel):
    """`digests` has one from each rank, for each page of the prefix on the device."""

    cached: TokensByTier
    logprobs: list[float]
    digests: list[list[str]]
    seconds: float
    preempted: bool


class _StoreOptions(BaseModel):
    hicache_storage_backend: str | None
    hicache_storage_backend_extra_config: dict[str, Any]
    hicache_storage_prefetch_policy: str
    hicache_write_policy: str


class ServerInfo(_StoreOptions, extra="allow"):
    """Also has every option but the keys, spelt with underscores."""

    served_model_name: str
    replicas: list[Replica]


class StoreAtReplica(StoreHealth):
    id: int


class Store(_StoreOptions):
    replicas: list[StoreAtReplica]


class StoreChanged(Done, Store):
    pass
