"""The one request type that every API translates to: checked input, the replica's command, and its outputs as text.

Whatever a `Generation` accepts can be sent to a replica and run there, so a bad request fails alone, and early.
"""

import copy
import reprlib
import secrets
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from spillover.cluster.inputs.constraints import check_constraint
from spillover.cluster.inputs.tokenizer import TextStream, Tokenizer
from spillover.cluster.inputs.validation import (
    check_flag,
    check_integer,
    check_list,
    check_number,
    check_string,
    check_token_ids,
    past_context,
)
from spillover.errors import NonFiniteError, ReplicaError, RequestError
from spillover.hicache.names import Namespace
from spillover.hicache.status import CachedTokens
from spillover.workers.logprobs import Logprobs, PackedLogprobs, unpack_logprobs
from spillover.workers.messages import Constraint, FinishReason, Generate, Output, ReplicaInfo, Sampling

MAX_LOGPROBS = 20
MAX_TEMPERATURE = 100
MAX_PRIORITY = 100
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIAS = 100  # either way
MAX_BIASED_TOKENS = 16384
MAX_PENALTY = 2  # presence and frequency, either way
MAX_REPETITION_PENALTY = 100  # and 1 over it
MAX_PROMPT_LOGPROBS = 1 << 20  # positions times entries, which all arrive in one message

_GREEDY_BELOW_TEMPERATURE = 1e-5  # dividing the logits by much less would overflow


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop."""

    max_tokens: int | None = None  # None is the rest of the context; 0 only computes the prompt
    min_tokens: int = 0  # nothing stops the request before it has this many
    # For these five, None means the model's generation_config.json in Engine and OpenAI's routes, and else no effect:
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 is no limit
    top_p: float | None = None
    min_p: float | None = None  # drops tokens whose probability is below this share of the likeliest's
    repetition_penalty: float | None = None  # scales the logit of each token in the prompt or the output

    presence_penalty: float = 0.0  # taken from the logit of each token in the output
    frequency_penalty: float = 0.0  # likewise, for each time that it is there
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # None draws one
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report the chosen token's, and this many of the likeliest
    prompt_logprobs: int | None = None  # likewise for the prompt's tokens
    prompt_logprobs_from: int = 0  # the first position to report; only what is before it can come from the cache
    skip_special_tokens: bool = True
    include_stop_text: bool = False  # show the stop string or token that ended the request
    # At most one of these constrains the output:
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    @property
    def constraints(self) -> tuple[object, object, object, object]:
        return self.json_schema, self.regex, self.choice, self.grammar

    @property
    def is_constrained(self) -> bool:
        return any(each is not None for each in self.constraints)


class Pooling:
    """In place of `SamplingParams`, asks for the prompt's embedding and no tokens."""


@dataclass(frozen=True, slots=True)
class Delta:
    """What one token added. The text may be empty, or belong to earlier tokens too."""

    text: str
    token: int | None  # None if the request was aborted, or has `max_tokens=0`
    packed_logprobs: bytes | None = field(default=None, repr=False)
    finish_reason: FinishReason | None = None
    prompt_logprobs: Sequence[Logprobs | None] | None = None  # in the first delta, if asked for

    @property
    def logprobs(self) -> Logprobs | None:
        return unpack_logprobs(self.packed_logprobs)


