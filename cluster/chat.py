"""A conversation's next turn, for one model: its prompt, the grammar that it must follow, and how to read it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from spillover.cluster.calls import history
from spillover.cluster.calls.formats import (
    HERMES,
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    CallFormat,
    call_format,
    reasoning_format,
)
from spillover.cluster.calls.grammar import Schemas, TurnGrammar
from spillover.cluster.calls.history import Message, Tool
from spillover.cluster.calls.parser import TurnParser
from spillover.cluster.constraints import check_constraint
from spillover.cluster.generation import SamplingParams
from spillover.cluster.text import Tokenizer
from spillover.errors import ConfigError, RequestError

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TAIL_TOKENS = 16  # of a prompt, enough to hold a reasoning mark that is spelt a byte at a time


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    named_tool: str | None = None  # the one that `required` must call
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    def starts_new_text(self, asked: SamplingParams) -> bool:
        """For `Generation`. A constraint decides every character of the answer, even a leading space."""
        return not (self.continue_final_message or asked.is_constrained)


class ChatModel:
    """Nothing changes it once built, so threads may share it."""

    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> None:
        for option, name, names in (
            ("tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
            ("reasoning-parser", reasoning_parser, REASONING_PARSERS),
        ):
            if name not in names:
                raise ConfigError(f"{option}: {name!r} is not one of {', '.join(names)}")
        self._tokenizer = tokenizer
        self._lists_tools, self._shows_calls = _probe(tokenizer)
        self._reasoning = reasoning_format(reasoning_parser, tokenizer.chat_template)
        self._parses_calls = tool_call_parser != "none"
        own = call_format(tool_call_parser if self._parses_calls else "auto", tokenizer.chat_template)
        self._calls = own or HERMES
        self._has_other_format = own is None and self._lists_tools and self._shows_calls

    def encode(self, conversation: Conversation) -> list[int]:
        return self._tokenizer.encode(self.render(conversation), add_special_tokens=False)

    def render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.tools
        if not self._shows_calls:
            messages = history.with_calls_as_text(messages, self._calls)
        elif self._calls.separator is None:
            messages = history.with_one_call_a_turn(messages)
        elif self._calls.has_short_ids:
            messages = history.with_short_ids(messages)
        if messages and tools and not self._lists_tools:
            messages, tools = history.with_tools_described(messages, tools, self._calls), ()
        return self._tokenizer.render_chat(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            arguments=conversation.template_arguments,
        )

    def tokenizer_for(self, conversation: Conversation) -> Tokenizer:
        """One whose text keeps the marks that `parser` looks for, even those that are special tokens."""
        calls, reasoning = self._calls_in(conversation), self._reasoning
        return self._tokenizer.showing([*(calls.marks if calls else ()), *(reasoning.marks if reasoning else ())])

    def parser(self, conversation: Conversation, prompt_ids: Sequence[int]) -> TurnParser:
        calls = self._calls_in(conversation)
        # Unless reasoning is split out, a call that the model only thinks about is taken for a real one.
        reasoning = self._reasoning if conversation.separate_reasoning else None
        names = {tool["function"]["name"] for tool in conversation.tools}
        is_reasoning = self._reasoning_after(prompt_ids) == "open"
        return TurnParser(calls, reasoning, tool_names=names, is_reasoning=is_reasoning)

    def constrain(
        self, conversation: Conversation, prompt_ids: Sequence[int], params: SamplingParams
    ) -> SamplingParams:
        """Adds the tools' grammar, and lets the model reason before whatever is constrained."""
        answer = check_constraint(params.json_schema, params.regex, params.choice, params.grammar)
        calls, state = self._calls_in(conversation), self._reasoning_after(prompt_ids)
        is_required = calls is not None and conversation.tool_choice == "required"
        is_strict = calls is not None and any(tool["function"].get("strict") for tool in conversation.tools)
        if not (is_required or is_strict or (answer and (calls or state != "over"))):
            return params

        grammar = TurnGrammar(self._tokenizer.added_token)
        alternatives = [grammar.answer(answer)] if answer and not is_required else []
        if calls:
            schemas = _schemas(conversation)
            is_parallel = conversation.parallel_tool_calls and conversation.named_tool is None
            if is_required or answer:
                alternatives.append(grammar.calls(calls, schemas, is_parallel=is_parallel, is_marked=not is_required))
            else:
                alternatives.append(grammar.text_or_calls(calls, schemas, is_parallel=is_parallel))
        prefix = (
            grammar.reasoning(self._reasoning, is_open=state == "open") if self._reasoning and state != "over" else ""
        )
        text = grammar.finish(prefix, alternatives)
        return dataclasses.replace(params, json_schema=None, regex=None, choice=None, grammar=text)

    def _calls_in(self, conversation: Conversation) -> CallFormat | None:
        if not conversation.tools:
            return None
        if conversation.tool_choice == "required":
            return self._calls
        if self._has_other_format and self._parses_calls:
            raise RequestError(
                "this model writes tool calls in a format that is not supported; set tool_choice to required or to "
                "a function, or start the server with --tool-call-parser none to get the calls as content"
            )
        return self._calls if self._parses_calls else None

    def _reasoning_after(self, prompt_ids: Sequence[int]) -> Literal["possible", "open", "over"]:
        """Templates open the reasoning to make a model think, and close it to stop one."""
        if self._reasoning is None:
            return "over"
        tail = self._tokenizer.decode(prompt_ids[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
        if tail.endswith(self._reasoning.opening):
            return "open"
        return "over" if tail.endswith(self._reasoning.closing) else "possible"


def _schemas(conversation: Conversation) -> Schemas:
    """A tool that the model chooses freely is held to its schema only if it is strict."""
    is_required = conversation.tool_choice == "required"
    return {
        function["name"]: (function.get("parameters") or _NO_ARGUMENTS) if is_required or function.get("strict") else {}
        for function in (tool["function"] for tool in conversation.tools)
        if conversation.named_tool in (None, function["name"])
    }


def _probe(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether the template shows the tools on offer, and whether it shows earlier calls with their results."""
    function = {"name": "probed", "description": "offered_tool", "parameters": _NO_ARGUMENTS}
    tools: list[Tool] = [{"type": "function", "function": function}]
    call = {"id": "123456789", "type": "function", "function": {"name": "probed", "arguments": {"a": "earlier_call"}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "its_result", "tool_call_id": call["id"]},
    ]

    def shows(messages: list[Message], *words: str) -> bool:
        try:
            text = tokenizer.render_chat(messages, tools=tools)
        except RequestError:
            return False
        return all(word in text for word in words)

    return shows(messages[:1], "offered_tool"), shows(messages, "earlier_call", "its_result")
