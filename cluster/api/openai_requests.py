"""OpenAI's request bodies, and their translation to sampling parameters. Ranges are `Generation`'s to check."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from spillover.cluster.api.bodies import Body
from spillover.cluster.generation import SamplingParams

MAX_EMBEDDING_INPUTS = 2048  # OpenAI's, which clients size their batches by
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


def _expecting(description: str) -> WrapValidator:
    """One plain complaint for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


TokenIds = Annotated[list[int], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
BatchOfOne = Annotated[list[str | TokenIds], Field(max_length=1, fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False


class ModelRequest(Body):
    # Options that would change the answer and are not implemented, each with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"lora_path": (), "truncate_prompt_tokens": ()}

    model: str | None = None
    cache_salt: str = ""
    tenant: str = ""
    no_store: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, neutral in cls.unsupported.items() if isinstance(fields, dict) else ():
            if fields.get(name) not in (None, *neutral):
                advice = f" or set it to {json.dumps(neutral[0])}" if neutral else ""
                raise ValueError(f"sets {name}, which is not supported; leave it out{advice}")
        return fields


class EmbeddingRequest(ModelRequest):
    unsupported = ModelRequest.unsupported | {
        "normalize": (True,),
        "add_special_tokens": (True,),
    }

    input: Annotated[
        str | TokenIds | Annotated[list[str | TokenIds], Field(max_length=MAX_EMBEDDING_INPUTS, fail_fast=True)],
        _expecting(f"a string, a list of token ids, or a list of at most {MAX_EMBEDDING_INPUTS} of either"),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class GenerationRequest(ModelRequest):
    unsupported = ModelRequest.unsupported | {
        "n": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "echo": (False,),
        "prompt_logprobs": (),
        "suffix": ("",),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "min_p": (0,),
        "min_tokens": (0,),
        "response_format": ({"type": "text"},),
        "regex": (),
        "json_schema": (),
        "ebnf": (),
        "structured_outputs": ({},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "stop_regex": ([],),
        "no_stop_trim": (False,),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
    }

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Annotated[str | Strings, _expecting("a string or a list of strings")] = Field(default=[])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    top_k: int = 0
    ignore_eos: bool = False
    stop_token_ids: TokenIds = Field(default=[])

    def _params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )


class CompletionRequest(GenerationRequest):
    prompt: Annotated[str | TokenIds | BatchOfOne, _expecting("one string or one list of token ids")]
    logprobs: int | None = None

    def single_prompt(self) -> str | list[int]:
        match self.prompt:
            case [str() | list() as only]:
                return only
        return self.prompt  # type: ignore[return-value]  # Only a batch has items that match.

    def params(self, room: int) -> SamplingParams:
        """`room` is what the prompt leaves of the context, which the default length must not overrun."""
        default = _DEFAULT_COMPLETION_TOKENS if room > _DEFAULT_COMPLETION_TOKENS else None
        return self._params(default if self.max_tokens is None else self.max_tokens, self.logprobs)


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)],
        _expecting("a string or a list of text parts; this model takes no images, audio or files"),
    ] = ""
    name: str | None = None
    tool_calls: Annotated[list[Any], Field(max_length=0), _expecting("empty; tool calls are not supported")] = Field(
        default=[]
    )

    def for_template(self) -> dict[str, Any]:
        """Templates know the `developer` role by its older name."""
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return message | {"name": self.name} if self.name else message


class ChatRequest(GenerationRequest):
    unsupported = GenerationRequest.unsupported | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    messages: Annotated[list[Message], Field(fail_fast=True, max_length=65536)]
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("sets top_logprobs, which needs logprobs to be true")
        return self

    def params(self) -> SamplingParams:
        return self._params(self.max_tokens, self.top_logprobs if self.logprobs else None)
