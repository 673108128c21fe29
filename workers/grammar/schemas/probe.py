"""Asks llguidance how it reads a schema. No tokenizer is needed."""

import json
from typing import Any

from llguidance import LLMatcher, grammar_from


def compile_error(schema: dict[str, Any]) -> str:
    """Returns llguidance's error message, or an empty string if the schema compiles."""
    return LLMatcher.validate_grammar(grammar_from("json_schema", json.dumps(schema)))


def as_parsed(number: float) -> float:
    """The number as llguidance parses it, which can differ in the last digit. Passing `defaults` forces the parse."""
    grammar = json.loads(LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), defaults={"lenient": False}))
    return float(grammar["grammars"][0]["json_schema"]["const"])
