"""Tool calls and reasoning as models write them: the formats, a parser, and grammars that enforce them. No I/O."""

from spillover.cluster.inputs.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS

__all__ = ["REASONING_PARSERS", "TOOL_CALL_PARSERS"]