class Generation:
    """One request. Send `command`, and pass each of its outputs to `take` until a delta has a finish reason.

    Only this side sees text, so when a stop string ends the request the replica is still running it: the delta has a
    finish reason that the output lacks, and the caller sends `Abort`.

    `is_new_text` says that the output does not go on from the prompt's text, as a chat's answer does not.
    `constraint` is that of `params`, if it has been checked already.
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
        is_new_text: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        if not isinstance(params, SamplingParams | Pooling):
            raise RequestError(f"params must be a SamplingParams, not {reprlib.repr(params)}")
        if not (length := len(check_list(prompt_ids, "prompt"))):
            raise RequestError("the prompt is empty")
        if isinstance(params, Pooling):
            params, sampling = SamplingParams(), _pooling(length, info)
        else:
            sampling = _sampling(params, length, info, tokenizer.eos_id if tokenizer else None)
        prompt = check_token_ids(prompt_ids, "prompt", info.vocab_size)  # After its length: this reads every id.
        stop = _stop_strings(params.stop)
        if stop and tokenizer is None:
            raise RequestError("stop strings need a tokenizer; use stop_token_ids")

        self.command = Generate(
            request_id=secrets.token_hex(16),
            prompt=prompt,
            sampling=sampling,
            logit_bias=_logit_bias(params.logit_bias, info.vocab_size),
            constraint=constraint or check_constraint(*params.constraints),
            namespace=Namespace(check_string(tenant, "tenant"), check_string(cache_salt, "cache_salt")),
            no_store=check_flag(no_store, "no_store"),
            priority=check_integer(priority, "priority", least=-MAX_PRIORITY, most=MAX_PRIORITY),
        )
        self.prompt_tokens = len(prompt)
        self._include_stop_text = check_flag(params.include_stop_text, "include_stop_text")
        skip_special_tokens = check_flag(params.skip_special_tokens, "skip_special_tokens")
        self._open_text: partial[TextStream] | None = None
        if tokenizer and not sampling.embed:
            self._open_text = partial(
                TextStream,
                tokenizer,
                () if is_new_text else prompt,
                stop,
                skip_special_tokens=skip_special_tokens,
                include_stop_text=self._include_stop_text,
                min_tokens=sampling.min_tokens,
            )
        self._start_output()

    def next_sample(self) -> Self:
        """The same request with the next seed and no output. It shares the checked input, which nothing changes."""
        sampling = replace(self.command.sampling, seed=(self.command.sampling.seed + 1) % 2**64)
        sample = copy.copy(self)
        sample.command = replace(self.command, request_id=secrets.token_hex(16), sampling=sampling)
        sample._start_output()
        return sample

    def _start_output(self) -> None:
        self.output: list[int] = []
        self.cached = CachedTokens()
        self.embedding = array("f")
        self.prompt_logprobs = PackedLogprobs()  # by position from `prompt_logprobs_from`; None for 0
        self.finish_reason: FinishReason | None = None
        self.matched_stop: str | int | None = None  # the string or token that stopped it
        self._text = self._open_text() if self._open_text else None

    @property
    def completion_tokens(self) -> int:
        return len(self.output)

    def hides(self, token: int) -> bool:
        """Whether this token of the output is left out of its text."""
        return self._text is None or self._text.hides(token)

    def next_command(self) -> Generate:
        """`command` under a new id, going on from the output so far: what a router sends to each replica it tries."""
        return replace(self.command, request_id=secrets.token_hex(16), output=list(self.output))

    def take(self, output: Output) -> Delta:
        """Raises if the replica refused the request, or could not run it. Outputs after the finish add nothing."""
        if self.finish_reason:
            return Delta("", None, finish_reason=self.finish_reason)
        self.finish_reason = output.finish_reason
        if output.error is not None:
            kind = NonFiniteError if output.is_non_finite else ReplicaError if output.is_fault else RequestError
            raise kind(output.error)
        if output.cached is not None and not self.output:  # A resumed request hits its own pages.
            self.cached = output.cached
        if output.prompt_logprobs is not None:
            unscored = [b""] if self.command.sampling.prompt_logprobs_from == 0 else []
            self.prompt_logprobs = PackedLogprobs(unscored + output.prompt_logprobs)
        if output.finish_reason == "stop":
            self.matched_stop = output.token
        if output.embedding is not None:  # The token that comes with it is a by-product.
            self.embedding.frombytes(output.embedding)
        elif output.token is not None:
            self.output.append(output.token)

        text = ""
        if self._text:
            if output.token is not None and (output.finish_reason != "stop" or self._include_stop_text):
                text += self._text.push(output.token)
            if output.finish_reason:
                text += self._text.finish()
            if self._text.stopped:
                self.finish_reason, self.matched_stop = "stop", self._text.matched
        scores = None if output.prompt_logprobs is None else self.prompt_logprobs
        return Delta(text, output.token, output.logprobs, self.finish_reason, scores)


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
        raise type(error)(f"{name}: {error}") from None


def _pooling(prompt_tokens: int, info: ReplicaInfo) -> Sampling:
    if prompt_tokens > info.context_length:
        raise past_context(info.context_length, f"the prompt has {prompt_tokens} tokens; shorten it")
    return Sampling(max_tokens=1, seed=0, temperature=0.0, embed=True)


def _sampling(params: SamplingParams, prompt_tokens: int, info: ReplicaInfo, eos_id: int | None) -> Sampling:
    """`eos_id` is the tokenizer's end token. Replicas know only those that the model's configs name."""
    temperature = check_number(_given(params.temperature, 1), "temperature", most=MAX_TEMPERATURE)
    top_p = check_number(_given(params.top_p, 1), "top_p", most=1)
    # The likeliest token holds at least 1 / vocab_size, so a smaller top_p keeps it alone.
    if temperature < _GREEDY_BELOW_TEMPERATURE or top_p * info.vocab_size <= 1:
        temperature, top_p = 0.0, 1.0
    top_k = check_integer(_given(params.top_k, 0), "top_k", least=-1)

    if (num_ids := len(check_list(params.stop_token_ids, "stop_token_ids"))) > MAX_STOP_TOKEN_IDS:
        raise RequestError(f"stop_token_ids has {num_ids} ids; the limit is {MAX_STOP_TOKEN_IDS}")
    stop_token_ids = check_token_ids(params.stop_token_ids, "stop_token_ids", info.vocab_size)
    ignore_eos = check_flag(params.ignore_eos, "ignore_eos")
    if eos_id is not None and eos_id < info.vocab_size and not ignore_eos:
        stop_token_ids = [*stop_token_ids, eos_id]

    max_tokens = _max_tokens(params.max_tokens, prompt_tokens, info.context_length)
    min_tokens = check_integer(params.min_tokens, "min_tokens", least=0)
    if min_tokens > max_tokens:
        raise RequestError(f"min_tokens is {reprlib.repr(min_tokens)}, but the output can have at most {max_tokens}")

    prompt_logprobs = _num_logprobs(params.prompt_logprobs, "prompt_logprobs", info.vocab_size)
    first = check_integer(params.prompt_logprobs_from, "prompt_logprobs_from", least=0, most=prompt_tokens)
    if prompt_logprobs and (num_entries := (prompt_tokens - first) * prompt_logprobs) > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"prompt_logprobs of {prompt_logprobs} for {prompt_tokens - first} tokens make {num_entries} entries; "
            f"the limit is {MAX_PROMPT_LOGPROBS}"
        )

    return Sampling(
        max_tokens=max_tokens,
        seed=secrets.randbits(64) if params.seed is None else check_integer(params.seed, "seed") % 2**64,
        temperature=temperature,
        top_k=top_k if 0 < top_k < info.vocab_size else 0,
        top_p=top_p,
        min_p=check_number(_given(params.min_p, 0), "min_p", most=1),
        presence_penalty=_penalty(params.presence_penalty, "presence_penalty"),
        frequency_penalty=_penalty(params.frequency_penalty, "frequency_penalty"),
        repetition_penalty=check_number(
            _given(params.repetition_penalty, 1),
            "repetition_penalty",
            least=1 / MAX_REPETITION_PENALTY,
            most=MAX_REPETITION_PENALTY,
        ),
        min_tokens=min_tokens,
        ignore_eos=ignore_eos,
        stop_token_ids=tuple(stop_token_ids),
        logprobs=_num_logprobs(params.logprobs, "logprobs", info.vocab_size),
        prompt_logprobs=prompt_logprobs,
        prompt_logprobs_from=first,
    )


def _given(value: object, otherwise: float) -> object:
    return otherwise if value is None else value


def _penalty(value: object, name: str) -> float:
    return check_number(value, name, least=-MAX_PENALTY, most=MAX_PENALTY)


def _num_logprobs(value: object, name: str, vocab_size: int) -> int | None:
    return None if value is None else min(check_integer(value, name, least=0, most=MAX_LOGPROBS), vocab_size)


def _logit_bias(biases: object, vocab_size: int) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {reprlib.repr(biases)}")
    if len(biases) > MAX_BIASED_TOKENS:
        raise RequestError(f"logit_bias has {len(biases)} tokens; the limit is {MAX_BIASED_TOKENS}")
    return {
        token: check_number(bias, f"logit_bias[{token}]", least=-MAX_LOGIT_BIAS, most=MAX_LOGIT_BIAS)
        for token, bias in zip(check_token_ids(list(biases), "logit_bias", vocab_size), biases.values(), strict=True)
    }


def _max_tokens(asked: int | None, prompt_tokens: int, context_length: int) -> int:
    max_tokens = None if asked is None else check_integer(asked, "max_tokens", least=0, most=2**63 - 1)
    room = context_length - prompt_tokens
    if room < (0 if max_tokens == 0 else 1):
        raise past_context(
            context_length, f"the prompt has {prompt_tokens} tokens, which leaves no room for output; shorten it"
        )
    if max_tokens is not None and max_tokens > room:
        raise past_context(
            context_length,
            f"the prompt has {prompt_tokens} tokens and max_tokens is {max_tokens}, which make "
            f"{prompt_tokens + max_tokens}; shorten the prompt or ask for at most {room}",
        )
    return room if max_tokens is None else max_tokens


def _stop_strings(stop: object) -> list[str]:
    """Some clients send an empty string to mean none."""
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence):
        raise RequestError(f"stop must be a string or a list of strings, not {reprlib.repr(stop)}")
    if len(strings) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(strings)} strings; the limit is {MAX_STOP_STRINGS}")
    return [string for string in strings if check_string(string, "a stop string")]
