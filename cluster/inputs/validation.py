"""Checks a request's values with pydantic, and words what is wrong as a RequestError that names the field."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from spillover.errors import ContextLengthError, RequestError

MAX_STRING_LENGTH = 1024  # characters in a stop string, a tenant, a salt or a request's id

# Nothing is coerced, and a dataclass is checked even though it has been built already.
STRICT = ConfigDict(strict=True, allow_inf_nan=False, revalidate_instances="always")

ShortString = Annotated[str, Field(max_length=MAX_STRING_LENGTH)]

T = TypeVar("T")

_INTEGERS: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[int], FailFast()], config=STRICT)


def validate(adapter: TypeAdapter[T], value: object, name: str = "", *, strict: bool | None = None) -> T:
    """`name` is the value's own. Without it, the message names only the field within the value."""
    try:
        return adapter.validate_python(value, strict=strict)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_context=False)[0]
    raise RequestError(f"{field_path([name, *problem['loc']]) or 'the request'} {complaint(problem)}")


def field_path(location: Sequence[str | int]) -> str:
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in location if step != "[key]"]
    return "".join(steps).lstrip(".")


def complaint(problem: Mapping[str, Any]) -> str:
    """What is wrong with a field. It never repeats the value, which may be huge or secret."""
    if problem["type"] == "missing":
        return "is required"
    return str(problem["msg"]).removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")


def expecting(description: str) -> WrapValidator:
    """Gives one plain complaint for a union, in place of one for each of its members."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(check)


def at_most(limit: int, entries: str) -> BeforeValidator:
    """Checks a collection's size before its entries are read. pydantic's `max_length` would read them first."""

    def check(value: Any) -> Any:
        if not isinstance(value, Mapping | Sequence) or isinstance(value, str | bytes):
            return value
        if len(value) > limit:
            raise ValueError(f"has {len(value)} {entries}; the limit is {limit}")
        return dict(value) if isinstance(value, Mapping) else list(value)

    return BeforeValidator(check)


def as_builtin(value: object) -> object:
    """Turns a numpy scalar into the int or float that strict validation takes."""
    if isinstance(value, int | float) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def check_token_ids(values: Sequence[object], name: str, vocab_size: int) -> list[int]:
    with suppress(ValidationError):  # This path is fast, but takes no numpy integer and does not name the bad id.
        return _ids_below(vocab_size).validate_python(list(values))
    token_ids = validate(_INTEGERS, list(map(as_builtin, values)), name)
    for extreme in min(token_ids), max(token_ids):
        if not 0 <= extreme < vocab_size:
            raise RequestError(f"{name} has token id {extreme}, outside the vocabulary of 0 to {vocab_size - 1}")
    return token_ids


@cache
def _ids_below(vocab_size: int) -> TypeAdapter[list[int]]:
    return TypeAdapter(Annotated[list[Annotated[int, Field(ge=0, lt=vocab_size)]], FailFast()], config=STRICT)


def past_context(context_length: int, problem: str) -> ContextLengthError:
    """Opens with OpenAI's words, by which clients such as LiteLLM know to shorten a conversation."""
    return ContextLengthError(f"This model's maximum context length is {context_length} tokens, but {problem}")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts `name` before the message of a refusal, to say which part of a call it is about."""
    try:
        yield
    except RequestError as error:
        raise type(error)(f"{name}: {error}") from None


def blaming_prompt(name: str, index: int, num_prompts: int) -> AbstractContextManager[None]:
    """`name` is a format for the index, such as `prompts[{}]`. A call's only prompt needs no name."""
    return blaming(name.format(index)) if num_prompts > 1 else nullcontext()
