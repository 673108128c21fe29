"""The one request type that every API translates to: checked input, the replica's command, and its outputs as text.

Whatever a `Generation` accepts can be sent to a replica and run there, so a bad request fails alone, and early.
"""

import reprlib
import secrets
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from msgspec.structs import replace

from spillover.cluster.text import TextStream, Tokenizer, check_unicode
from spillover.errors import RequestError
from spillover.hicache.status import CachedTokens
from spillover.workers.messages import FinishReason, Generate, Logprobs, Output, ReplicaInfo, Sampling

MAX_LOGPROBS = 20
MAX_TEMPERATURE = 100
MAX_PRIORITY = 100
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_STRING_LENGTH = 1024  # characters in a stop string, a tenant or a salt

_GREEDY_BELOW_TEMPERATURE = 1e-5  # dividing the logits by much less would overflow


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop."""

    max_tokens: int | None = None  # None is the rest of the context
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 is no limit
    top_p: float = 1.0
    seed: int | None = None  # None draws one
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report the chosen token's, and this many of the likeliest


class Pooling:
    """In place of `SamplingParams`, asks for the prompt's embedding and no tokens."""


@dataclass(frozen=True, slots=True)
class Delta:
    """What one token added. The text may be empty, or belong to earlier tokens too."""

    text: str
    token: int | None  # None if the request was aborted
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None


