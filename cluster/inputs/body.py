"""The conventions that every JSON object in a request follows, whichever API it belongs to."""

import json
from functools import cache
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from spillover.cluster.inputs import privacy

MAX_FIELDS = 1024  # in one object, known or not


class Body(BaseModel):
    """Unknown fields are ignored, null means the default, and nothing is coerced. As in JSON Schema, 8.0 is an int."""

    # A body is frozen so that pydantic shares one that is a field's default, and does not copy it for each request.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Options that would change the answer and are not implemented, each with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    # The privacy fields that may be ignored here, because nothing is cached.
    harmless: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has too many fields; the limit is {MAX_FIELDS}")
        for name, neutral in cls.unsupported.items():
            if fields.get(name) not in (None, *neutral):
                advice = f" or set it to {json.dumps(neutral[0])}" if neutral else ""
                raise ValueError(f"sets {name}, which is not supported; leave it out{advice}")
        given = {name: _as_integer(value) for name, value in fields.items() if value is not None}
        if unknown := given.keys() - known_names(cls):
            privacy.check_names(sorted(map(str, unknown)), harmless=cls.harmless)
        return given


@cache
def known_names(kind: type[Body]) -> frozenset[str]:
    """The names and aliases that a body of this kind accepts."""
    aliases = [field.validation_alias or name for name, field in kind.model_fields.items()]
    return frozenset(str(name) for each in aliases for name in getattr(each, "choices", [each]))


def _as_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
