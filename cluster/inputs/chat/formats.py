"""How each family of models marks its tool calls and its reasoning, and which one a chat template asks for."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

ID = "<id>"  # stands for a call's id in a format's text
ID_PATTERN = "[A-Za-z0-9]{9}"  # the only ids that Mistral's templates take


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """One call is `opening`, `head(name)`, the arguments as JSON, `tail` and `closing`."""

    opening: str
    before_name: str
    after_name: str
    tail: str = ""
    closing: str = ""
    inner_marks: tuple[str, ...] = ()
    separator: str | None = None  # between calls; None if a turn has only one
    is_list: bool = False  # a turn's calls share one opening, and are a JSON list
    is_bare: bool = False  # calls that begin the answer need no opening

    @property
    def marks(self) -> tuple[str, ...]:
        """What a tokenizer may have a special token for."""
        return tuple(filter(None, (self.opening, self.closing, *self.inner_marks)))

    def head(self, name: str) -> str:
        return self.before_name + json.dumps(name, ensure_ascii=False)[1:-1] + self.after_name

    def write(self, name: str, arguments: str, call_id: str = "abc123xyz") -> str:
        call = self.head(name).replace(ID, call_id) + arguments + self.tail.replace(ID, call_id)
        return ("" if self.is_bare else self.opening) + (f"[{call}]" if self.is_list else call) + self.closing


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str

    @property
    def marks(self) -> tuple[str, ...]:
        return self.opening, self.closing


HERMES = CallFormat(
    opening="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    tail="}\n",
    closing="</tool_call>",
    separator="\n",
)
LLAMA3 = CallFormat(
    opening="<|python_tag|>", before_name='{"name": "', after_name='", "parameters": ', tail="}", is_bare=True
)
MISTRAL = CallFormat(
    opening="[TOOL_CALLS]",
    before_name='{"name": "',
    after_name='", "arguments": ',
    tail="}",
    separator=", ",
    is_list=True,
)
MISTRAL_WITH_ID = replace(MISTRAL, tail=f', "id": "{ID}"}}')
# From Mistral Small 3.2 on.
MISTRAL_ARGS = CallFormat(
    opening="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    inner_marks=("[CALL_ID]", "[ARGS]"),
    separator="",
)
MISTRAL_ARGS_WITH_ID = replace(MISTRAL_ARGS, after_name=f"[CALL_ID]{ID}[ARGS]")

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

# With the names that vLLM and SGLang give them.
_CALL_FORMATS = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], HERMES),
    **dict.fromkeys(["llama3", "llama3_json"], LLAMA3),
    "mistral": MISTRAL,
}
_REASONING_FORMATS = {
    **dict.fromkeys(
        ["think", "qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_v3", "deepseek-v3"], THINK
    ),
    "mistral": MISTRAL_THINK,
}
TOOL_CALL_PARSERS = ("auto", "none", *_CALL_FORMATS)
REASONING_PARSERS = ("auto", "none", *_REASONING_FORMATS)


def call_format(parser: str, template: str) -> CallFormat | None:
    """`parser` is one of TOOL_CALL_PARSERS, and `template` the chat template's source.

    For `auto` this is only a candidate: some templates put XML between Hermes' tags.
    """
    if parser == "auto":
        if HERMES.opening in template:
            parser = "hermes"
        elif MISTRAL.opening in template:
            parser = "mistral"
        elif "ipython" in template and '"parameters"' in template:
            parser = "llama3"
    if parser != "mistral":
        return _CALL_FORMATS.get(parser)
    if "[ARGS]" in template:
        return MISTRAL_ARGS_WITH_ID if "[CALL_ID]" in template else MISTRAL_ARGS
    return MISTRAL_WITH_ID if '"id": "' in template else MISTRAL


def reasoning_format(parser: str, template: str) -> ReasoningFormat | None:
    if parser == "auto":
        return next(
            (each for each in (THINK, MISTRAL_THINK) if each.opening in template or each.closing in template), None
        )
    return _REASONING_FORMATS.get(parser)


def reasoning_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """A template's arguments, with the request's switch for reasoning under every name that templates read."""
    spelt: dict[str, Any] = {}
    switches = [given[name] for name in ("enable_thinking", "thinking") if isinstance(given.get(name), bool)]
    if isinstance(effort := given.get("reasoning_effort"), str):
        switches.append(effort != "none")
        if effort != "none":
            spelt |= {"thinking_effort": effort, "reasoning_strength": effort}
    if switches:
        is_on = switches[0]
        spelt |= {"enable_thinking": is_on, "thinking": is_on, "disable_reasoning": not is_on}
        spelt |= {"thinking_mode": "enabled"} if is_on else {"thinking_mode": "disabled", "thinking_budget": 0}
    return spelt | dict(given)
