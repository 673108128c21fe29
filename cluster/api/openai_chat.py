"""The request bodies that hold a conversation: its messages, its tools, and its template's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic_core import from_json

from spillover.cluster.api.bodies import Body
from spillover.cluster.api.fields import Options, expecting
from spillover.cluster.api.openai_requests import GenerationRequest
from spillover.cluster.chat import Conversation
from spillover.cluster.generation import SamplingParams
from spillover.cluster.samples import MAX_PROMPTS

MAX_MESSAGES = 65536
MAX_TOOLS = 1024


def _parsed(arguments: object) -> object:
    """Templates want an object. A call that was cut short is sent back as it came, and keeps what it had."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings") if arguments.strip() else {}
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=str)] = Field(default={})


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
        """Templates know `developer` by its older name and `function` by its newer, and test whether a key is there."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": {"developer": "system", "function": "tool"}.get(self.role, self.role),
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


class ConversationFields(Options):
    unsupported: ClassVar = {"chat_template": (), "functions": ([],), "function_call": ("none", "auto")}

    messages: list[Message] = Field(fail_fast=True, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field(default=[], fail_fast=True, max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice,
        expecting("none, auto, required, or an object that names a function"),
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
        if isinstance(self.tool_choice, NamedChoice) and self.tool_choice.function.name not in names:
            raise ValueError("names a function in tool_choice that is not among its tools")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("sets both add_generation_prompt and continue_final_message")
        return self

    def conversation(self) -> Conversation:
        arguments: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            arguments |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"],
            tool_choice="auto" if self.tool_choice in ("none", "auto") else "required",
            named_tool=self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None,
            parallel_tool_calls=self.parallel_tool_calls,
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
