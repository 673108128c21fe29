"""All that OpenAI's chat API says about a conversation beside its messages. `Engine.chat` takes the same options."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from spillover.cluster.inputs.body import Body
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.chat.roles import Message
from spillover.cluster.inputs.limits import MAX_TOOLS
from spillover.cluster.inputs.validation import expecting


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _takes_an_object(self) -> Self:
        if self.parameters and self.parameters.get("type", "object") != "object":
            raise ValueError('must have parameters of the type "object"')
        return self


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(fail_fast=True, min_length=1, max_length=MAX_TOOLS)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatOptions(Body):
    unsupported: ClassVar = {"chat_template": (), "functions": ([],), "function_call": ("none", "auto")}

    tools: list[ToolDefinition] = Field(default=[], fail_fast=True, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice | AllowedChoice,
        expecting("none, auto, required, an object that names a function, or one of allowed_tools that names some"),
    ] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    documents: list[dict[str, Any]] | None = Field(default=None, fail_fast=True)
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _choice_is_possible(self) -> Self:
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("has two tools of the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError("sets tool_choice to required, but has no tools")
        if not names.issuperset(self._choice()[1] or ()):
            raise ValueError("names a function in tool_choice that is not among its tools")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("sets both add_generation_prompt and continue_final_message")
        return self

    def _choice(self) -> tuple[Literal["auto", "required"], set[str] | None]:
        """Whether the model must call, and which tools it may if not all."""
        match self.tool_choice:
            case NamedChoice(function=function):
                return "required", {function.name}
            case AllowedChoice(allowed_tools=allowed):
                return allowed.mode, {tool.function.name for tool in allowed.tools}
        return "required" if self.tool_choice == "required" else "auto", None

    def conversation_of(self, messages: Sequence[Message]) -> Conversation:
        tool_choice, allowed_tools = self._choice()
        arguments: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
        return Conversation(
            messages=messages,
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"],
            tool_choice=tool_choice,
            allowed_tools=allowed_tools,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedChoice),
            separate_reasoning=self.separate_reasoning,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_arguments=arguments | self.chat_template_kwargs,
        )
