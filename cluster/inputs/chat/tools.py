"""Rewrites tool definitions, keeping their meaning, for chat templates that fail on what OpenAI's API allows."""

from collections.abc import Callable, Sequence
from typing import Any

Tool = dict[str, Any]
_Schema = dict[str, Any]


def with_every_field(tools: Sequence[Tool]) -> list[Tool]:
    def completed(function: dict[str, Any]) -> dict[str, Any]:
        parameters = _filled(function.get("parameters", {}), type="object", properties={})
        return _filled(function, description="") | {"parameters": parameters}

    return [tool | {"function": completed(tool["function"])} for tool in tools]


def with_parameters_described(tools: Sequence[Tool]) -> list[Tool]:
    return _with_parameters(tools, lambda schema: _filled(schema, description=""))


def without_null_types(tools: Sequence[Tool]) -> list[Tool]:
    """Hermes' template turns a parameter's `type` into Python's, and recurses for ever on "null"."""

    def as_alternatives(schema: _Schema) -> _Schema:
        if isinstance(values := schema.get("additionalProperties"), dict):
            schema = schema | {"additionalProperties": as_alternatives(values)}
        types = kind if isinstance(kind := schema.get("type"), list) else [kind]
        if "null" not in types:
            return schema
        rest = {key: value for key, value in schema.items() if key != "type"}
        union = {"anyOf": [{"type": each} for each in types]}
        return {"allOf": [union, rest]} if "anyOf" in rest else union | rest

    return _with_parameters(tools, as_alternatives)


def _with_parameters(tools: Sequence[Tool], rewrite: Callable[[_Schema], _Schema]) -> list[Tool]:
    def rewritten(function: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given := function.get("parameters", {}).get("properties"), dict):
            return function
        properties = {name: rewrite(schema) if isinstance(schema, dict) else schema for name, schema in given.items()}
        return function | {"parameters": function["parameters"] | {"properties": properties}}

    return [tool | {"function": rewritten(tool["function"])} for tool in tools]


def _filled(given: dict[str, Any], **defaults: object) -> dict[str, Any]:
    """The given keys keep their order, which the prompt shows."""
    return given | {key: value for key, value in defaults.items() if key not in given}