class Generation:
    """One request. Send `command`, and pass each of its outputs to `take` until a delta has a finish reason.

    Only this side sees text, so when a stop string ends the request the replica is still running it: the delta has a
    finish reason that the output lacks, and the caller sends `Abort`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        info: ReplicaInfo,
        prompt_ids: Sequence[int],
        params: SamplingParams | Pooling,
        *,
        tenant: str = "",
        cache_salt: str = "",
        no_store: bool = False,
        priority: int = 0,
    ) -> None:
        if not isinstance(params, SamplingParams | Pooling):
            raise RequestError(f"params must be a SamplingParams, not {reprlib.repr(params)}")
        prompt = _token_ids(prompt_ids, "prompt", info.vocab_size)
        if not prompt:
            raise RequestError("the prompt is empty")
        if isinstance(params, Pooling):
            stop, sampling = [], _pooling(len(prompt), info)
        else:
            stop, sampling = _stop_strings(params.stop), _sampling(params, len(prompt), info)
        if stop and tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids")

        self.command = Generate(
            request_id=secrets.token_hex(16),
            prompt=prompt,
            sampling=sampling,
            tenant=_string(tenant, "tenant"),
            cache_salt=_string(cache_salt, "cache_salt"),
            no_store=_flag(no_store, "no_store"),
            priority=_integer(priority, "priority", least=-MAX_PRIORITY, most=MAX_PRIORITY),
        )
        self.prompt_tokens = len(prompt)
        self.output: list[int] = []
        self.cached = CachedTokens()
        self.embedding = array("f")
        self.finish_reason: FinishReason | None = None
        self._text = TextStream(tokenizer, prompt, stop) if tokenizer and not sampling.embed else None

    @property
    def completion_tokens(self) -> int:
        return len(self.output)

    def next_command(self) -> Generate:
        """`command` under a new id, going on from the output so far: what a router sends to each replica it tries."""
        return replace(self.command, request_id=secrets.token_hex(16), output=list(self.output))

    def take(self, output: Output) -> Delta:
        """Raises RequestError if the replica refused the request. Outputs that follow the finish add nothing."""
        if self.finish_reason:
            return Delta("", None, finish_reason=self.finish_reason)
        self.finish_reason = output.finish_reason
        if output.error is not None:
            raise RequestError(output.error)
        if output.cached is not None and not self.output:  # A resumed request hits its own pages.
            self.cached = output.cached
        if output.embedding is not None:  # The token that comes with it is a by-product.
            self.embedding.frombytes(output.embedding)
        elif output.token is not None:
            self.output.append(output.token)

        text = ""
        if self._text:
            if output.token is not None and output.finish_reason != "stop":
                text += self._text.push(output.token)
            if output.finish_reason:
                text += self._text.finish()
            if self._text.stopped:
                self.finish_reason = "stop"
        return Delta(text, output.token, output.logprobs, self.finish_reason)


def as_batch(prompts: object) -> Sequence[Any]:
    """A list of prompts as it is, and one prompt, of text or token ids, as a list of one."""
    if isinstance(prompts, Sequence) and not isinstance(prompts, str) and prompts and isinstance(prompts[0], Sequence):
        return prompts
    return [prompts]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Says which request of a batch was refused."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None


def _pooling(prompt_tokens: int, info: ReplicaInfo) -> Sampling:
    if prompt_tokens > info.context_length:
        raise RequestError(
            f"the prompt has {prompt_tokens} tokens, but the context length is {info.context_length} tokens; "
            "shorten the prompt"
        )
    return Sampling(max_tokens=1, seed=0, temperature=0.0, embed=True)


def _sampling(params: SamplingParams, prompt_tokens: int, info: ReplicaInfo) -> Sampling:
    temperature = _number(params.temperature, "temperature", MAX_TEMPERATURE)
    top_p = _number(params.top_p, "top_p", 1)
    # The likeliest token holds at least 1 / vocab_size, so a smaller top_p keeps it alone.
    if temperature < _GREEDY_BELOW_TEMPERATURE or top_p * info.vocab_size <= 1:
        temperature, top_p = 0.0, 1.0
    top_k = _integer(params.top_k, "top_k", least=-1)

    stop_token_ids = _token_ids(params.stop_token_ids, "stop_token_ids", info.vocab_size)
    if len(stop_token_ids) > MAX_STOP_TOKEN_IDS:
        raise RequestError(f"stop_token_ids has {len(stop_token_ids)} ids; the limit is {MAX_STOP_TOKEN_IDS}")

    logprobs = params.logprobs
    if logprobs is not None:
        logprobs = min(_integer(logprobs, "logprobs", least=0, most=MAX_LOGPROBS), info.vocab_size)

    return Sampling(
        max_tokens=_max_tokens(params.max_tokens, prompt_tokens, info.context_length),
        seed=secrets.randbits(64) if params.seed is None else _integer(params.seed, "seed") % 2**64,
        temperature=temperature,
        top_k=top_k if 0 < top_k < info.vocab_size else 0,
        top_p=top_p,
        ignore_eos=_flag(params.ignore_eos, "ignore_eos"),
        stop_token_ids=tuple(stop_token_ids),
        logprobs=logprobs,
    )


def _max_tokens(asked: int | None, prompt_tokens: int, context_length: int) -> int:
    max_tokens = None if asked is None else _integer(asked, "max_tokens", least=1)
    room = context_length - prompt_tokens
    if room < 1:
        raise RequestError(
            f"the prompt has {prompt_tokens} tokens, but the context length is {context_length} tokens, "
            "prompt and output together; shorten the prompt"
        )
    if max_tokens is not None and max_tokens > room:
        raise RequestError(
            f"the prompt's {prompt_tokens} tokens and max_tokens {max_tokens} make {prompt_tokens + max_tokens}, "
            f"but the context length is {context_length} tokens; shorten the prompt or ask for at most {room}"
        )
    return max_tokens or room


def _stop_strings(stop: object) -> list[str]:
    """Some clients send an empty string to mean none."""
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence):
        raise RequestError(f"stop must be a string or a list of strings, not {reprlib.repr(stop)}")
    if len(strings) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(strings)} strings; the limit is {MAX_STOP_STRINGS}")
    return [string for string in strings if _string(string, "a stop string")]


def _token_ids(values: object, name: str, vocab_size: int) -> list[int]:
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {reprlib.repr(values)}")
    token_ids = [value if type(value) is int else _integer(value, f"a token id in {name}") for value in values]
    for extreme in min(token_ids, default=0), max(token_ids, default=0):
        if not 0 <= extreme < vocab_size:
            raise RequestError(f"{name} has token id {extreme}, outside the vocabulary of 0 to {vocab_size - 1}")
    return token_ids


def _integer(value: object, name: str, *, least: int | None = None, most: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise RequestError(f"{name} must be an integer, not {reprlib.repr(value)}")
    number = int(value)
    if least is not None and number < least:
        raise RequestError(f"{name} must be at least {least}, not {reprlib.repr(number)}")
    if most is not None and number > most:
        raise RequestError(f"{name} must be at most {most}, not {reprlib.repr(number)}")
    return number


def _number(value: object, name: str, most: float) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or value < 0 or not value <= most:  # NaN fails the last
        raise RequestError(f"{name} must be a number from 0 to {most}, not {reprlib.repr(value)}")
    return float(value)


def _string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {reprlib.repr(value)}")
    if len(value) > MAX_STRING_LENGTH:
        raise RequestError(f"{name} has {len(value)} characters; the limit is {MAX_STRING_LENGTH}")
    check_unicode(value, name)
    return str(value)


def _flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}")
    return value
