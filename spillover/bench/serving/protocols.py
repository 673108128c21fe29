"""The wire formats: what to send each kind of server, and what its replies and events say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct, json

from spillover.client import Json


class BenchPrompt(NamedTuple):
    system: str
    history: list[tuple[str, str]]  # earlier questions, each with its answer
    question: str
    output_len: int
    is_dialogue: bool = False

    def messages(self) -> list[Json]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for question, answer in self.history:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return [*messages, {"role": "user", "content": self.question}]

    def text(self) -> str:
        """Renders the prompt for a route with no chat template. As in a chat, each turn extends the one before."""
        if not self.is_dialogue:
            return self.system + self.question
        turns = [*self.history, (self.question, "")]
        return self.system + "".join(f"\n\nUser: {question}\n\nAssistant:{answer}" for question, answer in turns)


class CachedByTier(Struct):
    device: int | None = None
    host: int | None = None
    storage: int | None = None


class ReportedUsage(Struct):
    """A request's token counts. A field is None if the server did not report it."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cached_tokens_details: CachedByTier | None = None


class ReplyEvent(NamedTuple):
    """One event of a stream, or a whole reply."""

    text: str | None = None  # None if it carries no token; a special token has an empty text
    finish_reason: str | None = None
    usage: ReportedUsage | None = None
    error: Any = None


@dataclass(frozen=True)
class WireFormat:
    route: str
    body: Callable[[BenchPrompt, str, bool, bool], Json]  # (prompt, model, stream, ignore_eos) -> the request
    read: Callable[[bytes], ReplyEvent]  # raises msgspec.DecodeError
    is_cumulative: bool = False  # whether each event has the whole text so far
    marks_its_end: bool = True


class _OpenAIMessage(Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _OpenAIChoice(Struct):
    text: str | None = None
    delta: _OpenAIMessage | None = None
    message: _OpenAIMessage | None = None
    finish_reason: str | None = None


class _OpenAIUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: ReportedUsage | None = None


class _OpenAIReply(Struct):
    choices: list[_OpenAIChoice] | None = None
    usage: _OpenAIUsage | None = None
    error: Any = None
    object: str | None = None  # LMDeploy reports an error at the top level, as "object": "error" and a message.
    message: Any = None


class _SGLangMetaInfo(ReportedUsage):
    finish_reason: dict[str, Any] | None = None


class _SGLangReply(Struct):
    text: str | None = None
    meta_info: _SGLangMetaInfo | None = None
    error: Any = None


class _TritonReply(Struct):
    text_output: str | None = None
    error: Any = None


_decode_openai = json.Decoder(_OpenAIReply).decode
_decode_sglang = json.Decoder(_SGLangReply).decode
_decode_triton = json.Decoder(_TritonReply).decode


def _openai_options(prompt: BenchPrompt, model: str, stream: bool, ignore_eos: bool) -> Json:
    body = {"model": model, "max_tokens": prompt.output_len, "temperature": 0.0, "stream": stream}
    if stream:
        body["stream_options"] = {"include_usage": True}
    return body | ({"ignore_eos": True} if ignore_eos else {})


def _completion_body(prompt: BenchPrompt, model: str, stream: bool, ignore_eos: bool) -> Json:
    return {"prompt": prompt.text(), **_openai_options(prompt, model, stream, ignore_eos)}


def _chat_body(prompt: BenchPrompt, model: str, stream: bool, ignore_eos: bool) -> Json:
    return {"messages": prompt.messages(), **_openai_options(prompt, model, stream, ignore_eos)}


def _read_openai(data: bytes) -> ReplyEvent:
    reply, usage = _decode_openai(data), None
    if reply.error or reply.object == "error":
        return ReplyEvent(error=reply.error or reply.message or "error")
    if counts := reply.usage:
        usage = counts.prompt_tokens_details or ReportedUsage()  # It has the cache hits.
        usage.prompt_tokens, usage.completion_tokens = counts.prompt_tokens, counts.completion_tokens
    if not reply.choices:
        return ReplyEvent(usage=usage)
    choice = reply.choices[0]
    text, is_opening = choice.text, False
    if message := choice.delta or choice.message:
        text = (message.reasoning_content or message.reasoning or "") + (message.content or "")
        is_opening = message.role is not None
    return ReplyEvent(text or (None if is_opening or choice.finish_reason else ""), choice.finish_reason, usage)


def _sglang_body(prompt: BenchPrompt, _model: str, stream: bool, ignore_eos: bool) -> Json:
    sampling = {"max_new_tokens": prompt.output_len, "temperature": 0.0, "ignore_eos": ignore_eos}
    return {"text": prompt.text(), "sampling_params": sampling, "stream": stream}


def _read_sglang(data: bytes) -> ReplyEvent:
    reply = _decode_sglang(data)
    finish = reply.meta_info.finish_reason if reply.meta_info else None
    return ReplyEvent(reply.text, str(finish.get("type")) if finish else None, reply.meta_info, reply.error)


def _triton_body(prompt: BenchPrompt, _model: str, stream: bool, ignore_eos: bool) -> Json:
    """A `top_k` of 1 is greedy. TensorRT-LLM has no switch to ignore EOS, but `min_length` has the same effect."""
    body = {"text_input": prompt.text(), "max_tokens": prompt.output_len, "top_k": 1, "stream": stream}
    return body | ({"min_length": prompt.output_len} if ignore_eos else {})


def _read_triton(data: bytes) -> ReplyEvent:
    reply = _decode_triton(data)
    return ReplyEvent(reply.text_output, error=reply.error)


COMPLETIONS = WireFormat("/v1/completions", _completion_body, _read_openai)
CHAT = WireFormat("/v1/chat/completions", _chat_body, _read_openai)
GENERATE = WireFormat("/generate", _sglang_body, _read_sglang, is_cumulative=True)
TRITON = WireFormat("/v2/models/{model}/generate_stream", _triton_body, _read_triton, marks_its_end=False)


class Backend(NamedTuple):
    protocol: WireFormat
    port: int
    flush_route: str | None = None


BACKENDS = {
    "spillover": Backend(COMPLETIONS, 30000, "/flush_cache"),
    "spillover-chat": Backend(CHAT, 30000, "/flush_cache"),
    "sglang": Backend(GENERATE, 30000, "/flush_cache"),
    "sglang-oai": Backend(COMPLETIONS, 30000, "/flush_cache"),
    "sglang-oai-chat": Backend(CHAT, 30000, "/flush_cache"),
    "vllm": Backend(COMPLETIONS, 8000, "/reset_prefix_cache"),
    "vllm-chat": Backend(CHAT, 8000, "/reset_prefix_cache"),
    "lmdeploy": Backend(COMPLETIONS, 23333),
    "lmdeploy-chat": Backend(CHAT, 23333),
    "openai": Backend(COMPLETIONS, 8000),
    "openai-chat": Backend(CHAT, 8000),
    "trt": Backend(TRITON, 8000),
}
