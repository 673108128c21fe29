"""The assistant's turn as its reader gets it: content, reasoning and tool calls, whole or a part at a time."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

from spillover.cluster.inputs.chat.parser import TurnParser
from spillover.workers.messages import FinishReason


@dataclass(slots=True)
class ToolCallPart:
    """A call's first part has its id and name. The arguments of its parts join up."""

    index: int  # among the turn's calls
    id: str | None
    name: str | None
    arguments: str = ""


@dataclass(slots=True)
class TurnPart:
    content: str
    reasoning: str
    tool_calls: list[ToolCallPart]


class TurnReader:
    """Reads one sample's text, in order. Without `parallel_tool_calls`, it drops every call after the first."""

    def __init__(self, parser: TurnParser, parallel_tool_calls: bool) -> None:
        self._parser = parser
        self._parallel_tool_calls = parallel_tool_calls
        self._num_calls = 0

    def read(self, texts: Iterable[str], is_last: bool) -> TurnPart:
        pieces = [piece for text in texts for piece in self._parser.feed(text)]
        if is_last:
            pieces += self._parser.feed("", is_last=True)
        part = TurnPart("", "", [])
        for kind, run in groupby(pieces, attrgetter("kind")):
            texts = [piece.text for piece in run]
            if kind == "content":
                part.content += "".join(texts)
            elif kind == "reasoning":
                part.reasoning += "".join(texts)
            elif kind == "name":
                for name in texts:
                    part.tool_calls.append(ToolCallPart(self._num_calls, f"call_{secrets.token_hex(12)}", name))
                    self._num_calls += 1
            elif part.tool_calls:
                part.tool_calls[-1].arguments += "".join(texts)
            else:
                part.tool_calls.append(ToolCallPart(self._num_calls - 1, None, None, "".join(texts)))
        if not self._parallel_tool_calls:
            part.tool_calls = [call for call in part.tool_calls if call.index == 0]
        return part

    def finish_reason(self, reason: FinishReason) -> FinishReason | Literal["tool_calls"]:
        """A turn that stopped after whole calls says so. Ask once its last text has been read."""
        return "tool_calls" if reason == "stop" and self._parser.num_calls and not self._parser.is_in_call else reason
