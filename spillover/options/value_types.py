"""The pydantic types of the options. Each accepts a flag's text, a config file's value or a Python object."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from spillover.cluster.buckets import Bounds, parse_bounds
from spillover.cluster.inputs.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from spillover.hicache.config import Secret
from spillover.hicache.store.secret import parse_secret
from spillover.options import config_file
from spillover.units import parse_size


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _no_separators(value: object) -> object:
    """pydantic would read 8.000, which is eight thousand in much of Europe, as 8."""
    if isinstance(value, str) and re.search(r"[.,]\d{3}", value):
        raise ValueError("should be a whole number, in digits alone")
    return value


def _page_size(value: int) -> int:
    if not 4 <= value <= 1024 or value & (value - 1):
        raise ValueError("should be a power of two from 4 to 1024")
    return value


def _host_size_bytes(value: object) -> int | None:
    """As in SGLang, a bare number is GB, and 0 leaves it to the ratio."""
    return parse_size(value, "hicache-size", bare_unit_bytes=10**9) or None


def _extra_config(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: os.fspath(item) if isinstance(item, os.PathLike) else item for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value.startswith("@"):
        return config_file.read_file(value[1:], typed=True)
    return config_file.parse(value, "hicache-storage-backend-extra-config", typed=True)


def _store_secret(value: object) -> Secret:
    return value if isinstance(value, Secret) else parse_secret(value, "store-secret")


def _always_on(value: bool) -> bool:
    if not value:
        raise ValueError("is always on")
    return value


def _one_of(names: Sequence[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names:
            raise ValueError(f"should be one of {', '.join(names)}")
        return value

    return AfterValidator(check)


def _absolute(path: str) -> str:
    """On Ray, the router that opens the file has another working directory."""
    return os.path.abspath(os.path.expanduser(path))


def _metric_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("should be letters, digits and underscores, and not start with a digit")
    return value


Integer = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean), BeforeValidator(_no_separators)]
Count = Annotated[Integer, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(gt=0, le=10**6), BeforeValidator(_not_boolean)]
AlwaysOn = Annotated[bool, AfterValidator(_always_on)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_boolean)]
Ratio = Annotated[float, Field(ge=0, le=10**6), BeforeValidator(_not_boolean)]
Port = Annotated[Integer, Field(le=65535)]
PageSize = Annotated[Integer, AfterValidator(_page_size)]
HostSize = Annotated[int | None, BeforeValidator(_host_size_bytes)]
ExtraConfig = Annotated[dict[str, Any], BeforeValidator(_extra_config)]
StoreSecret = Annotated[Secret | None, PlainValidator(_store_secret)]
ToolCallParser = Annotated[str, _one_of(TOOL_CALL_PARSERS)]
ReasoningParser = Annotated[str, _one_of(REASONING_PARSERS)]
File = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), AfterValidator(_absolute)]
BucketRule = Annotated[Bounds | None, BeforeValidator(parse_bounds)]
MetricName = Annotated[str, AfterValidator(_metric_name)]
