"""What the request bodies of every HTTP dialect share: common field types, and the refusal of unsupported options."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from spillover.cluster.api.http.bodies import MAX_FIELDS, Body, known_names
from spillover.cluster.inputs import privacy
from spillover.cluster.inputs.generation import MAX_BIASED_TOKENS
from spillover.cluster.inputs.validation import MAX_STRING_LENGTH

_SLICE_LENGTH = 65536
_FREE_FORM = ("metadata", "chat_template_kwargs")  # where `tenant` may be the client's own word


def _in_slices(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Validating millions of ids in one native call would hold the GIL, and so every stream."""
    if not isinstance(value, list) or len(value) <= _SLICE_LENGTH:
        return handler(value)
    for start in range(0, len(value), _SLICE_LENGTH):
        handler(value[start : start + _SLICE_LENGTH])
    return value


def _few_biases(biases: Any) -> Any:
    """pydantic checks a map's size only after its entries."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise ValueError(f"has {len(biases)} tokens; the limit is {MAX_BIASED_TOKENS}")
    return biases


def _token_id(key: object) -> int:
    if not (isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20):
        raise ValueError("must be a token id")
    return int(key)


LogitBias = Annotated[
    dict[Annotated[int, BeforeValidator(_token_id)], float], Field(fail_fast=True), BeforeValidator(_few_biases)
]
TokenIds = Annotated[list[int], Field(fail_fast=True), WrapValidator(_in_slices)]
Strings = Annotated[list[str], Field(fail_fast=True)]
Name = Annotated[str, Field(max_length=MAX_STRING_LENGTH)]


def joined_salt(cache_salt: str, extra_key: str) -> str:
    """SGLang has two names for a part of the cache, and both count."""
    return f"{cache_salt}\0{extra_key}" if extra_key else cache_salt


def expecting(description: str) -> WrapValidator:
    """One plain complaint for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


class Options(Body):
    # Options that would change the answer and are not implemented, each with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, neutral in cls.unsupported.items() if isinstance(fields, dict) else ():
            if fields.get(name) not in (None, *neutral):
                advice = f" or set it to {json.dumps(neutral[0])}" if neutral else ""
                raise ValueError(f"sets {name}, which is not supported; leave it out{advice}")
        return fields


class CachedRequest(Options):
    """A whole body whose prompts may enter the cache."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_buried_privacy(cls, fields: Any) -> Any:
        """In an object that is not read, such as `extra_body`, which only an SDK unwraps."""
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if isinstance(value, dict) and (name in _FREE_FORM or name not in known_names(cls)):
                if len(value) > MAX_FIELDS:
                    raise ValueError(f"has too many fields in {name[:64]}; the limit is {MAX_FIELDS}")
                privacy.check_names(value, f"{name[:64]}.", harmless=["tenant"] if name in _FREE_FORM else ())
        return fields
