"""OpenAI's routes. No header is sent before the first token, so any failure up to then has its proper status."""

import asyncio
import reprlib
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import json

from spillover.cluster.api.bodies import JsonRoute
from spillover.cluster.api.errors import UnknownModelError, describe
from spillover.cluster.api.openai_replies import ChatReplies, CompletionReplies, Json, Replies, embedding_entry, usage
from spillover.cluster.api.openai_requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    ModelRequest,
)
from spillover.cluster.generation import Generation, Pooling, SamplingParams, as_batch, blaming
from spillover.cluster.service import Service
from spillover.cluster.stream import Stream
from spillover.errors import RequestError, SpilloverError


class OpenAiApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = service.config.served_model_name
        self._watchers: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly
        self.routes = APIRouter(prefix="/v1", route_class=JsonRoute)
        is_embedding = service.config.is_embedding
        self.routes.post("/completions")(_refuse_generation if is_embedding else self.complete)
        self.routes.post("/chat/completions")(_refuse_generation if is_embedding else self.chat)
        self.routes.post("/embeddings")(self.embed)
        self.routes.get("/models")(self.list_models)
        self.routes.get("/models/{model:path}")(self.get_model)

    async def complete(self, body: CompletionRequest, request: Request) -> Response:
        self._check_model(body.model)
        _, info = self._service.loaded()
        prompt = body.single_prompt()
        prompt_ids = await self._service.encode(prompt) if isinstance(prompt, str) else prompt
        params = body.params(room=info.context_length - len(prompt_ids))
        return await self._answer(request, body, prompt_ids, params, CompletionReplies)

    async def chat(self, body: ChatRequest, request: Request) -> Response:
        self._check_model(body.model)
        prompt_ids = await self._service.encode_chat([message.for_template() for message in body.messages])
        return await self._answer(request, body, prompt_ids, body.params(), ChatReplies)

    async def embed(self, body: EmbeddingRequest, request: Request) -> Response:
        self._check_model(body.model)
        self._service.loaded()
        if body.dimensions not in (None, self._service.embedding_size):
            raise RequestError("dimensions is supported only at the model's hidden size; leave it out")
        # A batch may take seconds to tokenize and to encode, so each input lets the other streams have a turn.
        generations = []
        for index, prompt in enumerate(as_batch(body.input)):
            with blaming(f"input[{index}]"):
                prompt_ids = await self._service.encode(prompt) if isinstance(prompt, str) else prompt
                generations.append(self._generation(body, prompt_ids, Pooling()))
            await asyncio.sleep(0)
        streams = self._submit(request, generations)
        data = []
        for index, stream in enumerate(streams):
            await stream.begun()  # Its first output is its last.
            data.append(embedding_entry(index, stream.generation, body.encoding_format))
            await asyncio.sleep(0)
        reply = {"object": "list", "model": self._model, "data": data, "usage": usage(generations)}
        return Response(json.encode(reply), headers=_headers(streams), media_type="application/json")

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

    async def _answer(
        self,
        request: Request,
        body: GenerationRequest,
        prompt_ids: list[int],
        params: SamplingParams,
        wording: type[Replies],
    ) -> Response:
        tokenizer, _ = self._service.loaded()
        generation = self._generation(body, prompt_ids, params)
        replies = wording(generation, tokenizer, self._model)
        (stream,) = self._submit(request, [generation])
        await stream.begun()
        headers = _headers([stream])
        if not body.stream:
            deltas = [delta async for arrived in stream for delta in arrived]
            return Response(json.encode(replies.whole(deltas)), headers=headers, media_type="application/json")
        events = _events(stream, replies, body.stream_options.include_usage)
        return StreamingResponse(
            events, headers=headers | {"cache-control": "no-cache"}, media_type="text/event-stream"
        )

    def _generation(self, body: ModelRequest, prompt_ids: list[int], params: SamplingParams | Pooling) -> Generation:
        tokenizer, info = self._service.loaded()
        return Generation(
            tokenizer, info, prompt_ids, params, tenant=body.tenant, cache_salt=body.cache_salt, no_store=body.no_store
        )

    def _submit(self, request: Request, generations: list[Generation]) -> list[Stream]:
        streams = self._service.router.submit(generations)
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, streams))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return streams

    async def _cancel_on_disconnect(self, request: Request, streams: list[Stream]) -> None:
        """ASGI also reports a disconnect once the response is over, so no path can leave a request running."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for stream in streams:
            self._service.router.cancel(stream, "the client disconnected")


async def _refuse_generation() -> Response:
    raise RequestError("this server was started with --is-embedding, so it answers only /v1/embeddings")


def _headers(streams: list[Stream]) -> dict[str, str]:
    return {"x-spillover-replica": ",".join(map(str, sorted({stream.replica_id or 0 for stream in streams})))}


async def _events(stream: Stream, replies: Replies, include_usage: bool) -> AsyncIterator[bytes]:
    """One event for each token, and one write for all the tokens that are waiting."""
    try:
        async for arrived in stream:
            yield b"".join([_event(replies.chunk(delta)) for delta in arrived])
        ending = _event(replies.usage_chunk()) if include_usage else b""
    except SpilloverError as error:
        ending = _event(describe(error).body())
    yield ending + b"data: [DONE]\n\n"


def _event(payload: Json) -> bytes:
    return b"data: %b\n\n" % json.encode(payload)
