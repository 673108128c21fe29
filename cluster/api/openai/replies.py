"""OpenAI's replies. A whole reply and a chunk are built from deltas by the same code, so they cannot disagree."""

import base64
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from msgspec import Raw

from spillover.cluster.api.http.responses import SlicedJson, encoded
from spillover.cluster.api.openai.chat_requests import ChatRequest
from spillover.cluster.api.openai.requests import CompletionRequest, GenerationRequest
from spillover.cluster.inputs.chat.turn import ToolCallPart
from spillover.cluster.inputs.generation import Delta, Generation
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.hicache.status import CachedTokens
from spillover.workers.logprobs import Logprobs

Json = dict[str, Any]


class Choice(ABC):
    """Words one generation. Give it each delta once, in order."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationRequest, generation: Generation, tokenizer: Tokenizer | None) -> None:
        self.generation = generation
        self.num_tokens = 0  # worded so far
        self._request = body
        self._tokenizer = tokenizer
        self._wants_logprobs = generation.command.sampling.logprobs is not None
        self._wants_ids = body.return_token_ids or tokenizer is None
        self._is_first = True

    def word(self, index: int, deltas: Sequence[Delta]) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": deltas[-1].finish_reason, **self._content(deltas)}
        tokens = [delta.token for delta in deltas if delta.token is not None]
        if self._wants_ids:
            choice["token_ids"] = tokens
        if deltas[-1].finish_reason:
            matched = self.generation.matched_stop
            was_asked = isinstance(matched, str) or matched in self._request.stop_token_ids
            choice |= {"matched_stop": matched, "stop_reason": matched if was_asked else None}  # SGLang's, vLLM's
        self.num_tokens += len(tokens)
        self._is_first = False
        return choice

    def about_reply(self) -> Json:
        """What goes beside `choices`, in a whole reply or a first chunk."""
        return {}

    @abstractmethod
    def _content(self, deltas: Sequence[Delta]) -> Json: ...

    def _about_prompt(self) -> Json:
        """In vLLM's shape. A token outside the likeliest has no known rank."""
        prompt, about = self.generation.command.prompt, dict[str, Any]()
        if self._request.return_token_ids:
            about["prompt_token_ids"] = prompt
        if self._request.prompt_logprobs is not None:
            about["prompt_logprobs"] = [
                encoded(logprobs and self._ranked(token, logprobs)) for token, logprobs in self._scored_prompt()
            ]
        return about

    def _scored_prompt(self) -> Iterable[tuple[int, Logprobs | None]]:
        """Nothing, for a request that was aborted before its first token."""
        return zip(self.generation.command.prompt, self.generation.prompt_logprobs, strict=False)

    def _ranked(self, chosen: int, logprobs: Logprobs) -> dict[int, Json]:
        ranked = [(chosen, logprobs.chosen, None), *((*top, rank) for rank, top in enumerate(logprobs.top, 1))]
        return {
            token: {"logprob": value, "rank": rank, "decoded_token": self._label(token)}
            for token, value, rank in ranked
        }

    def _label(self, token: int) -> str:
        if self._tokenizer is None or self._request.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""


class CompletionChoice(Choice):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: CompletionRequest, generation: Generation, tokenizer: Tokenizer | None, echo: str | None
    ) -> None:
        super().__init__(body, generation, tokenizer)
        self._echo = echo
        self._text_offset = 0

    def _content(self, deltas: Sequence[Delta]) -> Json:
        echo = self._echo if self._is_first else None
        content: Json = {"text": (echo or "") + "".join([delta.text for delta in deltas])}
        if self._wants_logprobs:
            columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if echo is not None:
                self._score_echo(columns, echo)
            for token, logprobs in _scored(deltas):
                self._score(columns, token, logprobs, is_shown=not self.generation.hides(token))
            content["logprobs"] = columns
        return content | self._about_prompt() if self._is_first else content

    def _score_echo(self, columns: Json, echo: str) -> None:
        for token, logprobs in self._scored_prompt():
            self._score(columns, token, logprobs)
        # The tokens may begin with what the text lacks: a start token, or a space.
        if surplus := self._text_offset - len(echo):
            columns["text_offset"] = [max(offset - max(surplus, 0), 0) for offset in columns["text_offset"]]
            self._text_offset = len(echo)

    def _score(self, columns: Json, token: int, logprobs: Logprobs | None, *, is_shown: bool = True) -> None:
        columns["tokens"].append(self._label(token))
        columns["token_logprobs"].append(logprobs and logprobs.chosen)
        top = logprobs and {self._label(each): value for each, value in [*logprobs.top, (token, logprobs.chosen)]}
        columns["top_logprobs"].append(encoded(top))
        columns["text_offset"].append(self._text_offset)
        if is_shown:  # Counts the characters that begin in this token, which may end in a later one.
            self._text_offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))


