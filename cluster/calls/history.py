"""Rewrites a conversation's tools, calls and results into what a given chat template can show.

Messages are in transformers' shape: a call's `arguments` is an object, and `tool_calls` is absent rather than empty.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from spillover.cluster.calls.formats import CallFormat

Message = dict[str, Any]
Tool = dict[str, Any]


def with_tools_described(messages: Sequence[Message], tools: Sequence[Tool], calls: CallFormat) -> list[Message]:
    """For a template that takes no tools. Some take no system message either, so none is added."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.write("NAME", '{"ARGUMENT": VALUE}')
    description = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    first, *rest = messages
    parts = [first["content"], description] if first["role"] == "system" else [description, first["content"]]
    return [first | {"content": "\n\n".join(filter(None, parts))}, *rest]


def with_calls_as_text(messages: Sequence[Message], calls: CallFormat) -> list[Message]:
    """For a template that would drop the calls. A run of results becomes one user message, so that roles alternate."""
    written: list[Message] = []
    names: dict[str, str] = {}  # by call id
    last_role = None
    for message in messages:
        if message["role"] == "tool":
            if last_role != "tool":
                written.append({"role": "user", "content": []})
            name = names.get(message.get("tool_call_id", ""), message.get("name", "The function"))
            written[-1]["content"].append(f"{name} returned: {message['content']}")  # A small model would copy tags.
        elif "tool_calls" in message:
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            functions = [call["function"] for call in message["tool_calls"]]
            texts = [calls.write(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
            written.append({"role": message["role"], "content": [message["content"], *texts]})
        else:
            written.append(message)
        last_role = message["role"]
    return [
        each | {"content": "\n".join(filter(None, each["content"]))} if isinstance(each["content"], list) else each
        for each in written
    ]


def with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each further call of a turn becomes a turn of its own, just before its result."""
    split: list[Message] = []
    waiting: list[Message] = []  # Ids may be missing, or all alike.
    for message in messages:
        if message["role"] != "tool":
            split += waiting
            waiting = []
        if len(message.get("tool_calls", ())) > 1:
            waiting = [message | {"tool_calls": [call]} for call in message["tool_calls"]]
            continue
        if waiting:
            ids, call_id = [turn["tool_calls"][0]["id"] for turn in waiting], message.get("tool_call_id", "")
            split.append(waiting.pop(ids.index(call_id) if call_id in ids else 0))
        split.append(message)
    return [*split, *waiting]


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """An id always gives the same short one, so that a conversation's prefix stays cached."""

    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in message["tool_calls"]]}
        if message["role"] == "tool":
            return message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
        return message

    return list(map(shortened, messages))


def _short(call_id: str) -> str:
    is_short = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:9]
