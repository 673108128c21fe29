"""OpenAI's replies. A whole reply and a chunk are built from deltas by the same code, so they cannot disagree."""

import base64
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from msgspec import Raw, json

from spillover.cluster.generation import Delta, Generation
from spillover.cluster.text import Tokenizer
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import Logprobs

Json = dict[str, Any]


class Replies(ABC):
    """Words one request's answer. Give it each delta once, in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, tokenizer: Tokenizer, model: str) -> None:
        self._generation = generation
        self._tokenizer = tokenizer
        self._wants_logprobs = generation.command.sampling.logprobs is not None
        self._head = {"id": self.id_prefix + generation.command.request_id, "created": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choice = self._choice(deltas, streamed=False)
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [self._choice([delta], streamed=True)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, text: str, *, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...

    def _choice(self, deltas: Sequence[Delta], *, streamed: bool) -> Json:
        return {
            "index": 0,
            **self._content("".join(delta.text for delta in deltas), streamed=streamed),
            "logprobs": self._logprobs(deltas) if self._wants_logprobs else None,
            "finish_reason": deltas[-1].finish_reason,
        }

    def _usage(self) -> Json:
        generation = self._generation
        return usage([generation]) | {"completion_tokens": generation.completion_tokens}


class CompletionReplies(Replies):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    _text_offset = 0

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        label = self._tokenizer.token_text
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprobs in _scored(deltas):
            columns["tokens"].append(label(token))
            columns["token_logprobs"].append(logprobs.chosen)
            columns["top_logprobs"].append({label(t): value for t, value in [*logprobs.top, (token, logprobs.chosen)]})
            columns["text_offset"].append(self._text_offset)
            # Counts the characters that begin in this token, which may end in a later one.
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return columns


class ChatReplies(Replies):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_given = False

    def _content(self, text: str, *, streamed: bool) -> Json:
        message = {"content": text} if self._role_given else {"role": "assistant", "content": text}
        self._role_given = True
        return {"delta" if streamed else "message": message}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        return {
            "content": [
                self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*top) for top in logprobs.top]}
                for token, logprobs in _scored(deltas)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def embedding_entry(index: int, generation: Generation, encoding_format: str) -> Raw:
    """Already encoded, so that a large batch need not be encoded in one go."""
    vector = generation.embedding
    value = base64.b64encode(vector).decode() if encoding_format == "base64" else vector.tolist()
    return Raw(json.encode({"object": "embedding", "index": index, "embedding": value}))


def usage(generations: Sequence[Generation]) -> Json:
    prompt_tokens = sum(each.prompt_tokens for each in generations)
    cached = {tier: sum(getattr(each.cached, tier) for each in generations) for tier in CachedTokens.__struct_fields__}
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + sum(each.completion_tokens for each in generations),
        "prompt_tokens_details": {"cached_tokens": sum(cached.values()), "cached_tokens_details": cached},
    }


def _scored(deltas: Sequence[Delta]) -> Iterator[tuple[int, Logprobs]]:
    return ((delta.token, delta.logprobs) for delta in deltas if delta.token is not None and delta.logprobs)