class ChatChoice(Choice):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: Generation, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, generation, tokenizer)
        self._chat = body

    def about_reply(self) -> Json:
        return self._about_prompt()

    def _content(self, deltas: Sequence[Delta]) -> Json:
        turn, finish_reason = self.generation.turn, deltas[-1].finish_reason
        assert turn is not None
        part = turn.read([delta.text for delta in deltas], is_last=bool(finish_reason))
        message: Json = {"role": "assistant"} if self._is_first else {}
        message["content"] = part.content or (None if part.tool_calls or part.reasoning else "")
        if part.reasoning and self._chat.include_reasoning:
            message["reasoning_content"] = message["reasoning"] = part.reasoning  # SGLang's name, vLLM's
        if part.tool_calls:
            message["tool_calls"] = list(map(self._tool_call, part.tool_calls))
        content: Json = {"delta" if self._chat.stream else "message": message}
        if finish_reason:
            content["finish_reason"] = turn.finish_reason(finish_reason)
        if self._wants_logprobs:
            content["logprobs"] = {"content": [encoded(self._with_top(*each)) for each in _scored(deltas)]}
        return content

    def _tool_call(self, call: ToolCallPart) -> Json:
        place = {"index": call.index} if self._chat.stream else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}

    def _with_top(self, token: int, logprobs: Logprobs) -> Json:
        return self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*top) for top in logprobs.top]}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self._bytes(token))}


class Reply:
    """`choices` has each prompt's `n` samples in turn. A prompt is charged once, as its first sample found it."""

    def __init__(self, body: GenerationRequest, model: str, choices: Sequence[Choice]) -> None:
        self._request = body
        self._choices = choices
        first = choices[0]
        self.id = first.id_prefix + first.generation.command.request_id
        self._head = {
            "id": self.id,
            "object": first.chunk_object if body.stream else first.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._is_first = True

    def whole(self, deltas: Iterable[Sequence[Delta]]) -> Json:
        choices = [SlicedJson(self._choices[index].word(index, own)) for index, own in enumerate(deltas)]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._choices[0].about_reply()}

    def chunks(self, index: int, deltas: Sequence[Delta]) -> Iterator[Json]:
        """One for each token, even if it adds no text, since benchmarks time the chunks."""
        choice = self._choices[index]
        for delta in deltas:
            chunk = {**self._head, "choices": [choice.word(index, [delta])]}
            if self._is_first:
                chunk |= choice.about_reply()
                self._is_first = False
            if self._request.stream_options.continuous_usage_stats:
                chunk["usage"] = usage([choice.generation], choice.num_tokens)
            yield chunk

    def ending(self) -> list[Json]:
        is_wanted = self._request.stream_options.include_usage
        return [{**self._head, "choices": [], "usage": self._usage()}] if is_wanted else []

    def _usage(self) -> Json:
        charged = [choice.generation for choice in self._choices[:: self._request.n]]
        return usage(charged, sum(choice.num_tokens for choice in self._choices))


def embedding_entry(index: int, generation: Generation, encoding_format: str) -> Raw:
    vector = generation.embedding
    value = base64.b64encode(vector).decode() if encoding_format == "base64" else vector.tolist()
    return encoded({"object": "embedding", "index": index, "embedding": value})


def usage(charged: Sequence[Generation], completion_tokens: int | None = None) -> Json:
    prompt_tokens = sum(each.prompt_tokens for each in charged)
    cached = {tier: sum(getattr(each.cached, tier) for each in charged) for tier in CachedTokens.__struct_fields__}
    return {
        "prompt_tokens": prompt_tokens,
        **({} if completion_tokens is None else {"completion_tokens": completion_tokens}),
        "total_tokens": prompt_tokens + (completion_tokens or 0),
        "prompt_tokens_details": {"cached_tokens": sum(cached.values()), "cached_tokens_details": cached},
    }


def _scored(deltas: Iterable[Delta]) -> Iterator[tuple[int, Logprobs]]:
    return ((each.token, logprobs) for each in deltas if each.token is not None and (logprobs := each.logprobs))
