"""Checks of one value from a request. Each returns it as a plain type, or raises a RequestError that names it."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Annotated

from msgspec import Meta, ValidationError, convert

from spillover.cluster.inputs.tokenizer import check_unicode
from spillover.errors import ContextLengthError, RequestError

MAX_STRING_LENGTH = 1024  # characters in a stop string, a tenant or a salt


def past_context(context_length: int, problem: str) -> ContextLengthError:
    """Opens with OpenAI's words, by which clients such as LiteLLM know to shorten a conversation."""
    return ContextLengthError(f"This model's maximum context length is {context_length} tokens, but {problem}")


def check_list(values: object, name: str) -> Sequence[object]:
    """A list that should hold token ids, none of which is read yet."""
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {reprlib.repr(values)}")
    return values


def check_token_ids(values: object, name: str, vocab_size: int) -> list[int]:
    listed, label = list(check_list(values, name)), f"a token id in {name}"
    with suppress(ValidationError):  # The fast path. It takes no numpy integer, and words its errors poorly.
        return convert(listed, _ids_below(vocab_size)) if listed else []
    token_ids = [value if type(value) is int else check_integer(value, label) for value in listed]
    for extreme in min(token_ids), max(token_ids):
        if not 0 <= extreme < vocab_size:
            raise RequestError(f"{name} has token id {extreme}, outside the vocabulary of 0 to {vocab_size - 1}")
    return token_ids


@cache
def _ids_below(vocab_size: int) -> type[list[int]]:
    return list[Annotated[int, Meta(ge=0, lt=vocab_size)]]


def check_integer(value: object, name: str, *, least: int | None = None, most: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise RequestError(f"{name} must be an integer, not {reprlib.repr(value)}")
    number = int(value)
    if least is not None and number < least:
        raise RequestError(f"{name} must be at least {least}, not {reprlib.repr(number)}")
    if most is not None and number > most:
        raise RequestError(f"{name} must be at most {most}, not {reprlib.repr(number)}")
    return number


def check_number(value: object, name: str, *, least: float = 0, most: float) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or value < least or not value <= most:  # NaN fails last
        raise RequestError(f"{name} must be a number from {least} to {most}, not {reprlib.repr(value)}")
    return float(value)


def check_string(value: object, name: str, *, most: int = MAX_STRING_LENGTH) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {reprlib.repr(value)}")
    if len(value) > most:
        raise RequestError(f"{name} has {len(value)} characters; the limit is {most}")
    check_unicode(value, name)
    return str(value)


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}")
    return value
