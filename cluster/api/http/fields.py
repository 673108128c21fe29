"""What the request bodies of every HTTP dialect share: field types, and the refusal of misplaced privacy fields."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from spillover.cluster.inputs import privacy
from spillover.cluster.inputs.body import MAX_FIELDS, Body, known_names
from spillover.cluster.inputs.params import MAX_BIASED_TOKENS
from spillover.cluster.inputs.validation import at_most

_SLICE_LENGTH = 65536
_FREE_FORM = ("metadata", "chat_template_kwargs")  # A `tenant` in these may have a meaning of the client's own.


def _in_slices(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Validating millions of ids in one native call would hold the GIL, and so stall every stream."""
    if not isinstance(value, list) or len(value) <= _SLICE_LENGTH:
        return handler(value)
    for start in range(0, len(value), _SLICE_LENGTH):
        handler(value[start : start + _SLICE_LENGTH])
    return value


def _token_id(key: object) -> int:
    if not (isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 20):
        raise ValueError("must be a token id")
    return int(key)


LogitBias = Annotated[
    dict[Annotated[int, BeforeValidator(_token_id)], float], Field(fail_fast=True), at_most(MAX_BIASED_TOKENS, "tokens")
]
TokenIds = Annotated[list[int], Field(fail_fast=True), WrapValidator(_in_slices)]
Strings = Annotated[list[str], Field(fail_fast=True)]


def joined_salt(cache_salt: str, extra_key: str) -> str:
    """SGLang has two fields that partition the cache. Requests share pages only if both are equal."""
    return f"{cache_salt}\0{extra_key}" if extra_key else cache_salt


class CachedRequest(Body):
    """A top-level body whose prompts may enter the cache."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_nested_privacy_fields(cls, fields: Any) -> Any:
        """Checks the objects that the server ignores. One is `extra_body`, which only an SDK would have unwrapped."""
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if isinstance(value, dict) and (name in _FREE_FORM or name not in known_names(cls)):
                if len(value) > MAX_FIELDS:
                    raise ValueError(f"has too many fields in {name[:64]}; the limit is {MAX_FIELDS}")
                privacy.check_names(value, f"{name[:64]}.", harmless=["tenant"] if name in _FREE_FORM else ())
        return fields
