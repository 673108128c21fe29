"""Asks llguidance what it makes of a schema, without a tokenizer."""

import json
from typing import Any

from llguidance import LLMatcher, grammar_from


def compile_error(schema: dict[str, Any]) -> str:
    """Empty if it compiles."""
    return LLMatcher.validate_grammar(grammar_from("json_schema", json.dumps(schema)))


def as_parsed(number: float) -> float:
    """Its parser can miss the last digit of a double. Without an option to merge in, it would not parse the text."""
    grammar = json.loads(LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), defaults={"lenient": False}))
    return float(grammar["grammars"][0]["json_schema"]["const"])
