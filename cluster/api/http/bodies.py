"""Reading JSON request bodies: the limits on them, and the conventions that all of them share."""

from collections.abc import Callable, Coroutine
from functools import cache, partial
from typing import Any, ClassVar, cast

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from spillover.cluster.api.executor import Lanes
from spillover.cluster.api.http import json_text
from spillover.cluster.inputs import privacy
from spillover.cluster.inputs.generation import blaming
from spillover.cluster.router.router import OverloadedError

MAX_BODY_BYTES = 16 * 1024**2  # two million token ids
MAX_FIELDS = 1024  # in one object, known or not
MAX_UNPARSED_BYTES = 256 * 1024**2  # in bodies that have arrived, and wait for a thread

_INLINE_BYTES = 16 * 1024


class Body(BaseModel):
    """Unknown fields are ignored, null means the default, and nothing is coerced: 8.0 is an integer in JSON Schema."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # The privacy fields that may be ignored here, because nothing is cached.
    harmless: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has too many fields; the limit is {MAX_FIELDS}")
        given = {name: _as_integer(value) for name, value in fields.items() if value is not None}
        if unknown := given.keys() - known_names(cls):
            privacy.check_names(sorted(unknown), harmless=cls.harmless)
        return given


@cache
def known_names(kind: type[Body]) -> frozenset[str]:
    """The names and aliases that a body of this kind accepts."""
    aliases = [field.validation_alias or name for name, field in kind.model_fields.items()]
    return frozenset(str(name) for each in aliases for name in getattr(each, "choices", [each]))


def _as_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


class JsonRoute(APIRoute):
    """Reads a body as JSON within the limits, whatever its content type: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            kind = cast(type[Body], self.body_field.field_info.annotation)
            if "no_store" in known_names(kind):
                with blaming("the URL"):
                    privacy.check_names(request.query_params, place="?")
            body = await _PARSER.read(await _receive(request), kind)
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_ParsedRequest(request, body))

        return handle_as_json


class _ParsedRequest(Request):
    """Hands FastAPI a body that is already validated, so that it does not validate it on the event loop."""

    def __init__(self, request: Request, body: Body | None) -> None:
        super().__init__(request.scope, request.receive)
        self._body, self._json = b"" if body is None else b"parsed", body


class _Parser:
    def __init__(self) -> None:
        self._lanes = Lanes("parse", inline=_INLINE_BYTES, small=1024**2)
        self._unparsed_bytes = 0

    async def read(self, text: bytes, kind: type[Body]) -> Body | None:
        if len(text) > _INLINE_BYTES and self._unparsed_bytes + len(text) > MAX_UNPARSED_BYTES:
            raise OverloadedError(
                f"the server is busy: {MAX_UNPARSED_BYTES // 1024**2} MiB of bodies wait to be parsed"
            )
        self._unparsed_bytes += len(text)
        try:
            return await self._lanes.run(partial(_validated, text, kind), len(text)) if text else None
        finally:
            self._unparsed_bytes -= len(text)


_PARSER = _Parser()


async def _receive(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    received = bytearray()
    try:
        async for chunk in request.stream():
            received += chunk
            _check_size(len(received))
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(received)


def _validated(text: bytes, kind: type[Body]) -> Body:
    try:
        return kind.model_validate(json_text.parse(text))
    except ValidationError as error:
        first = error.errors(include_input=False, include_context=False)[0]
    # Raised out here, it does not keep the whole parsed body alive as its context.
    raise RequestValidationError([{**first, "loc": ("body", *first["loc"])}])


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is too large; the limit is {MAX_BODY_BYTES // 1024**2} MiB")
