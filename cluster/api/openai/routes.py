"""OpenAI's routes. Every generation of a request is checked before any runs."""

import asyncio
import reprlib
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from spillover.cluster.api.http.bodies import JsonRoute
from spillover.cluster.api.http.errors import UnknownModelError
from spillover.cluster.api.http.events import departure, encoded, event_response, json_response, whole_response
from spillover.cluster.api.http.fields import joined_salt
from spillover.cluster.api.http.gate import tenant_of
from spillover.cluster.api.openai.chat_requests import ChatRequest, ConversationFields, TokenizeRequest
from spillover.cluster.api.openai.replies import (
    ChatChoice,
    Choice,
    CompletionChoice,
    Json,
    Reply,
    embedding_entry,
    usage,
)
from spillover.cluster.api.openai.requests import (
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    ModelRequest,
)
from spillover.cluster.api.samples import ONLY_EMBEDDINGS, Samples, work_to_check, work_to_word
from spillover.cluster.api.service import Service
from spillover.cluster.inputs import limits
from spillover.cluster.inputs.budget import CallText
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.generation import Pooling, as_batch
from spillover.cluster.router.stream_group import emptying
from spillover.errors import RequestError


class OpenAiApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = service.config.served_model_name
        self.routes = APIRouter(route_class=JsonRoute)
        is_embedding = service.config.is_embedding
        self.routes.post("/v1/completions")(_refuse_generation if is_embedding else self.complete)
        self.routes.post("/v1/chat/completions")(_refuse_generation if is_embedding else self.chat)
        self.routes.post("/v1/embeddings")(self.embed)
        self.routes.get("/v1/models")(self.list_models)
        self.routes.get("/v1/models/{model:path}")(self.get_model)
        for prefix in "/v1", "":  # vLLM has them at the root
            self.routes.post(f"{prefix}/tokenize")(self.tokenize)
            self.routes.post(f"{prefix}/detokenize")(self.detokenize)

    async def complete(self, body: CompletionRequest, request: Request) -> Response:
        self._check_model(body.model)
        service = self._service
        tokenizer, info = service.loaded()
        prompts = as_batch(body.prompt)
        samples, text = Samples(service, len(prompts), body.n), CallText(service, prompts)
        choices: list[Choice] = []
        for index, prompt in enumerate(prompts):
            with samples.blaming(f"prompt[{index}]"):
                prompt_ids = await text.encode(prompt, add_special_tokens=body.add_special_tokens)
                params = body.params(service.sampling_defaults, room=info.context_length - len(prompt_ids))
                await samples.add(prompt_ids, params, **_options(request, body))
            echo = await text.echo(prompt, copies=body.n) if body.echo else None
            choices += [CompletionChoice(body, each, tokenizer, echo) for each in samples.generations[-body.n :]]
        return await self._answer(request, body, samples, choices)

    async def chat(self, body: ChatRequest, request: Request) -> Response:
        self._check_model(body.model)
        model, conversation = self._service.chat(), await self._conversation(body)
        tokenizer = model.tokenizer_for(conversation)
        prompt_ids = await CallText(self._service).encode_chat(conversation)
        asked = body.params(self._service.sampling_defaults)
        params = await self._service.over_tokens(
            lambda: model.constrain(conversation, prompt_ids, asked),
            work_to_check(asked) + (len(prompt_ids) if conversation.tools else 0),  # The prompt holds their schemas.
        )
        samples = Samples(self._service, 1, body.n, tokenizer)
        await samples.add(
            prompt_ids, params, is_new_text=conversation.starts_new_text(asked), **_options(request, body)
        )
        choices = [
            ChatChoice(body, each, tokenizer, model.parser(conversation, prompt_ids)) for each in samples.generations
        ]
        return await self._answer(request, body, samples, choices)

    async def embed(self, body: EmbeddingRequest, request: Request) -> Response:
        self._check_model(body.model)
        self._service.check_dimensions(body.dimensions)
        prompts = as_batch(body.input)
        samples, text = Samples(self._service, len(prompts)), CallText(self._service, prompts)
        for index, prompt in enumerate(prompts):
            with samples.blaming(f"input[{index}]"):
                prompt_ids = await text.encode(prompt, add_special_tokens=body.add_special_tokens)
                await samples.add(prompt_ids, Pooling(), **_options(request, body))
        answer, generations = samples.submit(departure(request)), samples.generations
        await answer.whole()
        data = await self._service.over_tokens(
            lambda: [embedding_entry(*each, body.encoding_format) for each in enumerate(generations)],
            work_to_word(generations),
        )
        return whole_response(
            answer, {"object": "list", "model": self._model, "data": data, "usage": usage(generations)}
        )

    async def tokenize(self, body: TokenizeRequest) -> Response:
        self._check_model(body.model)
        service = self._service
        tokenizer, (_, info) = service.tokenizer(), service.loaded()
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt or []
        text, batch = CallText(service, prompts, must_fit=False), []
        if body.prompt is None:
            batch.append(await text.encode_chat(await self._conversation(body)))
        for prompt in prompts:
            batch.append(await text.encode(prompt, add_special_tokens=body.add_special_tokens))
            await asyncio.sleep(0)  # A batch may take a second, in which the streams must go on.

        def reply() -> Json:
            columns: Json = {"tokens": list(map(encoded, batch)), "count": list(map(len, batch))}
            if body.return_token_strs:
                spell = tokenizer.backend.id_to_token
                columns["token_strs"] = [encoded([spell(token) for token in tokens]) for tokens in batch]
            if not isinstance(body.prompt, list):
                columns = {name: column[0] for name, column in columns.items()}
            return columns | {"max_model_len": info.context_length}

        return json_response(await service.over_tokens(reply, sum(map(len, batch))))

    async def detokenize(self, body: DetokenizeRequest) -> Response:
        """SGLang answers in `text`, by default without special tokens, and vLLM in `prompt`, with them."""
        self._check_model(body.model)
        batch = as_batch(body.tokens)
        if sum(map(len, batch)) > limits.MAX_DECODED_TOKENS:
            raise limits.too_many("tokens to decode", limits.MAX_DECODED_TOKENS)
        text, texts, prompts = CallText(self._service), [], []
        for tokens in batch:
            texts.append(encoded(await text.decode(tokens, skip_special_tokens=body.skip_special_tokens)))
            prompts.append(encoded(await text.decode(tokens, skip_special_tokens=False)))
        is_batch = batch is body.tokens
        return json_response(
            {"text": texts, "prompt": prompts} if is_batch else {"text": texts[0], "prompt": prompts[0]}
        )

    async def list_models(self) -> Json:
        return {"object": "list", "data": [await self.get_model(self._model)]}

    async def get_model(self, model: str) -> Json:
        self._check_model(model)
        _, info = self._service.loaded()
        return {
            "id": self._model,
            "object": "model",
            "created": self._service.created,
            "owned_by": "spillover",
            "max_model_len": info.context_length,
        }

    def _check_model(self, model: str | None) -> None:
        if model and model != self._model:
            asked = repr(model) if len(model) < 200 else reprlib.repr(model)
            raise UnknownModelError(f"the model {asked} is not served here; this server has {self._model!r}")

    async def _conversation(self, body: ConversationFields) -> Conversation:
        num_parts = len(body.tools) + sum(1 + len(message.tool_calls) for message in body.messages)
        return await self._service.over_tokens(body.conversation, 4 * num_parts)

    async def _answer(
        self, request: Request, body: GenerationRequest, samples: Samples, choices: Sequence[Choice]
    ) -> Response:
        reply = Reply(body, self._model, choices)
        answer = samples.submit(
            departure(request), lambda index: [reply.id, *body.rids(index // body.n)], is_kept=not body.stream
        )
        if body.stream:
            return await event_response(self._service, answer, reply.chunks, reply.ending)
        deltas = await answer.whole()
        work = work_to_word(samples.generations)
        return whole_response(answer, await self._service.over_tokens(lambda: reply.whole(emptying(deltas)), work))


async def _refuse_generation() -> Response:
    raise RequestError(f"{ONLY_EMBEDDINGS}, at /v1/embeddings")


def _options(request: Request, body: ModelRequest) -> dict[str, Any]:
    tenant, salt = tenant_of(request, body.tenant), joined_salt(body.cache_salt, body.extra_key)
    return {"tenant": tenant, "cache_salt": salt, "no_store": body.no_store, "priority": body.priority}
