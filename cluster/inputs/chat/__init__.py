"""Conversations: chat templates, and the formats, parser and grammars of tool calls and reasoning."""

from spillover.cluster.inputs.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

__all__ = ["REASONING_PARSERS", "TOOL_CALL_PARSERS"]
