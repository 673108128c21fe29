"""The request bodies that hold a conversation: its messages, its tools, and its template's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from spillover.cluster.api.http.bodies import Body
from spillover.cluster.api.http.fields import Options, expecting
from spillover.cluster.api.openai.requests import GenerationRequest
from spillover.cluster.inputs import privacy
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.generation import SamplingParams
from spillover.cluster.inputs.limits import MAX_PROMPTS

MAX_MESSAGES = 16384
MAX_TOOLS = 1024


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(Body):
    name: str
    arguments: Annotated[str | dict[str, Any], expecting("a string or an object")] = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Options):
    unsupported: ClassVar = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)],
        expecting("a string or a list of text parts; this model takes no images, audio or files"),
    ] = ""
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True, max_length=MAX_TOOLS)
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Leaves out empty fields, since templates test whether a key is there."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": self.role,
            "content": self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content),
            **{key: value for key, value in optional.items() if value},
        }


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


class Tool(Body):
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


class ConversationFields(Options):
    unsupported: ClassVar = {"chat_template": (), "functions": ([],), "function_call": ("none", "auto")}

    messages: list[Message] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field(default=[], fail_fast=True, max_length=MAX_TOOLS)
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

    def conversation(self) -> Conversation:
        tool_choice, allowed_tools = self._choice()
        arguments: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"],
            tool_choice=tool_choice,
            allowed_tools=allowed_tools,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedChoice),
            separate_reasoning=self.separate_reasoning,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            template_arguments=arguments | self.chat_template_kwargs,
        )


class ChatRequest(GenerationRequest, ConversationFields):
    unsupported = (
        GenerationRequest.unsupported
        | ConversationFields.unsupported
        | {"modalities": (["text"],), "audio": (), "echo": (False,), "add_special_tokens": (False,)}
    )

    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("sets top_logprobs, which needs logprobs to be true")
        return self

    def params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        return self._params(defaults, logprobs=self.top_logprobs if self.logprobs else None)


class TokenizeRequest(ConversationFields):
    harmless = privacy.FIELDS

    model: str | None = None
    prompt: Annotated[
        str | Annotated[list[str], Field(max_length=MAX_PROMPTS, fail_fast=True)] | None,
        expecting(f"a string or a list of at most {MAX_PROMPTS} strings"),
    ] = None
    messages: list[Message] = Field(default=[], fail_fast=True, max_length=MAX_MESSAGES)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("must have either prompt or messages")
        return self
