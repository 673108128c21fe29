"""Reading JSON request bodies: the limits on them, and the conventions that all of them share."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders

MAX_BODY_BYTES = 16 * 1024**2  # two million token ids


class Body(BaseModel):
    """Unknown fields are ignored, null means the default, and nothing is coerced."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class JsonRoute(APIRoute):
    """Reads a body as JSON within the limits, whatever its content type: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_LimitedRequest(request.scope, request.receive))

        return handle_as_json


class _LimitedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            _check_size(int(self.headers.get("content-length", 0)))
            received = bytearray()
            async for chunk in self.stream():
                received += chunk
                _check_size(len(received))
            self._body = bytes(received)
        return self._body

    async def json(self) -> Any:
        # Unlike the standard library's, this parser refuses NaN, lone surrogates and nesting past 200 levels.
        try:
            return from_json(await self.body(), allow_inf_nan=False)
        except ValueError as error:
            if "recursion" in str(error):
                raise HTTPException(400, "the body is nested too deeply; the limit is 200 levels") from None
            raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is too large; the limit is {MAX_BODY_BYTES // 1024**2} MiB")
