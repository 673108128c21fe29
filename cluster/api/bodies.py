"""Reading JSON request bodies: the limits on them, and the conventions that all of them share."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from spillover.cluster.api import json_text

MAX_BODY_BYTES = 16 * 1024**2  # two million token ids

# One at a time, which bounds both their memory and their share of the GIL.
_LARGE_BODIES = ThreadPoolExecutor(1, "parse-body")


class Body(BaseModel):
    """Unknown fields are ignored, null means the default, and nothing is coerced: 8.0 is an integer in JSON Schema."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: _as_integer(value) for name, value in fields.items() if value is not None}


def _as_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


class JsonRoute(APIRoute):
    """Reads a body as JSON within the limits, whatever its content type: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            if self.body_field is None:
                return await handle(request)
            text, kind = await _receive(request), self.body_field.field_info.annotation
            if len(text) > json_text.SLICE_BYTES:
                body = await asyncio.get_running_loop().run_in_executor(_LARGE_BODIES, _validated, text, kind)
            else:
                body = json_text.parse(text) if text else None
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_ParsedRequest(request, text, body))

        return handle_as_json


class _ParsedRequest(Request):
    def __init__(self, request: Request, text: bytes, body: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._body, self._json = text, body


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


def _validated(text: bytes, kind: object) -> Any:
    """FastAPI, which validates on the event loop, lets a ready model through as it is."""
    body = json_text.parse(text)
    try:
        return kind.model_validate(body) if isinstance(kind, type) and issubclass(kind, Body) else body
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise RequestValidationError([{**first, "loc": ("body", *first["loc"])}]) from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is too large; the limit is {MAX_BODY_BYTES // 1024**2} MiB")
