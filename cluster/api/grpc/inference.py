"""The `spillover.v1.Inference` service.

gRPC cancels a handler's task when its call is cancelled or passes its deadline. Leaving `with answer` then aborts
the work on the replica.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from spillover.cluster.api.access import Access
from spillover.cluster.api.grpc import translate
from spillover.cluster.api.grpc.guard import Context, authorization
from spillover.cluster.api.grpc.uploads import Uploads
from spillover.cluster.api.grpc.wire_size import check_num_fields
from spillover.cluster.api.http.errors import describe
from spillover.cluster.api.openai.chat_requests import MAX_MESSAGES
from spillover.cluster.api.samples import Samples, work_to_word
from spillover.cluster.api.service import Service
from spillover.cluster.grpc.v1 import inference_pb2 as pb
from spillover.cluster.inputs.budget import CallText
from spillover.cluster.inputs.chat.model import Conversation
from spillover.cluster.inputs.generation import Pooling
from spillover.cluster.inputs.validation import check_string, past_context
from spillover.cluster.router.stream_group import Answer, num_entries
from spillover.errors import RequestError, SpilloverError

NAME: str = pb.DESCRIPTOR.services_by_name["Inference"].full_name

_MAX_DETAILS_BYTES = 2000  # They travel percent-encoded in a trailer, and clients take 8 KiB of those.
_CODES = {  # by HTTP status
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    408: StatusCode.DEADLINE_EXCEEDED,
    422: StatusCode.FAILED_PRECONDITION,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
}

M = TypeVar("M", bound=Message)


class Inference:
    """Its methods read their own message, as the first of a stream.

    gRPC would report one that does not parse as the server's failure, and would give no status to a call without one.
    """

    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._uploads = Uploads()

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_stream_rpc_method_handler(self._generate),
            "Embed": grpc.stream_unary_rpc_method_handler(self._embed),
            "Abort": grpc.stream_unary_rpc_method_handler(self._abort),
        }
        return grpc.method_handlers_generic_handler(NAME, methods)

    async def _generate(self, _: object, context: Context) -> None:
        async with _as_status(context):
            request = await self._read(pb.GenerateRequest, context)
            name = check_string(request.request_id, "request_id")
            samples = Samples(self._service, 1, request.n or 1)
            params = translate.sampling_params(request.sampling)
            await samples.add(
                await self._prompt_ids(CallText(self._service), request.prompt),
                params,
                is_new_text=request.prompt.HasField("chat") and not params.is_constrained,
                priority=request.priority,
                **self._cache_options(request.cache, context),
            )
            with samples.submit(names=lambda _: [name], is_kept=False) as answer:
                await _stream(self._service, answer, context)

    async def _embed(self, _: object, context: Context) -> bytes:
        async with _as_status(context):
            request = await self._read(pb.EmbedRequest, context)
            samples = Samples(self._service, len(request.prompts))
            text = CallText(self._service, [prompt.text for prompt in request.prompts])
            options = self._cache_options(request.cache, context)
            for index, prompt in enumerate(request.prompts):
                with samples.blaming(f"prompts[{index}]"):
                    await samples.add(await self._prompt_ids(text, prompt), Pooling(), **options)
            with samples.submit() as answer:
                await answer.whole()
            await _name_replicas(answer, context)
            embed = partial(translate.embed_response, samples.generations)
            return await self._service.over_tokens(embed, work_to_word(samples.generations))

    async def _abort(self, _: object, context: Context) -> bytes:
        async with _as_status(context):
            request = await self._read(pb.AbortRequest, context)
            if not request.request_id:
                raise RequestError("request_id is required")
            tenant = self._tenant(request.tenant, context)
            num_aborted = self._service.tickets.abort(tenant, request.request_id)
            return pb.AbortResponse(num_aborted=num_aborted).SerializeToString()

    async def _read(self, kind: type[M], context: Context) -> M:
        if not isinstance(data := await self._uploads.receive(context), bytes):
            raise RequestError(f"the call has no {kind.DESCRIPTOR.full_name}")
        return await self._service.over_tokens(partial(_parse, kind, data), len(data) // 4)

    async def _prompt_ids(self, text: CallText, prompt: pb.Prompt) -> list[int]:
        match prompt.WhichOneof("content"):
            case "text":
                return await text.encode(prompt.text)
            case "token_ids":
                _, info = self._service.loaded()
                if (count := len(prompt.token_ids.ids)) > info.context_length:  # A list of them would be far larger.
                    raise past_context(info.context_length, f"the prompt has {count} tokens; shorten it")
                return list(prompt.token_ids.ids)
            case "chat":
                if (count := len(prompt.chat.messages)) > MAX_MESSAGES:
                    raise RequestError(f"the chat has {count} messages; the limit is {MAX_MESSAGES}")
                messages = await self._service.over_tokens(partial(translate.messages, prompt.chat), count)
                return await text.encode_chat(Conversation(messages=messages))
        raise RequestError("the prompt needs text, token_ids or a chat")

    def _cache_options(self, cache: pb.CacheOptions, context: Context) -> dict[str, Any]:
        tenant = self._tenant(cache.tenant, context)
        return {"tenant": tenant, "cache_salt": cache.cache_salt, "no_store": cache.no_store}

    def _tenant(self, asked: str, context: Context) -> str:
        return self._access.tenant(authorization(context.invocation_metadata()), asked)


async def _stream(service: Service, answer: Answer, context: Context) -> None:
    await answer.begun()  # Once it has headers a client no longer retries, so they wait for the first token.
    await _name_replicas(answer, context)
    heard: set[int] = set()
    async for arrivals in answer:
        for index, deltas in arrivals:
            generation = answer.streams[index].generation
            word = partial(translate.generate_response, index, generation, deltas, is_first=index not in heard)
            await context.write(await service.over_tokens(word, num_entries(deltas)))
            heard.add(index)


async def _name_replicas(answer: Answer, context: Context) -> None:
    await context.send_initial_metadata([("x-spillover-replica", answer.replicas)])


def _parse(kind: type[M], data: bytes) -> M:
    try:
        check_num_fields(data, cast(Descriptor, kind.DESCRIPTOR))
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"the request is not a valid {kind.DESCRIPTOR.full_name}") from None


@asynccontextmanager
async def _as_status(context: Context) -> AsyncIterator[None]:
    """Ends the call with the status that matches HTTP's for the same error."""
    try:
        yield
    except grpc.aio.BaseError:  # The call is over already.
        raise
    except Exception as error:
        if not isinstance(error, SpilloverError):
            logging.getLogger(__name__).exception("a gRPC call failed")
        failure = describe(error)
        details = failure.message.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
        await context.abort(_CODES.get(failure.status, StatusCode.INTERNAL), details)
