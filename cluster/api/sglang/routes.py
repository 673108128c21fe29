"""SGLang's routes. Its `/server_info` and `/flush_cache` are admin routes here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Request, Response

from spillover.cluster.api.http.bodies import JsonRoute
from spillover.cluster.api.http.events import SlicedJson, departure, event_response, whole_response
from spillover.cluster.api.http.gate import tenant_of
from spillover.cluster.api.samples import Samples, work_to_word
from spillover.cluster.api.service import Service
from spillover.cluster.api.sglang.replies import Json, Reply, embedding_reply
from spillover.cluster.api.sglang.requests import AbortRequest, EncodeRequest, GenerateRequest, PromptRequest
from spillover.cluster.inputs.budget import CallText
from spillover.cluster.inputs.generation import Delta
from spillover.cluster.router.aborts import EVERY
from spillover.cluster.router.stream_group import Answer, emptying
from spillover.errors import RequestError

_THEIR_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "logprobs": "top_logprobs_num",
    "prompt_logprobs": "top_logprobs_num",
}


class SglangApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = APIRouter(route_class=JsonRoute)
        for path, handle in ("/generate", self.generate), ("/encode", self.encode):
            self.routes.post(path)(handle)
            self.routes.put(path, include_in_schema=False)(handle)
        self.routes.post("/abort_request")(self.abort_request)
        self.routes.get("/model_info")(self.model_info)
        self.routes.get("/get_model_info")(self.model_info)

    async def generate(self, body: GenerateRequest, request: Request) -> Response:
        tokenizer, _ = self._service.loaded()
        samples = await self._samples(body, request, body.num_samples())
        is_batch = body.is_batch() or samples.n > 1
        rids = body.rids(samples.n)
        replies = [
            Reply(
                generation,
                rids[index],
                has_text=tokenizer is not None,
                has_prompt_ids=body.return_prompt_token_ids,
                first_listed=body.first_listed(index // samples.n, generation.prompt_tokens),
                labels=tokenizer if body.return_text_in_logprobs else None,
            )
            for index, generation in enumerate(samples.generations)
        ]

        def chunks(index: int, deltas: list[Delta]) -> list[Json]:
            return [chunk | {"index": index} if is_batch else chunk for chunk in replies[index].chunks(deltas)]

        answer = self._submit(body, request, samples)
        if body.stream:
            return await event_response(self._service, answer, chunks, is_cumulative=True)
        gathered = await answer.whole()
        whole = await self._service.over_tokens(
            lambda: list(map(SlicedJson, map(Reply.grow, replies, emptying(gathered)))),
            work_to_word(samples.generations),
        )
        return whole_response(answer, whole if is_batch else whole[0])

    async def encode(self, body: EncodeRequest, request: Request) -> Response:
        self._service.check_dimensions(body.dimensions)
        samples = await self._samples(body, request, 1)
        answer = self._submit(body, request, samples)
        await answer.whole()
        whole = await self._service.over_tokens(
            lambda: list(map(embedding_reply, samples.generations, body.rids(1))), work_to_word(samples.generations)
        )
        return whole_response(answer, whole if body.is_batch() else whole[0])

    async def abort_request(self, body: AbortRequest, request: Request) -> Response:
        """Answers alike whether or not there was such a request."""
        if not body.rid and not body.abort_all:
            raise RequestError("the body needs a rid, or abort_all")
        self._service.tickets.abort(tenant_of(request, body.tenant), EVERY if body.abort_all else body.rid)
        return Response()

    async def model_info(self) -> Json:
        config, (_, info) = self._service.config, self._service.loaded()
        return {
            "model_path": config.replica.model,
            "tokenizer_path": config.replica.model,
            "served_model_name": config.served_model_name,
            "is_generation": not config.is_embedding,
            "context_length": info.context_length,
            "weight_version": config.replica.revision,
            "preferred_sampling_params": None,
            "has_image_understanding": False,
            "has_audio_understanding": False,
        }

    async def _samples(self, body: GenerateRequest | EncodeRequest, request: Request, n: int) -> Samples:
        _, info = self._service.loaded()
        prompts = body.prompts()
        samples, text = Samples(self._service, len(prompts), n), CallText(self._service, prompts)
        for index, prompt in enumerate(prompts):
            with samples.blaming(f"prompt {index}"), _in_their_words():
                prompt_ids = await text.encode(prompt)
                await samples.add(
                    prompt_ids,
                    body.params(index, len(prompt_ids), info.context_length),
                    tenant=tenant_of(request, body.tenant),
                    cache_salt=body.salt(index),
                    no_store=body.no_store,
                    priority=body.priority,
                )
        return samples

    def _submit(self, body: PromptRequest, request: Request, samples: Samples) -> Answer:
        """A sample can be aborted by its own id, or with its fellows by the `rid` that its prompt came with."""
        rids = body.rids(samples.n)
        return samples.submit(departure(request), lambda index: [rids[index], body.given_rid(index // samples.n)])


@contextmanager
def _in_their_words() -> Iterator[None]:
    """So that a refusal names the option as the client spelt it."""
    try:
        yield
    except RequestError as error:
        raise type(error)(re.sub(r"\w+", lambda word: _THEIR_NAMES.get(word[0], word[0]), str(error))) from None
