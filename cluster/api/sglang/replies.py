"""Replies in SGLang's words. Its streams are cumulative: a reply is sent again, whole, whenever it has grown."""

import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

from msgspec import Raw, to_builtins

from spillover.cluster.api.http.responses import encoded
from spillover.cluster.inputs.generation import Delta, Generation
from spillover.cluster.inputs.tokenizer import Tokenizer
from spillover.workers.logprobs import Logprobs
from spillover.workers.messages import FinishReason

Json = dict[str, Any]
_Entry = tuple[float | None, int, str | None]  # a log-probability, a token id and its text

_ENTRIES_PER_TOKEN = 4096  # that a stream may send again for each new token: about half a millisecond


class Reply:
    """One sample's. It counts the deltas that it is given, since the generation may be further on than its reader."""

    def __init__(
        self,
        generation: Generation,
        rid: str,
        *,
        has_text: bool,
        has_prompt_ids: bool,
        first_listed: int,
        labels: Tokenizer | None,
    ) -> None:
        """With log-probabilities, the prompt is listed from `first_listed`, and `labels` adds each token's text."""
        self._generation = generation
        self._rid = rid
        self._has_text = has_text
        self._has_prompt_ids = has_prompt_ids
        self._first_listed = first_listed
        self._began = time.monotonic()
        self._text = ""
        self._tokens: list[int] = []
        self._unsent: list[Delta] = []
        self._input, self._output = _Scores(labels), _Scores(labels)

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        """A stream's next event, if one is due. A reply with many log-probabilities is too costly for every token."""
        self._unsent += deltas
        if not deltas[-1].finish_reason and self._tokens and len(self._unsent) < self._size() // _ENTRIES_PER_TOKEN:
            return []
        unsent, self._unsent = self._unsent, []
        return [self.grow(unsent)]

    def _size(self) -> int:
        """How many log-probabilities the reply has."""
        generation, num_top = self._generation, self._generation.command.sampling.logprobs
        return 0 if num_top is None else (len(generation.prompt_logprobs) + len(generation.output)) * (1 + num_top)

    def grow(self, deltas: list[Delta]) -> Json:
        """The whole reply so far. The next call changes its lists."""
        generation, finish_reason = self._generation, deltas[-1].finish_reason
        self._text += "".join(delta.text for delta in deltas)
        self._tokens += [delta.token for delta in deltas if delta.token is not None]
        meta_info = _meta_info(generation, self._rid, finish_reason) | {"completion_tokens": len(self._tokens)}
        if generation.command.sampling.logprobs is not None:
            meta_info |= self._logprobs(deltas)
        if finish_reason:
            meta_info["e2e_latency"] = time.monotonic() - self._began
        reply: Json = {"text": self._text} if self._has_text else {}
        if self._has_prompt_ids:
            reply["prompt_token_ids"] = generation.command.prompt
        return reply | {"output_ids": self._tokens, "meta_info": meta_info}

    def _logprobs(self, deltas: list[Delta]) -> Json:
        command = self._generation.command
        if not self._input.chosen:  # An aborted request may have no scores for its prompt.
            listed = command.prompt[self._first_listed :]
            self._input.add(zip(listed, chain([None], self._generation.prompt_logprobs), strict=False))
        self._output.add((delta.token, delta.logprobs) for delta in deltas if delta.token is not None)
        logprobs = {
            "input_token_logprobs": self._input.chosen,
            "output_token_logprobs": self._output.chosen,
            "output_token_logprobs_length": len(self._output.chosen),
        }
        top = {"input_top_logprobs": self._input.top, "output_top_logprobs": self._output.top}
        return logprobs | top if command.sampling.logprobs else logprobs


class _Scores:
    """The log-probabilities of a run of tokens, and of the likeliest tokens at each place."""

    def __init__(self, labels: Tokenizer | None) -> None:
        self.chosen: list[_Entry] = []
        self.top: list[Raw] = []
        self._labels = labels

    def add(self, scored: Iterable[tuple[int, Logprobs | None]]) -> None:
        for token, logprobs in scored:
            self.chosen.append(self._entry(token, logprobs.chosen if logprobs else None))
            self.top.append(encoded(logprobs and [self._entry(*candidate) for candidate in logprobs.top]))

    def _entry(self, token: int, logprob: float | None) -> _Entry:
        return logprob, token, self._labels.token_text(token) if self._labels else None


def embedding_reply(generation: Generation, rid: str) -> Raw:
    meta_info = _meta_info(generation, rid, generation.finish_reason)
    return encoded({"embedding": generation.embedding.tolist(), "meta_info": meta_info})


def _meta_info(generation: Generation, rid: str, finish_reason: FinishReason | None) -> Json:
    return {
        "id": rid,
        "finish_reason": _describe_finish(generation, finish_reason),
        "prompt_tokens": generation.prompt_tokens,
        "cached_tokens": generation.cached.total,
        "cached_tokens_details": to_builtins(generation.cached),
    }


def _describe_finish(generation: Generation, finish_reason: FinishReason | None) -> Json | None:
    match finish_reason:
        case "stop":
            return {"type": "stop", "matched": generation.matched_stop}
        case "length":
            return {"type": "length", "length": generation.completion_tokens}
        case "abort":
            return {"type": "abort", "message": "the request was aborted", "status_code": None, "err_type": None}
    return None
